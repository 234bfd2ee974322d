"""What a user sees who cannot reach the model."""

import os
import subprocess
import sys
from pathlib import Path

from testing.trained.model import NAME


def test_an_unavailable_download_fails_with_one_clear_message(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    env |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    tests = Path(__file__).with_name("test_vllm.py")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tests]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{NAME} (2.7 GB) could not be downloaded" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr

"""`rocm-moe bench` on the real SGLang server, with dummy weights."""

import json
import subprocess
import sys

import pytest

from testing.checkpoints import model_config, write_config
from testing.sglang.runner import RELEASE
from testing.sglang.server import CPU_OPTIONS, environment


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (1, 0), reason="the harness starts the newest release's server")
def test_real_sglang_is_timed_and_agrees_with_itself(tmp_path):
    # The reference kernels, since the interpreter would take minutes over these requests.
    switches = {f"ROCM_MOE_{name}": "torch" for name in ("ROUTER", "LINEAR", "EXPERTS")}
    model = write_config(tmp_path / "model", model_config("minimax"))
    load = ["--concurrency=2", "--input-len=8", "--output-len=6", "--rounds=3"]
    command = [sys.executable, "-m", "rocm_moe_plugin", "bench", model, "--engine=sglang"]
    command += ["--dummy", "--json", *load, "--", *CPU_OPTIONS]
    env = environment(tmp_path, switches)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    result = json.loads(done.stdout or "{}")
    assert "speed" in result, done.stderr
    assert result["agreement"]["agrees"] and result["agreement"]["steps"] > 8
    assert "experts" in {entry["operator"] for entry in result["changed_kernels"]}
    assert not [note for note in result["notes"] if "dummy" in note]

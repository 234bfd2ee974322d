"""What installing and importing the package does, which should be nothing."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEPENDENCIES = ["charset-normalizer", "filelock", "huggingface-hub", "packaging", "psutil"]
DEPENDENCIES += ["pyyaml", "tqdm"]


def modules_after(code, **switches):
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(("ROCM_MOE_", "VLLM_"))
    } | switches
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, env=env, cwd=ROOT, text=True).split())


@pytest.mark.parametrize(
    "switches",
    [{}, {"VLLM_ROCM_USE_AITER": "1"}, {"ROCM_MOE_PLUGIN": "0", "ROCM_MOE_LINEAR": "misspelt"}],
)
def test_off_the_entry_point_imports_no_library(switches):
    loaded = modules_after(
        "from rocm_moe_plugin.engines.vllm import register; register()", **switches
    )
    assert not loaded & {"torch", "triton", "aiter", "vllm"}
    assert not loaded & {name.replace("-", "_").removeprefix("py") for name in DEPENDENCIES}


def test_choosing_needs_no_torch():
    assert "torch" not in modules_after(
        "import rocm_moe_plugin.operators, rocm_moe_plugin.gemm.grouped.problem, "
        "rocm_moe_plugin.cli.engines"
    )


def test_a_plain_install_requires_only_what_engines_do_and_is_pure_python():
    wheel = metadata.distribution("rocm-moe-plugin")
    assert [line for line in wheel.requires if "extra ==" not in line] == DEPENDENCIES
    assert not [line for line in wheel.requires if "aiter" in line or "vllm" in line]
    assert not [file for file in wheel.files if "testing" in str(file) or file.suffix == ".so"]
    groups = sorted(entry.group for entry in wheel.entry_points)
    assert groups == ["console_scripts", "sglang.srt.plugins", "vllm.general_plugins"]


def test_the_library_example_runs():
    output = subprocess.check_output(
        [sys.executable, "-m", "examples.library"], cwd=ROOT, text=True
    )
    assert "y: (4, 2112) torch.bfloat16" in output

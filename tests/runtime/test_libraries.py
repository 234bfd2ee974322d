"""What the package learns from an image's libraries and their switches."""

import shutil
import subprocess
import sys

import pytest
from numpy.fft import _pocketfft_umath

from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.planning.selection import Host
from rocm_moe_plugin.runtime import libraries
from rocm_moe_plugin.runtime.files import InputError
from testing.machines import MI300X, MI355X


@pytest.mark.parametrize(
    ("gpu", "layout", "version", "refused"),
    [
        (MI355X, "bpreshuffle", "0.1.16.post6", True),
        (MI355X, "bpreshuffle", "0.1.9", True),
        (MI355X, "bpreshuffle", "0.1.19.dev12+g1a2b3c", True),
        (MI355X, "bpreshuffle", "0.1.19rc1", True),
        (MI355X, "bpreshuffle", "0.1.19", False),
        (MI355X, "bpreshuffle", "0.1.19+rocm7.2", False),
        (MI355X, "bpreshuffle", "0.1.20.dev3+rocm7.2", False),
        (MI355X, "bpreshuffle", "0.1.dev1+g1a2b3c", False),  # untagged: left to the self-check
        (MI355X, "bpreshuffle", "0.0.0", False),
        (MI355X, "bpreshuffle", "nightly", False),
        (MI355X, "plain", "0.1.17", False),
        (MI300X, "bpreshuffle", "0.1.17", False),
    ],
)
def test_an_old_aiters_shuffled_gemm_is_refused_on_gfx950(
    gpu, layout, version, refused, pretend, monkeypatch
):
    pretend(gpu)
    monkeypatch.setattr(libraries, "installed_versions", lambda: {"aiter": version})
    reason = LINEAR.refusal(
        "aiter", LinearProblem(n=128, k=128, fp8=gpu.fp8), layout, Host.local(gpu)
    )
    assert f"aiter {version} is older than 0.1.19" in reason if refused else reason is None


@pytest.mark.parametrize(("text", "units"), [("", 304), ("0", 304), ("80", 80), (" 80\r", 80)])
def test_cu_num_overrides_the_gpus_count(text, units, monkeypatch):
    monkeypatch.setenv("CU_NUM", text)
    assert libraries.aiter_compute_units(MI300X) == units


@pytest.mark.parametrize("text", ["abc", "-4", "80.0"])
def test_a_bad_cu_num_is_named(text, monkeypatch):
    monkeypatch.setenv("CU_NUM", text)
    with pytest.raises(InputError, match=f"CU_NUM must be .* got '{text}'"):
        libraries.aiter_compute_units(MI300X)


def test_the_loaded_hip_runtime_becomes_global_before_aiter_is_imported(tmp_path):
    runtime = shutil.copy(_pocketfft_umath.__file__, tmp_path / "libamdhip64.so.7")  # any library
    (tmp_path / "aiter.py").write_text(
        "import ctypes; dtypes = ctypes.CDLL(None).PyInit__pocketfft_umath"
    )
    code = f"""
import ctypes, sys
from rocm_moe_plugin.runtime.libraries import missing
sys.path.insert(0, {str(tmp_path)!r})
ctypes.CDLL({str(runtime)!r})
print(hasattr(ctypes.CDLL(None), "PyInit__pocketfft_umath"), missing("aiter.dtypes"))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False None\n"

"""`rocm-moe check`."""

import os
from pathlib import Path

import pytest

from rocm_moe_plugin.cli.check import hooks
from rocm_moe_plugin.cli.engines import SGLANG, VLLM
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.kernels.launch import Launch
from testing.machines import MI250X, MI355X, write_table
from tests.measure.examples import measured, write

MOE = {"n_routed_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture
def check(rocm_moe, model, kernels, tables):
    write_table(tables["bpreshuffle"], MI355X, [(384, 256)])

    def run(*options, **fields):
        flags = "--engine=none", "--max-tokens=64", "--jobs=1", "--json"
        result = rocm_moe("check", model(**fields), *flags, *options)
        cases = result.json["kernels"]
        result.cases = {(c["shape"], c["backend"], c["layout"]): c for c in cases}
        result.failed = [name for name, case in result.cases.items() if case["fault"]]
        return result

    return run


def test_every_usable_backend_is_checked_at_decode_and_prefill_sizes(check, pretend, monkeypatch):
    monkeypatch.setenv("ROCM_MOE_STRICT", "1")
    pretend(MI355X)
    result = check(**MOE)
    assert (result.status, result.json["findings"]) == (0, [])
    assert {(shape, *rest) for shape, *rest in result.cases if rest[0] != "sgl_kernel"} == {
        *((shape, "aiter", "plain") for shape in ("384x256", "256x128")),
        *((shape, "triton", "bpreshuffle") for shape in ("384x256", "256x128")),
        ("384x256", "aiter", "bpreshuffle"),
        ("8 experts of 256x128, top-2", "aiter", None),
        ("8 experts of 256x128, top-2", "triton", "bpreshuffle"),
        *(("top-2 of 8 experts", backend, None) for backend in ("aiter", "triton")),
        ("gate, 8 experts of 256x128, top-2", "triton", "bpreshuffle"),
    }
    assert result.cases["384x256", "aiter", "bpreshuffle"]["tokens"] == [1, 15, 16, 63, 64]
    assert result.json["switches"]["ROCM_MOE_STRICT"] == "1"
    assert result.json["device"]["arch"] == "gfx950" and "torch" in result.json["versions"]


def test_a_norm_that_serving_would_fuse_is_checked(check, pretend, monkeypatch):
    from rocm_moe_plugin.norm_quant import triton_backend

    def unscaled(x, residual, weight, epsilon, out):
        right(x, residual, weight * 2, epsilon, out)

    pretend(MI250X)
    case, right = ("256 with a residual", "triton", None), triton_backend.norm_quant
    assert check("--no-aiter").cases[case]["tokens"] == [1, 16, 64]
    monkeypatch.setattr(triton_backend, "norm_quant", unscaled)
    assert check("--no-aiter").failed == [case]


def test_a_kernel_that_is_wrong_only_in_prefill_is_a_finding(check, pretend):
    pretend(MI355X, wrong_from_m=33)
    result = check()
    assert (result.status, result.failed) == (1, [("384x256", "aiter", "bpreshuffle")])
    assert "at M=63" in result.json["findings"][0]


def test_aiter_is_not_called_on_a_gpu_that_it_would_crash(check, pretend):
    aiter = pretend(MI250X)
    result = check()
    assert result.status == 0 and not aiter.calls
    assert any("not gfx90a" in case["reason"] for case in result.json["unusable"])


def test_colliding_tables_are_a_finding_and_aiter_does_not_get_to_rewrite_them(
    check, pretend, tables, monkeypatch, tmp_path
):
    twin = write_table(tmp_path / "twin.csv", MI355X, [(384, 256)])
    variable = "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE"
    monkeypatch.setenv(variable, f"{tables['bpreshuffle']}:{twin}")
    aiter = pretend(MI355X)
    result = check()
    assert result.status == 1 and "tables merge" in result.json["findings"][0]
    assert result.cases and not aiter.calls


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (lambda text: text + text.splitlines()[-1] + "\n", "tables merge` mends"),
        (lambda text: text.replace(",ck,", ",kc,"), "tables lint` lists"),
    ],
)
def test_a_single_table_that_would_stop_aiter_is_a_finding(spoil, remedy, check, pretend, tables):
    tables["bpreshuffle"].write_text(spoil(tables["bpreshuffle"].read_text()))
    aiter = pretend(MI355X)
    result = check()
    assert result.status == 1 and remedy in result.json["findings"][0] and not aiter.calls


def test_experts_are_checked_in_the_checkpoints_format(check, pretend, kernels):
    pretend(MI250X)
    fields = MOE | {"architectures": ["GptOssForCausalLM"]}
    fields["quantization_config"] = {"quant_method": "mxfp4"}
    shape = "8 experts of 256x128, top-2, MXFP4, swigluoai (clamped at 7.0, alpha 1.702, "
    experts = (f"{shape}interleaved), biases", "triton", None)
    result = check(**fields)
    assert result.status == 0 and experts in result.cases
    kernels.wrong = lambda launch: True
    assert check(**fields).failed == [experts]


def test_the_tuning_files_launches_are_checked_too(check, pretend, kernels, monkeypatch, tmp_path):
    launch = Launch(32, 32)
    entry = measured(LinearProblem(n=384, k=256, fp8=MI250X.fp8), {64: launch}, MI250X)
    monkeypatch.setenv("ROCM_MOE_TUNING", str(write(tmp_path / "tuning.json", entry)))
    pretend(MI250X)
    kernels.wrong = lambda ran: ran == launch
    assert check().failed == [("384x256", "tuning file", None)]


def test_ctrl_c_keeps_the_verdicts_so_far(check, pretend, kernels):
    def interrupt(launch):
        raise KeyboardInterrupt

    pretend(MI355X)
    kernels.wrong = interrupt
    result = check()
    assert result.status == 130 and [backend for _, backend, _ in result.cases] == ["aiter"] * 2


ABORTING = """
import os, resource, sys
if "--multiprocessing-fork" in sys.orig_argv:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    import aiter
    from testing.machines import MI355X
    from rocm_moe_plugin.runtime import device
    device.describe = lambda where: MI355X
    aiter.gemm_a8w8_blockscale_bpreshuffle = lambda *_, **__: os.abort()
"""


def test_an_abort_is_named_and_the_other_kernels_are_still_checked(
    rocm_moe, model, tables, monkeypatch, tmp_path
):
    """In real child processes, and with our real Triton kernel."""
    write_table(tables["bpreshuffle"], MI355X, [(384, 256)])
    (tmp_path / "sitecustomize.py").write_text(ABORTING)
    root = Path(__file__).parents[2]
    path = os.pathsep.join(map(str, (tmp_path, root / "testing/doubles", root)))
    for name, value in {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = rocm_moe("check", model(), "--engine=none", "--max-tokens=1", "--jobs=1")
    assert result.status == 1
    assert "died of SIGABRT in aiter, bpreshuffle for linear 384x256 at M=1" in result.out
    assert result.out.endswith("5 cases checked: 1 finding\n")


def test_with_nothing_to_check_on_it_does_not_say_that_all_is_well(check, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = check()
    assert result.status == 1 and "no kernel could be checked" in result.json["findings"][0]


@pytest.mark.parametrize(
    ("engine", "allowed", "left_out"),
    [
        (VLLM, "", True),
        (SGLANG, "", False),
        (SGLANG, "x", True),
        (VLLM, "x,rocm_moe_plugin", False),
    ],
)
def test_an_engines_list_of_plugins_may_leave_us_out(engine, allowed, left_out, monkeypatch):
    monkeypatch.setenv(engine.plugin_filter, allowed)
    expected = [f"{engine.plugin_filter}={allowed} leaves out rocm_moe_plugin"]
    assert hooks.loading_faults(engine) == expected * left_out

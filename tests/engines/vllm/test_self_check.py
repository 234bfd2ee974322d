"""What happens at load when a kernel is wrong, missing or broken."""

import sys

import pytest
import torch

from rocm_moe_plugin.engines.planner import StrictModeError
from testing.machines import MI250X, MI355X, write_table
from testing.vllm_layers import (
    AITER,
    DEEPSEEK,
    SHAPE,
    assert_answers,
    backend,
    decision,
    logits,
    make_router,
    route,
    said,
    tune,
    warnings,
)

STRICT = {"ROCM_MOE_STRICT": "1"}


def break_triton(monkeypatch, operator):
    def fail(*_):
        raise RuntimeError("out of resources")

    function = {"topk": "select_experts", "gemm.linear": "blockscale_linear"}[operator]
    monkeypatch.setattr(f"rocm_moe_plugin.{operator}.triton_backend.{function}", fail)


def test_each_distinct_kernel_runs_once_and_is_logged_first(rocm, tables, caplog):
    tune(tables, ms=(16, 32, 64))
    vllm = rocm()
    with caplog.at_level("INFO", "rocm_moe_plugin"):
        for index in range(2):
            vllm.linear(f"model.layers.{index}.self_attn.o_proj")
    logged = [r.getMessage() for r in caplog.records if "calling aiter" in r.getMessage()]
    assert [line.split("at ")[1] for line in logged] == [
        f"M={m} (ck tile{tile} splitK=0)" for tile in (16, 32) for m in (tile - 1, tile)
    ]


def test_the_check_leaves_the_global_generator_alone(rocm, tables):
    tune(tables)
    vllm = rocm()
    router, x = make_router(), logits()
    weights = torch.ones(SHAPE).to(torch.float8_e4m3fn), torch.ones(2, 3)
    state = torch.get_rng_state()
    vllm.linear(weights=weights)
    route(router, x)
    assert vllm.planner.report.checked_kernels == 5  # four sizes of the linear, and the router
    assert torch.equal(torch.get_rng_state(), state)


def test_a_vendor_kernel_that_is_wrong_only_above_some_m_is_passed_over(rocm, tables, caplog):
    tune(tables)
    vllm = rocm(double={"wrong_from_m": 30})
    layer = vllm.linear()
    assert decision(vllm, layer) == ("triton", "bpreshuffle")
    (warning,) = warnings(caplog)
    assert "passing over aiter for linear 256x384" in warning and "at M=31" in warning
    assert_answers(layer, m=31)


def test_with_every_backend_failing_the_engines_kernel_gets_plain_weights(
    rocm, tables, monkeypatch
):
    tune(tables)
    vllm = rocm(double={"wrong_from_m": 1})
    break_triton(monkeypatch, "gemm.linear")
    layer = vllm.linear()
    assert decision(vllm, layer) == ("engine", "plain")
    reasons = dict(vllm.entry(layer).passed_over)
    assert "out of resources" in reasons["triton"] and "no GEMM" in reasons["sgl_kernel"]
    assert_answers(layer)


def test_aiter_is_not_used_if_its_gaps_cannot_be_filled(rocm, tables, monkeypatch):
    write_table(tables["bpreshuffle"], MI355X, [SHAPE], ms=[16])
    vllm = rocm()
    break_triton(monkeypatch, "gemm.linear")
    layer = vllm.linear()
    assert decision(vllm, layer) == ("engine", "plain")
    assert_answers(layer, m=20)


@pytest.mark.parametrize("groups", [{}, DEEPSEEK])
def test_a_failed_triton_router_gives_way_to_vllms_own(groups, rocm, monkeypatch):
    vllm = rocm(MI250X)
    break_triton(monkeypatch, "topk")
    from rocm_moe_plugin.engines.planner import alone
    from rocm_moe_plugin.engines.vllm.router import plan_router

    router, x = make_router(**groups), logits()
    plan_router(vllm.planner, router, 256, x.device, vllm.config, alone)
    assert backend(router) == "engine"


@pytest.fixture
def break_aiter(tmp_path, monkeypatch):
    def apply(source):
        (tmp_path / "broken/aiter").mkdir(parents=True)
        (tmp_path / "broken/aiter/__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "broken")
        for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
            monkeypatch.delitem(sys.modules, name)

    return apply


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise RuntimeError('ROCm version file not found')", "ROCm version file"),
        ("", "unrelated package"),
    ],
)
def test_a_broken_aiter_is_one_warning_and_the_next_backend(
    source, reason, rocm, tables, break_aiter, caplog
):
    tune(tables)
    vllm = rocm(max_num_batched_tokens=8, max_model_len=8)
    break_aiter(source)
    layers, router = [vllm.linear(), vllm.linear("self_attn.kv_b_proj")], make_router()
    route(router, logits())
    assert [decision(vllm, layer)[0] for layer in layers] + [backend(router)] == ["triton"] * 3
    (warning,) = warnings(caplog)
    assert reason in warning
    assert_answers(layers[0])


def test_strict_stops_on_a_broken_aiter(rocm, break_aiter):
    vllm = rocm(env=AITER | STRICT)
    break_aiter("raise RuntimeError('no ROCm')")
    with pytest.raises(StrictModeError, match=r"aiter is switched on but unusable.*no ROCm"):
        vllm.linear()


def test_strict_stops_on_a_failed_check(rocm, tables):
    tune(tables)
    with pytest.raises(StrictModeError, match="failed the self-check"):
        rocm(env=AITER | STRICT, double={"wrong_from_m": 2}).linear()


def test_a_named_backend_falls_back_with_a_reason(rocm):
    vllm = rocm(MI250X, AITER | {"ROCM_MOE_LINEAR": "aiter"})
    assert "triton; not aiter: needs gfx942 or gfx950" in said(vllm.entry(vllm.linear()))


def test_strict_insists_on_a_named_backend(rocm):
    with pytest.raises(StrictModeError, match="ROCM_MOE_LINEAR=sgl_kernel cannot serve 256x384"):
        rocm(env=AITER | STRICT | {"ROCM_MOE_LINEAR": "sgl_kernel"}).linear()

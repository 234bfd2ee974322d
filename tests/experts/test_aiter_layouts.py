"""MXFP4, MXFP8 and INT4 experts as the double of aiter shuffles them, against float64."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin import fused_experts, grouped_gemm
from rocm_moe_plugin.experts.case import ExpertsCheck
from rocm_moe_plugin.experts.launch import ExpertsLaunch, gemv_columns
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.experts.triton_backend import fused_experts as launch_experts
from rocm_moe_plugin.experts.tuned import rule
from rocm_moe_plugin.formats.spec import INT4_BY_GROUP, MXFP4, MXFP8
from rocm_moe_plugin.kernels.launch import Launch
from rocm_moe_plugin.planning.selection import Host
from testing.formats import GPT_OSS, RELU2, Layer, make_weight
from testing.machines import MI355X
from testing.moe import Block
from testing.oracles import DEVICE


def problem(spec=MXFP4, **fields):
    sizes = {"experts": 3, "hidden": 384, "width": 128, "top_k": 2} | fields
    return ExpertsProblem(**sizes, fp8="float8_e4m3fn", format=spec)


@pytest.mark.parametrize(
    ("kind", "hidden", "width", "activation"),
    [
        ("mxfp4_gate-up", 384, 256, None),  # 12 groups, padded to 16
        ("mxfp4_shuffled", 256, 128, GPT_OSS),
        ("mxfp4_shuffled", 128, 384, RELU2),
        ("mxfp8_gate-up", 384, 128, None),
        ("int4_flydsl", 384, 128, None),
    ],
    ids=str,
)
def test_tiles(kind, hidden, width, activation):
    layer = Layer(kind, 2, hidden, width, activation, bias=True)
    layer.check(2)
    layer.check(2, backend="torch")


@pytest.mark.parametrize(
    ("kind", "chunks", "step"),
    [("mxfp4_gate-up", 4, 128), ("mxfp4_gate-up", 2, 256), ("int4_flydsl", 4, 128)],
)
def test_a_gemvs_chunks_may_start_anywhere_in_a_block_of_scales(kind, chunks, step):
    layer = Layer(kind, 2, 640, 128)
    tile = Launch(16, 256, chunks, weight_left=True, block_k=step)
    x, weights, ids = layer.inputs(1, top_k=1)
    launch, y = ExpertsLaunch(tile, replace(tile, block_n=1024), gemv=True), torch.empty_like(x)
    launch_experts(x, None, layer.w13, layer.w2, weights, ids, None, y, launch)
    layer.assert_right(y, x, weights, ids)


@pytest.mark.parametrize(
    ("kind", "shared"),
    [
        ("mxfp4_gate-up", "mxfp4_gate-up"),
        ("mxfp4_gate-up", "mxfp4_shuffled"),
        ("mxfp8_gate-up", None),
        ("int4_flydsl", "int4_g32"),
        ("mxfp8", "mxfp8_shuffled"),
    ],
)
def test_the_block_with_a_shared_expert_in_any_layout(kind, shared):
    Block(kind, shared, experts=2, top_k=1).check(1)


@pytest.mark.slow
def test_the_layout_survives_torch_compile():
    layer = Layer("mxfp4_gate-up", 2, 128, 128)
    inputs = layer.inputs(1)
    torch.compiler.reset()
    compiled = torch.compile(layer.__call__, fullgraph=True, backend="aot_eager")
    layer.assert_right(compiled(*inputs, backend="torch"), *inputs)


@pytest.mark.parametrize("spec", [MXFP4, MXFP8, INT4_BY_GROUP[32]], ids=str)
def test_the_self_check_has_the_same_values_in_every_layout(spec):
    plain, *others = (
        ExpertsCheck(problem(spec), torch.device(DEVICE), own) for own in spec.layouts
    )
    for check in others:
        for weight, same in zip(check.weights, plain.weights, strict=True):
            assert weight.layout != "plain" and torch.equal(weight.dequantize(), same.dequantize())

    w13, w2 = check.weights
    misread = replace(w13, layout=spec.layouts[-2]), w2
    assert "off by" in check.judge(
        lambda x, *ps: fused_experts(x, *misread, *ps, backend="torch"), 2
    )


@pytest.mark.parametrize("top_k", [4, 6, 9, 17])
@pytest.mark.parametrize("hidden", [3072, 7168])
def test_one_tokens_gemvs_use_whole_cache_lines(hidden, top_k):
    """Eight consecutive rows of a panel share one."""
    p, layout = problem(experts=128, hidden=hidden, width=384, top_k=top_k), "gate_up_panels"
    launch = rule(p, 1, MI355X, layout)
    assert launch.gemv and EXPERTS.search.fits(launch, 1, p)
    for tile, rows_each in (launch.gate_up, 2 * launch.gate_up.splits), (launch.down, top_k):
        assert gemv_columns(tile, rows_each, MXFP4, layout) % 8 == 0


def test_what_cannot_be_shuffled_or_read_is_refused():
    reason = EXPERTS.refusal("triton", problem(width=192), "gate_up_panels", Host.assumed(MI355X))
    assert "192 cannot be shuffled: 128 must divide it" in reason
    layer = Layer("mxfp4_shuffled")
    layer.w2 = replace(layer.w2, scale=layer.w2.scale[..., :4])
    with pytest.raises(ValueError, match=r"w2.scale must have shape \(4, 256, 8\)"):
        layer(*layer.inputs(1))
    with pytest.raises(ValueError, match="layout must be one of plain; got 'bpreshuffle'"):
        replace(make_weight("nvfp4", 1, 32, 128)[0], layout="bpreshuffle")
    interleaved = Layer("int4_flydsl", activation=GPT_OSS)
    with pytest.raises(ValueError, match="'flydsl' has the gate's rows first; got swigluoai"):
        interleaved(*interleaved.inputs(1))
    with pytest.raises(ValueError, match="MXFP4 weight must be plain; got layout 'bpreshuffle'"):
        grouped_gemm(layer.inputs(4)[0], layer.w13, torch.ones(4, dtype=torch.int32, device=DEVICE))

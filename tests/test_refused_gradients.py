"""A derivative that a call cannot give raises, and is never taken for zero."""

import pytest
import torch
from torch.autograd import forward_ad

import rocm_moe_plugin as moe
from testing.formats import make_weight
from testing.oracles import DEVICE, random_input, worst_row


def calls(kind):
    """Each call by name, as a function of x [2, 128]."""
    w13, w2 = make_weight(kind, 2, 256, 128)[0], make_weight(kind, 2, 128, 128)[0]
    ids, gate = torch.tensor([[0], [1]], device=DEVICE), random_input(2, 128)
    sizes, weights = torch.tensor([1, 1], device=DEVICE), torch.ones(2, 1, device=DEVICE)
    one = None if kind == "16-bit" else w2.expert(0)
    return {
        "grouped_gemm": lambda x: moe.grouped_gemm(x, w2, sizes),
        "fused_experts": lambda x: moe.fused_experts(x, w13, w2, weights, ids),
        "fused_moe": lambda x: moe.fused_moe(x, gate, None, w13, w2, 1),
        "blockscale_linear": lambda x: moe.blockscale_linear(x, one),
        "quantize": lambda x: moe.quantize(x)[1],
        "select_experts": lambda x: moe.select_experts(x, None, 2)[0],
    }


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "name", ["grouped_gemm", "fused_experts", "fused_moe", "blockscale_linear", "quantize"]
)
def test_a_quantised_call_works_until_a_gradient_is_asked_of_it(name, compiled):
    call, x = calls("plain")[name], random_input(2, 128)
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    y, plain = run(leaf := x.clone().requires_grad_()), call(x)
    assert y.dtype == plain.dtype and torch.equal(y, plain) and not plain.requires_grad
    with pytest.raises(RuntimeError, match=f"{name} has no gradient"):
        (y.sum() + leaf.sum()).backward()  # as beside a residual connection


def test_quantised_experts_do_not_cut_off_the_router():
    w13, w2 = make_weight("mxfp4", 2, 256, 128)[0], make_weight("mxfp4", 2, 128, 128)[0]
    routed = moe.select_experts(random_input(2, 2).requires_grad_(), None, 1)
    y = moe.fused_experts(random_input(2, 128), w13, w2, *routed)
    with pytest.raises(RuntimeError, match="fused_experts has no gradient"):
        y.sum().backward()


def test_what_comes_after_a_quantised_call_still_trains():
    x, head = random_input(2, 128).requires_grad_(), random_input(2, 128).requires_grad_()
    y = calls("plain")["grouped_gemm"](x)
    assert worst_row(torch.autograd.grad((y * head).sum(), head)[0], y) == 0


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("grouped_gemm", "16-bit"),
        ("fused_experts", "16-bit"),
        ("select_experts", "16-bit"),
        ("grouped_gemm", "plain"),
    ],
)
def test_forward_mode_raises(name, kind):
    call, x = calls(kind)[name], random_input(2, 128)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        call(forward_ad.make_dual(x, x))

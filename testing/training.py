"""16-bit experts and their gradients in float64, and holding `fused_experts` to them."""

import torch
from torch.nn.functional import gelu, silu

from rocm_moe_plugin import Activation, fused_experts

from .oracles import DEVICE, ROW_ERROR, worst_row

ROUNDINGS = 3  # a result passes through about five, whose errors add in quadrature


def exact_activation(both, a):
    if a.kind == "relu2":
        return both.relu().square()
    g, u = both.unflatten(-1, (-1, 2)).unbind(-1) if a.interleaved else both.chunk(2, -1)
    if a.limit:
        g, u = g.clamp(max=a.limit), u.clamp(-a.limit, a.limit)
    if a.kind == "swigluoai":
        return g * (a.alpha * g).sigmoid() * (u + 1)
    if a.kind == "situ":
        return a.beta * (g / a.beta).tanh() * g.sigmoid() * u
    if a.kind == "silu":
        return silu(g) * u
    return gelu(g, approximate="none" if a.kind == "gelu" else "tanh") * u


def exact_experts(x, w13, w2, topk_weights, topk_ids, activation, w13_bias=None, w2_bias=None):
    """Every expert on every token, of which the picks are then weighed."""
    both = x @ w13.mT + (0 if w13_bias is None else w13_bias[:, None])
    y = exact_activation(both, activation) @ w2.mT + (0 if w2_bias is None else w2_bias[:, None])
    picked = topk_ids == torch.arange(len(w13), device=x.device)[:, None, None]
    return (y * torch.where(picked, topk_weights, 0).sum(2, keepdim=True)).sum(0)


def leaves(tokens, experts, hidden, width, top_k, dtype=torch.bfloat16, device=DEVICE, **kind):
    """Return `fused_experts`' float arguments by name, each requiring a gradient."""
    rows = width if kind.get("activation", Activation()).kind == "relu2" else 2 * width
    tensors = {
        "x": torch.randn(tokens, hidden).to(dtype),
        "w13": (torch.randn(experts, rows, hidden) / hidden**0.5).to(dtype),
        "w2": (torch.randn(experts, hidden, width) / width**0.5).to(dtype),
        "topk_weights": torch.rand(tokens, top_k) + 0.2,
    }
    if kind.get("bias"):
        tensors |= {
            "w13_bias": torch.randn(experts, rows).to(dtype) / 4,
            "w2_bias": torch.randn(experts, hidden) / 4,
        }
    return {name: tensor.to(device).requires_grad_() for name, tensor in tensors.items()}


def results(function, tensors, dy):
    """Return the function's value on named tensors, as "y", and its gradient for each."""
    y = function(**tensors)
    grads = torch.autograd.grad(y, [*tensors.values()], dy.to(y))
    return {"y": y.detach(), **dict(zip(tensors, grads, strict=True))}


def assert_all_close(ours, right, dtype):
    """Bound the worst token's or expert's error. A routing weight's gradient may nearly cancel."""
    for name, expected in right.items():
        rows = 1 if name in ("topk_weights", "gate") else len(expected)
        error = worst_row(ours[name].reshape(rows, -1), expected.reshape(rows, -1))
        assert error < ROUNDINGS * ROW_ERROR[dtype], (name, error)


def in_float64(tensors):
    return {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}


def assert_experts_train(tensors, ids, run=fused_experts, meant=None, **options):
    """`meant` has the local ids, if `ids` go through an expert map."""
    dy, activation = torch.randn_like(tensors["x"]), options.get("activation") or Activation()
    ours = results(lambda **t: run(**t, topk_ids=ids, **options), tensors, dy)
    local = ids if meant is None else meant
    right = results(
        lambda **t: exact_experts(**t, topk_ids=local, activation=activation),
        in_float64(tensors),
        dy,
    )
    assert_all_close(ours, right, ours["y"].dtype)
    assert all(ours[name].dtype == tensor.dtype for name, tensor in tensors.items())
    return ours

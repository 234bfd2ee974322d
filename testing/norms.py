"""Inputs for `norm_quant`, and holding its outputs to float64."""

import torch

from .oracles import DEVICE, quantized, random_input


def random_norm(m, k, has_residual=True, dtype=torch.bfloat16, device=DEVICE):
    """x, as a slice of wider rows; a residual or None; a weight; and an epsilon that counts."""
    x = random_input(m, k + 576, dtype=dtype, device=device)[:, :k]
    residual = random_input(m, k, dtype=dtype, device=device) if has_residual else None
    return x, residual, (torch.rand(k, device=device) + 0.5).to(dtype), 0.1


def assert_norm_quant(out, x, residual, weight, epsilon):
    """The residual and the FP8 values are exact. A normed value may be tipped to its neighbour."""
    total = x.double() if residual is None else x.double() + residual.double()
    if residual is None:
        assert out.residual is None
    else:
        assert torch.equal(out.residual, total.float().to(x.dtype))
    exact = total / (total.square().mean(1, keepdim=True) + epsilon).sqrt() * weight.double()
    rounded, kind = exact.to(x.dtype), torch.finfo(x.dtype)
    torch.testing.assert_close(out.normed, rounded, rtol=kind.eps, atol=kind.tiny * kind.eps)
    # Any further rounding on the way would move a quarter of them.
    assert (out.normed != rounded).float().mean() < 0.01
    q, scale = quantized(out.normed, out.q.dtype)
    assert torch.equal(out.scale, scale)
    assert torch.equal(out.q.float(), q.float())

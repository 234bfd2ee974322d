import enum

import torch

from . import dtypes, mx_experts
from .double import kernel, raw, require
from .gemm import unshuffled
from .quant import QuantType, quantized


class ActivationType(enum.IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


def _linear(x, w, scale):
    q, x_scale = quantized(x, dtypes.fp8, False)
    w = unshuffled(w).float() * torch.kron(scale, torch.ones(128, 128, dtype=torch.float32))
    return (q.float() * x_scale.repeat_interleave(128, 1)) @ w.T


@kernel
def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None,
    activation=ActivationType.Silu, quant_type=None, doweight_stage1=False,
    w1_scale=None, w2_scale=None, a1_scale=None, a2_scale=None, *,
    gate_mode="separated", quant_dtype_a=None, bias1=None, bias2=None,
    swiglu_limit=None, beta=None, linear_beta=None, hidden_pad=0, intermediate_pad=0,
    num_local_tokens=None, dtype=None, moe_sorting_dispatch_policy=0,
):  # fmt: skip
    """`quant_dtype_a` is a later release's, as the engines pass it."""
    is_mx, interleaved = quant_type is QuantType.per_1x32, gate_mode == "interleave"
    require(is_mx or not interleaved, "interleaved rows need four-bit or MXFP8 weights")
    require(is_mx or quant_type is QuantType.per_1x128, "the default reads FP8 as 16-bit weights")
    require(getattr(w1, "is_shuffled", False) and w2.is_shuffled, "unmarked: the wrong kernels")
    assert hidden_states.dtype in (torch.bfloat16, torch.float16) and not doweight_stage1
    weights, ids = raw(topk_weight, torch.float32), raw(topk_ids, torch.int32).long()
    mask = torch.ones(len(w1), dtype=torch.int32) if expert_mask is None else expert_mask
    require(mask.dtype == torch.int32 and mask.sum() == len(w1), "a 0/1 mask of the local experts")
    require(ids.min() >= 0 and ids.max() < len(mask), "the sort writes out of bounds")
    if not is_mx:
        require(len(ids) > 16 or ids.max() < len(w1), "its kernels for few tokens ignore the mask")
        require(expert_mask is None or not mask[ids[:, -1]].any(), "the last column must be masked")

    def block_fp8(x, local):
        gate, up = _linear(x, w1[local], w1_scale[local]).chunk(2, 1)
        return _linear(torch.nn.functional.silu(gate) * up, w2[local], w2_scale[local])

    def mx(x, local):
        kind = activation.name
        inputs = quant_dtype_a or mx_experts.input_dtype(w1.dtype, kind, interleaved, len(ids))

        def linear(x, w, scale, bias, alternate):
            y = mx_experts.rounded(x, inputs) @ mx_experts.decoded(w, scale, local, alternate).T
            return y if bias is None else y + raw(bias, torch.float32)[local]

        gate, up = linear(x.float(), w1, w1_scale, bias1, interleaved).chunk(2, 1)
        h = mx_experts.activated(gate, up, kind, swiglu_limit, beta, linear_beta)
        return linear(h, w2, w2_scale, bias2, None)

    y = torch.zeros(hidden_states.shape, dtype=torch.float32)
    for local, expert in enumerate(mask.nonzero()[:, 0]):
        tokens, slots = torch.where(ids == expert)
        if len(tokens):
            result = (mx if is_mx else block_fp8)(raw(hidden_states)[tokens], local)
            y[tokens] += result * weights[tokens, slots, None]  # a repeated id counts once
    y[:, y.shape[1] - hidden_pad :] = torch.nan  # it need not write them
    return y.to(hidden_states.dtype)

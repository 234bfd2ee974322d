import enum

import torch

from . import dtypes
from .double import kernel, raw, require
from .gemm import unshuffled
from .quant import QuantType, quantized


class ActivationType(enum.Enum):
    Silu = enum.auto()


def _linear(x, w, scale):
    q, x_scale = quantized(x, dtypes.fp8, False)
    w = unshuffled(w).float() * torch.kron(scale, torch.ones(128, 128, dtype=torch.float32))
    return (q.float() * x_scale.repeat_interleave(128, 1)) @ w.T


@kernel
def fused_moe(
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    expert_mask=None,
    activation=ActivationType.Silu,
    quant_type=None,
    w1_scale=None,
    w2_scale=None,
    gate_mode="separated",
):
    require(gate_mode == "separated", "interleaved rows need four-bit or MXFP8 weights")
    require(quant_type is QuantType.per_1x128, "the default reads FP8 bytes as 16-bit weights")
    require(getattr(w1, "is_shuffled", False) and w2.is_shuffled, "unmarked: the wrong kernels")
    assert hidden_states.dtype in (torch.bfloat16, torch.float16)
    weights, ids = raw(topk_weight, torch.float32), raw(topk_ids, torch.int32).long()
    mask = torch.ones(len(w1), dtype=torch.int32) if expert_mask is None else expert_mask
    require(mask.dtype == torch.int32 and mask.sum() == len(w1), "a 0/1 mask of the local experts")
    require(ids.min() >= 0 and ids.max() < len(mask), "the sort writes out of bounds")
    require(len(ids) > 16 or ids.max() < len(w1), "its kernels for few tokens ignore the mask")
    require(expert_mask is None or not mask[ids[:, -1]].any(), "the last column must be masked")

    y = torch.zeros(hidden_states.shape, dtype=torch.float32)
    for local, expert in enumerate(mask.nonzero()[:, 0]):
        tokens, slots = torch.where(ids == expert)
        if len(tokens):
            gate, up = _linear(raw(hidden_states)[tokens], w1[local], w1_scale[local]).chunk(2, 1)
            result = _linear(torch.nn.functional.silu(gate) * up, w2[local], w2_scale[local])
            y[tokens] += result * weights[tokens, slots, None]  # a repeated id counts once
    return y.to(hidden_states.dtype)

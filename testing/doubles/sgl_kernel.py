"""A test double of a ROCm build of sgl_kernel: `topk_sigmoid` is the only op that it compiles."""

import torch

calls = []


@torch.library.custom_op("sgl_kernel::topk_sigmoid", mutates_args=("topk_weights", "topk_ids"))
def _topk_sigmoid(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool,
    correction_bias: torch.Tensor | None,
) -> None:
    assert gating_output.is_contiguous()
    assert (topk_weights.dtype, topk_ids.dtype) == (torch.float32, torch.int32)
    assert correction_bias is None or correction_bias.dtype == torch.float32
    bias = torch.zeros(gating_output.shape[1]) if correction_bias is None else correction_bias
    choice = gating_output.float().sigmoid() + bias
    ids = choice.argsort(descending=True, stable=True)[:, : topk_ids.shape[1]]
    weights = choice.gather(1, ids) - bias[ids]
    topk_weights.copy_(weights / weights.sum(1, keepdim=True) if renormalize else weights)
    topk_ids.copy_(ids)
    calls.append("topk_sigmoid")


def topk_sigmoid(topk_weights, topk_ids, gating_output, renormalize=False, correction_bias=None):
    _topk_sigmoid(topk_weights, topk_ids, gating_output, renormalize, correction_bias)


def moe_fused_gate(*args, **kwargs):
    """The wrapper is there, as in the real package. The op is not."""
    return torch.ops.sgl_kernel.moe_fused_gate(*args, **kwargs)

"""The router's two output tensors."""

import torch


def empty_outputs(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocate contiguous fp32 weights and int32 ids, the only types that vendor kernels write."""
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)

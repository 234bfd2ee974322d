"""The router's two output tensors."""

import torch

from .routing import Routing


def empty_outputs(logits: torch.Tensor, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocate contiguous fp32 weights and int32 ids, the only types that vendor kernels write."""
    shape = (logits.shape[0], columns)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def with_shared_columns(
    weights: torch.Tensor, ids: torch.Tensor, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the routed picks followed by the shared experts', for a backend that writes none."""
    shared = torch.arange(routing.shared_experts, dtype=ids.dtype, device=ids.device)
    return (
        torch.nn.functional.pad(weights, (0, len(shared)), value=routing.shared_weight),
        torch.cat([ids, (routing.experts + shared).expand(len(ids), -1)], 1),
    )

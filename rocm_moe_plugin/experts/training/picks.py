"""A batch's picks sorted by expert, and the steps of an MoE layer on their rows."""

from __future__ import annotations

import torch

from ...gemm.grouped.api import grouped_gemm
from . import ops


class SortedPicks:
    """A row for each of the picks `ids` [T, k], sorted by expert, without waiting for the GPU.

    Picks that name none of the `experts` come last. They cost no product, and add exactly zero.
    """

    def __init__(self, ids: torch.Tensor, experts: int, backend: str | None) -> None:
        flat, self.backend = ids.flatten(), backend
        keys = flat.masked_fill((flat < 0) | (flat >= experts), experts).int()
        self.experts, order = keys.sort(stable=True)  # of each row
        every = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
        self._sizes = torch.searchsorted(self.experts, every).diff()
        rows = torch.arange(order.shape[0], device=ids.device)
        marked = torch.where(self.experts < experts, rows, ~rows)
        self._positions = marked.scatter(0, order, marked).view(ids.shape)
        self._tokens = order // ids.shape[1]

    def spread(self, x: torch.Tensor) -> torch.Tensor:
        """Return each row's token, from `x` [T, H]."""
        return ops.spread(x, self._tokens, self._positions, self.backend)

    def linear(
        self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return each row times its expert's `weight` [E, N, K] transposed, plus `bias` [E, N]."""
        y = grouped_gemm(rows, weight, self._sizes, backend=self.backend)
        if bias is None:
            return y
        # On a CPU, an embedding's gradient is summed in the table's own type.
        table = torch.nn.functional.pad(bias if bias.is_cuda else bias.float(), (0, 0, 0, 1))
        return (y + torch.nn.functional.embedding(self.experts, table)).to(y.dtype)

    def silu_gate(self, gate_up: torch.Tensor) -> torch.Tensor:
        """Return silu(gate) * up, of rows that hold the gates first."""
        return ops.silu_gate(gate_up, self.backend)

    def combine(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return each token's sum of its rows times its `weights` [T, k]."""
        return ops.combine(rows, self._positions, weights, self.backend)

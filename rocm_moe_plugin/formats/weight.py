"""What every prepared weight offers, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TypeVar

import torch

from .spec import PLAIN, WeightFormat

W = TypeVar("W", bound="Weight")


class Weight(ABC):
    """A matrix [N, K], or a stack of them [E, N, K], as the kernels read it.

    Each format is a frozen dataclass whose tensors all have the stack's dimension first.
    """

    data: torch.Tensor
    layout: str = PLAIN

    @property
    @abstractmethod
    def spec(self) -> WeightFormat:
        """The weight's format."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, in which K counts values and not the words that pack them."""
        if not self.spec.is_four_bit:
            return tuple(self.data.shape)
        return (*self.data.shape[:-1], self.data.shape[-1] * 2 * self.data.element_size())

    @abstractmethod
    def dequantize(self) -> torch.Tensor:
        """Return the values in fp32, in the logical shape and order."""

    def flatten(self) -> tuple[list[torch.Tensor], list[int]]:
        """Return the tensors, `data` first, and any other fields as integers, for a custom op."""
        return [self.data], []

    @classmethod
    def unflatten(
        cls: type[W], spec: WeightFormat, tensors: list[torch.Tensor], options: list[int]
    ) -> W:
        """Rebuild a weight from what `flatten` returned."""
        return cls(*tensors)

    def expert(self: W, index: int) -> W:
        """Return one matrix of a stack, as a view."""
        tensors, options = self.flatten()
        return self.unflatten(self.spec, [tensor[index] for tensor in tensors], options)

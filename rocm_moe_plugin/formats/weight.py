"""What every prepared weight offers, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

import torch

from ..tensors import FLOATS, check_tensor, dense
from .spec import LAYOUTS, PLAIN, WeightFormat

W = TypeVar("W", bound="Weight")


class Weight(ABC):
    """A matrix [N, K], or a stack of them [E, N, K], as the kernels read it.

    Each format is a frozen dataclass whose tensors all have the stack's dimension first.
    """

    DATA_DTYPES: ClassVar[tuple[torch.dtype, ...]]
    SCALE_DTYPES: ClassVar[tuple[torch.dtype, ...]] = (torch.float32,)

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

    def check(self, name: str) -> None:
        """Raise unless the fields fit one another, as those of a hand-built weight may not."""
        tensors, _ = self.flatten()
        check_tensor(f"{name}.data", self.data, self.DATA_DTYPES)
        _check_rank(f"{name}.data", self.data, "K")
        spec, (*stack, n, k) = self.spec, self.shape
        if self.layout == PLAIN:
            check_unshuffled(f"{name}.data", self.data)
        elif n % 16 or k % spec.shuffle_step:
            raise ValueError(
                f"{name} is in layout {self.layout!r}, for which 16 must divide N and "
                f"{spec.shuffle_step} must divide K; got shape {self.shape}"
            )
        if spec.is_four_bit and k % (spec.group or 1):
            raise ValueError(f"{name}'s K must be a multiple of {spec.group}; got {k}")
        grid = (*stack, *spec.scale_shape(n, k)[: 2 if spec.group else 1])
        fields = ("scale", self.SCALE_DTYPES, grid), ("global_scale", FLOATS, tuple(stack))
        for index, tensor in enumerate(tensors[1:]):  # torch 2.9 cannot trace an uneven `zip`
            field, dtypes, shape = fields[index]
            check_tensor(f"{name}.{field}", tensor, dtypes, shape=shape, device=self.data.device)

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

    def to(self: W, device: torch.device | str | int) -> W:
        """Return the weight on another device, in the FP8 type of that device if it is FP8."""
        tensors, options = self.flatten()
        return self.unflatten(self.spec, [tensor.to(device) for tensor in tensors], options)

    def state_dict(self) -> dict[str, Any]:
        """Return the fields by name, for `torch.save`. The class takes them back as keywords."""
        return dict(vars(self))


def check_layout(layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")


def check_matrices(name: str, values: torch.Tensor, columns: str) -> None:
    """Raise unless `values` is a matrix or a stack of them, in the checkpoint's plain layout."""
    _check_rank(name, values, columns)
    check_unshuffled(name, values)


def _check_rank(name: str, values: torch.Tensor, columns: str) -> None:
    if values.dim() not in (2, 3) or 0 in values.shape:
        raise ValueError(
            f"{name} must have shape (N, {columns}) or (E, N, {columns}), none of them 0; "
            f"got {tuple(values.shape)}"
        )


def check_unshuffled(name: str, values: torch.Tensor) -> None:
    """Raise if aiter has marked the tensor as being in its own layout."""
    if getattr(values, "is_shuffled", False):
        raise ValueError(f"{name}.is_shuffled is True; pass the checkpoint's plain weight")


def column_major(scale: torch.Tensor) -> torch.Tensor:
    """Return scales [..., N, groups] that are dense along N.

    A step along K then reads a few cache lines of them, and not one for each row of the tile.
    """
    return dense(scale.detach().mT).mT


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Return the four-bit codes [..., K] of packed values, low nibble first, as uint8."""
    byte = packed.view(torch.uint8)
    return torch.stack([byte & 0xF, byte >> 4], -1).flatten(-2)

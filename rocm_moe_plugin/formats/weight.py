"""What every prepared weight offers, whatever its format."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, TypeVar

import torch

from ..runtime.tensors import FLOATS, HALVES, check_tensor, dense, place
from .draw import Draw
from .layout import unshuffle
from .spec import EXPERTS_LAYOUTS, FORMATS, LAYOUTS, PLAIN, UNQUANTIZED, Part, WeightFormat

W = TypeVar("W", bound="Weight")
Parts = Mapping[Part, torch.Tensor]


class Weight(ABC):
    """A matrix [N, K], or a stack of them [E, N, K], as the kernels read it.

    Each format is a frozen dataclass with a field for each of `spec.parts`. Every part has the
    stack's dimension first.
    """

    DTYPES: ClassVar[Mapping[Part, tuple[torch.dtype, ...]]]

    data: torch.Tensor
    layout: str = PLAIN
    small_scales: bool = False

    @property
    @abstractmethod
    def spec(self) -> WeightFormat:
        """The weight's format."""

    @classmethod
    @abstractmethod
    def from_parts(
        cls: type[W], spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> W:
        """Return a view of tensors that may have the types and shapes that an engine gives them."""

    @classmethod
    @abstractmethod
    def sample(cls: type[W], spec: WeightFormat, draw: Draw) -> W:
        """Return a stack of random weights, for self-checks and timing."""

    @abstractmethod
    def dequantize(self) -> torch.Tensor:
        """Return the values in fp32, in the logical shape and order."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, in which K counts values and not the words that pack them."""
        *rows, words = self.data.shape
        return (*rows, words * (8 * self.data.element_size() // self.spec.bits or 1))

    @property
    def global_scales(self) -> int:
        """How many global scales a matrix has. With two, each is for half of its rows."""
        return 1

    def parts(self) -> dict[Part, torch.Tensor]:
        """Return the tensors by name, without an optional one that is absent."""
        found = {name: getattr(self, name) for name in self.spec.parts}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def identity(self) -> Hashable:
        """Return a key that is equal for views of the same bytes as the same kind of weight."""
        places = [place(getattr(self, name)) for name in self.DTYPES]
        return self.spec.name, self.layout, self.small_scales, *places

    def check(self, name: str) -> None:
        """Raise unless the fields fit one another, as those of a hand-built weight may not."""
        check_tensor(f"{name}.data", self.data, self.DTYPES["data"])
        _check_rank(f"{name}.data", self.data, "K")
        spec, (*stack, n, k) = self.spec, self.shape
        if self.layout == PLAIN:
            check_unshuffled(f"{name}.data", self.data)
        elif n % 16 or k % spec.shuffle_step:
            raise ValueError(
                f"{name} is in layout {self.layout!r}, for which 16 must divide N and "
                f"{spec.shuffle_step} must divide K; got shape {self.shape}"
            )
        if spec.shuffles_scales(self.layout) and (n % 32 or n * k * spec.bits >= 8 << 31):
            raise ValueError(
                f"{name} is {spec} in layout {self.layout!r}, for which 32 must divide N and a "
                f"matrix must be under 2 GiB; got shape {self.shape}"
            )
        if k % spec.size_step:
            raise ValueError(f"{name}'s K must be a multiple of {spec.size_step}; got {k}")
        for part in spec.parts[1:]:
            tensor, shape = getattr(self, part), (*stack, *spec.part_shape(part, n, k, self.layout))
            if part == "global_scale" and self.global_scales == 2:
                shape = (*stack, 2)
            if tensor is not None or part == "scale":
                dtypes, where = self.DTYPES[part], self.data.device
                check_tensor(f"{name}.{part}", tensor, dtypes, shape=shape, device=where)

    def input_dtypes(self) -> tuple[torch.dtype, ...]:
        """Return the types of the activations that the weight multiplies."""
        if self.spec.quantizes_inputs:
            return FLOATS
        return HALVES if self.spec.is_packed else (self.data.dtype,)

    def flatten(self) -> tuple[list[torch.Tensor], list[int]]:
        """Return the parts, and the other fields as integers, for a custom op."""
        options = [EXPERTS_LAYOUTS.index(self.layout), int(self.small_scales)]
        return [*self.parts().values()], options

    def expert(self: W, index: int) -> W:
        """Return one matrix of a stack, as a view."""
        return self._with(lambda tensor: tensor[index])

    def to(self: W, device: torch.device | str | int) -> W:
        """Return the weight on another device, in the FP8 type of that device if it is FP8."""
        return self._with(lambda tensor: tensor.to(device))

    def _with(self: W, change: Callable[[torch.Tensor], torch.Tensor]) -> W:
        parts = {name: change(tensor) for name, tensor in self.parts().items()}
        return self.from_parts(self.spec, parts, self.layout, self.small_scales)

    def state_dict(self) -> dict[str, Any]:
        """Return the fields by name, for `torch.save`. The class takes them back as keywords."""
        return dict(vars(self))


@dataclass(frozen=True, eq=False)
class UnquantizedWeight(Weight):
    """A bf16 or fp16 weight. An engine's is "bpreshuffle" where aiter may read it too."""

    data: torch.Tensor
    layout: str = PLAIN
    spec = UNQUANTIZED
    DTYPES: ClassVar = {"data": HALVES}

    def __post_init__(self) -> None:
        check_layout(self.layout)

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> UnquantizedWeight:
        return cls(parts["data"], layout)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> UnquantizedWeight:
        dtype = getattr(torch, draw.dtype)
        digits, bias = (7, 127) if dtype == torch.bfloat16 else (10, 15)
        exponent = (bias + max(draw.exponent - 1, 1 - bias)) << digits
        keep = -0x8000 | (1 << digits) - 1  # the sign and the mantissa
        return cls(draw.values(draw.k, keep, exponent, torch.int16).view(dtype), draw.layout)

    def dequantize(self) -> torch.Tensor:
        return (self.data if self.layout == PLAIN else unshuffle(self.data)).float()


def as_weight(name: str, weight: torch.Tensor | Weight, *, is_w13: bool = False) -> Weight:
    """Return an argument as a checked weight: a 16-bit tensor, or one that is prepared."""
    if isinstance(weight, torch.Tensor) and weight.dtype in HALVES:
        weight = UnquantizedWeight(weight)
    if not isinstance(weight, Weight):
        raise TypeError(
            f"{name} must come from prepare_weight or another prepare_*_weight function, or be a "
            f"bfloat16 or float16 tensor; got {getattr(weight, 'dtype', type(weight).__name__)}"
        )
    weight.check(name)
    if weight.global_scales == 2 and not (is_w13 and weight.shape[-2] % 2 == 0):
        raise ValueError(f"{name} has no gate and up rows, and so takes one global scale; got 2")
    return weight


@functools.cache
def holder(spec: WeightFormat) -> type[Weight]:
    """Return the class that holds a format's tensors."""
    module, name = spec.holder.split(".")
    return getattr(import_module(f".{module}", __package__), name)


def view_weight(
    spec: WeightFormat, parts: Parts, layout: str = PLAIN, *, small_scales: bool = False
) -> Weight:
    """Return tensors as a weight of this format. None is copied."""
    return holder(spec).from_parts(spec, parts, layout, small_scales)


def unflatten(name: str, tensors: list[torch.Tensor], options: list[int]) -> Weight:
    """Rebuild a weight inside a custom op, from its format's name and `Weight.flatten()`."""
    parts = dict(zip(FORMATS[name].parts, tensors, strict=False))
    layout = EXPERTS_LAYOUTS[options[0]]
    return view_weight(FORMATS[name], parts, layout, small_scales=bool(options[1]))


def viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor's bytes as another type, or the tensor itself if it has that type."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def check_layout(layout: object, known: tuple[str, ...] = LAYOUTS) -> None:
    if layout not in known:
        raise ValueError(f"layout must be one of {', '.join(known)}; got {layout!r}")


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

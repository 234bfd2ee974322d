"""Weight formats and expert activations, as plain values. Needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Final, Literal, get_args

Part = Literal["data", "scale", "zero", "global_scale"]
ActivationKind = Literal["silu", "swigluoai", "situ", "gelu", "gelu_tanh", "relu2"]

BLOCK: Final = 128  # FP8 activations have one scale for this many values
PLAIN: Final = "plain"
BPRESHUFFLE: Final = "bpreshuffle"
LAYOUTS: Final = (PLAIN, BPRESHUFFLE)
GATE_UP_PANELS: Final = "gate_up_panels"  # bpreshuffle, with 16 gate and 16 up rows in turn
MX_LAYOUTS: Final = (*LAYOUTS, GATE_UP_PANELS)  # see `mx_layout`
FLYDSL: Final = "flydsl"  # see `flydsl_layout`
EXPERTS_LAYOUTS: Final = (*MX_LAYOUTS, FLYDSL)


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """All that the rest of the package knows of how an [N, K] weight is stored and multiplied."""

    name: str  # in JSON, tuning files and custom ops
    title: str  # in messages
    holder: str  # the `Weight` class in this package that holds, decodes and samples its tensors
    parts: tuple[Part, ...] = ("data", "scale")  # its tensors. The last may be optional
    bits: int
    inputs: Literal["16-bit", "fp8"]  # what activations are multiplied in
    loop: str  # the K loop in `kernels.product`
    group: int | None = None  # values to a scale along K; None: a scale spans the row, if any
    scale_rows: int = 1  # rows that share a scale
    scale_bytes: int = 4
    layouts: tuple[str, ...] = (PLAIN,)

    @property
    def quantizes_inputs(self) -> bool:
        """Whether activations are quantised to the weight's FP8 type, with a scale for each 128."""
        return self.inputs == "fp8"

    @property
    def is_packed(self) -> bool:
        """Whether several values share a byte, so that the kernel decodes them."""
        return self.bits < 8

    @property
    def size_step(self) -> int:
        """What must divide K. Only square scale blocks may be cut short by a weight's edge."""
        return self.group if self.group and self.scale_rows == 1 else 1

    @property
    def shuffle_step(self) -> int:
        """What must divide K in a shuffled layout: aiter's 32, a scale block, or four groups."""
        return BLOCK if self.size_step > 1 else self.group or 32

    def shuffles_scales(self, layout: str) -> bool:
        """Return whether this layout is one of the format's, and reorders its scales too."""
        return layout != PLAIN and layout in self.layouts and self.size_step > 1

    def scale_shape(self, n: int, k: int) -> tuple[int, int]:
        """Return the shape of the scales of an [n, k] weight."""
        return math.ceil(n / self.scale_rows), math.ceil(k / (self.group or k))

    def part_shape(self, part: Part, n: int, k: int, layout: str = PLAIN) -> tuple[int, ...]:
        """Return the shape of a part, other than the values, of an [n, k] weight."""
        rows, groups = self.scale_shape(n, k)
        if self.shuffles_scales(layout) and layout in MX_LAYOUTS:
            groups += -groups % 8
        if part == "zero":  # two rows to a byte, in whole 32-bit words
            return math.ceil(n / 8) * 4, groups
        return () if part == "global_scale" else (rows, groups) if self.group else (rows,)

    def __str__(self) -> str:
        return self.title


UNQUANTIZED = WeightFormat(
    name="16-bit",
    title="16-bit",
    holder="weight.UnquantizedWeight",
    parts=("data",),
    bits=16,
    inputs="16-bit",
    loop="dense",
    scale_bytes=0,
    layouts=LAYOUTS,
)
# By the side of a scale block. Checkpoints have 128. Where tensor parallelism cuts those blocks,
# an engine repeats their scales onto a finer grid.
BLOCK_FP8_BY_SIZE = {
    size: WeightFormat(
        name="fp8_block" if size == BLOCK else f"fp8_block{size}",
        title="block FP8" if size == BLOCK else f"block FP8 ({size}x{size})",
        holder="block_fp8.BlockScaleWeight",
        bits=8,
        inputs="fp8",
        loop="block" if size == BLOCK else "row",
        group=size,
        scale_rows=size,
        layouts=LAYOUTS,
    )
    for size in (BLOCK, 64, 32)
}
BLOCK_FP8 = BLOCK_FP8_BY_SIZE[BLOCK]
CHANNEL_FP8 = WeightFormat(
    name="fp8_channel",
    title="per-channel FP8",
    holder="channel_fp8.ChannelScaleWeight",
    bits=8,
    inputs="fp8",
    loop="row",
    layouts=LAYOUTS,
)
TENSOR_FP8 = replace(
    CHANNEL_FP8, name="fp8_tensor", title="per-tensor FP8", holder="channel_fp8.TensorScaleWeight"
)
MXFP8 = WeightFormat(
    name="mxfp8",
    title="MXFP8",
    holder="mxfp8.Mxfp8Weight",
    bits=8,
    inputs="fp8",
    loop="mxfp8",
    group=32,
    scale_bytes=1,
    layouts=MX_LAYOUTS,
)
MXFP4, NVFP4 = (
    WeightFormat(
        name=name,
        title=name.upper(),
        holder="fp4.Fp4Weight",
        parts=("data", "scale", "global_scale"),
        bits=4,
        inputs="16-bit",
        loop=name,
        group=group,
        scale_bytes=1,
        layouts=layouts,
    )
    for name, group, layouts in (("mxfp4", 32, MX_LAYOUTS), ("nvfp4", 16, (PLAIN,)))
)
INT4_BY_GROUP = {
    group: WeightFormat(
        name=f"int4_g{group}",
        title=f"INT4 (groups of {group})",
        holder="int4.Int4Weight",
        bits=4,
        inputs="16-bit",
        loop="int4",
        group=group,
        scale_bytes=2,
        layouts=(PLAIN, FLYDSL) if group == 32 else (PLAIN,),
    )
    for group in (32, 64, 128)
}
ASYMMETRIC_INT4_BY_GROUP = {
    group: replace(
        spec,
        name=f"{spec.name}_zero",
        title=f"INT4 (groups of {group}, zero points)",
        parts=("data", "scale", "zero"),
        layouts=(PLAIN,),
    )
    for group, spec in INT4_BY_GROUP.items()
}
FORMATS = {
    spec.name: spec
    for spec in (
        UNQUANTIZED,
        *BLOCK_FP8_BY_SIZE.values(),
        CHANNEL_FP8,
        TENSOR_FP8,
        MXFP8,
        MXFP4,
        NVFP4,
        *INT4_BY_GROUP.values(),
        *ASYMMETRIC_INT4_BY_GROUP.values(),
    )
}


@dataclass(frozen=True)
class Activation:
    """What an expert computes between its two GEMMs, from gate g and up projection u.

    With a `limit` c, g is first capped at c and u clamped to [-c, c]. Then, by `kind`:

        "silu"       g * sigmoid(g) * u
        "swigluoai"  g * sigmoid(alpha * g) * (u + 1)
        "situ"       beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta),
                     with plain u as the last factor if `linear_beta` is None
        "gelu"       g * Phi(g) * u, with Phi the normal distribution function
        "gelu_tanh"  the same, with Phi by the tanh formula
        "relu2"      max(u, 0) ** 2. There is no gate, so w13 has only the up projection's rows

    `interleaved` means that the rows of w13, and its bias, alternate gate, up.
    """

    kind: ActivationKind = "silu"
    limit: float | None = None
    alpha: float = 1.702
    beta: float | None = None
    linear_beta: float | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        kinds = get_args(ActivationKind)
        if self.kind not in kinds:
            raise ValueError(f"kind must be one of {', '.join(kinds)}; got {self.kind!r}")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"interleaved must be a bool; got {self.interleaved!r}")
        for name in "limit", "alpha", "beta", "linear_beta":
            value = getattr(self, name)
            if value is None and name != "alpha":
                continue
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number; got {value!r}")
            if not 0 < float(value) < math.inf:
                raise ValueError(f"{name} must be positive and finite; got {value!r}")
            if name in ("beta", "linear_beta") and self.kind != "situ":
                raise ValueError(f"{name}={value!r} applies to kind='situ', not {self.kind!r}")
            object.__setattr__(self, name, float(value))  # 7 and 7.0 compile to one kernel
        if self.kind == "situ" and self.beta is None:
            raise ValueError("kind='situ' needs beta; got beta=None")
        if self.interleaved and self.projections == 1:
            raise ValueError(f"interleaved=True needs a gate, which kind={self.kind!r} lacks")

    @property
    def projections(self) -> int:
        """How many projections w13 holds: the gate and the up projection, or only the latter."""
        return 1 if self.kind == "relu2" else 2

    def __str__(self) -> str:
        details = {
            f"clamped at {self.limit}": self.limit is not None,
            f"alpha {self.alpha}": self.kind == "swigluoai",
            f"beta {self.beta}": self.beta is not None,
            f"linear beta {self.linear_beta}": self.linear_beta is not None,
            "interleaved": self.interleaved,
        }
        named = ", ".join(text for text, applies in details.items() if applies)
        return f"{self.kind} ({named})" if named else self.kind


SILU = Activation()


def int4(group: int | None, *, zero_points: bool) -> WeightFormat | None:
    """Return the INT4 format with groups of this size, if there is one."""
    return (ASYMMETRIC_INT4_BY_GROUP if zero_points else INT4_BY_GROUP).get(group or 0)


def with_whole_groups(spec: WeightFormat, *sizes: int) -> WeightFormat:
    """Return INT4 with its groups halved until they divide `sizes`, as GPTQ's loaders do it."""
    return int4(math.gcd(spec.size_step, *sizes), zero_points="zero" in spec.parts) or spec


def gemm_layouts(layout: str) -> tuple[str, str]:
    """Return the layouts of w13 and of w2 in experts that have this one. Only w13 has a gate."""
    return layout, BPRESHUFFLE if layout == GATE_UP_PANELS else layout


def blocks(size: int) -> int:
    """Return how many scale blocks cover `size` values."""
    return (size + BLOCK - 1) // BLOCK

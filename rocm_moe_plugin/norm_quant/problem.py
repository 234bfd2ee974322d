"""A norm but for its tensors, and which backends can run it. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass

from ..formats.spec import BLOCK
from ..planning.selection import Backend, Backends, Host

MAX_HIDDEN = 16384  # a program holds a whole row in registers


@dataclass(frozen=True, kw_only=True)
class NormQuantProblem:
    hidden: int
    n: int  # outputs of the linear. A race times the two together
    fp8: str
    dtype: str = "bfloat16"
    has_residual: bool = True  # a model's first layer has none, so both forms are then checked
    max_tokens: int = 8192

    def __str__(self) -> str:
        return f"{self.hidden}{' with a residual' if self.has_residual else ''}"


def shape_refusal(hidden: int, dtype: str) -> str | None:
    """Return why no backend takes rows of this width and type, or None."""
    if dtype not in ("bfloat16", "float16"):
        return f"its input is {dtype}, not 16-bit"
    return f"a width of {hidden} is not a multiple of {BLOCK}" if hidden % BLOCK else None


def _triton_refusal(problem: NormQuantProblem, layout: str, host: Host) -> str | None:
    if problem.hidden > MAX_HIDDEN:
        return f"takes rows of up to {MAX_HIDDEN} values, not {problem.hidden}"
    return host.triton_refusal()


BACKENDS: Backends[NormQuantProblem] = Backends(
    __package__, "norm_quant", [Backend("triton", _triton_refusal)]
)

"""The backends of `norm_quant`, and their guards. Needs no torch."""

from __future__ import annotations

from ..formats.spec import BLOCK
from ..selection import Backend, Backends, Host
from .problem import NormQuantProblem

MAX_HIDDEN = 16384  # a program holds a whole row in registers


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

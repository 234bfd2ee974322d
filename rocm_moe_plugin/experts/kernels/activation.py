"""The activation between an expert's two GEMMs, as `formats.spec.Activation` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl


class ActivationConstants(NamedTuple):
    """The fields of `Activation`, and its `projections`. Kernels take it as the constexpr `ACT`."""

    KIND: str
    LIMIT: float | None
    ALPHA: float
    BETA: float | None
    LINEAR_BETA: float | None
    INTERLEAVED: bool
    PROJECTIONS: int


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Return CAP * tanh(x / CAP). Near zero, where 2 sigmoid(2t) - 1 cancels, by its series."""
    t = x * (1 / CAP)
    square = t * t
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 0.01, series, CAP * (2 * tl.sigmoid(2 * t) - 1))


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    ACT: tl.constexpr,
) -> tl.tensor:
    """Return the activation in fp32. "relu2" reads only up."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if ACT.LIMIT is not None:  # by comparisons, which keep a NaN
        gate = tl.where(gate > ACT.LIMIT, ACT.LIMIT, gate)
        up = tl.where(up > ACT.LIMIT, ACT.LIMIT, tl.where(up < -ACT.LIMIT, -ACT.LIMIT, up))
    if ACT.KIND == "silu":
        return gate * tl.sigmoid(gate) * up
    elif ACT.KIND == "swigluoai":
        return gate * tl.sigmoid(ACT.ALPHA * gate) * (up + 1)
    elif ACT.KIND == "gelu":
        return gate * (0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)) * up
    elif ACT.KIND == "gelu_tanh":  # (1 + tanh(t)) / 2 is sigmoid(2t)
        return gate * tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)) * up
    elif ACT.KIND == "relu2":
        return tl.where(up < 0, 0.0, up * up)
    else:
        if ACT.LINEAR_BETA is not None:
            up = _soft_cap(up, ACT.LINEAR_BETA)
        return _soft_cap(gate, ACT.BETA) * tl.sigmoid(gate) * up

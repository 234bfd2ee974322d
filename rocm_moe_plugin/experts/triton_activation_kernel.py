"""The activation between an expert's two GEMMs, as `formats.spec.Activation` defines it."""

import triton
import triton.language as tl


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
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LINEAR_BETA: tl.constexpr,
) -> tl.tensor:
    """Return the activation in fp32. It is zero where gate and up are."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT is not None:  # by comparisons, which keep a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if KIND == "silu":
        return gate * tl.sigmoid(gate) * up
    elif KIND == "swigluoai":
        return gate * tl.sigmoid(ALPHA * gate) * (up + 1)
    else:
        if LINEAR_BETA is not None:
            up = _soft_cap(up, LINEAR_BETA)
        return _soft_cap(gate, BETA) * tl.sigmoid(gate) * up

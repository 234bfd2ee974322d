"""The residual add and RMSNorm before a block, in the launch of its gate.

Each program normalises a whole token for itself, which for a few tokens is cheaper than a launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..kernels.fp8 import narrow, quantize_rows
from ..kernels.jit import jit_kernel

GATE_ROWS = tl.constexpr(2)  # for each program


class GateRows(NamedTuple):
    """The gate, and where its logits go: for each token [EXPERTS], and then the shared gate's."""

    ptr: tl.tensor
    bias_ptr: tl.tensor  # or None
    shared_ptr: tl.tensor  # one more row, or None
    logits_ptr: tl.tensor
    stride: tl.tensor
    logits_stride: tl.tensor


@triton.jit
def _logit(normed: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.sum(normed.to(tl.float32) * row.to(tl.float32))


@jit_kernel()
def norm_gate_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    total_ptr: tl.tensor,
    q_ptr: tl.tensor,  # None: nothing is quantised here
    q_scale_ptr: tl.tensor,
    gate: GateRows,
    epsilon: tl.tensor,
    OFFSET: tl.constexpr,  # on the weight
    EXPERTS: tl.constexpr,  # 0: only the norm
    K: tl.constexpr,
    ROWS: tl.constexpr,  # the token is a [ROWS, 128] tile, with one scale for each row
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A token's last program stores the norm's results, and the others its logits."""
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * GATE_ROWS
    group = tl.arange(0, ROWS)
    # Eight values a lane for every type, or the tile would change layout through LDS.
    k = tl.max_contiguous(group[:, None] * 128 + tl.arange(0, 128)[None, :], [1, 8])
    inside, rows = k < K, ()  # type: tl.tensor, tuple
    for i in tl.static_range(GATE_ROWS if EXPERTS else 0):  # these come from memory, so ask first
        length = tl.where(first + i < EXPERTS, K, 0)
        rows += (tl.load(gate.ptr + (first + i).to(tl.int64) * gate.stride + k, k < length, 0.0),)

    total = tl.load(x_ptr + token * K + k, inside, 0.0).to(tl.float32)
    total += tl.load(residual_ptr + token * K + k, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + k, inside, 0.0).to(tl.float32)
    if OFFSET != 0:
        weight += OFFSET
    normed = narrow(total * tl.rsqrt(tl.sum(total * total) / K + epsilon) * weight, DTYPE)

    if first < EXPERTS:
        for i in tl.static_range(len(rows)):
            logit, live = _logit(normed, rows[i]), first + i < EXPERTS
            if gate.bias_ptr is not None:
                logit += tl.load(gate.bias_ptr + first + i, live).to(tl.float32)
            tl.store(gate.logits_ptr + token * gate.logits_stride + first + i, logit, live)
    else:
        tl.store(total_ptr + token * K + k, narrow(total, DTYPE), inside)
        tl.store(normed_ptr + token * K + k, normed, inside)
        if gate.shared_ptr is not None:
            logit = _logit(normed, tl.load(gate.shared_ptr + k, inside, 0.0))
            tl.store(gate.logits_ptr + token * gate.logits_stride + EXPERTS, logit)
        if q_ptr is not None:
            q, scale = quantize_rows(normed, FP8, NATIVE)
            tl.store(q_ptr + token * K + k, q, inside)
            tl.store(q_scale_ptr + token * (K // 128) + group, scale, group < K // 128)

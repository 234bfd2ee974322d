"""The gate GEMM, in fp32, and x quantised for FP8 experts in the same launch.

K is split so that a few tokens still occupy the GPU. The parts are stored side by side and the
router adds them in order, so there are no atomics and every rank gets the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..kernels.fp8 import dot_16_bit, narrow
from ..kernels.jit import jit_kernel
from ..kernels.quantize import quantize_tile


@triton.jit
def _exact_dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Add x @ w.T with exact products, whatever their types, on the 16-bit matrix unit.

    An fp32 value is the sum of three bf16 values, and an fp16 value of two.
    """
    if x.dtype == w.dtype and x.dtype != tl.float32:
        return dot_16_bit(x, w.T, acc)
    else:
        X_TERMS: tl.constexpr = (x.dtype.fp_mantissa_width + 8) // 8
        W_TERMS: tl.constexpr = (w.dtype.fp_mantissa_width + 8) // 8
        w_left = w.to(tl.float32)
        for _w in tl.static_range(W_TERMS):
            w_term, x_left = narrow(w_left, tl.bfloat16), x.to(tl.float32)
            w_left -= w_term.to(tl.float32)
            for _x in tl.static_range(X_TERMS):
                x_term = x if X_TERMS == 1 else narrow(x_left, tl.bfloat16)
                x_left -= x_term.to(tl.float32)
                acc = dot_16_bit(x_term, w_term.T, acc)
        return acc


class GateTile(NamedTuple):
    SPLITS: int
    BLOCK_M: int  # 1: the vector unit multiplies
    BLOCK_N: int
    BLOCK_K: int
    STAGES: int


@triton.jit
def _logits_tile(
    program: tl.tensor,
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,  # [N, K]
    bias_ptr: tl.tensor,  # or None
    logits_ptr: tl.tensor,  # [tokens, SPLITS, N]
    num_tokens: tl.tensor,
    gate_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Store one split's part of a tile of x @ gate.T. The first part has the bias."""
    TILES_N: tl.constexpr = (N + T.BLOCK_N - 1) // T.BLOCK_N
    STEPS: tl.constexpr = (K + T.BLOCK_K - 1) // T.BLOCK_K
    split, m0 = program // TILES_N % T.SPLITS, program // (TILES_N * T.SPLITS) * T.BLOCK_M
    row, n = tl.arange(0, T.BLOCK_M), program % TILES_N * T.BLOCK_N + tl.arange(0, T.BLOCK_N)
    k = tl.arange(0, T.BLOCK_K)[None, :]
    # Past an edge a tile reads the last row again, which is cheaper than a mask.
    x_ptrs = x_ptr + m0.to(tl.int64) * X_STRIDE
    x_ptrs += tl.minimum(row, num_tokens - m0 - 1)[:, None] * X_STRIDE + k
    w_ptrs = gate_ptr + tl.minimum(n, N - 1)[:, None].to(tl.int64) * gate_stride + k
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + n, n < tl.where(split == 0, N, 0), 0.0)

    acc = tl.zeros((T.BLOCK_M, T.BLOCK_N), tl.float32)
    first, last = split * STEPS // T.SPLITS, (split + 1) * STEPS // T.SPLITS
    for step in tl.range(first, last, num_stages=T.STAGES):
        inside = k < (K - step * T.BLOCK_K if K % T.BLOCK_K else T.BLOCK_K)
        w = tl.load(w_ptrs + step * T.BLOCK_K, inside, 0.0)
        x = tl.load(x_ptrs + step * T.BLOCK_K, inside, 0.0)
        if T.BLOCK_M == 1:
            acc += tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[None, :]
        else:
            acc = _exact_dot(x, w, acc)
    if bias_ptr is not None:
        acc += bias.to(tl.float32)[None, :]

    logits_ptr += m0.to(tl.int64) * LOGITS_STRIDE + split * N
    live = (row < num_tokens - m0)[:, None] & (n < N)[None, :]
    tl.store(logits_ptr + (row[:, None] * LOGITS_STRIDE + n[None, :]), acc, live)


@jit_kernel(do_not_specialize=["num_tokens"])
def gate_logits_kernel(
    x_ptr: tl.tensor,
    gate_input_ptr: tl.tensor,  # of x's shape, and mostly x itself
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    shared_gate_ptr: tl.tensor,  # one more row, or None
    logits_ptr: tl.tensor,  # for each token [SPLITS, EXPERTS], and then the shared gate's [SPLITS]
    q_ptr: tl.tensor,  # None: nothing is quantised here
    q_scale_ptr: tl.tensor,
    num_tokens: tl.tensor,
    gate_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    K: tl.constexpr,  # the gate's columns. An engine may have padded x past them
    LOGITS_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    QUANTIZE_ROWS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    program, each_column = tl.program_id(0), tl.cdiv(num_tokens, T.BLOCK_M) * T.SPLITS
    routed = each_column * ((EXPERTS + T.BLOCK_N - 1) // T.BLOCK_N)
    products = routed if shared_gate_ptr is None else routed + each_column
    if program < routed:
        _logits_tile(
            program, gate_input_ptr, gate_ptr, bias_ptr, logits_ptr, num_tokens, gate_stride,
            EXPERTS, K, HIDDEN, LOGITS_STRIDE, T,
        )  # fmt: skip
    elif shared_gate_ptr is not None and program < products:
        _logits_tile(
            program - routed, x_ptr, shared_gate_ptr, None, logits_ptr + T.SPLITS * EXPERTS,
            num_tokens, 0, 1, K, HIDDEN, LOGITS_STRIDE, T,
        )  # fmt: skip
    elif q_ptr is not None:
        quantize_tile(
            program - products, x_ptr, q_ptr, q_scale_ptr, num_tokens, HIDDEN,
            HIDDEN, (HIDDEN + 127) // 128, 1, FP8, NATIVE, False, QUANTIZE_ROWS,
        )  # fmt: skip

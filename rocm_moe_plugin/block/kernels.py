"""The gate GEMM, in fp32, and x quantised for FP8 experts in the same launch.

K is split so that a few tokens still occupy the GPU. The parts are stored side by side and the
router adds them in order, so there are no atomics and every rank gets the same bits.
"""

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


@jit_kernel(do_not_specialize=["num_tokens"])
def gate_logits_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    logits_ptr: tl.tensor,  # [tokens, SPLITS, EXPERTS]
    q_ptr: tl.tensor,  # None: nothing is quantised here
    q_scale_ptr: tl.tensor,
    num_tokens: tl.tensor,
    gate_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # 1: the vector unit multiplies
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    QUANTIZE_ROWS: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (EXPERTS + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (HIDDEN + BLOCK_K - 1) // BLOCK_K
    program, products = tl.program_id(0), tl.cdiv(num_tokens, BLOCK_M) * TILES_N * SPLITS
    if program < products:
        split, m0 = program // TILES_N % SPLITS, program // (TILES_N * SPLITS) * BLOCK_M
        row, expert = tl.arange(0, BLOCK_M), program % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)
        k = tl.arange(0, BLOCK_K)[None, :]
        # Past an edge a tile reads the last row again, which is cheaper than a mask.
        x_ptrs = x_ptr + m0.to(tl.int64) * HIDDEN
        x_ptrs += tl.minimum(row, num_tokens - m0 - 1)[:, None] * HIDDEN + k
        w_ptrs = gate_ptr + tl.minimum(expert, EXPERTS - 1)[:, None].to(tl.int64) * gate_stride + k

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        first, last = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
        for step in tl.range(first, last, num_stages=STAGES):
            inside = k < (HIDDEN - step * BLOCK_K if HIDDEN % BLOCK_K else BLOCK_K)
            w = tl.load(w_ptrs + step * BLOCK_K, inside, 0.0)
            x = tl.load(x_ptrs + step * BLOCK_K, inside, 0.0)
            if BLOCK_M == 1:
                acc += tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[None, :]
            else:
                acc = _exact_dot(x, w, acc)

        logits_ptr += (m0.to(tl.int64) * SPLITS + split) * EXPERTS
        live = (row < num_tokens - m0)[:, None] & (expert < EXPERTS)[None, :]
        tl.store(logits_ptr + (row[:, None] * (SPLITS * EXPERTS) + expert[None, :]), acc, live)
    elif q_ptr is not None:
        quantize_tile(
            program - products, x_ptr, q_ptr, q_scale_ptr, num_tokens, HIDDEN,
            HIDDEN, (HIDDEN + 127) // 128, 1, FP8, NATIVE, False, QUANTIZE_ROWS,
        )  # fmt: skip

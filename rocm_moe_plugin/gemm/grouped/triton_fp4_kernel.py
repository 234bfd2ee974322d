"""The grouped GEMM on 4-bit weights as checkpoints store them, with 16-bit activations.

It is bound by how few instructions turn a weight into bf16, which holds every e2m1 value times
every scale exactly. So weights are decoded two at a time in the halves of a 32-bit word. That
takes them out of order along K, which a product allows if x, the small side, follows suit.
"""

import triton
import triton.language as tl

from ...triton_jit import jit_kernel
from ..triton_fp8 import dot_16_bit, narrow
from ..triton_tile_kernel import release_lds
from .triton_groups_kernel import find_tile, store_tile

HEADROOM = tl.constexpr(8)  # the largest e4m3 scale, 448, times 2^(126 - 8) is finite


@triton.jit
def _bf16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _operand(bits: tl.tensor, BF16_MULTIPLY: tl.constexpr) -> tl.tensor:
    """The bf16 in the low half of an int32, in the type that it is multiplied in."""
    return _bf16(bits) if BF16_MULTIPLY else (bits << 16).to(tl.float32, bitcast=True)


@triton.jit
def _decode(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """Values PAIR and PAIR + 4 of a word's eight, times 2^-126.

    One multiplication lays two copies of each nibble: one has its sign on bf16's sign, the other
    its exponent and mantissa astride the end of bf16's exponent. The mask keeps just those.
    """
    SHIFT: tl.constexpr = 4 * (PAIR % 2)
    nibbles = (word >> 8 * (PAIR // 2)) & (0x000F000F << SHIFT)
    return nibbles * (0x1040 >> SHIFT) & -0x7E3F7E40  # 0x81C081C0


@triton.jit
def _times(tile: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    return tile * tl.full(tile.shape, 2.0**EXPONENT, tile.dtype)


@triton.jit
def _weights(
    word: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    SMALL_SCALES: tl.constexpr,
    BF16_MULTIPLY: tl.constexpr,
) -> tl.tensor:
    """From [n, words] of weights and each word's scale byte: [n, words, 2, 2, 2] of bf16, indexed
    (pair // 2, pair % 2, half). NVFP4's come out 2^HEADROOM too small."""
    even = tl.join(_decode(word, 0), _decode(word, 2))
    pairs = tl.join(even, tl.join(_decode(word, 1), _decode(word, 3)))
    values = _operand(tl.join(pairs, pairs >> 16), BF16_MULTIPLY)

    # Where a scale has room for the 2^126 that the values lack, one product does for both.
    if FORMAT == "nvfp4":  # e4m3 is lined up with bf16 in the same way, and lacks 2^120
        bits = scale.to(tl.int8, bitcast=True).to(tl.int32) << 4 & 0x87F0
        factor = _times(_times(_operand(bits, BF16_MULTIPLY), 120), 126 - HEADROOM)
    elif SMALL_SCALES:
        factor = _operand((scale.to(tl.int32) + 126) << 7, BF16_MULTIPLY)
    else:
        values = _times(values, 126)
        bits = tl.maximum(scale.to(tl.int32) << 7, 0x40)  # 2^-127 is subnormal
        factor = _operand(bits, BF16_MULTIPLY)
    for _ in tl.static_range(3):  # a broadcast would send the weights through shared memory
        factor = tl.join(factor, factor)
    values = values * factor + 0.0  # a bare product has ptxas swap each pair's halves, twice
    return values if BF16_MULTIPLY else _bf16(values.to(tl.int32, bitcast=True) >> 16)


@jit_kernel(do_not_specialize=["M"])
def grouped_gemm_fp4_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,  # int32: eight weights a word
    scale_ptr: tl.tensor,  # uint8 [G, K / block, N]
    global_scale_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    turns: tl.tensor,
    x_stride: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    SMALL_SCALES: tl.constexpr,  # no MXFP4 scale is over 2
    BF16_MULTIPLY: tl.constexpr,  # the GPU has the instruction
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    PER_SCALE: tl.constexpr = 16 if FORMAT == "nvfp4" else 32
    WORDS: tl.constexpr = BLOCK_K // 8
    SCALES: tl.constexpr = BLOCK_K // 16  # MXFP4's are read twice: too few are not prefetched
    row, k = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)[None, :]
    word, block = tl.arange(0, WORDS)[None, :], tl.arange(0, SCALES)[None, :] * 16 // PER_SCALE
    for turn in range(turns):
        group, m0, n0, rows = find_tile(sizes_ptr, G, M, N, turn, BLOCK_M, BLOCK_N, BLOCK_G)
        if rows > 0:
            columns = (N - n0).to(tl.int32)
            n = tl.arange(0, BLOCK_N)[:, None]
            column = tl.minimum(n, columns - 1)
            x_ptrs = x_ptr + m0 * x_stride + (row * x_stride + k)
            w_ptrs = w_ptr + (group * N + n0) * (K // 8) + (column * (K // 8) + word)
            scale_ptrs = scale_ptr + (group * (K // PER_SCALE) * N + n0) + (block * N + n)

            acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for k0 in tl.range(0, tl.where(group < G, K, 0), BLOCK_K, num_stages=STAGES):
                left = K - k0 if K % BLOCK_K else BLOCK_K
                x = tl.load(x_ptrs, (row < rows) & (k < left), 0.0)
                words = tl.load(w_ptrs, word < left // 8, 0)
                scale = tl.load(scale_ptrs, (n < columns) & (block < left // PER_SCALE), 0)
                scale = tl.broadcast_to(scale[:, :, None], BLOCK_N, SCALES, WORDS // SCALES)
                scale = scale.reshape(BLOCK_N, WORDS)
                w = _weights(words, scale, FORMAT, SMALL_SCALES, BF16_MULTIPLY)

                # K's new order gives each lane of the matrix unit four consecutive words.
                w = w.reshape(BLOCK_N, WORDS // 16, 4, 4, 4, 2).permute(0, 1, 3, 4, 2, 5)
                x = x.reshape(BLOCK_M, WORDS // 16, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4)
                w, x = w.reshape(BLOCK_N, BLOCK_K), x.reshape(BLOCK_M, BLOCK_K)
                if x.dtype == tl.float16:  # it is the sum of two bf16 values, exactly
                    high = narrow(x.to(tl.float32), tl.bfloat16)
                    x = narrow(x.to(tl.float32) - high.to(tl.float32), tl.bfloat16)
                    acc = dot_16_bit(w, high.T, acc)
                acc = dot_16_bit(w, x.T, acc)
                x_ptrs += BLOCK_K
                w_ptrs += WORDS
                scale_ptrs += BLOCK_K // PER_SCALE * N
            if FORMAT == "nvfp4":
                acc = _times(acc, HEADROOM)
            acc *= tl.load(global_scale_ptr + group, mask=group < G, other=0.0)
            store_tile(acc.T, y_ptr + m0 * N + n0, N, rows, columns)
            release_lds()

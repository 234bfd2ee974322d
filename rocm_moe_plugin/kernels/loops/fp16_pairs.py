"""Decoding four-bit weights with RDNA's packed 16-bit instructions, two to an instruction.

Each result is int32 [n, words, 2, 2], in which [..., a, b] has a word's values 2a + b and
2a + b + 4 as a pair of fp16. The instructions are inline assembly, since LLVM packs 16-bit
arithmetic in some builds and not in others.
"""

import triton
import triton.language as tl


@triton.jit
def _packed(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=v,v,v", [a, b], tl.int32, is_pure=True, pack=1)


@triton.jit
def _int4_pair(word: tl.tensor, zero: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """A code is read as the low bits of 1024 or, where it lies four bits higher, of 64."""
    SHIFT: tl.constexpr = 4 * (PAIR % 2)
    BASE: tl.constexpr = 0x54005400 if SHIFT else 0x64006400
    codes = word >> 8 * (PAIR // 2) & 0x000F000F << SHIFT | BASE
    SUBTRACT: tl.constexpr = "v_pk_add_f16 $0, $1, $2 op_sel_hi:[1,0] neg_lo:[0,1] neg_hi:[0,1]"
    pair = _packed(SUBTRACT, codes, zero << SHIFT | BASE)
    if scale is not None:
        bits = scale.to(tl.uint16, bitcast=True).to(tl.int32)
        pair = _packed("v_pk_mul_f16 $0, $1, $2 op_sel_hi:[1,0]", pair, bits)
    return pair


@triton.jit
def int4_pairs(word: tl.tensor, zero: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return code - zero, which is exact, times an fp16 `scale` if there is one."""
    if zero is None:
        zero = tl.full(word.shape, 8, tl.int32)
    even = tl.join(_int4_pair(word, zero, scale, 0), _int4_pair(word, zero, scale, 2))
    odd = tl.join(_int4_pair(word, zero, scale, 1), _int4_pair(word, zero, scale, 3))
    return tl.join(even, odd)


@triton.jit
def _fp4_pair(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """From the top of each half, a signed shift leaves the sign and places the magnitude."""
    SHIFT: tl.constexpr = "v_pk_ashrrev_i16 $0, $1, $2 op_sel_hi:[0,1]"
    bits = _packed(SHIFT, tl.full(word.shape, 3, tl.int32), word << 12 - 4 * PAIR)
    return bits & -0x71FF7200  # 0x8E008E00


@triton.jit
def fp4_pairs(word: tl.tensor) -> tl.tensor:
    """Return the e2m1 values, 2^14 too small."""
    even = tl.join(_fp4_pair(word, 0), _fp4_pair(word, 2))
    return tl.join(even, tl.join(_fp4_pair(word, 1), _fp4_pair(word, 3)))

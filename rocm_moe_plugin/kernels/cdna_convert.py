"""gfx942's and gfx950's instructions that convert two FP8 or FP4 values of a word at once.

`tl.dot_scaled` spreads a scale's 32 values over four lanes, and so sends a lane's 16-byte load
through LDS. Inline assembly would hide the instructions from the compiler's hazard checks beside
MFMAs. So a kernel links them as LLVM's intrinsics, from `cdna_convert.ll`.

Each result is [n, words, 2, 2, 2], in which [..., a, b, c] is a word's value 2a + b + 4c.
"""

from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from .operands import Tile


def link_options(tile: Tile) -> dict[str, Any]:
    """Return the options of `triton.jit` that a kernel with this tile needs for its decoding."""
    library = Path(__file__).with_suffix(".ll")  # Triton links it for functions that have its name
    is_needed = tile.DECODE in ("fp8", "fp4")
    return {"extern_libs": ((library.stem, str(library)),)} if is_needed else {}


@tl.core.extern
def _call(name: Any, *arguments: Any, _semantic: Any = None) -> Any:
    """Call a function of `cdna_convert.ll` on each element, and return its pair's bits."""
    pair = tl.int32 if name.value.endswith("bf16") else tl.int64
    tensors = [_semantic.to_tensor(argument) for argument in arguments]
    symbols = {tuple(t.dtype for t in tensors): (f"cdna_convert_{name.value}", pair)}
    return tl.core.extern_elementwise("", "", tensors, symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def _floats(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs, pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _fp8_pairs(
    word: tl.tensor, slope: tl.tensor, offset: tl.tensor, ROUNDS: tl.constexpr
) -> tl.tensor:
    low = _call("fp8_to_fp32", word, 0, slope, offset, int(ROUNDS))
    return tl.join(low, _call("fp8_to_fp32", word, 1, slope, offset, int(ROUNDS)))


@triton.jit
def fp8_to_fp32(
    even: tl.tensor, odd: tl.tensor, slope: tl.tensor, offset: tl.tensor, ROUNDS: tl.constexpr
) -> tl.tensor:
    """Return value * slope + offset, from words of the even and the odd values in the GPU's FP8.

    `ROUNDS` rounds them to bf16's precision, to nearest even.
    """
    pairs = tl.join(_fp8_pairs(even, slope, offset, ROUNDS), _fp8_pairs(odd, slope, offset, ROUNDS))
    return _floats(pairs).permute(0, 1, 4, 3, 2)


@triton.jit
def _fp4_pair(word: tl.tensor, factor: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    if factor is None:
        return _call("fp4_to_fp32", word, BYTE)
    else:
        return _call("fp4_to_bf16", word, factor, BYTE)


@triton.jit
def _fp4_pairs(word: tl.tensor, factor: tl.tensor) -> tl.tensor:
    low = tl.join(_fp4_pair(word, factor, 0), _fp4_pair(word, factor, 1))
    return tl.join(low, tl.join(_fp4_pair(word, factor, 2), _fp4_pair(word, factor, 3)))


@triton.jit
def fp4_to_fp32(word: tl.tensor) -> tl.tensor:
    """Return a word's e2m1 values."""
    return _floats(_fp4_pairs(word, None)).permute(0, 1, 2, 4, 3)


@triton.jit
def mxfp4_to_bf16(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return a word's e2m1 values times its e8m0 scale."""
    pairs = _fp4_pairs(word, (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True))
    values = tl.join(pairs, pairs >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.permute(0, 1, 2, 4, 3)

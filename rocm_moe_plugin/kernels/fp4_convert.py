"""gfx950's `v_cvt_scalef32_pk_bf16_fp4`, with a scale for each lane.

`tl.dot_scaled` spreads a scale's 32 values over four lanes, and so sends a lane's 16-byte load
through LDS. Inline assembly would hide the instruction from the compiler's hazard checks beside
MFMAs. So a kernel links it as LLVM's intrinsic, from `fp4_convert.ll`.
"""

from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from .operands import Tile


def link_options(tile: Tile) -> dict[str, Any]:
    """Return the options of `triton.jit` that a kernel with this tile needs for `convert_word`."""
    library = Path(__file__).with_suffix(".ll")  # Triton links it for functions that have its name
    return {"extern_libs": ((library.stem, str(library)),)} if tile.DECODE == "convert" else {}


@tl.core.extern
def _convert_byte(word: Any, scale: Any, byte: Any, _semantic: Any = None) -> Any:
    symbols = {(tl.int32, tl.float32, tl.int32): ("fp4_convert_byte", tl.int32)}
    arguments = [word, scale, byte]
    return tl.core.extern_elementwise("", "", arguments, symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def convert_word(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return bf16 [..., 2, 2, 2]: each word's eight values in order, times its e8m0 scale."""
    factor = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    even = tl.join(_convert_byte(word, factor, 0), _convert_byte(word, factor, 2))
    odd = tl.join(_convert_byte(word, factor, 1), _convert_byte(word, factor, 3))
    pairs = tl.join(even, odd)
    return tl.join(pairs, pairs >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)

"""The matrix unit. Products are summed in float64 and rounded once, which hardware does not do.

Of an MFMA's n x n operand, lane l holds row l % n, and the (l // n)-th run of values along K.
Of the result it holds column l % n, and runs of four rows, dealt in turn to each n lanes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..assembly import Instruction, Operand, unknown
from ..faults import UnequalHalves
from ..wave import LANES, Wave
from .formats import FP8, from_bf16, from_e8m0, from_fp4
from .operands import Decoder, Reader, Step, reader

_F8F6F4 = {0: "fp8", 4: "fp4"}  # by cbsz for A, and by blgp for B


def _lane_values(operand: Operand, kind: str, arch: str) -> Reader:
    """Return a reader of the [lanes, values] that an operand's registers hold."""
    decoders: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "f32": lambda data: data.view(np.float32),
        "f16": lambda data: data.view(np.float16),
        "bf16": lambda data: from_bf16(data.view(np.uint16)),
        "fp8": lambda data: FP8[arch][data],
        "fp4": from_fp4,
    }
    if not operand.is_vector:
        raise unknown("a matrix that is not in vector registers")
    return lambda wave: decoders[kind](wave.lane_bytes(operand))


def _operand(operand: Operand, kind: str, n: int, arch: str) -> Reader:
    """Return a reader of an MFMA's [n, K] matrix."""
    held = _lane_values(operand, kind, arch)
    pieces = -(-operand.count // 4)  # each 16 bytes cover K on their own

    def read(wave: Wave) -> np.ndarray:
        values = held(wave).reshape(LANES // n, n, pieces, -1)
        return values.transpose(1, 2, 0, 3).reshape(n, -1).astype(np.float64)

    return read


def _scaled(matrix: Reader, scales: Operand, byte: int, n: int) -> Reader:
    """Each lane has the e8m0 scale of 32 values of its row."""
    exponents = reader(scales, "u32", (8 * byte, 8))
    return lambda wave: matrix(wave) * from_e8m0(exponents(wave)).reshape(-1, n).T.repeat(32, 1)


def _mfma(n: int, kind: str, instruction: Instruction) -> Step:
    target, a, b, c, *scales = instruction.operands
    kinds = [kind, kind]
    if kind == "f8f6f4":
        kinds = [_F8F6F4.get(instruction.number(name), "") for name in ("cbsz", "blgp")]
        if not all(kinds):
            raise unknown("e5m2 or FP6")
    left, right = (_operand(x, k, n, instruction.arch) for x, k in zip((a, b), kinds, strict=True))
    if scales:
        low, high = instruction.numbers("op_sel"), instruction.numbers("op_sel_hi")
        left = _scaled(left, scales[0], low[0] + 2 * high[0], n)
        right = _scaled(right, scales[1], low[1] + 2 * high[1], n)
    start = None if c.count else reader(c, "f32")

    def step(wave: Wave) -> None:
        product = (left(wave) @ right(wave).T).reshape(-1, LANES // n, 4, n)
        total = product.transpose(0, 2, 1, 3).reshape(-1, LANES)
        total += start(wave) if start else wave.vgprs[c.first : c.first + c.count].view(np.float32)
        wave.vgprs[target.first : target.first + target.count].view(np.float32)[:] = total

    return step


def _wmma_operand(operand: Operand, kind: str, arch: str) -> Reader:
    """Return a reader of a WMMA's 16 x 16 matrix, of which lanes l and l + 16 hold row l.

    On gfx12 each has half of the row. On gfx11 each must have all of it.
    """
    held = _lane_values(operand, kind, arch)
    if arch.startswith("gfx12"):
        return lambda wave: np.hstack(held(wave)[:32].reshape(2, 16, 8)).astype(np.float64)

    def read(wave: Wave) -> np.ndarray:
        words = wave.vgprs[operand.first : operand.first + operand.count]
        if (words[:, :16] != words[:, 16:32]).any():
            raise UnequalHalves(f"lanes 16 to 31 of {operand.text} do not repeat lanes 0 to 15")
        return held(wave)[:16].astype(np.float64)

    return read


def _wmma(kind: str, instruction: Instruction) -> Step:
    """Lanes l and l + 16 get column l: its halves on gfx12, its even and odd rows on gfx11."""
    (target, a, b, c), arch = instruction.operands, instruction.arch
    left, right = (_wmma_operand(operand, kind, arch) for operand in (a, b))
    rows = np.arange(16).reshape(2, 8).T if arch.startswith("gfx12") else np.arange(16)
    start = None if c.count else reader(c, "f32")

    def step(wave: Wave) -> None:
        total, floats = (left(wave) @ right(wave).T)[rows].reshape(8, 32), wave.vgprs.view("f4")
        total += start(wave)[:32] if start else floats[c.first : c.first + 8, :32]
        floats[target.first : target.first + 8, :32] = total

    return step


_DEPTHS = {
    "f32": [4],
    "f16": [16, 32],
    "bf16": [16, 32],
    "fp8_fp8": [32],
    "f8f6f4": [128],
}  # n = 16
DECODERS: dict[str, Decoder] = {
    f"v_mfma_{scale}f32_{n}x{n}x{depth * 16 // n}_{name}": partial(_mfma, n, name.split("_")[0])
    for name, depths in _DEPTHS.items()
    for scale in (["", "scale_"] if name == "f8f6f4" else [""])
    for depth in depths
    for n in (16, 32)
}
DECODERS |= {
    f"v_wmma_f32_16x16x16_{name}": partial(_wmma, name.split("_")[0])
    for name in ("f16", "bf16", "fp8_fp8")
}

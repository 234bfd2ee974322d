"""The instruction set. A decoder turns an instruction into a `Step`, a function of a wave.

To add an opcode, add a line to the table of its kind; most are in `vector.py` and `scalar.py`.
"""

from ..assembly import Instruction, unknown
from ..wave import Wave
from . import (
    control,
    convert,
    cross_lane,
    local_memory,
    matrix,
    scalar,
    scalar_float,
    scratch,
    vector,
    vector_memory,
)
from .operands import Decoder, Step

__all__ = ["Step", "decode"]

_ARITHMETIC = convert, cross_lane, matrix, scalar, scalar_float, vector
_KINDS = *_ARITHMETIC, control, local_memory, scratch, vector_memory
DECODERS: dict[str, Decoder] = {
    opcode: decoder for kind in _KINDS for opcode, decoder in kind.DECODERS.items()
}


def decode(instruction: Instruction) -> Step:
    if instruction.pair:
        return _dual(*instruction.pair)
    if instruction.opcode not in DECODERS:
        raise unknown("the opcode")
    step = DECODERS[instruction.opcode](instruction)
    if instruction.modifiers:
        raise unknown(f"the modifier {next(iter(instruction.modifiers))}")
    return step


def _dual(first: Instruction, second: Instruction) -> Step:
    """Return the step of a VOPD pair, both of which read their sources before either writes."""
    target, run_first, run_second = first.operands[0].first, decode(first), decode(second)

    def step(wave: Wave) -> None:
        old = wave.vgprs[target].copy()
        run_first(wave)
        new, wave.vgprs[target] = wave.vgprs[target].copy(), old
        run_second(wave)
        wave.vgprs[target] = new

    return step

"""The instruction set. A decoder turns an instruction into a `Step`, a function of a wave.

To add an opcode, add a line to the table of its kind; most are in `vector.py` and `scalar.py`.
"""

from ..assembly import Instruction, unknown
from . import control, convert, cross_lane, local_memory, matrix, scalar, vector, vector_memory
from .operands import Decoder, Step

__all__ = ["Step", "decode"]

_KINDS = control, convert, cross_lane, local_memory, matrix, scalar, vector, vector_memory
DECODERS: dict[str, Decoder] = {
    opcode: decoder for kind in _KINDS for opcode, decoder in kind.DECODERS.items()
}


def decode(instruction: Instruction) -> Step:
    if instruction.opcode not in DECODERS:
        raise unknown("the opcode")
    step = DECODERS[instruction.opcode](instruction)
    if instruction.modifiers:
        raise unknown(f"the modifier {next(iter(instruction.modifiers))}")
    return step

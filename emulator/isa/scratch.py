"""Spills: stores to each lane's private memory at a fixed offset, and loads from it."""

from __future__ import annotations

import numpy as np

from ..assembly import Instruction, unknown
from ..wave import LANES, POISON, Operation, Wave
from .control import ignore_cache_policy
from .operands import Decoder, Step

_UNWRITTEN = np.full(LANES, POISON, np.uint32)


def _first_word(instruction: Instruction) -> int:
    ignore_cache_policy(instruction)
    if not instruction.is_rdna or sum(each.text == "off" for each in instruction.operands) != 2:
        raise unknown("this form of scratch address")
    return instruction.number("offset") // 4


def _store(instruction: Instruction) -> Step:
    first, source = _first_word(instruction), instruction.operands[1]

    def step(wave: Wave) -> None:
        for word in range(source.count):
            values = wave.vgprs[source.first + word]
            kept = wave.scratch.get(first + word, _UNWRITTEN)
            wave.scratch[first + word] = np.where(wave.active, values, kept)
        wave.issue("store", Operation())

    return step


def _load(instruction: Instruction) -> Step:
    target, first = instruction.take_load_destination(), _first_word(instruction)
    words = range(first, first + target.count)

    def step(wave: Wave) -> None:
        wave.issue("vector", Operation(target.registers))
        for register, word in enumerate(words, target.first):
            wave.set_vector(register, wave.scratch.get(word, _UNWRITTEN))

    return step


DECODERS: dict[str, Decoder] = {
    f"scratch_{name}_b{bits}": decoder
    for name, decoder in (("store", _store), ("load", _load))
    for bits in (32, 64, 96, 128)
}

"""Turning a function of 64-lane arrays into an instruction, in each of the vector encodings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..assembly import Instruction, Operand, unknown
from ..wave import Wave
from .cross_lane import dpp
from .operands import (
    DWORD,
    SDWA_FIELDS,
    TYPES,
    Decoder,
    Reader,
    Step,
    Writer,
    bits_reader,
    half,
    reader,
    writer,
)

Function = Callable[..., Any]


def lanewise(signature: str, function: Function, *, op_sel: bool = False) -> Decoder:
    """`signature` is as "u32 mask <- u32 u32". An input marked "=" is the destination's old value.

    With `op_sel`, 16-bit operands may be either half of a register, and the destination's other
    half is kept. Without it, that half is cleared. RDNA always keeps it.
    """
    outputs, inputs = (side.split() for side in signature.split("<-"))

    def decode(instruction: Instruction) -> Step:
        targets, sources = (
            instruction.operands[: len(outputs)],
            instruction.operands[len(outputs) :],
        )
        sources += [targets[0] for kind in inputs if kind.startswith("=")]
        kinds, modifiers = [kind.lstrip("=") for kind in inputs], instruction.modifiers
        if len(sources) != len(kinds):
            raise unknown(f"a form with {len(sources)} sources")
        fields = [SDWA_FIELDS[modifiers.pop(f"src{i}_sel", "DWORD")] for i in range(len(kinds))]
        field = SDWA_FIELDS[modifiers.pop("dst_sel", "DWORD")]
        unused = modifiers.pop("dst_unused", "UNUSED_PAD")
        if op_sel or instruction.is_rdna:
            halves = instruction.numbers("op_sel")
            fields = [half(halves[i]) if "16" in kind else DWORD for i, kind in enumerate(kinds)]
            if "16" in outputs[0]:
                field, unused = half(halves[len(kinds)]), "UNUSED_PRESERVE"

        readers = list(map(reader, sources, kinds, fields))
        writers = [writer(targets[0], outputs[0], field, unused)]
        writers += map(writer, targets[1:], outputs[1:])
        if instruction.encoding == "dpp":
            shuffled, written = dpp(instruction, bits_reader(sources[0], kinds[0]))
            readers[0] = reader(sources[0], kinds[0], bits=shuffled)
            writers[0] = _only_where(written, writers[0], reader(targets[0], outputs[0], field))
        clamps = instruction.flag("clamp")
        return _step(_clamped(function, outputs[0]) if clamps else function, readers, writers)

    return decode


def _step(function: Function, readers: list[Reader], writers: list[Writer]) -> Step:
    if len(writers) == 1:
        return lambda wave: writers[0](wave, function(*[read(wave) for read in readers]))

    def step(wave: Wave) -> None:
        results = function(*[read(wave) for read in readers])
        for write, result in zip(writers, results, strict=True):
            write(wave, result)

    return step


def _only_where(written: Reader, write: Writer, old: Reader) -> Writer:
    return lambda wave, values: write(wave, np.where(written(wave), values, old(wave)))


def _clamped(function: Function, kind: str) -> Function:
    """Floats clamp to [0, 1], and integers saturate."""
    if TYPES[kind].is_float:
        return lambda *inputs: np.fmin(np.fmax(function(*inputs), 0), 1)
    limits = np.iinfo(f"{kind[0]}{TYPES[kind].bits // 8}")
    return lambda *inputs: function(*(x.astype(np.int64) for x in inputs)).clip(
        limits.min, limits.max
    )


def packed(kind: str, function: Function) -> Decoder:
    """An operation on both halves of a register, or for fp32 on both registers of a pair."""

    def decode(instruction: Instruction) -> Step:
        target, *sources = instruction.operands
        low = _halves(sources, kind, instruction.numbers("op_sel"), instruction.numbers("neg_lo"))
        selects = instruction.numbers("op_sel_hi", default=1)
        high = _halves(sources, kind, selects, instruction.numbers("neg_hi"))
        apply = _clamped(function, kind) if instruction.flag("clamp") else function
        to_bits, is_pair = TYPES[kind].to_bits, TYPES[kind].bits == 32

        def step(wave: Wave) -> None:
            a, b = (to_bits(apply(*[read(wave) for read in side])) for side in (low, high))
            wave.set_vector(target.first, np.array([a, b]) if is_pair else a | b << 16)

        return step

    return decode


def _halves(
    sources: list[Operand], kind: str, selects: list[int], negations: list[int]
) -> list[Reader]:
    return [
        half_reader(replace(source, negated=bool(negated)), kind, select)
        for source, select, negated in zip(sources, selects, negations, strict=False)
    ]


def half_reader(source: Operand, kind: str, select: int) -> Reader:
    if TYPES[kind].bits == 16:
        return reader(source, kind, half(select))
    if source.count:
        return reader(replace(source, first=source.first + select, count=1), kind)
    if select and source.text != "0":
        raise unknown("the high half of a constant")
    return reader(source, kind)

"""Branches, waits, barriers and fences."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..assembly import VCC, Instruction, unknown
from ..faults import UnfencedStore
from ..wave import Wave
from .operands import Decoder, Step

_CONDITIONS: dict[str, Callable[[Wave], bool]] = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.scalar(VCC, 2) == 0,
    "s_cbranch_vccnz": lambda wave: wave.scalar(VCC, 2) != 0,
    "s_cbranch_execz": lambda wave: wave.exec == 0,
    "s_cbranch_execnz": lambda wave: wave.exec != 0,
}


def _branch(taken: Callable[[Wave], bool], instruction: Instruction) -> Step:
    target = instruction.labels[instruction.operands[0].text]

    def step(wave: Wave) -> None:
        if taken(wave):
            wave.pc = target

    return step


def _waitcnt(instruction: Instruction) -> Step:
    vmcnt, lgkmcnt = instruction.number("vmcnt", 63), instruction.number("lgkmcnt", 15)
    instruction.number("expcnt")  # nothing here exports

    def step(wave: Wave) -> None:
        wave.wait("vector", vmcnt)
        wave.wait("lds", lgkmcnt)
        if lgkmcnt == 0:  # scalar loads return in any order
            wave.wait("scalar", 0)

    return step


def _barrier(wave: Wave) -> None:
    wave.state = "at barrier"


def _end(wave: Wave) -> None:
    wave.wait("vector", 0)
    wave.state = "ended"


def _release(wave: Wave) -> None:
    """Write the L2 back. Caches are not modelled, but a store that is not there yet is missed."""
    for other in wave.group.waves:
        if other is not wave and any(operation.is_store for operation in other.in_flight()):
            raise UnfencedStore(f"wave {other.index} has not waited for its stores")


def _set_mode(instruction: Instruction) -> Step:
    register, value = (operand.text for operand in instruction.operands)
    if register == "hwreg(HW_REG_MODE, 2, 2)" and int(value, 0) == 0:
        return lambda wave: None  # fp16 and fp64 round to nearest even, as they always do here
    if register != "hwreg(HW_REG_MODE, 23, 1)":
        raise unknown(register)
    return lambda wave: setattr(wave, "saturates", bool(int(value, 0)))


def _always(step: Step, instruction: Instruction) -> Step:
    ignore_cache_policy(instruction)
    return step


def ignore_cache_policy(instruction: Instruction) -> None:
    for name in "sc0", "sc1", "nt":
        instruction.flag(name)


_NO_EFFECT = "s_nop", "s_setprio", "s_sleep", "buffer_inv"
DECODERS: dict[str, Decoder] = {
    **{opcode: partial(_branch, taken) for opcode, taken in _CONDITIONS.items()},
    **{opcode: partial(_always, lambda wave: None) for opcode in _NO_EFFECT},
    "s_waitcnt": _waitcnt,
    "s_barrier": partial(_always, _barrier),
    "s_endpgm": partial(_always, _end),
    "buffer_wbl2": partial(_always, _release),
    "s_setreg_imm32_b32": _set_mode,
}

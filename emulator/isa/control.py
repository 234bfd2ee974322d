"""Branches, waits, barriers and fences."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from ..assembly import VCC, Instruction, unknown
from ..faults import Fault, UnfencedStore
from ..wave import Operation, Queue, Wave
from .operands import Decoder, Step

_CONDITIONS: dict[str, Callable[[Wave], bool]] = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.scalar(VCC, wave.group.lanes // 32) == 0,
    "s_cbranch_vccnz": lambda wave: wave.scalar(VCC, wave.group.lanes // 32) != 0,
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
    vmcnt = instruction.number("vmcnt", 63)
    lgkmcnt = instruction.number("lgkmcnt", 63 if instruction.is_rdna else 15)
    instruction.number("expcnt")  # nothing here exports

    def step(wave: Wave) -> None:
        wave.wait("vector", vmcnt)
        wave.wait("lds", lgkmcnt)
        if lgkmcnt == 0:  # scalar loads return in any order
            wave.wait("scalar", 0)

    return step


def _wait_for(queues: list[Queue], instruction: Instruction) -> Step:
    """Return an RDNA wait whose operand has a byte for each queue, the first in the highest."""
    counts = int(instruction.operands[-1].text, 0).to_bytes(len(queues), "big")

    def step(wave: Wave) -> None:
        for queue, leaving in zip(queues, counts, strict=True):
            if queue != "scalar" or leaving == 0:
                wave.wait(queue, leaving)

    return step


def _barrier(wave: Wave) -> None:
    wave.state = "at barrier"


def _split_barrier(signals: bool, instruction: Instruction) -> Step:
    """Return a half of gfx12's barrier. Waves meet at the signal, and use LDS after the wait."""
    if instruction.operands[0].text != "-1":
        raise unknown("a barrier other than the workgroup's")

    def step(wave: Wave) -> None:
        if wave.has_signalled == signals:
            raise Fault("a barrier's signals and waits do not alternate")
        wave.has_signalled = signals
        if signals:
            _barrier(wave)

    return step


def _end(wave: Wave) -> None:
    wave.wait("vector", 0)
    wave.state = "ended"


def _release(wave: Wave) -> None:
    """Write the L2 back. Caches are not modelled, but a store that is not there yet is missed."""
    refuse_stores_in_flight(other for other in wave.group.waves if other is not wave)


def refuse_stores_in_flight(waves: Iterable[Wave]) -> None:
    for wave in waves:
        if any(operation.is_store for operation in wave.in_flight()):
            raise UnfencedStore(f"wave {wave.index} has not waited for its stores")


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
_RDNA_WAITS: dict[str, list[Queue]] = {
    "s_waitcnt_vscnt": ["store"],
    "s_wait_loadcnt": ["vector"],
    "s_wait_storecnt": ["store"],
    "s_wait_dscnt": ["lds"],
    "s_wait_kmcnt": ["scalar"],
    "s_wait_loadcnt_dscnt": ["vector", "lds"],
    "s_wait_storecnt_dscnt": ["store", "lds"],
}
DECODERS: dict[str, Decoder] = {
    **{opcode: partial(_branch, taken) for opcode, taken in _CONDITIONS.items()},
    **{opcode: partial(_always, lambda wave: None) for opcode in _NO_EFFECT},
    **{opcode: partial(_wait_for, queues) for opcode, queues in _RDNA_WAITS.items()},
    "s_waitcnt": _waitcnt,
    "s_barrier_signal": partial(_split_barrier, True),
    "s_barrier_wait": partial(_split_barrier, False),
    "global_inv": partial(_always, lambda wave: wave.issue("vector", Operation())),  # as a load
    "s_barrier": partial(_always, _barrier),
    "s_endpgm": partial(_always, _end),
    "buffer_wbl2": partial(_always, _release),
    "s_setreg_imm32_b32": _set_mode,
}

"""Run a kernel: pass its arguments, start each workgroup's waves, and step them to the end."""

from __future__ import annotations

import functools
import itertools
import operator
import random
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import isa
from .assembly import FIRST_TTMP, FIRST_VGPR, parse
from .faults import Fault, UnknownInstruction
from .lds import Lds
from .memory import GlobalMemory
from .wave import LANE, Wave, Workgroup

MAX_STEPS = 5_000_000  # of one wave between two barriers; past that it is taken to be stuck


@dataclass(frozen=True)
class Buffer:
    """A pointer argument: its name, and the bytes that the kernel may access through it."""

    name: str
    data: np.ndarray


class Kernel:
    """A decoded kernel. Every instruction must be implemented, whether or not it will run."""

    def __init__(self, text: str, arch: str) -> None:
        self._assembly, self._arch = parse(text, arch), arch
        self._lanes = 32 if self._assembly.descriptor.get("wavefront_size32") else 64
        self._code: list[tuple[isa.Step, int]] = []  # with the registers that must have arrived
        unknown: dict[str, str] = {}
        for instruction in self._assembly.instructions:
            try:
                step = isa.decode(instruction)
            except UnknownInstruction as error:
                unknown.setdefault(instruction.opcode, f"{instruction.text}: {error}")
            else:
                used = (operand.registers for operand in instruction.operands)
                self._code.append((step, functools.reduce(operator.or_, used, 0)))
        if unknown:
            raise UnknownInstruction("\n".join([f"in {self._assembly.name}:", *unknown.values()]))

    def launch(
        self,
        grid: Sequence[int],
        arguments: Sequence[Buffer | float],
        *,
        waves: int,
        lds: int,
        seed: int = 0,
    ) -> None:
        """Run the workgroups one at a time, in an order shuffled by `seed`."""
        grid, memory = (*grid, 1, 1)[:3], GlobalMemory()
        kernarg = memory.map("the arguments", self._pack(memory, grid, arguments, waves))
        ids = list(itertools.product(*map(range, grid)))
        random.Random(seed).shuffle(ids)
        with np.errstate(all="ignore"):
            for group_id in ids:
                group = Workgroup(memory, Lds(lds), self._lanes)
                group.waves += (self._start(group, i, group_id, kernarg) for i in range(waves))
                self._run_workgroup(group, group_id)

    def _pack(
        self,
        memory: GlobalMemory,
        grid: Sequence[int],
        arguments: Sequence[Buffer | float],
        waves: int,
    ) -> np.ndarray:
        hidden = {f"hidden_block_count_{axis}": n for axis, n in zip("xyz", grid, strict=True)}
        hidden |= {"hidden_group_size_x": waves * self._lanes, "hidden_grid_dims": 3}
        hidden |= {"hidden_group_size_y": 1, "hidden_group_size_z": 1}
        segment = bytearray(self._assembly.descriptor["kernarg_size"] + 64)  # loads round up
        given = iter(arguments)  # Triton's scratch pointers follow them, and are null
        for slot in self._assembly.arguments:
            value = hidden.get(slot.kind, 0) if slot.kind.startswith("hidden") else next(given, 0)
            if isinstance(value, Buffer):
                value = memory.map(value.name, value.data)
            if isinstance(value, float):
                packed = struct.pack({4: "<f", 8: "<d"}[slot.size], value)
            else:
                packed = value.to_bytes(slot.size, "little", signed=value < 0)
            segment[slot.offset : slot.offset + slot.size] = packed
        return np.frombuffer(segment, np.uint8)

    def _start(self, group: Workgroup, index: int, group_id: Sequence[int], kernarg: int) -> Wave:
        """A wave as the hardware starts it. It runs the prologue that loads preloaded arguments."""
        wave, descriptor = Wave(group, index), self._assembly.descriptor
        earlier = descriptor["user_sgpr_dispatch_ptr"] + descriptor["user_sgpr_queue_ptr"]
        wave.set_scalar(2 * earlier, 2, kernarg)
        wave.vgprs[FIRST_VGPR] = index * self._lanes + LANE
        if self._arch.startswith("gfx12"):
            x, y, z = group_id
            wave.sgprs[FIRST_TTMP + 7 : FIRST_TTMP + 10] = y | z << 16, index << 25, x
            return wave
        register = descriptor["user_sgpr_count"]
        for axis, value in zip("xyz", group_id, strict=True):
            if descriptor[f"system_sgpr_workgroup_id_{axis}"]:
                wave.set_scalar(register, 1, value)
                register += 1
        return wave

    def _run_workgroup(self, group: Workgroup, group_id: Sequence[int]) -> None:
        while waves := [wave for wave in group.waves if wave.state != "ended"]:
            group.lds.barrier(op.access for w in waves for op in w.in_flight() if op.access)
            for wave in waves:
                try:
                    self._run_to_barrier(wave)
                except Fault as fault:
                    at = self._assembly.instructions[wave.pc - 1]
                    raise type(fault)(
                        f"{fault}: `{at.text}`, line {at.line} of {self._assembly.name} "
                        f"({at.arch}), wave {wave.index} of workgroup {group_id}"
                    ) from None

    def _run_to_barrier(self, wave: Wave) -> None:
        wave.state = "running"
        for _ in range(MAX_STEPS):
            step, registers = self._code[wave.pc]
            wave.pc += 1
            if registers & wave.awaited:
                wave.refuse_awaited(registers)
            step(wave)
            if wave.state != "running":
                return
        raise Fault(f"no barrier or end in {MAX_STEPS} instructions")

"""Find, and mend, AMD assembly in which a wave reaches a barrier with an LDS access in flight.

`s_barrier` does not wait for memory, so the compiler must put a wait before it. Triton 3.8's LLVM
drops that wait from some gfx942 loops, and other waves may then read a tile before it is written.
"""

from __future__ import annotations

import re

_LDS_ACCESS = re.compile(r"ds_(read|write|load|store)")
_LDS_WAIT = re.compile(r"s_waitcnt .*lgkmcnt\(0\)|s_wait_\w*dscnt 0x(0|\w*00)$")
_BARRIER = re.compile(r"s_barrier(_signal)?\b")
_BRANCH = re.compile(r"s_c?branch\w* (\S+)")
_NO_FALL_THROUGH = ("s_branch", "s_endpgm")


def unwaited_barriers(assembly: str) -> list[int]:
    """Line numbers, from 1, of the barriers that some path reaches with an LDS access in flight."""
    lines = [line.partition(";")[0].strip() for line in assembly.split("\n")]
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    frontier = [index for index, line in enumerate(lines) if _LDS_ACCESS.match(line)]
    reached, found = set(), []
    while frontier:
        index = frontier.pop()
        if index in reached or index == len(lines) or _LDS_WAIT.match(line := lines[index]):
            continue
        reached.add(index)
        if _BARRIER.match(line):
            found.append(index + 1)
            continue
        if branch := _BRANCH.match(line):
            frontier.append(labels[branch[1]])
        if not line.startswith(_NO_FALL_THROUGH):
            frontier.append(index + 1)
    return sorted(found)


def add_missing_waits(assembly: str) -> str:
    """Return the assembly with a wait for LDS before each of its `unwaited_barriers`."""
    lines = assembly.split("\n")
    for number in reversed(unwaited_barriers(assembly)):
        is_gfx12 = "s_barrier_signal" in lines[number - 1]
        lines.insert(number - 1, "\ts_wait_dscnt 0x0" if is_gfx12 else "\ts_waitcnt lgkmcnt(0)")
    return "\n".join(lines)

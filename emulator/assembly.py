"""Parse LLVM's AMDGPU assembly text into instructions, labels and the kernel's argument layout."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .faults import UnknownInstruction
from .rdna import is_rdna, respell

# One numbering for all registers: the hardware's for scalars, then VGPRs, then AGPRs.
VCC, M0, EXEC, FIRST_VGPR, FIRST_AGPR, REGISTERS = 106, 124, 126, 128, 384, 640
FIRST_TTMP = 108  # gfx12 starts a wave with its ids in these
_FILES = {"s": 0, "ttmp": FIRST_TTMP, "v": FIRST_VGPR, "a": FIRST_AGPR}
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
}  # fmt: skip
_REGISTER = re.compile(r"([sva]|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+,?")


@dataclass(frozen=True)
class Operand:
    """`count` registers from number `first`; or, if `count` is 0, a constant or label in `text`."""

    text: str
    first: int = 0
    count: int = 0
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False
    half: int | None = None  # of the register, if it is named as in `v1.l` and `v1.h` (true16)

    @property
    def is_vector(self) -> bool:
        return self.first >= FIRST_VGPR

    @property
    def registers(self) -> int:
        """The registers, as a bit set."""
        return ((1 << self.count) - 1) << self.first


@dataclass
class Instruction:
    """One line. A decoder takes the modifiers that it implements; any left over is an error."""

    arch: str
    line: int
    text: str
    opcode: str  # without its encoding suffix
    encoding: str  # "e32", "e64", "sdwa", "dpp" or ""
    operands: list[Operand]
    modifiers: dict[str, str]
    labels: dict[str, int] = field(repr=False)
    pair: tuple[Instruction, ...] = ()  # the two operations of a dual-issue (VOPD) instruction

    @property
    def is_rdna(self) -> bool:
        return is_rdna(self.arch)

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list such as `op_sel:[0,1]`, padded to four entries with `default`."""
        given = [int(digit) for digit in re.findall(r"\d", self.modifiers.pop(name, ""))]
        return given + [default] * (4 - len(given))

    def take_load_destination(self) -> Operand:
        """Remove the first operand, which an earlier load may still be about to write."""
        return self.operands.pop(0)


@dataclass(frozen=True)
class Argument:
    offset: int
    size: int
    kind: str


@dataclass(frozen=True)
class Assembly:
    name: str
    instructions: list[Instruction]
    descriptor: dict[str, int]  # the .amdhsa_ directives, without that prefix
    arguments: list[Argument]


def parse(text: str, arch: str) -> Assembly:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    for number, line in enumerate(text.partition(".amdgpu_metadata")[0].split("\n"), 1):
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(_instruction(arch, number, line, labels))
    layout = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", text)
    return Assembly(
        name=re.findall(r"\.amdhsa_kernel (\w+)", text)[0],
        instructions=instructions,
        descriptor={key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)", text)},
        arguments=[Argument(int(offset), int(size), kind) for offset, size, kind in layout],
    )


def _instruction(arch: str, number: int, text: str, labels: dict[str, int]) -> Instruction:
    if " :: " in text:
        pair = tuple(_instruction(arch, number, part, labels) for part in text.split(" :: "))
        operands = [operand for part in pair for operand in part.operands]
        return Instruction(arch, number, text, "v_dual", "", operands, {}, labels, pair)
    mnemonic, *tokens = _TOKEN.findall(respell(text) if is_rdna(arch) else text)
    opcode, _, encoding = mnemonic.rpartition("_")
    if encoding not in ("e32", "e64", "sdwa", "dpp"):
        opcode, encoding = mnemonic, ""
    if opcode == "s_waitcnt":
        operands, modifiers = [], dict(re.findall(r"(\w+)\((\d+)\)", text))
    else:  # commas part the operands, and spaces the modifiers that follow them
        count = 0 if opcode in ("buffer_inv", "buffer_wbl2") else 1
        count += sum(token.endswith(",") for token in tokens)
        operands = [_operand(token.rstrip(",")) for token in tokens[:count]]
        modifiers = dict(token.partition(":")[::2] for token in tokens[count:])
    return Instruction(arch, number, text, opcode, encoding, operands, modifiers, labels)


def _operand(token: str) -> Operand:
    text, negated = token, token.startswith("neg(") or bool(re.match(r"-[^\d]", token))
    if negated:
        text = text[4:-1] if text.startswith("neg(") else text[1:]
    if absolute := text.startswith("|"):
        text = text[1:-1]
    if sign_extended := text.startswith("sext("):
        text = text[5:-1]
    (first, count), half = _NAMED.get(text, (0, 0)), None
    if register := _REGISTER.fullmatch(text):
        low, high = int(register[2] or register[3]), int(register[2] or register[4])
        first, count = _FILES[register[1]] + low, high - low + 1
        half = "lh".index(register[5]) if register[5] else None
    return Operand(text, first, count, negated, absolute, sign_extended, half)


def register_name(number: int) -> str:
    file = max((name for name in _FILES if _FILES[name] <= number), key=_FILES.__getitem__)
    return f"{file}{number - _FILES[file]}"


def unknown(what: str) -> UnknownInstruction:
    return UnknownInstruction(f"{what} is not implemented")

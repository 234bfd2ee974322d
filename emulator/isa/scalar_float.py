"""The scalar unit's floating-point arithmetic, which gfx1150 and later have.

Each opcode is its vector namesake, computed on one lane.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ..assembly import Instruction
from ..wave import Wave
from .convert import to_integer
from .encodings import Function
from .operands import TYPES, Decoder, Step, reader
from .vector import FLOAT_RELATIONS, UNARY_FLOATS, fma


def _scalar(signature: str, function: Function, instruction: Instruction) -> Step:
    """`signature` is as `lanewise` takes it, with "scc" for the result of a comparison."""
    result, _, *inputs = signature.split()
    target, sources = instruction.operands[0], instruction.operands[result != "scc" :]
    sources += [target for kind in inputs if kind.startswith("=")]
    readers = [reader(each, kind.lstrip("=")) for each, kind in zip(sources, inputs, strict=True)]

    def step(wave: Wave) -> None:
        value = function(*[read(wave)[:1] for read in readers])
        if result == "scc":
            wave.scc = bool(value[0])
        else:
            wave.set_scalar(target.first, 1, int(TYPES[result].to_bits(value)[0]))

    return step


_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.fmin, "max": np.fmax}


def _of_type(f: str) -> dict[str, tuple[str, Function]]:
    """Return the opcodes that exist for both fp16 and fp32. Transcendental ones start with v_s."""
    unary = {f"s_{name}_{f}": (f"{f} <- {f}", each) for name, each in UNARY_FLOATS.items()}
    return {
        **unary,
        **{f"v_{opcode}": operation for opcode, operation in unary.items()},
        **{f"s_{name}_{f}": (f"{f} <- {f} {f}", each) for name, each in _BINARY.items()},
        **{
            f"s_cmp_{name}_{f}": (f"scc <- {f} {f}", each) for name, each in FLOAT_RELATIONS.items()
        },
        f"s_fmac_{f}": (f"{f} <- {f} {f} ={f}", fma),
    }


_OPERATIONS: dict[str, tuple[str, Function]] = {
    **_of_type("f16"),
    **_of_type("f32"),
    **{f"s_cvt_f32_{kind}": (f"f32 <- {kind}", np.asarray) for kind in ("u32", "i32", "f16")},
    "s_cvt_f16_f32": ("f16 <- f32", np.asarray),
    "s_cvt_u32_f32": ("u32 <- f32", partial(to_integer, np.uint32)),
    "s_cvt_i32_f32": ("i32 <- f32", partial(to_integer, np.int32)),
    "s_fmaak_f32": ("f32 <- f32 f32 f32", fma),
    "s_fmamk_f32": ("f32 <- f32 f32 f32", fma),
}
DECODERS: dict[str, Decoder] = {
    opcode: partial(_scalar, *operation) for opcode, operation in _OPERATIONS.items()
}

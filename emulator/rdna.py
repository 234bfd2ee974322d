"""Respell gfx11 and gfx12 instructions as CDNA's, where the two mean the same.

What RDNA adds or does otherwise keeps its name, and has a decoder of its own under `isa/`.
"""

from __future__ import annotations

import re

_LOADED = {"u8": "ubyte", "i8": "sbyte", "u16": "ushort", "i16": "sshort"}
_STORED = {"b8": "byte", "b16": "short"}
_WORDS = {"b32": "dword"} | {f"b{32 * n}": f"dwordx{n}" for n in (2, 3, 4, 8, 16)}
_WIDTHS = _LOADED | _STORED | _WORDS
_TRANSFER = re.compile(r"^((?:buffer|global|s)_(?:load|store))(_d16(?:_hi)?)?_([uib]\d+)\b")
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\bnull\b": "0",  # it reads as zero, and as a destination it has no registers
        r"^v_dual_cndmask_b32 (.*)": r"v_cndmask_b32 \1, vcc_lo",
        r"^v_dual_": "v_",
        r"^v_cmpx_(\w+) ": r"v_cmp_\1 exec_lo, ",
        r"_e64_dpp ": "_dpp ",
        r"^v_(add|sub|subrev)_nc_": r"v_\1_",
        r"^v_add_co_ci_": "v_addc_co_",
        r"^v_sub(rev)?_co_ci_": r"v_subb\1_co_",
        r"^(v_mad|s_add|s_addk|s_sub)_co_(?!ci)": r"\1_",
        r"^s_add_co_ci_": "s_addc_",
        r"^s_sub_co_ci_": "s_subb_",
        r"^(\w+)_num_f": r"\1_f",
        r"^s_(and|or)_not1_": r"s_\1n2_",
        r"^v_clz_i32_u32": "v_ffbh_u32",
        r"^v_ctz_i32_b32": "v_ffbl_b32",
        r"^s_clz_i32_u": "s_flbit_i32_b",
        r"^s_ctz_i32_": "s_ff1_i32_",
        r"^ds_load": "ds_read",
        r"^ds_store": "ds_write",
        r"^(ds_\w+)_2addr_stride64": r"\g<1>2st64",
        r"^(ds_\w+)_2addr": r"\g<1>2",
        r"_atomic_add_u32": "_atomic_add",
        r"_atomic_or_b32": "_atomic_or",
        r"_atomic_(min|max)_i32": r"_atomic_s\1",
        r" (glc|th:TH_ATOMIC_RETURN)\b": " sc0",  # on an atomic, it asks for the old value
        r" (slc|dlc|th:TH_(LOAD|STORE)_\w+|scope:SCOPE_\w+)\b": "",  # caches are not modelled
        r"HW_REG_WAVE_MODE": "HW_REG_MODE",
        r"^(s_delay_alu|s_wait_alu|s_waitcnt_depctr|s_clause) .*": "s_nop 0",  # nor is time
        r"^s_set_inst_prefetch_distance .*|^s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)": "s_nop 0",
        r"^buffer_gl[01]_inv": "buffer_inv",
    }.items()
]


def is_rdna(arch: str) -> bool:
    return arch.startswith(("gfx11", "gfx12"))


def respell(text: str) -> str:
    """Return one instruction in the spelling that the decoders know."""
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return _TRANSFER.sub(lambda m: f"{m[1]}_{_WIDTHS.get(m[3], m[3])}{m[2] or ''}", text)

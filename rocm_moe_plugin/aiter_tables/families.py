"""One record for each family of tuned table: its files, its key, and how aiter uses its columns.

The facts are from aiter e4048607a5: `jit/core.py`, and the lookup named above each record.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from .columns import (
    ACTIVATION,
    ARCH,
    BIT,
    COUNT,
    DTYPE,
    FLAG,
    GATE_MODE,
    INTEGER,
    KERNEL,
    NAME,
    QUANT_TYPE,
    REAL,
    SIZE,
    TEXT,
    Column,
    Type,
    libraries,
)

GFX_BY_CUS: Mapping[object, str] = {80: "gfx942", 304: "gfx942", 256: "gfx950"}  # for older files
FALLBACK_TAG = "flydsl_fallback"


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    stem: str  # of its main file; the models' files have it somewhere in their names
    variable: str  # if set, it replaces all of those files
    key_columns: Mapping[str, Column]  # all but gfx
    value_columns: Mapping[str, Column]
    kernels: str = "(?!)"  # a pattern found only in this family's kernel names
    # If absent, gfx matches any GPU, or is inferred from cu_num (in blank cells too), or raises.
    gfx: Literal["optional", "inferred", "required"] = "optional"
    loader: Literal["pandas", "csv"] = "pandas"  # `csv` converts nothing, and keeps a BOM
    skips_fallback_rows: bool = False  # no other `_tag` tells two rows apart
    takes_fastest: bool = False  # in one file, a repeated key does no harm
    merge_ignores: tuple[str, ...] = ()  # key columns that aiter drops when given several files
    columns: Mapping[str, Column] = field(init=False)

    def __post_init__(self) -> None:
        columns = {"gfx": ARCH, **self.key_columns, **self.value_columns, "_tag": TEXT}
        object.__setattr__(self, "columns", columns)

    @property
    def key(self) -> tuple[str, ...]:
        """The names of the values in `Row.key`."""
        return ("gfx", *self.key_columns, "_tag")

    @property
    def shape(self) -> tuple[str, ...]:
        """The key columns that describe the problem and not the GPU."""
        return tuple(name for name in self.key_columns if name != "cu_num")

    def owns(self, file_name: str) -> bool:
        return fnmatchcase(file_name, f"*{self.stem}*.csv") and "untuned" not in file_name

    def has_kernel_in(self, text: str) -> bool:
        return bool(re.search(self.kernels, text))

    def files(self, folder: Path) -> list[Path]:
        """Return the files that aiter loads from a folder laid out like `aiter/configs`."""
        models = sorted((folder / "model_configs").glob("*.csv"))
        paths = [folder / f"{self.stem}.csv", *models]
        return [path for path in paths if self.owns(path.name) and path.is_file()]


def _each(column: Column, names: str) -> dict[str, Column]:
    return dict.fromkeys(names.split(), column)


def _only_for(column: Column, *libtypes: str) -> Column:
    return replace(column, when=("libtype", "|".join(libtypes)), optional=True)


def _tiled_kernel(position: int) -> Column:
    """Return a column of kernel names whose tile is at that position between underscores."""
    pattern = rf"[a-z]([a-z0-9]*_){{{position}}}\d+(x\d+){{3}}(_\w*)?"
    return replace(KERNEL, pattern=pattern, wanted="a kernel's name with its tile in it")


_SPLIT = replace(COUNT, default="0", blank_is_default=True)  # aiter calls int() on it
_RAW_SPLIT = replace(_SPLIT, exact=True)
_MNK = _each(SIZE, "cu_num M N K")
_TIMES = _each(REAL, "us tflops bw")
_GEMM = {
    "libtype": NAME,
    "kernelId": INTEGER,
    "splitK": _RAW_SPLIT,
    "kernelName": KERNEL,
    **_TIMES,
    "errRatio": REAL,
}
_MOE_KEY = {
    **_each(SIZE, "cu_num token model_dim inter_dim expert topk"),
    "act_type": ACTIVATION,
    **_each(DTYPE, "dtype q_dtype_a q_dtype_w"),
    "q_type": QUANT_TYPE,
    **_each(BIT, "use_g1u1 doweight_stage1"),
}
_MOE = {
    "block_m": SIZE,
    "ksplit": _RAW_SPLIT,
    "kernelName1": KERNEL,
    "kernelName2": replace(KERNEL, when=("run_1stage", "0?")),
    "run_1stage": replace(COUNT, wanted="0 or 1", default="0", optional=True, truthy=True),
    **_each(replace(_SPLIT, optional=True, when=("run_1stage", "[1-9].*")), "xbf16 flat"),
}
_SETTING = replace(_SPLIT, pattern=r"-?\d*", default="", optional=True)  # blank: aiter's choice

# ops/gemm_op_a8w8.py
GEMM = Family(
    name="gemm",
    stem="a8w8_blockscale_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
    key_columns=_MNK,
    value_columns=_GEMM
    | {"libtype": libraries("ck cktile", old="ck"), "splitK": replace(_SPLIT, optional=True)},
    kernels="a8w8_blockscale_1x128",
)
BPRESHUFFLE = Family(
    name="bpreshuffle",
    stem="a8w8_blockscale_bpreshuffle_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
    key_columns=_MNK,
    value_columns=_GEMM
    | {
        "libtype": libraries("ck cktile asm opus triton flydsl", old="ck"),
        "kernelId": _only_for(COUNT, "opus"),
        "kernelName": _only_for(KERNEL, "", "ck", "cktile", "asm", "flydsl"),
    },
    kernels="blockscale_bpreshuffle_1x128|fp8gemm_bf16_blockscale|flydsl_mxfp8_128",
)
A8W8 = Family(
    name="a8w8",
    stem="a8w8_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8",
    key_columns=_MNK | {"q_dtype_w": DTYPE},
    value_columns=_GEMM | {"kernelName": NAME},
    kernels="a8w8_rowwise",
)
A8W8_BPRESHUFFLE = replace(
    A8W8,
    name="a8w8-bpreshuffle",
    stem="a8w8_bpreshuffle_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE",
    value_columns=_GEMM
    | {
        "libtype": libraries("ck cktile asm flydsl", old="ck"),
        "kernelName": _only_for(KERNEL, "asm", "flydsl"),
    },
    kernels="a8w8_bpreshuffle_[0-9c]|I8gemm|flydsl_bpreshuf",
)
# ops/gemm_op_a4w4.py
A4W4 = Family(
    name="a4w4",
    stem="a4w4_blockscale_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A4W4",
    key_columns=_MNK,
    value_columns=_GEMM | {"splitK": replace(_RAW_SPLIT, optional=True)},
    kernels="f4gemm|a4w4_blockscale_[0-9]",
)
# tuned_gemm.py
BF16 = Family(
    name="bf16",
    stem="bf16_tuned_gemm",
    variable="AITER_CONFIG_GEMM_BF16",
    key_columns=_MNK
    | {"bias": FLAG, "dtype": DTYPE, "outdtype": DTYPE, "scaleAB": FLAG, "bpreshuffle": FLAG},
    value_columns={
        "libtype": libraries("torch hipblaslt skinny asm triton flydsl opus"),
        "solidx": replace(COUNT, pattern=r"-?\d{1,10}", wanted="a whole number", exact=True),
        "splitK": replace(_RAW_SPLIT, optional=True),
        "kernelName": _only_for(KERNEL, "asm", "flydsl"),
        "err_ratio": REAL,
        **_TIMES,
    },
    gfx="required",
)
# ops/batched_gemm_op_a8w8.py and ops/batched_gemm_op_bf16.py
A8W8_BATCHED = Family(
    name="a8w8-batched",
    stem="a8w8_tuned_batched_gemm",
    variable="AITER_CONFIG_A8W8_BATCHED_GEMM",
    key_columns=_each(SIZE, "cu_num B M N K"),
    value_columns=_GEMM | {"kernelName": _tiled_kernel(3)},
    kernels="a8w8_batched_rowwise",
)
BF16_BATCHED = replace(
    A8W8_BATCHED,
    name="bf16-batched",
    stem="bf16_tuned_batched_gemm",
    variable="AITER_CONFIG_BF16_BATCHED_GEMM",
    value_columns=_GEMM | {"kernelName": _tiled_kernel(2)},
    kernels="bf16_batched_[0-9]",
)
MXSCALE_BATCHED = Family(
    name="mxscale-batched",
    stem="batched_gemm_a8w8_blockscale_mxscale_tuned",
    variable="AITER_CONFIG_BATCHED_GEMM_A8W8_BLOCKSCALE_MXSCALE",
    key_columns=_each(SIZE, "b m n k"),
    value_columns=_GEMM
    | {"libtype": libraries("opus"), "kernelId": COUNT, "splitK": _SPLIT, "kernelName": NAME},
    gfx="required",
)
# fused_moe.py
FMOE = Family(
    name="fmoe",
    stem="tuned_fmoe",
    variable="AITER_CONFIG_FMOE",
    key_columns=_MOE_KEY,
    value_columns=_MOE | _TIMES | _each(REAL, "us1 us2 err1 err2"),
    gfx="inferred",
    skips_fallback_rows=True,
)
_FHMOE_KEY = _each(COUNT, "shared_expert_id hidden_pad intermediate_pad") | {"gate_mode": GATE_MODE}
FHMOE = replace(
    FMOE,
    name="fhmoe",
    stem="tuned_fhmoe",
    variable="AITER_CONFIG_FHMOE",
    key_columns=_MOE_KEY | _FHMOE_KEY,
    value_columns=_MOE,
    merge_ignores=tuple(_FHMOE_KEY),
)
# ops/flydsl/grouped_moe_gfx1250.py
GROUPED_FMOE = Family(
    name="grouped-fmoe",
    stem="tuned_grouped_fmoe",
    variable="AITER_CONFIG_GROUPED_FMOE",
    key_columns=_MOE_KEY | {"topk": replace(SIZE, pattern=rf"-1|{SIZE.pattern}")},
    value_columns={
        **_each(_SETTING, "tile_m tile_n tile_k m_warp n_warp num_buffers"),
        **_each(_SETTING, "tile_m2 tile_n2 tile_k2 m_warp2 n_warp2 num_buffer_stage2"),
        **_each(_SETTING, "cluster_n waves_per_tensor_tdm next_stage_prefetch"),
        "max_m": INTEGER,
        **_each(NAME, "kernelName1 kernelName2"),
        **_TIMES,
        "us": replace(_SETTING, type=Type.REAL, pattern="[-+.0-9eE]*", wanted="a number"),
    },
    gfx="required",
    loader="csv",
    takes_fastest=True,
)
# ops/flydsl/linear_attention_prefill_kernels.py
GDN = Family(
    name="gdn",
    stem="chunk_gdn_h_opt_tuned",
    variable="AITER_CONFIG_GDN_K5_OPT",
    key_columns={
        **_each(SIZE, "cu_num H Hg V"),
        **_each(FLAG, "is_varlen use_h0 store_fs snapshot_bf16 state_bf16"),
        **_each(SIZE, "total_chunks max_seq_chunks"),
    },
    value_columns={"dtype": NAME, **_each(INTEGER, "K BT T_flat N"), "BV": SIZE, "us": REAL},
    gfx="required",
    loader="csv",
)

FAMILIES = {family.name: family for family in (GEMM, BPRESHUFFLE, FMOE)}  # those serving reads
ALL_FAMILIES = FAMILIES | {
    family.name: family
    for family in (
        *(A8W8, A8W8_BPRESHUFFLE, A4W4, BF16, A8W8_BATCHED, BF16_BATCHED, MXSCALE_BATCHED),
        *(FHMOE, GROUPED_FMOE, GDN),
    )
}

# These share one key. A table that does not show which it is for must pass the rules of all.
BLOCKSCALE_FAMILIES = (GEMM, BPRESHUFFLE, A4W4)
ANY_BLOCKSCALE = Family(
    name="blockscale",
    stem="",
    variable="",
    key_columns=_MNK,
    value_columns=_GEMM | {"libtype": GEMM.columns["libtype"]},
)

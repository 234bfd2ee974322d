"""A model of how aiter (e4048607a5) loads and uses each family of table, and a sample of each.

It shares nothing with the package. Loading uses pandas or `csv`, whichever aiter uses.
"""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass

# Two values for each key column; a sample has a row that differs from the first in each.
KEY_VALUES = {
    "gfx": ("gfx950", "gfx1250"),
    "cu_num": (256, 304),
    "act_type": ("ActivationType.Silu", "ActivationType.Gelu"),
    "q_type": ("QuantType.per_1x128", "QuantType.No"),
    "gate_mode": ("GateMode.INTERLEAVE", "GateMode.SEPARATED"),
    **dict.fromkeys(("use_g1u1", "doweight_stage1"), (1, 0)),
    **dict.fromkeys(("dtype", "outdtype", "q_dtype_a", "q_dtype_w"), ("torch.int8", "torch.int4")),
    **dict.fromkeys(("bias", "scaleAB", "bpreshuffle", "is_varlen", "use_h0"), (False, True)),
    **dict.fromkeys(("store_fs", "snapshot_bf16", "state_bf16"), (True, False)),
}


@dataclass(frozen=True)
class Sample:
    key: list[str]
    values: dict[str, str]
    use: Callable[[dict], object]  # what aiter takes from a row; raises where aiter would
    pandas: bool = True

    def rows(self):
        """The header and the rows, as lists of cells."""
        options = [KEY_VALUES.get(name, (16, 512)) for name in self.key]
        keys = [
            [str(pair[at == changed]) for at, pair in enumerate(options)]
            for changed in range(-1, len(options))
        ]
        return [[*self.key, *self.values], *([*key, *self.values.values()] for key in keys)]

    def load(self, *paths):
        """What aiter runs for each key, given these files in its variable."""
        if not self.pandas:
            with open(paths[0], encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            return {tuple(typed(row[name]) for name in self.key): self.use(row) for row in rows}
        import pandas as pd

        frame = pd.read_csv(paths[0] if len(paths) == 1 else self._concatenated(paths))
        key = self.key
        if "token" in key:
            inferred = frame["cu_num"].map(_gfx)
            if "gfx" not in frame:
                frame["gfx"] = inferred
            elif (blank := frame["gfx"].isna() | frame["gfx"].isin(["0", 0])).any():
                frame.loc[blank, "gfx"] = inferred[blank]
            if "_tag" in frame:
                frame = frame[frame["_tag"] != "flydsl_fallback"]
        elif "gfx" not in frame and "cu_num" in key and "bias" not in key:
            frame["gfx"] = frame["cu_num"].map(_gfx)  # it matches any GPU, so also the likely one
        by_key = frame.drop_duplicates().set_index(key).to_dict("index")  # raises on a repeat
        return {key: self.use(row) for key, row in by_key.items()}

    def _concatenated(self, paths):
        import pandas as pd

        frames = [pd.read_csv(path) for path in paths]
        for name in {name for frame in frames for name in frame}:
            for frame in (frame for frame in frames if name not in frame):
                frame[name] = frame["cu_num"].map(_gfx) if name == "gfx" else 0
        return io.StringIO(pd.concat([f for f in frames if len(f)]).to_csv(index=False))


def _gfx(cus):
    return {256: "gfx950", 304: "gfx942", 80: "gfx942"}.get(cus, "")


def typed(cell):
    """A key's cell as the value that aiter looks for."""
    flags = {"True": True, "False": False}
    return int(cell) if cell.strip().removeprefix("-").isdecimal() else flags.get(cell, cell)


def _is(kind, value):
    assert type(value) is kind, f"{value!r} is no {kind.__name__}"
    return value


def _library(row, names):
    assert row["libtype"] in names.split()
    return row["libtype"]


def _gemm(row):
    return _library(row, "ck cktile"), int(row.get("splitK", 0)), _is(str, row["kernelName"])


def _shuffled(row):
    library = _library(row, "ck cktile asm opus triton flydsl")
    kernel = int(row["kernelId"]) if library == "opus" else row.get("kernelName")
    return _is(int, row["splitK"]), library == "triton" or _is(
        int if library == "opus" else str, kernel
    )


def _per_token_shuffled(row):
    named = _library(row, "ck cktile asm flydsl") in ("asm", "flydsl")
    return _is(int, row["splitK"]), named and _is(str, row["kernelName"])


def _bf16(row):
    named = _library(row, "torch hipblaslt skinny asm triton flydsl opus") in ("asm", "flydsl")
    split = _is(int, row.get("splitK", 0))
    return _is(int, row["solidx"]), split, named and _is(str, row["kernelName"])


def _batched(position):
    def use(row):
        m, n, k = row["kernelName"].split("_")[position].split("x")[1:4]
        return int(m), int(n), int(k), _is(int, row["splitK"])

    return use


def _moe(row):
    first = int(row["block_m"]), _is(int, row["ksplit"]), _is(str, row["kernelName1"])
    second = row["kernelName2"]
    if int(row.get("run_1stage", 0)):
        return *first, int(row.get("xbf16", 0)), int(row.get("flat", 0))
    return *first, _is(str, second)


def _grouped(row):
    tiles = [row.get(name) or "" for name in ("tile_m", "tile_m2")]
    return float(row.get("us") or 0), [int(tile) for tile in tiles if tile.strip()]


def _results(kernel, library=None):
    first = {"libtype": library} if library else {}
    times = {"tflops": "1.5", "bw": "2.5", "errRatio": "0.0"}
    return first | {"kernelId": "7", "splitK": "2", "us": "9.5", "kernelName": kernel} | times


_MNK = ["gfx", "cu_num", "M", "N", "K"]
_BMNK = ["gfx", "cu_num", "B", "M", "N", "K"]
_MOE = [
    *("gfx", "cu_num", "token", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype"),
    *("q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"),
]
_STAGES = {"block_m": "32", "ksplit": "2", "kernelName1": "up", "kernelName2": "down"}
SAMPLES = {
    "gemm": Sample(_MNK, _results("a8w8_blockscale_1x128x128_t", "ck"), _gemm),
    "bpreshuffle": Sample(_MNK, _results("_ZN5aiter9fp8gemm_bf16_blockscale_t", "asm"), _shuffled),
    "a8w8": Sample(
        [*_MNK, "q_dtype_w"], _results("a8w8_rowwise_t"), lambda row: _is(int, row["splitK"])
    ),
    "a8w8-bpreshuffle": Sample(
        [*_MNK, "q_dtype_w"], _results("_ZN5aiter9I8gemm_t", "asm"), _per_token_shuffled
    ),
    "a4w4": Sample(
        _MNK,
        _results("_ZN5aiter9f4gemm_BpreShuffle_t"),
        lambda row: (_is(int, row.get("splitK", 0)), _is(str, row["kernelName"])),
    ),
    "bf16": Sample(
        [*_MNK, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"],
        {"libtype": "asm", "solidx": "3", "splitK": "2", "us": "9.5", "kernelName": "tile"},
        _bf16,
    ),
    "a8w8-batched": Sample(_BMNK, _results("a8w8_batched_rowwise_64x16x16x64_t"), _batched(3)),
    "bf16-batched": Sample(_BMNK, _results("bf16_batched_64x16x16x64_t"), _batched(2)),
    "mxscale-batched": Sample(
        ["gfx", "b", "m", "n", "k"],
        _results("tile", "opus"),
        lambda row: (_library(row, "opus"), int(row["kernelId"]), int(row["splitK"])),
    ),
    "fmoe": Sample(
        _MOE, _STAGES | {"us": "9.5", "run_1stage": "0", "flat": "0", "bw": "1", "_tag": ""}, _moe
    ),
    "fhmoe": Sample(
        [*_MOE, "shared_expert_id", "hidden_pad", "intermediate_pad", "gate_mode"], _STAGES, _moe
    ),
    "grouped-fmoe": Sample(_MOE, {"tile_m": "64", "tile_m2": "", "us": "9.5"}, _grouped, False),
    "gdn": Sample(
        [
            *("gfx", "cu_num", "H", "Hg", "V", "is_varlen", "use_h0", "store_fs"),
            *("snapshot_bf16", "state_bf16", "total_chunks", "max_seq_chunks"),
        ],
        {"BV": "32", "us": "9.5"},
        lambda row: int(row["BV"]),
        False,
    ),
}

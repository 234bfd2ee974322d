import csv
import math
import os

import torch

from . import dtypes
from .double import calls, kernel, raw, require, setting

TILE_ROWS = 16
ASM_TILES = {
    f"_ZN5aiter{42 + (rows > 99)}fp8gemm_bf16_blockscale_BpreShuffle_{rows}x128E": rows
    for rows in (32, 48, 64, 80, 96, 128)
}


def _product(xq, w, x_scale, w_scale, dtype):
    assert dtype in (torch.bfloat16, torch.float16), f"Output {dtype=} is not supported"
    require(xq.dtype == w.dtype == dtypes.fp8, "operands must be this GPU's FP8 type")
    require(x_scale.dtype == w_scale.dtype == torch.float32, "scales must be fp32")
    w_scale = torch.kron(raw(w_scale), torch.ones(128, 128, dtype=torch.float32))[: len(w)]
    x = raw(xq).float() * x_scale.repeat_interleave(128, 1)
    return (x @ (w.float() * w_scale).T).to(dtype)


@kernel
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, isBpreshuffled=False):
    assert not isBpreshuffled
    return _miscompiled(_product(XQ, WQ, raw(x_scale), w_scale, dtype), "plain")


@kernel
def gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    m, (n, k) = len(XQ), WQ.shape
    library = _tuned_library(m, n, k)
    if k % 128 or (library is None and n % 64):
        raise RuntimeError(f"this GEMM is not supported: M={m}, N={n}, K={k}")
    require(library != "asm" or dtype == torch.bfloat16, "asm kernels write bf16 only")
    return _shuffled_product(XQ, WQ, x_scale, w_scale, dtype)


@kernel
def gemm_a8w8_blockscale_bpreshuffle_ck(XQ, WQ, x_scale, w_scale, Out, kernelName=""):
    if kernelName not in setting("built"):
        raise RuntimeError(f"kernel '{kernelName}' is not present in the compiled registry")
    calls[-1] = kernelName
    return Out.copy_(_shuffled_product(XQ, WQ, x_scale, w_scale, Out.dtype))


@kernel
def gemm_a8w8_blockscale_bpreshuffle_asm(
    A, B, out, A_scale, B_scale, bias=None, splitK=None, kernelName=None
):
    (n, k), tile = B.shape, ASM_TILES.get(kernelName)
    require(tile and out.dtype == torch.bfloat16 and n % 128 == k % 128 == 0, "not supported")
    values_a_split = math.ceil(k / splitK / 128) * 128
    require(math.ceil(k / values_a_split) == splitK, "Kdim alignment check failed for splitK")
    calls[-1] = f"asm {tile} split {splitK}"
    return out.copy_(_shuffled_product(A, B, A_scale, B_scale, out.dtype))


def _shuffled_product(xq, wq, x_scale, w_scale, dtype):
    require(x_scale.is_contiguous(), "some kernels call .view on the scale")
    x_scale = raw(x_scale, shape=(wq.shape[1] // 128, len(xq))).T
    return _miscompiled(_product(xq, unshuffled(wq), x_scale, w_scale, dtype), "bpreshuffle")


def _miscompiled(y, layout):
    m = len(y)
    instance = "padded" if m % TILE_ROWS else "whole"
    if (
        layout != setting("wrong_layout")
        or not setting("wrong_from_m") <= m <= setting("wrong_up_to_m")
        or setting("wrong_instance") not in (None, instance)
    ):
        return y
    rows = [row for row in setting("wrong_rows") or range(m) if row < m]
    if not setting("flicker"):
        y[rows, ::16] *= 0.7  # 8% off, at a cosine of 0.997
    elif calls.count(calls[-1]) % 3 == 0:
        y.view(torch.int16)[rows, 0] ^= 1
    return y


def unshuffled(w):
    n, k = w.shape
    row, column = torch.arange(n)[:, None], torch.arange(k)
    offset = row // 16 * 16 * k + column // 16 * 256 + row % 16 * 16 + column % 16
    return raw(w, torch.uint8).flatten()[offset].view(w.dtype)


def _tuned_library(m, n, k):
    path = os.environ.get("AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE")
    if not path:
        return None
    key = [setting("gfx"), *map(str, (setting("cus"), n, k))]
    with open(path) as file:
        rows = [r for r in csv.DictReader(file) if [r["gfx"], r["cu_num"], r["N"], r["K"]] == key]
    by_m = {int(row["M"]): row["libtype"] for row in rows}
    step = next(s for top, s in ((256, 16), (1024, 32), (4096, 64), (m, 128)) if m <= top)
    coarse = 8192 if m > 8192 and n > 4096 else 2 ** (m - 1).bit_length()
    return next((by_m[p] for p in (m, m + -m % step, coarse) if p in by_m), None)

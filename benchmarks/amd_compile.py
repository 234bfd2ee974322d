"""Compile every kernel as production would for an AMD GPU, with no GPU, and read the result.

    python -m benchmarks.amd_compile             write benchmarks/results/amd.md
    python -m benchmarks.amd_compile gfx942      one target's kernels, as JSON

The real launch code runs on meta tensors, against a Triton driver that only names the target.
"""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton

from emulator.driver import AbsentDriver
from rocm_moe_plugin import (
    Activation,
    BlockScaleWeight,
    ChannelScaleWeight,
    prepare_fp4_weight,
    prepare_int4_weight,
    prepare_mxfp8_weight,
    prepare_weight,
)
from rocm_moe_plugin.block.dispatch import MoeWeights, Norm, run_moe
from rocm_moe_plugin.block.norm import norm_gate
from rocm_moe_plugin.experts import triton_backend as experts
from rocm_moe_plugin.experts.dispatch import run_experts
from rocm_moe_plugin.experts.training import triton_backend as training
from rocm_moe_plugin.formats.spec import INT4_BY_GROUP, MXFP4, MXFP8, WeightFormat, gemm_layouts
from rocm_moe_plugin.formats.weight import UnquantizedWeight, Weight, view_weight
from rocm_moe_plugin.gemm.grouped import triton_backend as grouped
from rocm_moe_plugin.gemm.linear import triton_backend as gemm
from rocm_moe_plugin.gemm.linear.launch import gemv_launch
from rocm_moe_plugin.kernels.barrier_lint import unwaited_barriers
from rocm_moe_plugin.kernels.jit import amd_builds
from rocm_moe_plugin.norm_quant.dispatch import run_norm_quant
from rocm_moe_plugin.runtime import device
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES, Device
from rocm_moe_plugin.topk import triton_backend as topk
from rocm_moe_plugin.topk.problem import Routing

from . import markdown

GPUS = ("mi300x", "mi355x", "mi250x", "rx7900xtx", "8060s", "r9700")
TARGETS = {KNOWN_DEVICES[name].arch: KNOWN_DEVICES[name] for name in GPUS}
# (N, K, layout): DeepSeek-V3's fused_qkv_a, o, shared gate_up and kv_b at TP8; then ragged edges.
WEIGHTS = [(2112, 7168, None), (7168, 2048, None), (512, 7168, None), (4096, 512, "plain")]
RAGGED = (5120, 192, None)
TOKENS = (1, 16, 32, 64, 256, 4096)
ROUTINGS = [Routing(256, 8, 8, 4), Routing(256, 8), Routing(384, 8), Routing(1024, 32, 32, 5)]
WIDE_LOAD = r"(?:buffer|global)_load_\w*(?:dwordx4|b128)"
NON_TEMPORAL_LOAD = r"load_(?:lds_)?dwordx4 .* nt\b"
# Cache write-backs and invalidations, atomics, and full waits for memory.
FENCE = r"(?:buffer|global)_(?:wb|inv|gl\d_inv)\w*(?: sc1)?|atomic_add|vmcnt\(0\)"
# What follows a kernel's name, by its K loop.
SUFFIXES = dict.fromkeys(("int4", "mxfp4", "nvfp4"), "_four_bit") | {
    "mxfp8": "_mxfp8",
    "dense": "_dense",
}
BF16, new = torch.bfloat16, partial(torch.empty, device="meta")
Call = tuple[dict[str, Any], Callable[[], object]]  # what it stands for, and the call


def _fp8(gpu: Device, *shape: int, layout: str | None = None) -> BlockScaleWeight:
    scale = new(*shape[:-2], *(-(-size // 128) for size in shape[-2:]))
    return prepare_weight(new(shape, dtype=getattr(torch, gpu.fp8)), scale, layout=layout)


def _int4(e: int, n: int, k: int) -> Weight:
    return prepare_int4_weight(new(e, n, k // 8, dtype=torch.int32), new(e, n, k // 32, dtype=BF16))


def _calls(gpu: Device) -> Iterator[Call]:
    fp8 = getattr(torch, gpu.fp8)
    for routing in ROUTINGS:
        logits, bias = new(64, routing.experts, dtype=BF16), new(routing.experts)
        padding = new(64, dtype=torch.bool)
        yield {"case": str(routing)}, partial(topk.select_experts, logits, bias, routing, padding)
    yield {"case": "gated"}, partial(gemm.quantize, new(64, 4608, dtype=BF16), fp8, gated=True)
    for m, k, adds in (1, 7168, True), (4096, 7168, True), (1, 1536, False), (4096, 16384, True):
        x = new(m, k, dtype=BF16)
        operands = x, x if adds else None, x[0], 1e-6, fp8
        yield {"case": "norm", "m": m}, partial(run_norm_quant, "triton", *operands)
    for n, k, layout in [*WEIGHTS, RAGGED]:
        weight = _fp8(gpu, n, k, layout=layout)
        for m in TOKENS:
            case = {"case": f"{n}x{k}", "m": m, "weight_bytes": n * k}
            for x, x_scale in (
                (new(m, k, dtype=BF16), None),
                (new(m, k, dtype=fp8), new(m, weight.scale.shape[1])),
            ):
                yield case, partial(gemm.blockscale_linear, x, x_scale, weight, None, BF16)
    gemv = gemv_launch(gpu, 2112, 7168, quantized=False)  # which only `tune` selects
    operands = new(1, 7168, dtype=BF16), None, _fp8(gpu, 2112, 7168), None, BF16
    yield {"case": "tuned", "m": 1}, partial(gemm.blockscale_linear, *operands, gemv)


def _expert_calls(gpu: Device) -> Iterator[Call]:
    """Calls on a DeepSeek-V3 TP8 shard, in the plain layout and in `prepare_weight`'s."""
    for layout, batches in ("plain", (1, 16, 512, 4096)), (None, (1,)):
        weights = _fp8(gpu, 256, 512, 7168, layout=layout), _fp8(gpu, 256, 7168, 256, layout=layout)
        for m in batches:
            x, routed = new(m, 7168, dtype=BF16), (new(m, 8), new(m, 8, dtype=torch.int32), None)
            yield (
                {"case": "experts", "m": m},
                partial(run_experts, "triton", x, None, *weights, *routed),
            )


def _other_format_calls(gpu: Device) -> Iterator[Call]:
    """Shards of Kimi-K2.5, gpt-oss-120b, GLM-4.6 and Qwen3-30B, in their formats."""

    def awq(e: int, n: int, k: int, dtype: torch.dtype = BF16) -> Weight:
        packed, scale = new(e, n, k // 8, dtype=torch.int32), new(e, n, k // 128, dtype=dtype)
        return prepare_int4_weight(packed, scale, zero=scale.byte())

    def mxfp8(e: int, n: int, k: int) -> Weight:
        values = new(e, n, k, dtype=getattr(torch, gpu.fp8))
        return prepare_mxfp8_weight(values, new(e, n, k // 32, dtype=torch.uint8))

    def dense(*shape: int) -> Weight:
        layout = "bpreshuffle" if gpu.facts.has_aiter else "plain"
        return UnquantizedWeight(new(shape, dtype=BF16), layout)

    def mxfp4(e: int, n: int, k: int) -> Weight:
        parts = (new(e, n, k // share, dtype=torch.uint8) for share in (2, 32))
        return prepare_fp4_weight(*parts, format="mxfp4")

    def channel(e: int, n: int, k: int) -> Weight:
        layout = "bpreshuffle" if gpu.facts.has_aiter else "plain"
        return ChannelScaleWeight(new(e, n, k, dtype=getattr(torch, gpu.fp8)), new(e, n), layout)

    gpt_oss = {"w13_bias": new(128, 2880, dtype=BF16), "w2_bias": new(128, 2880, dtype=BF16)}
    gpt_oss["activation"] = Activation("swigluoai", limit=7, interleaved=True)
    fp16_awq = partial(awq, dtype=torch.float16)  # as AutoAWQ writes it
    on_radeon = [(fp16_awq, (128, 2048, 768), m, {}) for m in (1, 4096) if gpu.is_rdna]
    for make, (e, hidden, width), m, options in [
        *on_radeon,
        (_int4, (384, 7168, 256), 1, {}),
        (_int4, (384, 7168, 256), 16, {}),
        (mxfp4, (128, 2880, 1440), 16, gpt_oss),
        (mxfp4, (128, 2880, 1440), 4096, gpt_oss),
        (channel, (160, 5120, 192), 16, {}),
        (awq, (128, 2048, 768), 4, {}),
        (awq, (128, 2048, 768), 16, {}),
        (mxfp8, (128, 2048, 768), 16, {}),
        (dense, (128, 2048, 768), 16, {}),
        (dense, (128, 2048, 768), 4096, {}),
    ]:
        x = new(m, hidden, dtype=torch.float16 if make is fp16_awq else BF16)
        routed = new(m, 8), new(m, 8, dtype=torch.int32), None
        weights = make(e, 2 * width, hidden), make(e, hidden, width)
        call = partial(experts.fused_experts, x, None, *weights, *routed, x, **options)
        case = {"fp16": make is fp16_awq, "zero_points": "zero" in weights[0].parts()}
        yield {"case": "experts", "m": m} | case, call


def _aiter_layout_calls(gpu: Device) -> Iterator[Call]:
    """Shards of Kimi-K2.5 and Qwen3-30B as the engines lay them out for aiter, on gfx950."""

    def stack(spec: WeightFormat, n: int, k: int, layout: str) -> Weight:
        data = new(384, n, k * spec.bits // 8, dtype=getattr(torch, gpu.fp8))
        dtype = BF16 if spec.scale_bytes == 2 else torch.uint8
        scale = new(384, *spec.part_shape("scale", n, k, layout), dtype=dtype)
        return view_weight(spec, {"data": data, "scale": scale}, layout)

    shards = [(MXFP4, 7168, 256, m) for m in (1, 16, 4096)] + [(MXFP8, 2048, 768, 16)]
    shards += [(INT4_BY_GROUP[32], 7168, 256, m) for m in (1, 16)]
    for spec, hidden, width, m in shards if gpu.arch == "gfx950" else ():
        x, routed = new(m, hidden, dtype=BF16), (new(m, 8), new(m, 8, dtype=torch.int32), None)
        first, second = gemm_layouts(spec.layouts[-1])
        weights = stack(spec, 2 * width, hidden, first), stack(spec, hidden, width, second)
        call = partial(experts.fused_experts, x, None, *weights, *routed, x)
        yield {"case": "experts", "m": m}, call
        if m == 1:
            block = MoeWeights(new(384, hidden, dtype=BF16), new(384), *weights)
            yield {"case": "block", "m": m}, partial(run_moe, "triton", x, block, Routing(384, 8))


def _block_calls(gpu: Device) -> Iterator[Call]:
    """DeepSeek-V3's block at TP8, with its shared expert, and a token of Kimi-K2.5's in INT4."""
    routing, shapes = Routing(256, 8, 8, 4), [(512, 7168), (7168, 256)]
    router = new(256, 7168, dtype=BF16), new(256)
    for layout, batches in ("plain", (1, 8, 16, 4096)), (None, (1,)):
        routed = [_fp8(gpu, 256, *shape, layout=layout) for shape in shapes]
        w13, w2 = (_fp8(gpu, *shape) for shape in shapes)
        weights = MoeWeights(*router, *routed, (w13, w2))
        for m in batches:
            x = new(m, 7168, dtype=BF16)
            yield {"case": "block", "m": m}, partial(run_moe, "triton", x, weights, routing)
    int4 = MoeWeights(*router, *(_int4(256, *shape) for shape in shapes))
    yield {"case": "block", "m": 1}, partial(run_moe, "triton", x, int4, routing)
    yield {"case": "block", "m": 1}, partial(norm_gate, x, x, Norm(x[0], 1e-6), weights)


def _grouped_calls(gpu: Device) -> Iterator[Call]:
    (g, n, k), sizes = (32, 2048, 7168), new(32, dtype=torch.int32)
    dense = new(g, n, k, dtype=BF16), new(g, k, n, dtype=BF16).mT
    weights = [*map(UnquantizedWeight, dense), _fp8(gpu, g, n, k)]
    for name, block in ("nvfp4", 16), ("mxfp4", 32):
        parts = (new(g, n, k // share, dtype=torch.uint8) for share in (2, block))
        weights.append(prepare_fp4_weight(*parts, format=name))
    for rows in (16, 512):
        case, x = {"case": "grouped", "m": rows}, new(g * rows, k, dtype=BF16)
        for weight in weights:
            yield case, partial(grouped.grouped_gemm, x, weight, sizes, None)
    yield case, partial(grouped.weight_grad, new(len(x), n, dtype=BF16), x, sizes, None)

    positions, weights = new(len(x) // 8, 8, dtype=torch.int64), new(len(x) // 8, 8)
    yield case, partial(training.combine, x, positions, weights)
    yield case, partial(training.combine_grad, x[: len(weights)], x, positions, weights)
    yield case, partial(training.silu_gate, x)
    yield case, partial(training.silu_gate_grad, new(len(x), k // 2, dtype=BF16), x)


def _k_loop(code: str) -> Counter[str]:
    """Count the opcodes of the innermost loop with a matrix instruction, if there is one."""
    loops = [
        code[code.index(f"\n{branch[1]}:") : branch.end()]
        for branch in re.finditer(r"s_c?branch\w* (\.LBB\w+)", code)
    ]
    loops = [loop for loop in loops if re.search("v_mfma|v_wmma", loop)]
    return Counter(re.findall(r"\n\t([a-z]\w+)", min(loops, key=len, default="")))


def _in_execution_order(code: str) -> str:
    """Return the code with the top of each rotated loop, which is printed last, moved first."""
    rotated = r"(?s)s_branch (\.LBB\w+)(\n(\.LBB\w+):.*?)(\n\1:.*s_c?branch\w* \3)\b"
    return re.sub(rotated, r"\4\2", code)


def _weight_load(code: str) -> str:
    """Return the pattern of a decode kernel's weight loads.

    If a GEMV kernel has lost their hint, they are still its only wide loads by 64-bit address.
    """
    return NON_TEMPORAL_LOAD if re.search(NON_TEMPORAL_LOAD, code) else "global_load_dwordx4"


def _weight_bytes_in_flight(code: str) -> int:
    """Return the most bytes of weights that one lane has asked for and not waited for."""
    weight_load = _weight_load(code)
    pending, most, code = [], 0, code.rpartition("v_mfma")[0]  # split-K sums come after
    for line in re.findall(r"\n\t((?:buffer|global)_(?:load|store).*|s_waitcnt vmcnt.*)", code):
        if wait := re.search(r"vmcnt\((\d+)\)", line):
            pending = pending[max(len(pending) - int(wait[1]), 0) :]
        else:
            pending.append(16 * bool(re.search(weight_load, line)))
        most = max(most, sum(pending))
    return most


def _valu_per_step(code: str, settings: dict[str, Any]) -> float:
    """Return a wave's VALU instructions for each 128 values of K."""
    opcodes, length = _k_loop(code), settings.get("BLOCK_K", 128)
    if not opcodes and "CHUNKS" in settings:  # unrolled: from the first weight to the last product
        body = re.split(_weight_load(code), code, maxsplit=1)[-1].rpartition("v_mfma")[0]
        opcodes = Counter(re.findall(r"\n\t([a-z]\w+)", body))
        length = settings.get("HIDDEN", settings.get("K")) // settings["CHUNKS"]
    return sum(n for name, n in opcodes.items() if re.match("v_(?!mfma)", name)) * 128 / length


def _facts(kernel: Any, settings: dict[str, Any]) -> dict[str, Any]:
    code = kernel.asm["amdgcn"]

    def number(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", code)[0])

    # Wherever a wave stores its part of a split sum, it must wait for that before the barrier.
    before_atomic = code.partition("_atomic_add")[0]
    last_stores = re.split(r"(?:buffer|global)_store", before_atomic)[-1].partition("s_barrier")[0]
    before_barrier = _in_execution_order(code).partition("s_barrier")[0]
    # The compiler may put a loop's last product at the top, so take the first stretch that loads.
    stretches = re.split("v_mfma|v_wmma", _in_execution_order(code))[:-1] or [code]
    wide_loads = (len(re.findall(WIDE_LOAD, part)) for part in stretches)
    return {
        "kernel": kernel.name.removesuffix("_kernel")
        + SUFFIXES.get(settings.get("FORMAT", ""), ""),
        "settings": settings,
        "vgprs": number(r"\.vgpr_count"),
        "spills": number(r"\.vgpr_spill_count") + number("ScratchSize"),
        "waves_per_simd": number("Occupancy"),
        "lds": kernel.metadata.shared,
        "matrix_instructions": sorted(set(re.findall(r"v_(?:mfma|wmma)\w+", code))),
        "k_loop": _k_loop(code),
        "fp4_conversions": code.count("v_cvt_scalef32_pk_bf16_fp4"),
        "valu_per_step": _valu_per_step(code, settings),
        "non_temporal": bool(re.search(NON_TEMPORAL_LOAD, code.rpartition("v_mfma")[0])),
        "weight_bytes_in_flight": _weight_bytes_in_flight(code),
        "weight_loads_before_barrier": len(re.findall(NON_TEMPORAL_LOAD, before_barrier)),
        "loads": sorted(set(re.findall(r"(?:buffer|global)_load_(\w+)", code))),
        "loads_of_128_bits": next(filter(None, wide_loads), 0),
        "unwaited_barriers": unwaited_barriers(code),
        "linted_by_check": any(build is kernel for build in amd_builds()),
        "fences": re.findall(FENCE, code),
        "waits_for_stores": bool(
            re.search(r"vmcnt\(0\)|vscnt null, 0x0|storecnt\w* 0x0", last_stores)
        ),
    }


def _compile_here(gpu: Device) -> list[dict[str, Any]]:
    triton.runtime.driver.set_active(AbsentDriver(gpu))
    run, compiled, case = triton.JITFunction.run, {}, {}

    def compile_only(function: Any, *args: Any, warmup: bool, **settings: Any) -> None:
        kernel = run(function, *args, warmup=True, **settings)
        settings["programs"] = math.prod(settings.pop("grid"))
        scales = args[1] if args else settings.get("x_scale_ptr", settings.get("h_scale_ptr"))
        settings = {k: v for k, v in settings.items() if isinstance(v, int | str) or k == "T"}
        settings |= settings.pop("T")._asdict() if "T" in settings else {}
        if "SHUFFLED" in settings:
            settings["QUANTIZES"] = scales is None
        compiled.setdefault((kernel.hash, *case.values()), case | _facts(kernel, settings))

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(device, "describe", lambda _: gpu),
    ):
        sources = _calls, _expert_calls, _other_format_calls, _block_calls, _grouped_calls
        calls = chain.from_iterable(source(gpu) for source in (*sources, _aiter_layout_calls))
        for case, call in calls:  # noqa: B007 - compile_only reads it
            call()
    return list(compiled.values())


def compile_for(arch: str) -> list[dict[str, Any]]:
    """The facts of each build. It takes a process, as Triton 3.6 keeps state between targets."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.amd_compile", arch]
    root = Path(__file__).parents[1]
    return json.loads(subprocess.check_output(command, env=env, cwd=root))


def table() -> str:
    """VGPRs, KiB of LDS and waves a SIMD: each the worst over the variants that models use."""
    rows: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for arch in TARGETS:
        for facts in compile_for(arch):
            name = f"`{facts['kernel']}`"
            if facts["matrix_instructions"]:
                name += ", decode" if facts["m"] <= 64 else ", prefill"
            if facts["case"] != str(ROUTINGS[-1]) and facts["case"] != "{}x{}".format(*RAGGED):
                rows.setdefault(name, {}).setdefault(arch, []).append(facts)

    def worst(variants: list[dict[str, Any]]) -> str:
        vgprs, lds = (max(facts[key] for facts in variants) for key in ("vgprs", "lds"))
        return f"{vgprs} / {-(-lds // 1024)} / {min(f['waves_per_simd'] for f in variants)}"

    cells = [
        [name, *map(worst, rows[name].values())]
        for name in sorted(rows, key=lambda name: name.replace("`", " "))
    ]
    return markdown.table(["kernel", *TARGETS], cells, 1)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_compile_here(TARGETS[sys.argv[1]])))
    else:
        caption = f"By Triton {triton.__version__}:"
        markdown.fill(markdown.RESULTS / "amd.md", {"resources": f"{caption}\n\n{table()}"})

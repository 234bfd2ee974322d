"""The experts of one shard in every format but whole blocks of FP8.

Three formats also run in aiter's layouts. In decode, each should take at most 1.1 times as long
there as in the plain layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from rocm_moe_plugin import (
    Activation,
    BlockScaleWeight,
    fused_experts,
    prepare_channel_weight,
    prepare_fp4_weight,
    prepare_int4_weight,
    prepare_mxfp8_weight,
)
from rocm_moe_plugin.formats import flydsl_layout, mx_layout
from rocm_moe_plugin.formats.spec import FLYDSL, FORMATS, SILU, gemm_layouts
from rocm_moe_plugin.formats.weight import Weight, view_weight
from rocm_moe_plugin.planning.self_check import worst_row_error

from . import vllm_experts
from .cells import OURS, Calls, Cell
from .vllm_experts import Layer, Run


class Shard(NamedTuple):
    format: str
    experts: int  # on the rank
    hidden: int
    width: int
    top_k: int
    activation: Activation = SILU
    all_experts: int | None = None


CLAMPED = Activation(limit=10)
GPT_OSS = Activation("swigluoai", limit=7, interleaved=True)  # with both biases
SHARDS = {
    "Kimi-K2.5 TP8": Shard("int4_g32", 384, 7168, 256, 8),
    "DeepSeek-V4-Flash TP8": Shard("mxfp4", 256, 4096, 256, 6, CLAMPED),
    "gpt-oss-120b TP1": Shard("mxfp4", 128, 2880, 2880, 4, GPT_OSS),
    "GLM-4.6 TP8": Shard("fp8_channel", 160, 5120, 192, 8),
}
HELD_OUT = {  # reported apart; results/README.md names the three that influenced a rule
    "Kimi-K2.5 EP8": Shard("int4_g32", 48, 7168, 2048, 8, all_experts=384),
    "DeepSeek-V4-Flash TP4": Shard("mxfp4", 256, 4096, 512, 6, CLAMPED),
    "gpt-oss-120b TP8": Shard("mxfp4", 128, 2880, 384, 4, GPT_OSS),
    "DeepSeek-V3 TP8": Shard("nvfp4", 256, 7168, 256, 8),
    "Qwen3-235B TP4": Shard("fp8_channel", 128, 4096, 384, 8),
    "MiniMax-M2 TP8": Shard("fp8_block64", 256, 3072, 192, 8),
}

IN_AITERS_LAYOUTS = "int4_g32", "mxfp8", "mxfp4"
SIDE_BY_SIDE = {
    f"{model}, {name}": Shard(name, *sizes)
    for model, sizes in (
        ("Qwen3-30B TP1", (128, 2048, 768, 8)),
        ("Qwen3.5-122B TP4", (256, 3072, 256, 8)),
        ("Qwen3-Next TP1", (512, 2048, 512, 10)),
    )
    for name in ("int4_g128", "int4_g128_zero", "16-bit", "fp8_tensor", *IN_AITERS_LAYOUTS, "nvfp4")
}
HELD_OUT |= {name: shard for name, shard in SIDE_BY_SIDE.items() if "Next" in name}
EVERY_SHARD = SHARDS | HELD_OUT | SIDE_BY_SIDE
PROBLEMS = [
    {"shard": shard, "tokens": tokens}
    for shard in EVERY_SHARD
    for tokens in (
        (1, 2, 4, 8, 16, 64, 256, 1024, 8192) if shard in SHARDS else (1, 4, 16, 64, 2048)
    )
]
# (M, N, K, warps) for vLLM's INT4 kernel, for decode and for prefill.
DECODE_TILES = [(16, n, k, 4) for n in (32, 64, 128) for k in (64, 128, 256)]
PREFILL_TILES = [(m, n, 64, 4) for m in (32, 64, 128) for n in (64, 128)] + [(128, 256, 64, 8)]


def random_weight(name: str, count: int, n: int, k: int) -> Any:
    """Return a stack of weights that keep an input's size."""
    spec, new = FORMATS[name], partial(torch.randint, device="cuda", dtype=torch.uint8)
    if spec.bits == 16:
        return view_weight(
            spec,
            {"data": torch.randn(count, n, k, device="cuda", dtype=torch.bfloat16).mul_(k**-0.5)},
        )
    grid = count, *spec.scale_shape(n, k)
    sizes = (torch.rand(grid, device="cuda") + 0.5) * k**-0.5
    if spec.quantizes_inputs:
        data = new(256, (count, n, k)).bitwise_and_(0xBF).view(torch.float8_e4m3fn)  # under 2
        if name == "fp8_tensor":
            return view_weight(spec, {"data": data, "scale": sizes[:, 0, 0].clone()})
        if name == "mxfp8":
            return prepare_mxfp8_weight(data, (sizes.log2() + 127).to(torch.uint8))
        if spec.group is None:
            return prepare_channel_weight(data, sizes)
        return BlockScaleWeight(data, sizes, "plain", block=spec.group).to("cuda")
    packed = new(256, (count, n, k // 2))
    if spec.loop == "int4":
        zero = new(4, 12, grid) if "zero" in spec.parts else None
        return prepare_int4_weight(packed.view(torch.int32), (sizes / 5).bfloat16(), zero=zero)
    if name == "mxfp4":
        return prepare_fp4_weight(packed, ((sizes / 3).log2() + 127).to(torch.uint8), format=name)
    scale = (sizes * 64).to(torch.float8_e4m3fn)
    return prepare_fp4_weight(packed, scale, format=name, global_scale=1 / 192)


@functools.lru_cache(maxsize=1)
def _layer(s: Shard) -> Layer:
    sizes = (2 * s.width, s.hidden), (s.hidden, s.width)
    biases = [None, None]
    if s.activation == GPT_OSS:
        biases = [torch.randn(s.experts, n, device="cuda").bfloat16() / 4 for n, _ in sizes]
    expert_map = None
    if s.all_experts:
        expert_map = torch.arange(s.all_experts, dtype=torch.int32, device="cuda")
        expert_map[s.experts :] = -1
    weights = (random_weight(s.format, s.experts, *size) for size in sizes)
    return Layer(*weights, s.activation, *biases, expert_map)


def _ours(layer: Layer, backend: str | None = None) -> Run:
    options = {name: value for name, value in vars(layer).items() if name not in ("w13", "w2")}
    return lambda x, *picks: fused_experts(
        x, layer.w13, layer.w2, *picks, **options, backend=backend
    )


def _shuffled(layout: str, layer: Layer) -> Run:
    """Return our kernels on a copy of the layer in one of aiter's layouts."""

    def shuffled(weight: Weight, own: str) -> Weight:
        parts = weight.parts()
        module, arguments = (flydsl_layout, ()) if own == FLYDSL else (mx_layout, (own,))
        parts["data"] = module.shuffle_values(parts["data"], *arguments)
        parts["scale"] = module.shuffle_scales(parts["scale"], *arguments)
        copy = view_weight(weight.spec, parts, own)
        return replace(copy, small_scales=True) if weight.small_scales else copy  # the same decoder

    w13, w2 = map(shuffled, (layer.w13, layer.w2), gemm_layouts(layout))
    return _ours(replace(layer, w13=w13, w2=w2))


def _peers(shard: str, s: Shard, tokens: int) -> dict[str, Callable[[Layer], Run]]:
    if s.format == "nvfp4":  # vLLM has only that on ROCm
        return {"vLLM emulation": vllm_experts.nvfp4_emulation}
    peers: dict[str, Any] = {}
    if s.format in IN_AITERS_LAYOUTS and s.activation != GPT_OSS:  # which aiter would pad
        peers = {f"ours, {own}": partial(_shuffled, own) for own in FORMATS[s.format].layouts[1:]}
        if s.format != "int4_g32" and shard in SIDE_BY_SIDE:
            return peers
    if s.format == "mxfp4":
        peers["triton_kernels"] = vllm_experts.triton_kernels
        if tokens <= 64:
            peers["triton_kernels, sorted already"] = partial(
                vllm_experts.triton_kernels, sorted_already=True
            )
        if s.activation != GPT_OSS:  # with biases it expands every expert, and needs amd-quark
            peers["vLLM emulation"] = vllm_experts.emulation
        return peers
    peers["vLLM Triton"] = vllm_experts.triton_experts
    if s.format.startswith("int4") and not (s.format.endswith("zero") or torch.version.hip):
        peers["Marlin"] = vllm_experts.marlin
    if s.format.startswith("int4") and shard in SHARDS and tokens in (1, 16, 64, 8192):
        for tile in DECODE_TILES if tokens <= 64 else PREFILL_TILES:
            peers[f"vLLM Triton {tile}"] = partial(vllm_experts.triton_experts, tile=tile)
    return peers


def cell(shard: str, tokens: int) -> Cell:
    s = EVERY_SHARD[shard]
    layer = _layer(s)
    torch.manual_seed(0)
    x = torch.randn(tokens, s.hidden, device="cuda", dtype=torch.bfloat16)
    # Each call routes afresh, and so reads other weights than the last.
    picks = []
    for _ in range(max(32 // tokens, 8) if tokens <= 64 else 2):
        weights, ids = torch.rand(tokens, s.all_experts or s.experts, device="cuda").topk(s.top_k)
        picks.append((weights / weights.sum(1, keepdim=True), ids.int()))
    touched = sum((ids.unique() < s.experts).sum().item() for _, ids in picks) / len(picks)
    expert_bytes = sum(part[0].nbytes for w in (layer.w13, layer.w2) for part in w.parts().values())

    def calls(make: Callable[[Layer], Run]) -> Calls:
        run = make(layer)
        for pair in picks:  # so that whatever a peer caches is made before the graph is captured
            run(x, *pair)
        return [partial(run, x, *pair) for pair in picks]

    rows = slice(None, None, tokens // 4 | 1)
    expected = _ours(layer, "torch")(x[rows], *(t[rows] for t in picks[0]))
    makers = {OURS: _ours, **_peers(shard, s, tokens)}
    contenders = {name: partial(calls, make) for name, make in makers.items()}
    # vLLM's FP8 kernels quantise activations in other groups than ours, and so round differently.
    tolerance = 0.1 if layer.w13.spec.quantizes_inputs else 0.02
    return Cell(
        contenders,
        lambda y: worst_row_error(y[rows], expected),
        tolerance,
        touched * expert_bytes,
        peer_tolerance=0.35 if s.format == "nvfp4" else 0.0,  # it rounds activations to FP4, twice
    )

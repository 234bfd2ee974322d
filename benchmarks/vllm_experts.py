"""vLLM's kernels for the other expert formats, called as vLLM calls them on ROCm without aiter.

Each function takes a `Layer` and returns `run(x, topk_weights, topk_ids)`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from rocm_moe_plugin import Activation
from rocm_moe_plugin.formats.spec import TENSOR_FP8, UNQUANTIZED

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Layer:
    w13: Any
    w2: Any
    activation: Activation
    w13_bias: torch.Tensor | None
    w2_bias: torch.Tensor | None
    expert_map: torch.Tensor | None


def triton_experts(layer: Layer, tile: tuple[int, ...] | None = None) -> Run:
    """vLLM's generic Triton experts, with its own settings or a `tile` of (M, N, K, warps)."""
    from vllm.model_executor.layers import fused_moe as package
    from vllm.model_executor.layers.fused_moe import config, fused_moe

    spec, data = layer.w13.spec, [layer.w13.data, layer.w2.data]
    scales, zeros = (_dense_parts(layer, part) for part in ("scale", "zero"))
    if spec == UNQUANTIZED:
        quant = None
    elif spec.is_packed:
        data = [packed.view(torch.uint8) for packed in data]
        quant = config.int4_w4a16_moe_quant_config(*scales, *zeros, block_shape=[0, spec.group])
    elif spec == TENSOR_FP8:  # with static input scales, which are its faster kind
        static = torch.tensor([1 / 32], device="cuda")
        each = (scale[:, 0].contiguous() for scale in scales)
        quant = config.fp8_w8a8_moe_quant_config(*each, a1_scale=static, a2_scale=static)
    elif spec.group:
        quant = config.fp8_w8a8_moe_quant_config(*scales, block_shape=[spec.group] * 2)
    else:
        scales = [scale[..., None] for scale in scales]
        quant = config.fp8_w8a8_moe_quant_config(
            *scales, per_act_token_quant=True, per_out_ch_quant=True
        )
    names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps"
    settings = tile and dict(zip(names, tile, strict=True), GROUP_SIZE_M=1, SPLIT_K=1, num_stages=3)
    sharing = {}
    if layer.expert_map is not None:
        sharing = {"global_num_experts": len(layer.expert_map), "expert_map": layer.expert_map}

    def run(x: torch.Tensor, *picks: torch.Tensor) -> torch.Tensor:
        with (
            patch.object(fused_moe, "should_moe_wna16_use_cuda", lambda *_, **__: False),
            patch.object(package, "_config", settings) if settings else nullcontext(),
        ):
            return fused_moe.fused_experts(x, *data, *picks, quant_config=quant, **sharing)

    return run


def marlin(layer: Layer) -> Run:
    """Marlin on symmetric INT4. It is CUDA only, and shows how fast a kernel can be there."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    values, scales = [], []
    for weight in layer.w13, layer.w2:
        _, n, k = weight.shape
        words, scale = weight.data.view(torch.int32).mT.contiguous(), weight.scale.mT.contiguous()
        values.append(_custom_ops.gptq_marlin_moe_repack(words, k, n, 4))
        scales.append(marlin_utils.marlin_moe_permute_scales(scale, k, n, weight.spec.group))
    options = {
        "quant_type_id": scalar_types.uint4b8.id,
        "workspace": marlin_utils.marlin_make_workspace_new(layer.w2.data.device, 4),
    }
    if layer.expert_map is not None:
        options |= {"global_num_experts": len(layer.expert_map), "expert_map": layer.expert_map}
    return lambda x, *picks: fused_marlin_moe(x, *values, None, None, *scales, *picks, **options)


def _dense_parts(layer: Layer, part: str) -> list[Any]:
    found = (weight.parts().get(part) for weight in (layer.w13, layer.w2))
    return [None if tensor is None else tensor.contiguous() for tensor in found]


def nvfp4_emulation(layer: Layer) -> Run:
    """NVFP4 emulation: a Triton GEMM that decodes the weights, on activations rounded to FP4."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts import nvfp4_emulation_moe

    experts = object.__new__(nvfp4_emulation_moe.Nvfp4QuantizationEmulationTritonExperts)
    one, (first, second) = torch.ones(1, device="cuda"), _dense_parts(layer, "global_scale")
    scales = [scale.view(torch.float8_e4m3fn) for scale in _dense_parts(layer, "scale")]
    vars(experts).update(  # what `apply` uses of it
        quant_config=SimpleNamespace(
            a1_gscale=one,
            a2_gscale=one,
            g1_alphas=first,
            g2_alphas=second,
            config_name=lambda _: None,
        ),
        w1_scale_val=scales[0],
        w2_scale_val=scales[1],
        quantization_emulation=True,
        per_token_activation=False,
        use_gfx950_fp4_cvt=False,
        activation=lambda _, out, both: torch.ops._C.silu_and_mul(out, both),
    )

    def run(x: torch.Tensor, topk_weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out, size = torch.empty_like(x), ids.numel() * max(layer.w13.shape[1:])
        operands = out, x, layer.w13.data, layer.w2.data, topk_weights, ids, MoEActivation.SILU
        experts.apply(
            *operands, -1, None, None, None, x.new_empty(size), x.new_empty(size), None, False
        )
        return out

    return run


def emulation(layer: Layer) -> Run:
    """MXFP4 emulation at its best: the picked experts are expanded to bf16, and multiplied."""
    from vllm.model_executor.layers.fused_moe.experts import ocp_mx_routed_dequant as routed
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    weights = [(weight.data, weight.scale.contiguous()) for weight in (layer.w13, layer.w2)]

    def run(x: torch.Tensor, topk_weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        used, ids = routed.dedup_routed_experts(ids, len(layer.w13.data))
        expanded = (routed.dequant_routed_mxfp4(*pair, used) for pair in weights)
        return fused_experts(x, *expanded, topk_weights, ids)

    return run


def triton_kernels(layer: Layer, *, sorted_already: bool = False) -> Run:
    """`triton_kernels` on MXFP4: fused for gpt-oss's activation, and unfused for any other.

    With `sorted_already`, its routing tables are made once, outside the timed calls.
    """
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as oai

    (w13, w13_precision), (w2, w2_precision) = map(_swizzled, (layer.w13, layer.w2))
    biases = (None if bias is None else bias.float() for bias in (layer.w13_bias, layer.w2_bias))
    tables: dict[int, Any] = {}

    def route(ids: torch.Tensor, topk_weights: torch.Tensor, experts: int) -> Any:
        if id(ids) not in tables or not sorted_already:
            tables[id(ids)] = oai.make_routing_data(ids, topk_weights, experts)
        return [copy.copy(table) for table in tables[id(ids)]]

    fused = layer.activation.kind == "swigluoai"
    experts = SimpleNamespace(  # what `apply` uses of its class
        quant_config=mxfp4_w4a16_moe_quant_config(w13_precision, w2_precision, *biases),
        _make_routing_data=route,
        _lora_context=None,
        adjust_N_for_activation=lambda n, _: n // 2,
        activation=lambda _, out, both: torch.ops._C.silu_and_mul(out, both),
    )
    apply = (oai.OAITritonExperts if fused else oai.UnfusedOAITritonExperts).apply
    activation = MoEActivation.SWIGLUOAI if fused else MoEActivation.SILU

    def run(x: torch.Tensor, topk_weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out, size = torch.empty_like(x), ids.numel() * max(layer.w13.shape[1:])
        workspaces = x.new_empty(size), x.new_empty(size)
        unused = -1, layer.expert_map, None, None
        apply(
            experts,
            out,
            x,
            w13,
            w2,
            topk_weights,
            ids,
            activation,
            *unused,
            *workspaces,
            None,
            False,
        )
        return out

    return run


@functools.lru_cache(maxsize=2)
def _swizzled(weight: Any) -> tuple[Any, Any]:
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    data, flex, scale = mxfp4_utils._swizzle_mxfp4(weight.data, weight.scale.contiguous())
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # vLLM's, now importable

    return data, PrecisionConfig(weight_scale=scale, flex_ctx=FlexCtx(rhs_data=flex))

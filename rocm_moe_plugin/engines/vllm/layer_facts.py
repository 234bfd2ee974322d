"""Reading vLLM's configuration and layers as the plugin's problems and refusals."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import Any

import torch
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from ...experts.problem import ExpertsProblem
from ...formats.spec import BLOCK, BLOCK_FP8, SILU, Activation, Part, WeightFormat
from ...gemm.linear.launch import LARGEST_BUCKET
from ...gemm.linear.problem import LinearProblem
from ...models import allow_list
from ...runtime.tensors import dtype_name
from ...topk.problem import Routing
from . import compat, formats, policy
from .protocols import LinearConfig, VllmConfig

# Loaders that hand over a checkpoint's own bytes. Others (sharded_state, tensorizer) store
# processed weights and process them again.
_CHECKPOINT_LOADERS = (
    *("auto", "dummy", "fastsafetensors", "hf", "instanttensor"),
    *("mistral", "npcache", "pt", "runai_streamer", "safetensors"),
)
_WHOLE_WEIGHT_TRANSFERS = ("nccl", "ipc")  # the sparse ones patch the live bytes in place
_PART_NAMES: dict[Part, tuple[str, ...]] = {  # each method has its own
    "data": ("weight_packed", "qweight", "weight"),
    "scale": ("scales", "weight_scale"),
    "zero": ("qzeros", "weight_zero_point"),
    "global_scale": ("weight_scale_2",),
}
_SCALED = {"scale": "routed_scaling_factor", "shared_experts": "num_fused_shared_experts"}
_ROUTER_FIELDS = {  # by a router's class, the attribute that has each further field of `Routing`
    "FusedTopKRouter": {},
    "AiterSharedRoutedFusedMoERouter": {"shared_experts": _SCALED["shared_experts"]},
    "FusedTopKBiasRouter": _SCALED | {"shared_weight": "shared_expert_weight"},
    "GroupedTopKRouter": _SCALED | {"num_groups": "num_expert_group", "topk_groups": "topk_group"},
}


def linear_problem(
    config: LinearConfig, layer: Any, vllm_config: VllmConfig, keep_plain: str | None = None
) -> LinearProblem:
    name, compilation = layer.prefix, vllm_config.compilation_config
    tokens = vllm_config.scheduler_config.max_num_batched_tokens
    if name.endswith("kv_b_proj"):  # it also expands cached context, in chunks of its own
        context = vllm_config.model_config.max_model_len * vllm_config.scheduler_config.max_num_seqs
        tokens = max(tokens, min(context, LARGEST_BUCKET))
    copies_scales = is_compiled(vllm_config) and policy.copies_scales(
        name,
        fused_all_reduce=bool(compilation.pass_config.fuse_allreduce_rms),
        inductor_quantizes=not compilation.is_custom_op_enabled("quant_fp8"),
    )
    return LinearProblem(
        n=config.weight_shape[0],
        k=config.weight_shape[1],
        fp8=dtype_name(current_platform.fp8_dtype()),
        out_dtype=dtype_name(config.out_dtype),
        max_tokens=tokens,
        keep_plain=keep_plain or keep_plain_reason(vllm_config, layer),
        copies_scales=copies_scales,
    )


def engine_refusal(vllm_config: VllmConfig) -> str | None:
    """Return the option for which the plugin leaves every layer to vLLM, or None."""
    if compat.read(vllm_config.kernel_config, "monokernel"):
        return "--monokernel runs whole layers in kernels of its own, which read vLLM's weights"
    return None


def sharing_refusal(vllm_config: VllmConfig) -> str | None:
    """Return why another process takes this one's weights for vLLM's, or the reverse, or None."""
    if compat.read(vllm_config, "model_share_config") is not None:
        return "--model-share-config shares weights in vLLM's own layout"
    is_daemon = any(module in sys.modules for module in compat.DAEMON_MODULES)
    if vllm_config.load_config.load_format == "ipc_cache" or is_daemon:
        return "the weight cache shares weights in vLLM's own layout"
    return None


def linear_refusal(config: LinearConfig, vllm_config: VllmConfig) -> str | None:
    """Return why a linear with this kernel configuration is left to vLLM, or None."""
    # Whoever takes shared weights skips the hook that plans a layer.
    if reason := engine_refusal(vllm_config) or sharing_refusal(vllm_config):
        return reason
    keys = config.weight_quant_key, config.activation_quant_key
    return _scales_refusal(*keys) or policy.linear_refusal(_architecture(vllm_config))


def _scales_refusal(weight_key: Any, activation_key: Any) -> str | None:
    if weight_key and activation_key and not activation_key.scale.static:
        groups = tuple(activation_key.scale.group_shape), tuple(weight_key.scale.group_shape)
        if groups == ((1, BLOCK), (BLOCK, BLOCK)):
            return None
    return "its scales are not dynamic 1x128 for inputs and 128x128 for weights"


def relayout_refusal(vllm_config: VllmConfig) -> str | None:
    """Return why every weight must stay exactly as vLLM lays it out, or None."""
    if reason := sharing_refusal(vllm_config):
        return reason
    if (load_format := vllm_config.load_config.load_format) not in _CHECKPOINT_LOADERS:
        return f"--load-format {load_format} may bring weights that were processed already"
    transfer = vllm_config.weight_transfer_config
    if transfer is not None and transfer.backend not in _WHOLE_WEIGHT_TRANSFERS:
        return f"the {transfer.backend} weight transfer may write into it directly"
    return None


def keep_plain_reason(vllm_config: VllmConfig, layer: Any) -> str | None:
    if reason := relayout_refusal(vllm_config):
        return reason
    if getattr(layer, "is_bmm", False) or compat.forbids_relayout(layer):  # marks, set on few
        return "the model reads it directly"
    hf_config = getattr(vllm_config.model_config, "hf_text_config", None)
    num_layers = getattr(hf_config, "num_hidden_layers", 0)  # with none, no layer is allowed
    return allow_list.keep_plain_reason(_architecture(vllm_config), layer.prefix, num_layers)


def is_compiled(vllm_config: VllmConfig) -> bool:
    """Return whether the model is traced. The mode stays on for models that do not support it."""
    mode = vllm_config.compilation_config.mode
    if mode == CompilationMode.STOCK_TORCH_COMPILE:  # the runner compiles any model
        return True
    return bool(mode and compilation_counter.num_models_seen)


def _architecture(vllm_config: VllmConfig) -> str:
    return getattr(vllm_config.model_config, "architecture", None) or "an unnamed model"


def remember_layer(config: Any, layer: Any) -> None:
    """Let `layer_of` find a layer from its config, which is all that vLLM's selectors are given."""
    config.rocm_moe_layer = weakref.ref(layer)


def layer_of(config: Any) -> Any:
    """Return a config's layer, or None if its model has built the quantisation method itself."""
    return config.rocm_moe_layer() if hasattr(config, "rocm_moe_layer") else None


def fused_shared_experts(config: Any) -> int:
    """Return how many shared experts are appended to a layer's routed ones."""
    layer = layer_of(config)
    return layer.expert_map_manager.num_fused_shared_experts if layer else 0


def experts_problem(config: Any, spec: WeightFormat = BLOCK_FP8) -> ExpertsProblem:
    activation = activation_of(config) or SILU
    width = config.intermediate_size_per_partition
    width = formats.padded_width(spec, width, interleaved=activation.interleaved)
    # Between ranks vLLM sends FP8, which our kernels take if it has a scale for each 128 values.
    sends_tokens = config.dp_size > 1 or config.moe_parallel_config.use_all2all_kernels
    shared = fused_shared_experts(config)
    return ExpertsProblem(
        experts=config.num_local_experts,
        hidden=config.hidden_dim,
        width=width,
        top_k=config.experts_per_token + shared,
        fp8=formats.fp8_type(spec, dtype_name(current_platform.fp8_dtype())),
        dtype=dtype_name(config.in_dtype),
        max_tokens=config.max_num_tokens * config.dp_size,
        global_experts=config.num_experts + shared if config.ep_size > 1 else None,
        quantized_input=sends_tokens and spec == BLOCK_FP8,
        format=spec,
        activation=activation,
        has_bias=config.has_bias,
    )


def activation_of(config: Any) -> Activation | None:
    """Return what vLLM computes between an expert's GEMMs, or None if we have no such kernel."""
    limit, alpha, offset = config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta
    with suppress(TypeError, ValueError):  # such as a limit of 0
        match config.activation.value:
            case "silu" if alpha in (None, 1) and not offset:
                return Activation(limit=limit)
            case "swigluoai" if offset in (None, 1):  # gpt-oss's, whose constants are implied
                return Activation("swigluoai", limit or 7.0, alpha or 1.702, interleaved=True)
            case "swigluoai_uninterleave" if offset == 1:
                return Activation("swigluoai", limit, alpha or 1.0)
            case "gelu" | "gelu_tanh" | "relu2_no_mul" as name if limit is None:
                return Activation(name.removesuffix("_no_mul"))
            case "situ" if limit is None:
                beta, linear = config.activation_situ_beta, config.activation_situ_linear_beta
                return Activation("situ", beta=beta, linear_beta=linear)
    return None


def part_name(layer: Any, name: str, part: Part) -> str:
    """Return the name of the parameter that has a part of "w13" or "w2"."""
    *others, usual = (f"{name}_{suffix}" for suffix in _PART_NAMES[part])
    return next((other for other in others if hasattr(layer, other)), usual)


def values_name(layer: Any, name: str) -> str:
    """Return the name of the parameter that has the values of "w13" or "w2"."""
    return part_name(layer, name, "data")


def values_of(layer: Any, name: str) -> torch.Tensor:
    """Return the values of "w13" or "w2" as vLLM's kernels take them: INT4 in bytes."""
    values = getattr(layer, values_name(layer, name))
    return values.view(torch.uint8) if values.dtype == torch.int32 else values


def is_resident(weight: torch.Tensor) -> bool:
    """Return whether a weight stays in the GPU's memory, so that timing it means something."""
    offloaded = getattr(weight, "_vllm_is_uva_offloaded", False)
    return weight.device == compute_device(weight.device) and not offloaded


def routing_of(router: Any, experts: int) -> Routing:
    """Return what a router computes. Raises `ValueError` if its groups do not fit."""
    kind = type(router).__name__
    fields = {field: getattr(router, name) for field, name in _ROUTER_FIELDS[kind].items()}
    if not fields.get("shared_experts"):
        fields.pop("shared_weight", None)
    return Routing(
        experts=experts,
        top_k=router.top_k,
        renormalize=router.renormalize,
        scoring=router.scoring_func,
        has_bias=correction_bias(router) is not None,
        **fields,
    )


def correction_bias(router: Any) -> torch.Tensor | None:
    is_unbiased = type(router).__name__ in ("FusedTopKRouter", "AiterSharedRoutedFusedMoERouter")
    bias = None if is_unbiased else router.e_score_correction_bias
    return None if bias is None else bias.data


def router_shape(router: Any, experts: int) -> str:
    """Return a router's shape for the report, or else the name of its class."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # a class that we do not know
        return str(routing_of(router, experts))
    return type(router).__name__


def compute_device(where: torch.device) -> torch.device:
    """Return the device that runs a layer: offloaded weights wait on the CPU, for the GPU."""
    if where.type == "cuda" or torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def linear_kernel(layer: torch.nn.Module) -> Any:
    """Return the layer's FP8 linear kernel, or None. Each checkpoint format keeps it elsewhere."""
    for owner in ("scheme", "quant_method"):
        for name in ("fp8_linear", "kernel"):
            kernel = getattr(getattr(layer, owner, None), name, None)
            if hasattr(getattr(kernel, "config", None), "weight_shape"):
                return kernel
    return None

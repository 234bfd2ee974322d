"""vLLM's real ROCm platform in this process, on CPU tensors: enough for layers, not an engine."""

import functools
import importlib
import os
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch

_QUANT = "Tensor! result, Tensor input, Tensor! scale"
_STATIC = "Tensor weight, Tensor scale, float epsilon"
_NORM_QUANT = (
    "Tensor! result, Tensor input, Tensor weight, Tensor! scale, float epsilon, Tensor? scale_ub, "
    "Tensor!? residual"
)
# vLLM's fusion passes name these compiled ops as they are imported. Few are ever run.
_COMPILED_OPS = {
    "dynamic_per_token_scaled_fp8_quant": f"({_QUANT}, Tensor? scale_ub) -> ()",
    "silu_and_mul": "(Tensor! result, Tensor input) -> ()",
    "static_scaled_fp8_quant": (
        "(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None) -> ()"
    ),
    "rms_norm_static_fp8_quant": f"(Tensor! result, Tensor input, {_STATIC}) -> ()",
    "fused_add_rms_norm_static_fp8_quant": (
        f"(Tensor! result, Tensor input, Tensor! residual, {_STATIC}) -> ()"
    ),
    "rms_norm_dynamic_per_token_quant": f"({_NORM_QUANT}) -> ()",
    **dict.fromkeys(
        (
            "dynamic_scaled_fp8_quant",
            "fused_add_rms_norm",
            "fused_qk_norm_rope",
            "rms_norm",
            "rotary_embedding",
            "silu_and_mul_per_block_quant",
            "silu_and_mul_quant",
        ),
        f"({_QUANT}) -> ()",
    ),
    "rms_norm_per_block_quant": f"({_NORM_QUANT}, int group_size, bool is_scale_transposed) -> ()",
}
_GROUP_QUANT = (
    "(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, "
    "float fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, "
    "bool dummy_is_tma_aligned) -> ()"
)
_DEVICE_NAMES = {"MI300X": "AMD_Instinct_MI300X"}  # as vLLM's tuned configurations are filed


def _importing_for(arch):
    card = SimpleNamespace(gcnArchName=arch)
    return patch("torch.cuda.get_device_properties", lambda *_: card)


def _group_quant(x, q, scale, *_):
    from .oracles import quantized

    values, scales = quantized(x, q.dtype)
    q.copy_(values)
    scale.copy_(scales)


def define_group_quant():
    name = "_C::per_token_group_fp8_quant"
    torch.library.define(name, _GROUP_QUANT)
    torch.library.register_fake(name, lambda *_, **__: None)
    torch.library.impl(name, "CPU", _group_quant)


def _norm_group_quant(q, x, weight, scale, epsilon, _, residual, *__):
    total = x.float() if residual is None else x.float() + residual.float()
    if residual is not None:
        residual.copy_(total)
    normed = torch.nn.functional.rms_norm(total, weight.shape, weight.float(), epsilon)
    _group_quant(normed.to(x.dtype), q, scale)


def _static_quant(q, x, scale, *_):
    limit = torch.finfo(q.dtype).max
    q.copy_((x.float() / scale).clamp(-limit, limit))


@functools.cache
def start():
    """vLLM fixes its platform as it is imported, so this comes first, with aiter's double found."""
    from .engine import OFFLINE_ON_LOOPBACK

    os.environ.update(OFFLINE_ON_LOOPBACK, VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")  # or vLLM disables Triton
    for name, schema in _COMPILED_OPS.items():
        torch.library.define(f"_C::{name}", schema)
        torch.library.register_fake(f"_C::{name}", lambda *_, **__: None)
    define_group_quant()
    torch.library.impl("_C::rms_norm_per_block_quant", "CPU", _norm_group_quant)
    torch.library.impl("_C::static_scaled_fp8_quant", "CPU", _static_quant)

    with _importing_for("gfx950"), patch.dict(os.environ, VLLM_ROCM_USE_AITER="1"):
        import vllm.platforms
        from vllm.platforms.rocm import RocmPlatform

        RocmPlatform.dispatch_key, RocmPlatform.device_type = "CPU", "cpu"
        RocmPlatform.dist_backend = "gloo"
        RocmPlatform.is_pin_memory_available = classmethod(lambda cls: False)
        RocmPlatform.num_compute_units = classmethod(lambda cls, *_: 256)
        vllm.platforms._current_platform = RocmPlatform()
        import vllm.compilation.passes.pass_manager
        from vllm import distributed
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.quantization.utils import fp8_utils
        from vllm.model_executor.models import registry
        from vllm.v1.worker.workspace import init_workspace_manager

    from .cpu_kernels import block_scaled_mm

    fp8_utils.w8a8_triton_block_scaled_mm = block_scaled_mm
    init_workspace_manager(torch.device("meta"))
    registry._run_in_subprocess = lambda inspect: inspect()
    torch.accelerator.empty_cache = lambda: None
    with set_current_vllm_config(VllmConfig()):
        rendezvous = f"file://{tempfile.mkdtemp()}/store"
        distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)


def switch_to(gpu):
    """Have vLLM read the architecture and its switches again."""
    from vllm import _aiter_ops
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.platforms import current_platform, rocm
    from vllm.v1.attention.selector import _cached_get_attn_backend

    with _importing_for(gpu.arch):
        importlib.reload(rocm)
    name = _DEVICE_NAMES.get(gpu.name, gpu.name)
    type(current_platform).get_device_name = classmethod(lambda cls, device_id=0: name)
    _aiter_ops.FP8_DTYPE = current_platform.fp8_dtype()
    rocm_aiter_ops.refresh_env_variables()
    fp8_utils.get_device_name_as_file_name.cache_clear()
    fp8_utils.get_w8a8_block_fp8_configs.cache_clear()
    get_moe_configs.cache_clear()
    _cached_get_attn_backend.cache_clear()

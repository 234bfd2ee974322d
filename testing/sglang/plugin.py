"""The harness's own SGLang plugin: what SGLang needs to run its GPU code on CPU tensors."""

import sys
from importlib import import_module

import torch

from ..plugins import apply_scenario, scenario

ENTRY_POINTS = "[sglang.srt.plugins]\nharness = testing.sglang.plugin:register\n"


def register():
    apply_scenario()
    if scenario().get("cpu", True):
        _run_without_a_gpu()
        _run_mla_without_a_gpu()
        _run_qk_norm_without_a_gpu()
        _run_experts_without_a_gpu()
    if ranks := scenario().get("break_planning"):
        _break_planning(ranks)
    if scenario().get("show_calls"):
        _show_calls("router", "router")
        _show_calls("linear_op", "linear")
        _show_calls("experts_op", "experts")
        _show_calls("served_block", "moe")
        _show_fp8_inputs()


def _break_planning(ranks):
    """On these ranks, planning the first router raises before the ranks have heard each other."""
    from rocm_moe_plugin.engines.sglang import router

    right = router._routing

    def raise_once(*args):
        router._routing = right
        if torch.distributed.get_rank() in ranks:
            raise KeyError("planted")
        return right(*args)

    router._routing = raise_once


def _show_calls(module, operator):
    """Log each call that a layer makes. The self-check does not go through the adapter."""
    adapter = import_module(f"rocm_moe_plugin.engines.sglang.{module}")
    run = getattr(adapter, f"run_{operator}")

    def show(backend, *args, **kwargs):
        print(f"harness: {operator} on {backend}", flush=True)
        return run(backend, *args, **kwargs)

    setattr(adapter, f"run_{operator}", show)


def _show_fp8_inputs():
    from rocm_moe_plugin.engines.sglang import linear_op

    run = linear_op.run_linear

    def show(backend, x, x_scale, *rest):
        if x_scale is not None:
            print("harness: FP8 input", flush=True)
        return run(backend, x, x_scale, *rest)

    linear_op.run_linear = show


def _run_without_a_gpu():
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.rotary_embedding import base, factory

    standard.get_device = lambda: "cpu"  # for the map of a rank's experts
    base._is_cpu = True  # or it imports vLLM's kernel
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])  # that one knows YaRN only
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    compressed_tensors._is_hip = True  # or INT4 experts go to Marlin
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and name.endswith((".fp8_kernel", "_triton_config")):
            module.get_device_name = lambda *_: "CPU"  # its Triton kernels look up their settings


def _run_mla_without_a_gpu():
    """Prompts too take the absorbed form, since `torch_native` attends only over the cache. Its
    matrices are built from `kv_b_proj` in bf16, as on NVIDIA, since `bmm_fp8` is a GPU kernel."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.models.deepseek_common import deepseek_weight_loader as loader

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)
    loader.block_quant_to_tensor_quant = lambda *args: (
        loader.block_quant_dequant(*args, torch.bfloat16),
        1.0,
    )


def _run_qk_norm_without_a_gpu():
    """MiniMax's, in two halves with an all-reduce between them."""
    from sglang.srt.models import minimax_m2

    def sums_of_squares(q, k):
        return torch.stack([x.float().square().sum(1, keepdim=True) for x in (q, k)])

    def normalize(q, k, q_weight, k_weight, sums, ranks, eps):
        return [
            (x * (total / (ranks * x.shape[1]) + eps).rsqrt() * weight).to(x.dtype)
            for x, weight, total in zip((q, k), (q_weight, k_weight), sums, strict=True)
        ]

    minimax_m2.rms_sumsq_serial, minimax_m2.rms_apply_serial = sums_of_squares, normalize


def _run_experts_without_a_gpu():
    """SGLang's own experts and softmax router, which the plugin compares itself with."""
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    from . import stand_ins

    schemas = torch.ops.sglang
    fused_moe.outplace_fused_experts = stand_ins.experts(schemas.outplace_fused_experts)
    total = stand_ins.experts(schemas.inplace_fused_experts)
    fused_moe.inplace_fused_experts = lambda x, *rest, **more: x.copy_(total(x, *rest, **more))
    topk.topk_softmax = stand_ins.topk_softmax

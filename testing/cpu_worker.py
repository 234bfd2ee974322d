"""The worker of the CPU test platform."""

import os
from contextlib import nullcontext
from functools import partial, wraps

import torch
import vllm.model_executor.kernels.linear as linear_kernels
from triton.runtime import interpreter
from vllm import _cpu_ops, _custom_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.workspace import init_workspace_manager

from . import cpu_kernels
from .oracles import FN, FNUZ, quantized
from .plugins import scenario
from .rocm_platform import define_group_quant


def use_stock_linear():
    """The stock kernel is vLLM's Triton one, as on an AMD GPU without aiter. Its launch is
    replaced, since the interpreter would truncate its bf16 output."""
    kernel = linear_kernels.TritonFp8BlockLinearKernel
    kernel.is_supported = classmethod(lambda cls, capability=None: (True, None))
    fp8_utils.w8a8_triton_block_scaled_mm = cpu_kernels.block_scaled_mm
    # The arithmetic of vLLM's compiled quantiser. Its torch one divides, and rounds ties apart.
    QuantFP8._quantize_group_native = lambda self, x: quantized(x, FN)
    linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(current_platform._enum, []).append(kernel)


def use_quantizer_op():
    """Trace vLLM's quantiser as the one op that it is on a GPU, not as its torch arithmetic."""
    define_group_quant()

    def quantize(self, x):
        q = torch.empty(x.shape, dtype=FN)
        scale = torch.empty(x.shape[0], x.shape[1] // 128, dtype=torch.float32)
        torch.ops._C.per_token_group_fp8_quant(x, q, scale, 128, 1e-10, -448, 448, *[False] * 3)
        return q, scale

    QuantFP8._quantize_group_native = quantize


def use_stock_linear_on_aiter():
    """With aiter on, the stock kernel is aiter's plain GEMM."""
    import aiter

    fp8_utils.w8a8_triton_block_scaled_mm = lambda a, b, a_scale, b_scale, _, dtype: (
        aiter.gemm_a8w8_blockscale(a, b, a_scale, b_scale, dtype)
    )


def use_stock_int4_experts():
    """The stock class is vLLM's Triton one, as on an AMD GPU, with its launches replaced."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonWNA16Experts
    from vllm.model_executor.layers.quantization import auto_awq, moe_wna16
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as method,
    )

    TritonWNA16Experts.apply = cpu_kernels.int4_experts
    choice = method.WNA16MoEBackend.TRITON, TritonWNA16Experts
    method.select_wna16_moe_backend = moe_wna16.select_wna16_moe_backend = lambda **_: choice
    auto_awq.check_moe_marlin_supports_layer = lambda *_, **__: False  # as on ROCm
    auto_awq.AutoAWQConfig.get_min_capability = classmethod(lambda cls: -1)


def use_stock_dense_experts():
    """Likewise for 16-bit experts, which vLLM would leave to an out-of-tree platform."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    stock = TritonExperts.apply

    def apply(self, *args, **call):
        run = cpu_kernels.dense_experts if self.w1_scale is None else stock
        return run(self, *args, **call)

    TritonExperts.apply = wraps(stock)(apply)
    choice = method.UnquantizedMoeBackend.TRITON, TritonExperts
    method.select_unquantized_moe_backend = lambda **_: choice


def sum_dots_in_fp64():
    """Make `tl.dot` on FP8 values exact, and so the same on every CPU. The interpreter leaves it
    to numpy's BLAS, whose order of fp32 sums depends on the instruction set."""
    dot, fp8 = interpreter.InterpreterBuilder.create_dot, {"fp8e4nv": FN, "fp8e4b8": FNUZ}

    def exact(builder, a, b, total, *options):
        if not a.dtype.is_fp8():
            return dot(builder, a, b, total, *options)
        x, w = (torch.tensor(t.data).view(fp8[t.dtype.name]).float().double() for t in (a, b))
        return interpreter.TensorHandle((x @ w).float().numpy() + total.data, total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = exact


def _on_fp32_logits(route, *, gating_output, **arguments):
    return route(gating_output=gating_output.float(), **arguments)


class HarnessWorker(cpu_worker.CPUWorker):
    def __init__(self, *args, **kwargs):
        _cpu_ops.mla_decode_kvcache_cpu = cpu_kernels.mla_decode
        _cpu_ops.cpu_attn_reshape_and_cache = cpu_kernels.write_cache
        _cpu_ops.cpu_attention_with_kv_cache = cpu_kernels.attention
        _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        _custom_ops.gather_and_maybe_dequant_cache = cpu_kernels.gather_latents
        _custom_ops.topk_sigmoid = cpu_kernels.topk_sigmoid
        _custom_ops.topk_softmax = cpu_kernels.topk_softmax
        # Compiled for a GPU, vLLM's grouped router scores in fp32. Here it would round each step.
        grouped_topk_router.grouped_topk = partial(
            _on_fp32_logits, grouped_topk_router.grouped_topk
        )
        mla_attention.get_mla_prefill_backend = lambda *_, **__: (
            MLAPrefillBackendEnum.CPU.get_class()
        )
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.accelerator.empty_host_cache = lambda: None
        FixFunctionalizationPass.__call__ = lambda self, graph: None  # it is for CUDA ops alone
        cpu_worker.get_worker_memory_nodes = lambda _, nodes=cpu_worker.get_worker_memory_nodes: (
            nodes(None)
        )
        use_stock_linear()
        if scenario().get("gpu_graph"):
            use_quantizer_op()
        use_stock_int4_experts()
        use_stock_dense_experts()
        if os.environ.get("VLLM_ROCM_USE_AITER") == "1":
            use_stock_linear_on_aiter()
        sum_dots_in_fp64()
        super().__init__(*args, **kwargs)

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def _should_warm_up_model(self):
        return False  # the sampler's top-k kernel does not run in Triton's interpreter

"""vLLM's own router, linear and experts, built as a model would build them, with no server."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config

from ...experts.problem import ExpertsProblem
from ...formats.block_fp8 import BlockScaleWeight
from ...formats.spec import BLOCK, BLOCK_FP8, PLAIN, SILU
from ...gemm.linear.problem import LinearProblem
from ...planning.selection import Ownership
from ...runtime import device
from ...topk.dispatch import empty_outputs, with_shared_columns
from ...topk.problem import RouterProblem
from ..patches import applied, wrap
from ..standalone import Standalone, as_in_a_checkpoint


@functools.cache
def _config() -> Any:
    """Return a config with vLLM's custom ops on, as its quantiser is for block-FP8 models."""
    return VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))


@contextmanager
def _building(where: torch.device) -> Iterator[None]:
    with set_current_vllm_config(_config()), torch.device(where), torch.no_grad():
        yield


def router(problem: RouterProblem, bias: torch.Tensor | None) -> Standalone:
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe
    from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

    from .layer_facts import compute_device
    from .router import engine_kernel

    routing, grouped, where = problem.routing, problem.grouped, compute_device(torch.device("cpu"))
    if routing.shared_experts:  # a layer would fill the buffer that the grouped router writes to
        picks = empty_outputs(torch.empty(problem.max_tokens, 0, device=where), routing.top_k)
        rocm_aiter_moe.aiter_topK_meta_data = with_shared_columns(*picks, routing)
    with _building(torch.device("cpu")):  # a router has no tensors of its own
        built = create_fused_moe_router(
            top_k=routing.top_k,
            global_num_experts=routing.experts,
            renormalize=routing.renormalize,
            use_grouped_topk=grouped,
            num_expert_group=routing.num_groups if grouped else None,
            topk_group=routing.topk_groups if grouped else None,
            scoring_func=routing.scoring,
            routed_scaling_factor=routing.scale,
            e_score_correction_bias=bias,
            num_fused_shared_experts=routing.shared_experts,
        )
    kernel = engine_kernel(built, routing, device.describe(where).arch)
    return Standalone(kernel, lambda x: built._compute_routing(x, x, None), True)


def linear(problem: LinearProblem, weight: BlockScaleWeight) -> Standalone:
    from vllm.model_executor.layers.quantization.utils import quant_utils

    from . import compat, stock

    dtype = getattr(torch, problem.out_dtype)
    layer: Any = torch.nn.Module()
    parts = (torch.nn.Parameter(part, requires_grad=False) for part in as_in_a_checkpoint(weight))
    layer.weight, layer.weight_scale_inv = parts
    layer.weight_block_size, layer.orig_dtype, layer.input_scale = [BLOCK, BLOCK], dtype, None
    config = compat.linear_class("Fp8LinearLayerConfig")(
        weight_quant_key=quant_utils.kFp8Static128BlockSym,
        activation_quant_key=quant_utils.kFp8Dynamic128Sym,
        input_dtype=dtype,
        out_dtype=dtype,
        weight_shape=(problem.n, problem.k),
    )
    with _building(weight.data.device):
        kernel = stock.stock_kernel(config)
        kernel.process_weights_after_loading(layer)
        described = stock.describe(kernel)

    def run(x: torch.Tensor, x_scale: torch.Tensor | None) -> torch.Tensor:
        if x_scale is None:
            return kernel.apply_weights(layer, x)
        if kernel.quant_fp8.column_major_scales:
            x_scale = x_scale.T.contiguous().T
        return kernel.apply_block_scaled_mm(x, layer.weight, x_scale, layer.weight_scale_inv)

    # On a weight of ours it would lose the padding that ROCm gives its rows, and so some speed.
    takes_plain = described.weights.takes_plain
    if takes_plain and not layer.weight.is_contiguous():
        described = replace(described, weights=Ownership("shared", PLAIN))
    return Standalone(described, run, takes_plain)


def experts(problem: ExpertsProblem, w13: BlockScaleWeight, w2: BlockScaleWeight) -> Standalone:
    """Build vLLM's experts: under expert parallelism, those of the last rank."""
    from vllm.model_executor.layers.fused_moe import layer as factory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    from . import compat
    from .experts_choice import engine_kernel

    if problem.format != BLOCK_FP8 or problem.activation != SILU or problem.has_bias:
        raise NotImplementedError("only block-FP8 experts with SiLU and no biases are built alone")
    where, total = w13.data.device, problem.global_experts or problem.experts
    _start_one_rank(where)
    ranks = total // problem.experts
    parallel = replace(
        factory.FusedMoEParallelConfig.make_no_parallel(),
        ep_size=ranks,
        ep_rank=ranks - 1,
        use_ep=ranks > 1,
    )
    build = compat.moe_factory()
    patch = wrap(factory, "make_parallel_config", lambda *_, **__: parallel)
    with _building(where), applied([patch]):
        _config().compilation_config.static_forward_context.clear()
        _config().scheduler_config.max_num_batched_tokens = problem.max_tokens
        layer = build(
            num_experts=total,
            top_k=problem.top_k,
            hidden_size=problem.hidden,
            intermediate_size=problem.width,
            params_dtype=getattr(torch, problem.dtype),
            quant_config=Fp8Config(True, weight_block_size=[BLOCK, BLOCK]),
            prefix="model.layers.0.mlp.experts",
        ).routed_experts
        _config().compilation_config.static_forward_context.clear()  # it would keep the weights
        for name, weight in (("w13", w13), ("w2", w2)):
            data, scale = as_in_a_checkpoint(weight)
            getattr(layer, f"{name}_weight").data = data
            getattr(layer, f"{name}_weight_scale_inv").data = scale
        method = layer.quant_method
        method.process_weights_after_loading(layer)
    kernel = engine_kernel(method.experts_cls, problem, device.describe(where))
    return Standalone(kernel, layer.forward_modular)


@functools.cache
def _start_one_rank(where: torch.device) -> None:
    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(where)
    if not distributed.model_parallel_is_initialized():
        with _building(torch.device("cpu")), tempfile.TemporaryDirectory() as folder:
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)

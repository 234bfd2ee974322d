"""SGLang's own linear and Triton experts, with no server. Its router runs only in one."""

from __future__ import annotations

import functools

import torch
from sglang.srt import server_args
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod

from ...experts.problem import ExpertsProblem
from ...gemm.problem import BLOCK, LinearProblem
from ...gemm.weight import BlockScaleWeight
from ..sglang import stock
from .kernel import Standalone, as_in_a_checkpoint


@functools.cache
def _take_default_options() -> None:
    options = server_args.ServerArgs(model_path="dummy")  # SGLang's name for no model
    if hasattr(options, "resolve_once"):
        options.resolve_once()
    server_args.set_global_server_args_for_scheduler(options)


def linear(problem: LinearProblem, weight: BlockScaleWeight) -> Standalone:
    _take_default_options()
    method = Fp8LinearMethod(Fp8Config(True, weight_block_size=[BLOCK, BLOCK]))
    n, k, dtype = problem.n, problem.k, getattr(torch, problem.out_dtype)
    layer = LinearBase(k, n, params_dtype=dtype)  # the method reads its defaults
    with torch.device(weight.data.device):
        method.create_weights(layer, k, [n], k, n, dtype, skip_block_quant_check=True)
    layer.weight.data, layer.weight_scale_inv.data = as_in_a_checkpoint(weight)
    kernel = stock.describe_linear(method.w8a8_block_fp8_linear, layer.weight)
    method.process_weights_after_loading(layer)
    return Standalone(kernel, lambda x, _: method.apply(layer, x))


def experts(problem: ExpertsProblem, w13: BlockScaleWeight, w2: BlockScaleWeight) -> Standalone:
    from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts

    from ..sglang.experts import describe_experts

    if problem.global_experts:
        raise NotImplementedError("under expert parallelism it needs a server's dispatcher")
    _take_default_options()
    counts = {"num_experts": problem.experts, "num_local_experts": problem.experts}
    config = MoeRunnerConfig(**counts, top_k=problem.top_k, inplace=False)  # x is timed again
    scales = {"w1_scale": w13.scale, "w2_scale": w2.scale, "block_shape": [BLOCK, BLOCK]}

    def run(x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        routed = topk_weights, topk_ids, None
        return fused_experts(x, w13.data, w2.data, routed, config, use_fp8_w8a8=True, **scales)

    return Standalone(describe_experts(problem, w13.data.device), run)

"""Our entry in vLLM's list of FP8 block-scale linear kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
import vllm.model_executor.kernels.linear as kernels
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.platforms import current_platform

from ...gemm.problem import BPRESHUFFLE, LinearProblem
from ...libraries import missing
from ...tensors import dtype_name
from ..entries import linear_entry
from ..patches import Patch, require, set_item
from ..planner import Planner
from . import cache_key, linear_op, quantize_pass, stock, transposed_producers, weights
from .layer_facts import copies_scales, keep_plain_reason, max_tokens
from .release import shuffle_refusal
from .stand_aside import linear_refusal


def patches(planner: Planner) -> list[Patch]:
    by_platform, by_backend = "_POSSIBLE_FP8_BLOCK_KERNELS", "_LINEAR_BACKEND_KERNEL_MAP"
    ours, platform = RocmMoeLinearKernel, current_platform._enum
    others = require(kernels, by_platform).get(platform, [])
    transposed_producers.define_ops()
    ours.planner = planner
    return [
        # First in the list: the public way appends, and we would never be chosen.
        set_item(kernels, by_platform, platform, [ours, *others]),
        # Or `--linear-backend aiter` would drop us.
        set_item(kernels, by_backend, "aiter", require(kernels, by_backend)["aiter"] | {ours}),
        quantize_pass.patch(),
        *weights.patches(),
    ]


class RocmMoeLinearKernel(Fp8BlockScaledMMLinearKernel):
    """vLLM makes one for each layer. It is the stock kernel until it has planned otherwise."""

    planner: ClassVar[Planner]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vllm_config = get_current_vllm_config()
        self.stock = stock.stock_kernel(config, RocmMoeLinearKernel)
        self.problem: LinearProblem | None = None
        self.plan: str | None = None
        self.wants_transposed_scale = False
        if self.quant_fp8.use_aiter and missing("aiter"):
            self.quant_fp8.use_aiter = self.stock.quant_fp8.use_aiter = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = linear_refusal(config, get_current_vllm_config())
        return reason is None, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        """Plan the layer and lay its weight out. A reload keeps the first load's plan."""
        name: str = getattr(layer, "prefix", "")
        n, k = self.config.weight_shape
        problem = self.problem = self.problem or LinearProblem(
            n=n,
            k=k,
            fp8=dtype_name(current_platform.fp8_dtype()),
            out_dtype=dtype_name(self.config.out_dtype),
            max_tokens=max_tokens(self.vllm_config, name),
            keep_plain=keep_plain_reason(self.vllm_config, layer)
            or shuffle_refusal(self.planner.settings),
            copies_scales=copies_scales(self.vllm_config, name),
        )
        stands_in = stock.last_resort(self.stock) is self.stock
        engine = replace(stock.describe(self.stock), stands_in=stands_in)
        plan = self.planner.plan_linear(problem, engine, layer.weight.device)

        if plan.intended.backend == "engine":
            runs = self.stock
            self.stock.process_weights_after_loading(layer)
        else:
            runs = stock.last_resort(self.stock)
            self.plan = repr((problem, engine))
            self.wants_transposed_scale = (
                plan.intended.backend == "aiter" and plan.intended.layout == BPRESHUFFLE
            )
            linear_op.served[self.plan] = linear_op.Served(plan.choice, runs)
            schedule = plan.intended.schedule
            backends = set(schedule.backends) if schedule else {plan.intended.backend}
            weights.prepare(
                layer,
                super().process_weights_after_loading,
                plan.choice.layout,
                keep_padding=bool(problem.keep_plain) and backends == {"triton"},
            )
            if self.wants_transposed_scale and plan.choice.backend == "aiter":
                transposed_producers.check_producers(
                    self.planner, self.vllm_config, name, layer.weight
                )
        cache_key.traced[name] = repr((self.plan, plan.intended.backend))
        self.planner.report.layers[name] = linear_entry(problem, plan.choice, type(runs).__name__)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, **kwargs: Any
    ) -> torch.Tensor:
        if self.plan is None:
            return self.stock.apply_weights(layer, x, bias, **kwargs)
        if torch.compiler.is_compiling():
            # Trace vLLM's own quantiser, for its fusions to find. Our pass takes what they leave.
            return super().apply_weights(layer, x, bias, **kwargs)
        weight, scale = layer.weight, getattr(layer, weights.scale_name(layer))
        y = linear_op.linear(
            x.flatten(0, -2), None, weight, scale, self.config.out_dtype, self.plan, False
        )
        if bias is not None:
            y = (y + bias).to(self.config.out_dtype)
        return y.view(*x.shape[:-1], weight.shape[0])

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        if self.plan is None:
            return self.stock.apply_block_scaled_mm(A, B, As, Bs)
        return torch.ops.rocm_moe.vllm_linear(
            A, As, B, Bs, self.config.out_dtype, self.plan, self.wants_transposed_scale
        )

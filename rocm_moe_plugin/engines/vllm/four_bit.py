"""The quantisation method of four-bit experts that we serve.

vLLM's quantisation method for the checkpoint still creates and loads the parameters. For a layer
that we serve, `ServedMethod` takes over the rest: vLLM would pad and repack the weights for its
own kernel, and ours read the checkpoint's bytes.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEQuantConfig,
    int4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.utils import replace_parameter

from ...formats.spec import PLAIN, Part
from ...formats.weight import Parts, view_weight
from ..mxfp4_scales import SCALES
from ..patches import applied, set_on
from . import compat, formats, weights
from .layer_facts import part_name, values_of


def take_over(method: Any) -> None:
    """Make one of vLLM's quantisation methods a `ServedMethod`."""
    _mix_in(method, ServedMethod)
    method.mxfp4_backend = Mxfp4MoeBackend.EMULATION  # if a model asks: bytes as loaded


def watch_scales(method: Any) -> None:
    """Make a method that leaves MXFP4 as it was loaded a `WatchedMethod`."""
    _mix_in(method, WatchedMethod)


def _mix_in(method: Any, ours: type) -> None:
    config = get_current_vllm_config()
    method.__class__ = _mixed_class(ours, method.__class__)
    updates = config.weight_transfer_config is not None
    method.scales_may_change = updates or config.parallel_config.enable_eplb


def _load_local_zeros(
    layer: Any,
    load: Any,
    param: Any,
    loaded_weight: Any,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    **options: Any,
) -> Any:
    """Load AWQ's zero points under expert parallelism.

    vLLM's loader takes a global id for a local one, and the expert rank for a shard's number.
    """
    if (local := layer._map_global_expert_id_to_local_expert_id(expert_id)) == -1:
        return False
    rank = set_on(
        sys.modules[load.__module__],
        "get_tensor_model_parallel_rank",
        lambda: layer.moe_config.tp_rank,
    )
    with applied([rank]):
        return load(param, loaded_weight, weight_name, shard_id, local, **options)


@functools.cache
def _mixed_class(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {})  # vLLM's loaders go by the name


class WatchedMethod(FusedMoEMethodBase):
    """vLLM's own post-load step, and then a look at the scales, which pick our MXFP4 decoder."""

    experts_cls: Any
    scales_may_change: bool

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        for name in "w13", "w2":
            scale = part_name(layer, name, "scale")
            parts: Parts = {"data": values_of(layer, name), "scale": getattr(layer, scale)}
            weight = view_weight(self.experts_cls.problem.format, parts)
            SCALES.inspect(weight, f"{layer.layer_name}.{scale}", may_change=self.scales_may_change)


class ServedMethod(FusedMoEMethodBase):
    """All that a quantisation method does once its weights are loaded."""

    experts_cls: Any
    scales_may_change: bool  # while graphs hold the kernels
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_pre_processed_weights = False  # the weight cache's would be in another layout
    supports_eplb = True

    def maybe_roundup_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.experts_cls.problem.hidden, self.experts_cls.problem.width

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        for name in ("w13_qzeros", "w2_qzeros") if self.moe.ep_size > 1 else ():
            if (zero := getattr(layer, name, None)) is not None:
                zero.weight_loader = functools.partial(_load_local_zeros, layer, zero.weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        spec = self.experts_cls.problem.format
        for name in "w13", "w2":
            values, scale = part_name(layer, name, "data"), part_name(layer, name, "scale")
            grids = [
                part_name(layer, name, part) for part in ("scale", "zero") if part in spec.parts
            ]
            if compat.is_transposed(getattr(layer, values)):
                weights.mark_relaid(layer, as_loaded=False)
                for each in values, *grids:
                    replace_parameter(layer, each, getattr(layer, each).data.mT.contiguous())
            for grid in grids:
                weights.prepare_scale(layer, grid)
            if (divisor := getattr(layer, f"{name}_weight_global_scale", None)) is not None:
                replace_parameter(layer, part_name(layer, name, "global_scale"), 1 / divisor.data)
            weight = view_weight(spec, self._parts(layer, name), PLAIN)
            weight.check(name)
            if weight.spec != spec:
                raise ValueError(f"{layer.layer_name}.{values} is in {weight.spec}, not in {spec}")
            SCALES.inspect(weight, f"{layer.layer_name}.{scale}", may_change=self.scales_may_change)
        config = self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        tables = layer._expert_routing_tables()
        prepare = maybe_make_prepare_finalize(self.moe, config, tables, allow_new_interface=True)
        self.moe_kernel = FusedMoEKernel(prepare, self.experts_cls(self.moe, config))

    def _parts(self, layer: Any, name: str) -> dict[Part, torch.Tensor]:
        """Return the parameters of "w13" or "w2", as vLLM's kernels and ours both take them."""
        spec = self.experts_cls.problem.format
        names = {part: part_name(layer, name, part) for part in spec.parts}
        parts = {part: getattr(layer, each) for part, each in names.items() if hasattr(layer, each)}
        if (each := parts.get("global_scale")) is not None and each.dim() == 2:
            parts["global_scale"] = each.squeeze(1)  # with no gate it is [E, 1]
        if "zero" in parts:
            parts["zero"] = view_weight(spec, parts).parts()["zero"]
        return parts

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        spec, (w13, w2) = (
            self.experts_cls.problem.format,
            (self._parts(layer, n) for n in ("w13", "w2")),
        )
        dtype = formats.ROWS[spec].dtype or ""
        scales: dict[str, Any] = {"w1_scale": w13["scale"], "w2_scale": w2["scale"]}
        scales |= {"w1_zp": w13.get("zero"), "w2_zp": w2.get("zero")}
        if dtype == "int4_w4a16" and not self.moe.has_bias:  # for vLLM's own kernel to take calls
            return int4_w4a16_moe_quant_config(**scales, block_shape=[0, spec.group])
        # vLLM's loaders have zeroed w2's bias on every tensor-parallel rank but the first.
        return FusedMoEQuantConfig.make(
            weight_dtype=dtype.partition("_")[0],
            g1_alphas=w13.get("global_scale"),
            g2_alphas=w2.get("global_scale"),
            w1_bias=layer.w13_bias if self.moe.has_bias else None,
            w2_bias=layer.w2_bias if self.moe.has_bias else None,
            **scales,
        )

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        return self.moe_kernel.apply(
            x,
            values_of(layer, "w13"),
            values_of(layer, "w2"),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

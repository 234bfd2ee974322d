"""What the ranks hold of a model: their routers, linears and experts, as shapes."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..formats.spec import BLOCK_FP8, SILU, Activation, WeightFormat
from ..runtime.files import InputError
from ..topk.problem import Routing
from . import layers, moe
from .config import Config
from .identify import identify
from .quantization import Quantization
from .schemes import NOT_QUANTIZED

MAX_LAYERS = 1024
# Shared experts are cut by TP like any MLP, whole on every rank, or fused into the routed experts.
SharedLayout = Literal["cut", "whole", "fused"]


@dataclass(frozen=True)
class ExpertsShape:
    experts: int  # on this rank, with any fused shared ones
    hidden: int
    width: int  # on this rank
    format: WeightFormat = BLOCK_FP8
    activation: Activation = SILU
    has_bias: bool = False


class SharedExperts(NamedTuple):
    """The facts on which an engine decides whether to fuse a model's shared experts."""

    architecture: str = ""  # of the language model
    routed: int = 0
    fusable: int = 0  # how many routed experts they amount to; 0 if they differ from those


def _by_key() -> dict[Any, list[str]]:
    return defaultdict(list)


@dataclass
class Shard:
    """One rank's shapes, each with the names of the layers that have it.

    Where the ranks hold different numbers of experts, `experts` has a shape for each number.
    """

    config: Config
    architecture: str
    num_layers: int
    dtype: str
    quant_method: str
    routing: Routing | None = None
    shared: SharedExperts = field(default_factory=SharedExperts)
    fused_experts: int = 0
    routers: dict[Routing, list[str]] = field(default_factory=_by_key)
    linears: dict[tuple[int, int], list[str]] = field(default_factory=_by_key)  # those in block FP8
    experts: dict[ExpertsShape, list[str]] = field(default_factory=_by_key)
    # Layers that no kernel of ours takes, by operator and what they are.
    unserved: dict[tuple[str, str], list[str]] = field(default_factory=_by_key)
    biased: set[str] = field(default_factory=set)  # the linears with a bias
    row_parallel: set[str] = field(default_factory=set)  # the linears whose K is cut by TP
    quantized_gates: set[str] = field(default_factory=set)
    four_bit_inputs: bool = False  # the checkpoint asks for them in its experts
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.config.name


def shard_of(
    config: Config, tp: int = 1, ep: int = 1, shared: SharedLayout = "cut", dp: int = 1
) -> Shard:
    """Return one rank's shard, as `config.engine` builds it.

    Experts are dealt to `ep` ranks, and each is cut `tp / ep` ways. If `ep` is the larger, the
    other layers run in `ep / tp` data-parallel copies.

    In vLLM, `dp` copies that do not deal out the experts cut them further. In SGLang, the `tp`
    ranks run attention in `dp` groups.
    """
    if config.engine == "sglang" and tp % dp:
        raise InputError(f"{dp} attention groups do not divide --tp {tp}")
    attention_tp, experts_tp = (tp // dp, tp) if config.engine == "sglang" else (tp, tp * dp)
    if tp % ep and ep % tp:
        raise InputError(f"one of --tp {tp} and --ep {ep} must be a multiple of the other")
    architecture, config = identify(config)
    family, quantization = config.family, Quantization(config)
    # Engines serve a float32 checkpoint in 16 bits.
    dtype = "float16" if config.word("dtype", "torch_dtype") == "float16" else "bfloat16"
    mixers = moe.mixers(config)[:MAX_LAYERS] if family.one_mixer_a_layer else []
    num_layers = len(mixers) or config.size("num_hidden_layers", most=MAX_LAYERS)
    shard = Shard(config, architecture, num_layers, dtype, quantization.method)
    if not family.attention:
        shard.notes.append(f"the attention linears of {architecture} are not listed")
    if "mamba" in mixers:
        shard.notes.append(f"the Mamba linears of {architecture} are not listed")
    if config.engine == "vllm" and family.vllm_sequence_parallel and ep > tp and shared == "cut":
        shared = "whole"
    sparse = [layer for layer in range(num_layers) if moe.is_sparse(config, layer)]
    module = f"{family.moe}.{family.shared_expert}"
    if sparse:
        shard.routing = moe.routing(config)
        fusable = min(_fusable_experts(config, quantization, layer, module) for layer in sparse)
        shard.shared = SharedExperts(family.architectures[0], shard.routing.experts, fusable)
        shard.fused_experts = fusable if shared == "fused" else 0
        fewest, fuller = divmod(shard.routing.experts, ep)
        if not fewest:
            raise InputError(f"--ep {ep} is more than the {fuller} experts of {config.name}")
        if fuller:
            shard.notes.append(
                f"{fuller} of the {ep} ranks hold {fewest + 1} experts, and the rest {fewest}"
            )
    for layer in range(num_layers):
        holds = mixers[layer : layer + 1] or ("attention", "mlp")
        linears = (
            list(layers.attention(config, layer, attention_tp)) if "attention" in holds else []
        )
        if "mlp" in holds and (layer not in sparse or family.mlp_beside_experts):
            linears += layers.mlp(config, family.dense_mlp, layers.dense_width(config, layer), tp)
            linears += layers.per_layer_inputs(config)
        if layer in sparse:
            _add_experts(shard, quantization, layer, experts_tp, ep)
            linears += layers.latent_projections(config)
            linears += layers.router_gate(config, moe.routing(config).experts)
            if (width := moe.shared_width(config)) and not shard.fused_experts:
                linears += layers.mlp(config, module, width, 1 if shared == "whole" else tp)
        for linear in linears:
            _add_linear(shard, quantization, layer, linear)
    return shard


def _fusable_experts(config: Config, quantization: Quantization, layer: int, module: str) -> int:
    """Return how many routed experts the shared ones amount to, or 0 if they differ from those."""
    if not (count := moe.shared_count(config)):
        return 0
    schemes = {quantization.linear(layer, f"{module}.{x}_proj") for x in ("gate_up", "down")}
    return count if schemes == {quantization.experts(layer)} else 0


def _add_experts(shard: Shard, quantization: Quantization, layer: int, tp: int, ep: int) -> None:
    config, scheme = shard.config, quantization.experts(layer)
    family, routing = config.family, moe.routing(config)
    name = f"model.layers.{layer}.{family.experts}"
    if moe.is_hashed(config, layer):
        shard.unserved["router", "a lookup by token id"].append(name)
    elif family.own_router:
        shard.unserved["router", "the model's own function"].append(name)
    else:
        shard.routers[routing].append(name)
    if scheme.format is None:
        shard.unserved["experts", scheme.title].append(name)
    elif isinstance(activation := moe.activation(config), str):
        shard.unserved["experts", f"{scheme.title} with the activation {activation}"].append(name)
    else:
        width, cuts = moe.expert_width(config), max(tp // ep, 1)
        if cuts > 1:
            width = max(width, cuts * family.least_expert_width)
        width += -width % (cuts * scheme.padding) if scheme.padding else 0
        for experts in dict.fromkeys((math.ceil(routing.experts / ep), routing.experts // ep)):
            shape = ExpertsShape(
                experts=experts + shard.fused_experts,
                hidden=config.size("routed_expert_hidden_size", "moe_latent_size", "hidden_size"),
                width=layers.share(config, "columns in an expert", width, cuts),
                format=scheme.format,
                activation=activation,
                has_bias=family.biased_experts,
            )
            shard.experts[shape].append(name)
        shard.four_bit_inputs |= scheme.four_bit_inputs


def _add_linear(
    shard: Shard, quantization: Quantization, layer: int, linear: layers.Linear
) -> None:
    name, scheme = f"model.layers.{layer}.{linear.name}", quantization.linear(layer, linear.name)
    if linear.is_gate and scheme.format != NOT_QUANTIZED.format:
        shard.quantized_gates.add(name)
    if scheme.format != BLOCK_FP8:
        if not linear.is_gate:
            shard.unserved["linear", scheme.title].append(name)
        return
    shard.linears[linear.n, linear.k].append(name)
    if linear.has_bias:
        shard.biased.add(name)
    if linear.row_parallel:
        shard.row_parallel.add(name)

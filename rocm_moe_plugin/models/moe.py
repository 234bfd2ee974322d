"""What `config.json` says of a model's MoE layers: which they are, their router and activation."""

from __future__ import annotations

from ..formats.spec import Activation
from ..runtime.files import InputError
from ..topk.problem import Routing
from .config import Config

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")
_MIXERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_NEWER_MIXERS = {"linear_attention": "mamba", "full_attention": "attention"}


def mixers(config: Config) -> list[str]:
    """Return what each layer holds, in a family with `one_mixer_a_layer`."""
    listed = config.get("layers_block_type", default=[])
    kinds = listed or config.get("hybrid_override_pattern", default="")
    names = [(_NEWER_MIXERS | _MIXERS).get(str(kind), str(kind)) for kind in kinds]
    if not names or not set(names) <= set(_MIXERS.values()):
        raise config.error("hybrid_override_pattern must be made of M, *, - and E", kinds)
    return names


def is_sparse(config: Config, layer: int) -> bool:
    """Return whether a layer has routed experts, as opposed to a dense MLP."""
    if config.family.one_mixer_a_layer:
        return mixers(config)[layer] == "moe"
    if not config.size(*_EXPERT_COUNTS, default=0):
        if config.has(*_TOP_K, "moe_intermediate_size"):
            config.size(*_EXPERT_COUNTS)  # raises: an MoE model must say how many
        return False
    if kind := config.of_layer("mlp_layer_types", layer):
        return bool(kind != "dense")
    if isinstance(config.text.get("moe_layer_freq"), list):
        return bool(config.of_layer("moe_layer_freq", layer) != 0)
    return (
        layer >= config.size("first_k_dense_replace", "num_dense_layers", default=0)
        and layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % config.size("decoder_sparse_step", default=1) == 0
        and layer not in config.get("mlp_only_layers", default=[])
    )


def is_hashed(config: Config, layer: int) -> bool:
    """Return whether a layer looks its experts up by token id, and so has no top-k router."""
    if kind := config.of_layer("mlp_layer_types", layer):
        return bool(kind == "hash_moe")
    return layer < config.size("num_hash_layers", "n_hash_layers", default=0)


def routing(config: Config) -> Routing:
    grouped = config.get("use_grouped_topk", default=True)
    groups = config.size("n_group", "num_expert_group", default=0) if grouped else 0
    biases = "use_routing_bias", "moe_router_enable_expert_bias", "use_expert_bias"
    scorings = "scoring_func", "moe_router_activation_func", "score_function", "score_func"
    try:
        return Routing(
            experts=config.size(*_EXPERT_COUNTS),
            top_k=config.size(*_TOP_K),
            num_groups=groups or 1,
            topk_groups=config.size("topk_group", default=1) if groups else 1,
            renormalize=config.get("norm_topk_prob", "moe_renormalize", "route_norm", default=True),
            scale=config.get("routed_scaling_factor", "route_scale", default=1.0),
            scoring=config.word(*scorings, default="softmax"),
            has_bias=config.get(*biases, default=config.word("topk_method") == "noaux_tc"),
        )
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{config.name} describes no valid router: {error}") from None


def activation(config: Config) -> Activation | str:
    """Return the experts' activation, or its name if no kernel of ours computes it."""
    name = config.word(
        "hidden_act" if config.family.gated_mlp else "mlp_hidden_act", default="silu"
    )
    if not config.family.gated_mlp:
        return Activation("relu2") if name == "relu2" else f"{name!r:.40} with no gate"
    limit = config.get("swiglu_limit", default=0.0) or None
    alpha = config.get("swiglu_alpha", default=Activation.alpha)
    beta = config.get("activation_situ_beta", default=1.0)
    linear_beta = config.get("activation_situ_linear_beta", default=0.0) or None
    try:
        if name in ("silu", "swish"):
            return Activation("silu", limit)
        if name in ("gelu", "gelu_pytorch_tanh"):
            return Activation("gelu" if name == "gelu" else "gelu_tanh")
        if name == "swigluoai":
            interleaved = config.family.interleaved_experts
            return Activation("swigluoai", limit, alpha, interleaved=interleaved)
        if name == "situ":
            return Activation("situ", limit, beta=beta, linear_beta=linear_beta)
    except ValueError as error:
        raise InputError(f"{config.name} describes no valid activation: {error}") from None
    return f"{name!r:.40}"


def expert_width(config: Config) -> int:
    return config.size(*config.family.expert_width)


def shared_width(config: Config) -> int:
    """Return the width of a layer's shared experts together, or 0 if it has none."""
    count = config.size("n_shared_experts", "num_shared_experts", default=0)
    each = config.size("moe_shared_expert_intermediate_size", default=0) or expert_width(config)
    return count * each or config.size("shared_expert_intermediate_size", default=0)


def shared_count(config: Config) -> int:
    """Return how many shared experts a layer has that are as wide as a routed one."""
    count = config.size("n_shared_experts", "num_shared_experts", default=0)
    return count or int(shared_width(config) == expert_width(config))

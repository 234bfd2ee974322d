"""Checkpoints that name a model's layers in every way that people do."""

from rocm_moe_plugin.models.config import Config
from rocm_moe_plugin.models.shard import shard_of
from rocm_moe_plugin.runtime.files import InputError

from .checkpoints import COMPRESSED_TENSORS, FP8, QUARK
from .expert_formats import CHANNEL_FP8, QUARK_CHANNEL_FP8
from .families import local_name

_LAYER = "model.layers.3"
_EXPERT = [f"{_LAYER}.mlp.experts.0.{part}_proj" for part in ("gate", "up", "down")]
_ATTENTION = [
    f"{_LAYER}.self_attn.{part}"
    for part in ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")
]
LISTS = [
    *([f"{_LAYER}{name}"] for name in ("", ".", ".mlp", ".mlp.gate", ".self_attn", "*", ".*")),
    *([f"{_LAYER}.mlp.experts{name}"] for name in ("", ".0", ".1.down_proj", ".gate_up_proj")),
    [f"{_LAYER}.mlp.shared_experts"],
    [f"{_LAYER}.mlp.shared_experts.{part}_proj" for part in ("gate", "up")],
    [f"{_LAYER}.mlp.shared_experts.down_proj.weight"],
    [f"{_LAYER}.self_attn.{name}" for name in ("qkv_proj", "fused_qkv_a_proj", "o_proj")],
    _EXPERT,
    _EXPERT[:1],
    _ATTENTION,
    _ATTENTION[::3],
    *([name] for name in ("o_proj", "self_attn", "experts", "mlp.experts", "gate", "proj")),
    ["layers.3.self_attn.o_proj", "layers.2.mlp.experts.0.gate_proj", "3.self_attn.kv_b_proj"],
    ["gate_proj", "up_proj", "down_proj"],
    ["*self_attn*"],
    ["model.layers.*.mlp.experts"],
    ["re:.*self_attn.*"],
    ["re:.*experts$"],
    ["re:self_attn"],
    [r"re:.*\.[23]\.mlp\.experts\.\d+\."],
    [r"re:.*\.(q|k|v|q_a)_proj$", "re:.*kv_a_proj_with_mqa"],
]
_BLOCK = COMPRESSED_TENSORS["config_groups"]["fp8"]
_CHANNEL = CHANNEL_FP8["config_groups"]["group_0"]
_QUARK_CHANNEL = QUARK_CHANNEL_FP8["global_quant_config"]
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
# Each makes a `quantization_config` that ignores the listed names, or gives them another scheme.
KINDS = {
    "fp8": lambda names: FP8 | {"modules_to_not_convert": names},
    "fp8, two lists": lambda names: FP8 | {"ignored_layers": [], "modules_to_not_convert": names},
    "compressed-tensors": lambda names: COMPRESSED_TENSORS | {"ignore": names},
    "compressed-tensors, targets": lambda names: (
        COMPRESSED_TENSORS
        | {"config_groups": {"all": _BLOCK, "listed": _CHANNEL | {"targets": names}}, "ignore": []}
    ),
    "quark": lambda names: QUARK | {"exclude": names},
    "quark, layers": lambda names: (
        QUARK | {"layer_quant_config": dict.fromkeys(names, _QUARK_CHANNEL)}
    ),
    "modelopt": lambda names: _MODELOPT | {"ignore": names},
    "modelopt, mixed": lambda names: (
        _MODELOPT
        | {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {name: {"quant_algo": "FP8"} for name in names}
            | {"visual": {"quant_algo": "NVFP4"}},  # SGLang reads no mixture that has none
        }
    ),
}
REFUSED = "refused"


def listed_schemes(config, engine):
    """Return "none", "block" or "other" for each layer that we list, or REFUSED."""
    try:
        shard = shard_of(Config("test", config, engine=engine))
    except InputError as error:
        if not any(said in str(error) for said in ("quantised alike", "name a projection")):
            raise
        return REFUSED
    titles = {name: "block FP8" for names in shard.linears.values() for name in names}
    titles |= {name: str(shape.format) for shape, names in shard.experts.items() for name in names}
    titles |= {name: title for (_, title), names in shard.unserved.items() for name in names}
    kinds = {"block FP8": "block", "not quantised": "none", "16-bit": "none"}
    return {local_name(name): kinds.get(title, "other") for name, title in titles.items()}


def built_scheme(layer):
    """Return the same for an engine's linear or experts, going by the shape of its scales."""
    tensors = dict(layer.named_parameters(recurse=False))
    weight = "weight" if "weight" in tensors else "w2_weight"
    scale = tensors.get(f"{weight}_scale", tensors.get(f"{weight}_scale_inv"))
    if scale is None:
        return "none"
    *stack, n, k = tensors[weight].shape
    return "block" if scale.shape == (*stack, -(-n // 128), k // 128) else "other"

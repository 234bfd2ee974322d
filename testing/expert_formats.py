"""Routed experts as real checkpoints store them, and their values by other people's decoders.

Each constant is a `quantization_config` for `write_checkpoint`. Only FP4_EXPERTS quantises any
other linear.
"""

import torch

_NOT_EXPERTS = [
    "lm_head",
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    r"re:.*\.gate$",
]


def _compressed_tensors(format, weights, inputs=None):
    group = {"targets": ["Linear"], "format": format, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": _NOT_EXPERTS,
        "config_groups": {"group_0": group | {"weights": {"symmetric": True} | weights}},
    }


def int4(group_size=32, **weights):
    fields = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group_size}
    return _compressed_tensors("pack-quantized", fields | weights)


def _quark(weight, inputs):
    return {
        "quant_method": "quark",
        "exclude": [*_NOT_EXPERTS[1:], "lm_head"],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "global_quant_config": {
            "weight": weight | {"is_dynamic": False},
            "input_tensors": inputs | {"is_dynamic": True},
        },
    }


_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "symmetric": True}

INT4 = int4()  # Kimi-K2.5
PACKED_MXFP4 = _compressed_tensors(  # Kimi-K3
    "mxfp4-pack-quantized",
    {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
)
QUARK_MXFP4 = _quark(_QUARK_FP4, _QUARK_FP4)  # AMD's, which ask for FP4 activations too
GPT_OSS_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
FP4_EXPERTS = {  # DeepSeek-V4's bytes. The last key tells SGLang so for other families
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "routed_experts_quant_method": "mxfp4",
}
CHANNEL_FP8 = _compressed_tensors(
    "float-quantized",
    _FLOAT8 | {"strategy": "channel"},
    _FLOAT8 | {"strategy": "token", "dynamic": True},
)
QUARK_CHANNEL_FP8 = _quark(_QUARK_FP8 | {"ch_axis": 0}, _QUARK_FP8 | {"ch_axis": 1})


def _group(quantization):
    return quantization.get("config_groups", {}).get("group_0", {}).get("weights", {})


def encode(quantization, values):
    """Return one expert's weight [N, K] as tensors by their suffixes, or None for block FP8."""
    if _group(quantization).get("type") == "int":
        return _int4(values, _group(quantization)["group_size"])
    if quantization in (CHANNEL_FP8, QUARK_CHANNEL_FP8):
        scale = values.abs().amax(1, keepdim=True) / 448
        stored = scale.flatten() if quantization == QUARK_CHANNEL_FP8 else scale
        return {"weight": (values / scale).to(torch.float8_e4m3fn), "weight_scale": stored}
    if quantization not in (PACKED_MXFP4, QUARK_MXFP4, FP4_EXPERTS):
        return None
    blocks, scale = mxfp4(values)
    if quantization == FP4_EXPERTS:
        packed, scale = blocks.flatten(1).view(torch.int8), scale.view(torch.float8_e8m0fnu)
        return {"weight": packed, "weight_scale_inv": scale}
    name = "weight_packed" if quantization == PACKED_MXFP4 else "weight"
    return {name: blocks.flatten(1), "weight_scale": scale}


def _int4(values, group_size):
    from compressed_tensors.compressors import pack_to_int32

    groups = values.unflatten(1, (-1, group_size))
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scale = (extreme / -8).bfloat16()  # of either sign
    codes = (groups / scale).round().clamp(-8, 7).flatten(1).to(torch.int8)
    return {
        "weight_packed": pack_to_int32(codes, 4).contiguous(),
        "weight_scale": scale.squeeze(2),
        "weight_shape": torch.tensor(values.shape),
    }


def mxfp4(values):
    """Return gpt-oss's `blocks` [..., K / 32, 16] and `scales` [..., K / 32]."""
    groups = values.unflatten(-1, (-1, 32))
    exponent = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    midpoints = values.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize(groups.abs() / exponent.exp2(), midpoints) + 8 * (groups < 0)
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    return blocks.to(torch.uint8), (exponent.squeeze(-1) + 127).to(torch.uint8)


def decode_mxfp4(packed, scale):
    """Return float32 [..., N, K], by transformers' decoder, from the bytes in any dtype."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    scale = scale.view(torch.uint8)
    stack = scale.reshape(-1, *scale.shape[-2:])
    blocks = packed.view(torch.uint8).reshape(*stack.shape, 16)
    values = convert_moe_packed_tensors(blocks, stack, dtype=torch.float32).cpu().mT
    return values.reshape(*scale.shape[:-1], -1)


def decode(tensors, name):
    """Return float32 [N, K] for the linear `name` of a checkpoint's tensors, in any format."""
    weight = tensors.get(f"{name}.weight", tensors.get(f"{name}.weight_packed"))
    scale = tensors.get(f"{name}.weight_scale", tensors.get(f"{name}.weight_scale_inv"))
    if scale is None:
        return weight.float()
    if weight.dtype in (torch.uint8, torch.int8):
        return decode_mxfp4(weight, scale)
    if weight.dtype == torch.int32:
        from compressed_tensors.compressors import unpack_from_int32

        shape = torch.Size(tensors[f"{name}.weight_shape"].tolist())
        groups = unpack_from_int32(weight, 4, shape).float().unflatten(1, (scale.shape[1], -1))
        return (groups * scale[..., None].float()).flatten(1)
    n, k = weight.shape
    if scale.numel() == n:
        return weight.float() * scale.view(n, 1)
    return weight.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]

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


_STATIC = {"is_dynamic": False, "qscheme": "per_tensor", "dtype": "fp8_e4m3"}
_PLAIN_PARTS = ["lm_head", "self_attn", "shared_experts", "mlp.gate", "mlp.up", "mlp.down"]
_MODELOPT = {"quant_method": "modelopt", "ignore": [f"*{name}*" for name in _PLAIN_PARTS]}
_FLOAT4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MX = _FLOAT8 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}

UNQUANTIZED = {}
ASYMMETRIC_INT4 = int4(symmetric=False)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
AWQ["modules_to_not_convert"] = _PLAIN_PARTS
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
GPTQ["dynamic"] = {f"-:.*{name}.*": {} for name in _PLAIN_PARTS}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
AUTO_ROUND["packing_format"] = "auto_round:auto_gptq"
AUTO_ROUND["extra_config"] = {f".*{name}.*": {"bits": 16} for name in _PLAIN_PARTS}
TENSOR_FP8 = _compressed_tensors(
    "float-quantized", _FLOAT8 | {"strategy": "tensor"}, _FLOAT8 | {"strategy": "tensor"}
)
DYNAMIC_TENSOR_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
DYNAMIC_TENSOR_FP8["ignored_layers"] = [
    f"model.layers.{layer}.{name}"
    for layer in range(2)
    for name in ("mlp.gate", *(f"self_attn.{part}_proj" for part in "qkvo"))
]
QUARK_TENSOR_FP8 = _quark(_STATIC, _STATIC)
QUARK_TENSOR_FP8["global_quant_config"]["input_tensors"] = _STATIC
MODELOPT_FP8 = _MODELOPT | {"quant_algo": "FP8"}
MXFP8 = _compressed_tensors("mxfp8-quantized", _MX, _MX | {"dynamic": True})
QUARK_MXFP8 = _quark(*[_QUARK_FP4 | {"dtype": "fp8_e4m3"}] * 2)
PLAIN_MXFP8 = DYNAMIC_TENSOR_FP8 | {"quant_method": "mxfp8"}
MODELOPT_MXFP8 = _MODELOPT | {"quant_algo": "MXFP8"}
NVFP4 = _compressed_tensors("nvfp4-pack-quantized", _FLOAT4, _FLOAT4 | {"dynamic": "local"})
WEIGHT_ONLY_NVFP4 = _compressed_tensors("nvfp4-pack-quantized", _FLOAT4)
MODELOPT_NVFP4 = _MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the columns in a word's nibbles


def _group(quantization):
    return quantization.get("config_groups", {}).get("group_0", {}).get("weights", {})


def encode(quantization, values):
    """Return one expert's weight [N, K] as tensors by their suffixes, or None for block FP8."""
    if _group(quantization).get("type") == "int":
        return _int4(values, *map(_group(quantization).get, ("group_size", "symmetric")))
    if not quantization:
        return {"weight": values.bfloat16()}
    if quantization["quant_method"] in ("awq", "gptq", "auto-round"):
        return _awq_or_gptq(values, quantization)
    if quantization in (TENSOR_FP8, DYNAMIC_TENSOR_FP8, QUARK_TENSOR_FP8, MODELOPT_FP8):
        scale = (values.abs().max() / 448).log2().ceil().exp2() * 2 ** torch.randint(3, ())
        tensors = {"weight": (values / scale).to(torch.float8_e4m3fn), "weight_scale": scale}
        is_static = quantization != DYNAMIC_TENSOR_FP8
        return tensors | ({"input_scale": torch.tensor(0.125)} if is_static else {})
    if quantization in (MXFP8, PLAIN_MXFP8, QUARK_MXFP8, MODELOPT_MXFP8):
        groups = values.unflatten(1, (-1, 32))
        exponent = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
        weight = (groups / exponent.exp2()).flatten(1).to(torch.float8_e4m3fn)
        name = "weight_scale_inv" if quantization == PLAIN_MXFP8 else "weight_scale"
        return {"weight": weight, name: (exponent.squeeze(2) + 127).to(torch.uint8)}
    if quantization in (NVFP4, WEIGHT_ONLY_NVFP4, MODELOPT_NVFP4):
        return _nvfp4(values, quantization)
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


def _integers(values, group_size, symmetric):
    """Return codes and zero points, both from -8 to 7, and scales."""
    groups = values.unflatten(1, (-1, group_size))
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scale = (extreme / -8).bfloat16()  # of either sign
    zero = torch.zeros(scale.shape) if symmetric else torch.randint(-8, 8, scale.shape)
    codes = ((groups / scale).round() + zero).clamp(-8, 7).flatten(1)
    return codes.to(torch.int8), zero.squeeze(2).to(torch.int8), scale.squeeze(2)


def _int4(values, group_size, symmetric):
    from compressed_tensors.compressors import pack_to_int32

    codes, zero, scale = _integers(values, group_size, symmetric)
    tensors = {
        "weight_packed": pack_to_int32(codes, 4).contiguous(),
        "weight_scale": scale,
        "weight_shape": torch.tensor(values.shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = pack_to_int32(zero, 4, packed_dim=0).contiguous()
    return tensors


def _awq_or_gptq(values, quantization):
    is_awq, group_size = quantization["quant_method"] == "awq", quantization["group_size"]
    return awq_or_gptq_tensors(*_integers(values, group_size, not is_awq), is_awq=is_awq)


def awq_or_gptq_tensors(codes, zero, scale, *, is_awq):
    """Return codes [N, K] and zero points, both from -8 to 7, as these checkpoints pack them."""
    from compressed_tensors.compressors import pack_to_int32

    codes, zero, scale = (t.T.contiguous() for t in (codes, zero, scale))
    if is_awq:
        codes, zero = (t.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for t in (codes, zero))
    return {
        "qweight": pack_to_int32(codes, 4, packed_dim=int(is_awq)).contiguous(),
        "qzeros": pack_to_int32(zero if is_awq else zero - 1, 4).contiguous(),
        "scales": scale,
    }


def _nvfp4(values, quantization):
    """Each weight, and so the gate's and the up projection's, has a global scale of its own."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

    groups = values.unflatten(1, (-1, 16))
    whole = (values.abs().max() / (6 * 448) * (1 + 2 * torch.rand(()))).reshape(1)
    scale = (groups.abs().amax(2) / (6 * whole)).to(torch.float8_e4m3fn)
    codes = FP4_E2M1_DATA.cast_to_fp4((groups / (scale.float() * whole)[..., None]).clamp(-6, 6))
    packed, one = pack_fp4_to_uint8(codes.flatten(1)), torch.ones(1)
    if quantization == MODELOPT_NVFP4:
        tensors = {"weight": packed, "weight_scale_2": whole[0], "input_scale": one[0]}
    else:
        tensors = {"weight_packed": packed, "weight_global_scale": 1 / whole}
        tensors |= {"input_global_scale": one} if quantization == NVFP4 else {}
    return tensors | {"weight_scale": scale}


def _decode_awq_or_gptq(packed, zero, scale):
    """By compressed-tensors' unpacker, and AutoAWQ's and GPTQ's rules."""
    from compressed_tensors.compressors import unpack_from_int32

    is_awq = packed.shape[1] != scale.shape[1]
    shape = torch.Size([len(packed) * (1 if is_awq else 8), scale.shape[1]])
    codes = unpack_from_int32(packed, 4, shape, packed_dim=int(is_awq))
    zero = unpack_from_int32(zero, 4, scale.shape) + (not is_awq)
    steps = codes.unflatten(0, (len(scale), -1)).float() - zero[:, None]
    if is_awq:
        steps = steps.unflatten(2, (-1, 8))[..., torch.tensor(_AWQ_ORDER).argsort()].flatten(2)
    return (steps * scale[:, None].float()).flatten(0, 1).T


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
    if f"{name}.qweight" in tensors:
        return _decode_awq_or_gptq(
            *(tensors[f"{name}.{p}"] for p in ("qweight", "qzeros", "scales"))
        )
    weight = tensors.get(f"{name}.weight", tensors.get(f"{name}.weight_packed"))
    scale = tensors.get(f"{name}.weight_scale", tensors.get(f"{name}.weight_scale_inv"))
    if scale is None:
        return weight.float()
    if scale.dtype == torch.float8_e4m3fn:
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        whole = tensors.get(f"{name}.weight_scale_2") or 1 / tensors[f"{name}.weight_global_scale"]
        values = unpack_fp4_from_uint8(weight, len(weight), 2 * weight.shape[1], torch.float32)
        return values * scale.float().repeat_interleave(16, 1) * whole
    if weight.dtype in (torch.uint8, torch.int8):
        return decode_mxfp4(weight, scale)
    if weight.dtype == torch.int32:
        from compressed_tensors.compressors import unpack_from_int32

        shape = torch.Size(tensors[f"{name}.weight_shape"].tolist())
        groups = unpack_from_int32(weight, 4, shape).float().unflatten(1, (scale.shape[1], -1))
        if (zero := tensors.get(f"{name}.weight_zero_point")) is not None:
            groups -= unpack_from_int32(zero, 4, scale.shape, packed_dim=0)[..., None]
        return (groups * scale[..., None].float()).flatten(1)
    n, k = weight.shape
    if scale.dtype == torch.uint8:
        from compressed_tensors.compressors.mx_utils import decompress_mx_scale

        return weight.float() * decompress_mx_scale(scale).float().repeat_interleave(32, 1)
    if scale.numel() in (1, n):
        return weight.float() * scale.view(-1, 1)
    return weight.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]

"""Quantised checkpoints of the trained model. Every entry of `FORMATS` is served and scored."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..expert_formats import AWQ, INT4, awq_or_gptq_tensors, encode
from .model import cached, download


@dataclass(frozen=True)
class Format:
    quantization_config: dict
    # From a matrix [N, K] to the checkpoint's tensors for it, by the last part of their names.
    quantize: Callable[[torch.Tensor], dict[str, torch.Tensor]] | None
    # What the plugin must serve. The attention's linears stay bf16 unless "linear" is listed.
    operators: tuple[str, ...]
    # The perplexity may rise to this multiple of the original's.
    max_perplexity_ratio: float
    # How many times the cost of quantising the plugin may move the model. In bf16 that cost is
    # one run's rounding, and two runs are the sum of theirs apart.
    max_move: float = 1.0


def block_fp8(weight):
    """Round to the nearest FP8, with each 128 x 128 block scaled to fill FP8's range."""
    blocks = weight.float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    peak = blocks.abs().amax((-3, -1), keepdim=True).clamp_min(1e-10)
    scale = peak / torch.finfo(torch.float8_e4m3fn).max
    values = (blocks / scale).to(torch.float8_e4m3fn).view(weight.shape)
    return {"weight": values, "weight_scale_inv": scale.squeeze((-3, -1))}


def awq(weight):
    """Round to 16 levels between each group's least and greatest value, in AutoAWQ's layout."""
    groups = weight.unflatten(1, (-1, AWQ["group_size"]))
    least, greatest = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scale = ((greatest - least) / 15).clamp_min(1e-8).bfloat16()
    zero = (-least / scale).round().clamp(0, 15)
    codes = ((groups / scale).round() + zero).clamp(0, 15).flatten(1)
    signed = ((integers - 8).to(torch.int8) for integers in (codes, zero.squeeze(2)))
    return awq_or_gptq_tensors(*signed, scale.squeeze(2), is_awq=True)


FORMATS = {
    "block_fp8": Format(
        quantization_config={
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
        quantize=block_fp8,
        operators=("router", "linear", "experts"),
        max_perplexity_ratio=1.1,
    ),
    "int4": Format(  # as Kimi-K2.5 is stored, but rounded to the nearest with no training
        quantization_config=INT4 | {"ignore": ["lm_head", "re:.*self_attn.*", r"re:.*\.gate$"]},
        quantize=functools.partial(encode, INT4),
        operators=("router", "experts"),
        max_perplexity_ratio=1.2,
    ),
    "awq": Format(  # its layout and zero points, with no search for scales
        quantization_config=AWQ | {"modules_to_not_convert": ["lm_head", "self_attn", "moe.gate"]},
        quantize=awq,
        operators=("router", "experts"),
        max_perplexity_ratio=1.2,
    ),
    "bf16": Format(
        {}, None, operators=("router", "experts"), max_perplexity_ratio=1.01, max_move=2
    ),
}


def quantized_checkpoint(name):
    """Return the folder of the model in one of the `FORMATS`."""
    if not FORMATS[name].quantize:
        return download()
    return cached(name, ["checkpoint.py"], lambda folder: _write(folder, FORMATS[name]))


def _write(folder, weight_format):
    original, tensors = download(), {}
    with safe_open(original / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118  # it is no dict
            tensor = file.get_tensor(name)
            matrices = _matrices(name, tensor, attention="linear" in weight_format.operators)
            if not matrices:
                tensors[name] = tensor
            for module, matrix in matrices.items():
                parts = weight_format.quantize(matrix.float())
                tensors |= {f"{module}.{part}": value for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    config["quantization_config"] = weight_format.quantization_config
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _matrices(name, tensor, attention):
    """Return the matrices to quantise in one tensor, by module name. Experts are unstacked."""
    parent, module, _ = f".{name}".rsplit(".", 2)
    parent = parent.removeprefix(".")
    if parent.endswith("self_attn") and attention:
        return {f"{parent}.{module}": tensor}
    stacked = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}
    if module not in stacked:
        return {}
    return {
        f"{parent}.experts.{index}.{projection}": matrix
        for index, expert in enumerate(tensor)
        for projection, matrix in zip(
            stacked[module], expert.chunk(len(stacked[module])), strict=True
        )
    }

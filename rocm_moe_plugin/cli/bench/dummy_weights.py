"""Random weights that behave like a model's. With `--dummy`, both servers load this as a plugin.

The engines' own dummy weights are so small that FP8 rounds most to zero. Then every token picks
the same experts, which stay in the cache, and a wrong kernel changes no log-probability.

Plain random weights will not do either. A rounding changes some token's experts, that changes more
in the next layer, and after 60 layers two right kernels choose different tokens. So the embeddings
dwarf what the layers add, which steadies the routing, except in a few channels. The final norm
passes only those, so the logits are made of the layers' outputs alone.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

PLUGIN_NAME = "rocm_moe_bench"
FILLED = "BENCH_DUMMY_WEIGHTS_FILLED"  # a variable that names a file to create on success
DEVIATION = 0.01  # of a weight, once it is dequantised
EMBEDDING_DEVIATION = 64.0
OUTPUT_CHANNELS = slice(None, None, 7)  # some of every tile, at every place in a tile
OUTPUT_GAIN = 100.0  # gives DeepSeek-V3's logits a deviation of about 1
_FINAL_NORM = re.compile(r"\D*norm(_f)?")  # any other has a layer's number in its name
_E8M0_BIAS = 127


def register_vllm() -> None:
    loader = import_module("vllm.model_executor.model_loader.dummy_loader").DummyModelLoader
    loader.load_weights = _then_randomize(loader.load_weights, model_at=1)


def register_sglang() -> None:
    loader: Any = import_module("sglang.srt.model_loader.loader")
    loader.initialize_dummy_weights = _then_randomize(loader.initialize_dummy_weights, model_at=0)


def _then_randomize(fill: Callable[..., None], model_at: int) -> Callable[..., None]:
    def filled(*args: Any, **kwargs: Any) -> None:
        fill(*args, **kwargs)
        randomize(args[model_at])
        if path := os.environ.get(FILLED):
            Path(path).touch()

    return filled


def randomize(model: torch.nn.Module) -> None:
    """Fill a model that is laid out as its checkpoint is. A name seeds it alike on every rank."""
    names = {name for name, _ in model.named_parameters()}  # a tied weight has its first name
    for prefix, module in model.named_modules():
        parameters = dict(module.named_parameters(prefix, recurse=False))
        if parameters:
            exponent = _scale_exponent(max(parameters.values(), key=lambda p: p.numel()))
        # Shards of the vocabulary must differ, or each logit would tie with one on every rank.
        shard = getattr(module, "shard_indices", None)
        for name in parameters.keys() & names:
            seed = zlib.crc32(name.encode()) + (shard.org_vocab_start_index if shard else 0)
            _fill(name, parameters[name].data, exponent, seed)
        _zero_padding(module)


def _zero_padding(layer: Any) -> None:
    """Zero what an engine has added to FP4 or FP8 experts. aiter skips it, and ours multiply it."""
    held = layer._parameters
    w2 = held.get("w2_weight", held.get("w2_weight_packed"))
    if w2 is None or w2.element_size() > 1:
        return
    if config := getattr(layer, "moe_config", None):  # vLLM's
        hidden, width = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    elif hasattr(layer, "moe_runner_config"):  # SGLang's
        hidden, width = layer.hidden_size, layer.intermediate_size_per_partition
    else:
        return
    w2.data[:, hidden:] = 0
    w2.data[:, :, width if w2.is_floating_point() else width // 2 :] = 0
    for bias in filter(lambda each: each is not None, map(held.get, ("w2_bias", "w2_weight_bias"))):
        bias.data[:, hidden:] = 0


def _scale_exponent(weight: torch.Tensor) -> int:
    """Return the power of two that brings a quantised weight's random codes near `DEVIATION`."""
    if weight.is_floating_point():
        return -6  # FP8
    return -8 if weight.element_size() == 1 else -9  # FP4 in bytes, INT4 in words


def _fill(name: str, data: torch.Tensor, exponent: int, seed: int) -> None:
    import torch

    if data.is_meta or data.dim() == 0 or not data.numel():  # not loaded, a KV scale, or unused
        return
    rng = torch.Generator(data.device).manual_seed(seed)
    owner, _, leaf = name.rpartition(".")
    if leaf.endswith(("input_scale", "global_scale", "scale_2", "scale1")):
        data.fill_(1)
    elif leaf.endswith(("qzeros", "zero_point")):  # 7 and 8, between which random codes centre
        data.view(torch.uint8).fill_(0x87)
    elif "weight_scale" in leaf or leaf.endswith("scales"):
        data.fill_(2.0**exponent if data.is_floating_point() else _E8M0_BIAS + exponent)
    elif "bias" in leaf and data.is_floating_point():
        data.normal_(0, DEVIATION, generator=rng)
    elif not leaf.endswith(("weight", "weight_packed")):
        return
    elif not data.is_floating_point():
        data.random_(torch.iinfo(data.dtype).min, None, generator=rng)
    elif data.element_size() == 1:  # FP8 of either sign, from 1/64 to 2 in size
        data.view(torch.uint8).random_(256, generator=rng).bitwise_and_(0xBF).bitwise_or_(0x08)
    elif data.dim() == 1 and _FINAL_NORM.fullmatch(owner):
        data.zero_()[OUTPUT_CHANNELS] = OUTPUT_GAIN
    elif data.dim() == 1:  # a norm
        data.fill_(1)
    elif "embed" in owner:
        data.normal_(0, EMBEDDING_DEVIATION, generator=rng)
        data[..., OUTPUT_CHANNELS] *= DEVIATION / EMBEDDING_DEVIATION
    else:
        data.normal_(0, DEVIATION, generator=rng)

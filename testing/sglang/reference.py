"""The right answer for a checkpoint, from transformers' own models, in fp32."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from rocm_moe_plugin.formats.layout import shuffle, unshuffle

from ..checkpoints import write_config
from ..expert_formats import FP4_EXPERTS, decode
from ..oracles import FN, dequantized, quantized

STEPS = 6
# Mean differences of log-probabilities. Rounding to FP8 magnifies small ones: noise the size of
# bf16's rounding in its layers moves the reference itself by 0.06 to 0.13.
FP8_NOISE, GARBAGE = 0.2, 1.0


@dataclass(frozen=True)
class Answer:
    prompt: list
    tokens: list
    logprobs: list  # [step][token]


def in_a_wrong_layout(checkpoint, folder):
    """A copy of the checkpoint with one projection permuted, as a layout bug would leave it.

    With MLA, `kv_b_proj` is shuffled though the model reads it directly. Otherwise `o_proj` is
    what a kernel would see in a weight that had missed its shuffle.
    """
    shutil.copytree(checkpoint, folder)
    tensors = load_file(folder / "model.safetensors")
    has_mla = any("kv_b_proj" in name for name in tensors)
    layer, permute = ("kv_b_proj", shuffle) if has_mla else ("o_proj", unshuffle)
    wrong = {name: permute(t) for name, t in tensors.items() if name.endswith(f"{layer}.weight")}
    save_file(tensors | wrong, folder / "model.safetensors")
    return folder


def _unquantized_model(checkpoint):
    from transformers import AutoModelForCausalLM

    tensors = load_file(checkpoint / "model.safetensors")
    for name in [name for name in tensors if ".weight_scale" in name]:
        linear = name.partition(".weight_scale")[0]
        tensors[f"{linear}.weight"] = decode(tensors, linear).contiguous()
        del tensors[name]
    config = json.loads((checkpoint / "config.json").read_text())
    del config["quantization_config"]
    if "rotary_dim" in config:
        config["partial_rotary_factor"] = config["rotary_dim"] / config["head_dim"]
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), config)
        save_file({name: t.float() for name, t in tensors.items()}, f"{folder}/model.safetensors")
        model, loaded = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
    assert not loaded["missing_keys"] and not loaded["unexpected_keys"], loaded
    return model


class _Fp8Inputs(TorchFunctionMode):
    """Rounds the input of each FP8 layer, as the checkpoint's format prescribes."""

    def __init__(self, model, four_bit_experts):
        super().__init__()
        exact = ("lm_head.weight", ".gate.weight", ".kv_b_proj.weight")  # MLA absorbs the last
        self._exact = {
            parameter.untyped_storage().data_ptr()
            for name, parameter in model.named_parameters()
            if name.endswith(exact) or (four_bit_experts and ".experts." in name)
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_linear = function is torch.nn.functional.linear
        if is_linear and args[1].untyped_storage().data_ptr() not in self._exact:
            x, *rest = args
            args = dequantized(*quantized(x.flatten(0, -2), FN)).float().view_as(x), *rest
        return function(*args, **kwargs or {})


@torch.no_grad()
def logprobs_along(checkpoint, answer):
    """The reference's log-probabilities at each step of `answer`, given the same earlier tokens.

    Generating on its own, the reference would take another path after a near-tie, and which way
    a near-tie falls depends on the CPU's summation order.
    """
    model = _unquantized_model(checkpoint)
    ids = torch.tensor([answer.prompt + answer.tokens[:-1]])
    config = json.loads((checkpoint / "config.json").read_text())
    with _Fp8Inputs(model, config["quantization_config"] == FP4_EXPERTS):
        return model(ids).logits[0, -len(answer.tokens) :].log_softmax(-1)

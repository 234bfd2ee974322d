"""The unquantised model, run by transformers in fp32: the yardstick for every served run."""

import torch
from safetensors.torch import load_file, save_file

from .model import TEXT, cached, download

LAYER = 12  # the one whose activations are kept


def original_run():
    """Return the text's tokens, the last hidden states, router logits and `LAYER`'s activations."""
    return load_file(cached("original", ["original.py", "text.txt"], _write) / "run.safetensors")


@torch.no_grad()
def last_hidden_states(prompts):
    """Return the hidden state at the end of each list of tokens."""
    model = _model()
    return torch.stack([model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in prompts])


def _model():
    from transformers import AutoModel

    return AutoModel.from_pretrained(download(), dtype=torch.float32)


@torch.no_grad()
def _write(folder):
    from transformers import AutoTokenizer

    model, tokens = _model(), torch.tensor(AutoTokenizer.from_pretrained(download()).encode(TEXT))
    layer, kept = model.layers[LAYER], {"tokens": tokens}

    def keep(name, module):
        def hook(_, inputs, output):
            kept[f"{name}.input"] = inputs[0][0].bfloat16()
            kept[f"{name}.output"] = (output[0] if isinstance(output, tuple) else output)[
                0
            ].bfloat16()

        module.register_forward_hook(hook)

    keep("q_proj", layer.self_attn.q_proj)
    keep("o_proj", layer.self_attn.o_proj)
    keep("moe", layer.block_sparse_moe)
    logits = []

    def keep_logits(moe, inputs):
        (gate,) = moe.router.parameters()
        logits.append(inputs[0][0] @ gate.T)

    for block in model.layers:
        block.block_sparse_moe.register_forward_pre_hook(keep_logits)
    kept["hidden"] = model(tokens[None], use_cache=False).last_hidden_state[0]
    kept["router.logits"] = torch.stack(logits)
    save_file(kept, folder / "run.safetensors")

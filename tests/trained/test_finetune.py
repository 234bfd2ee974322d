"""The fine-tuning example on the trained model."""

import torch

from examples.finetune import MODEL, TEXT, finetune
from rocm_moe_plugin.transformers import register
from testing.trained.model import NAME, download


def test_our_loss_follows_the_eager_experts(tokenizer):
    register()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    eager, ours = (torch.tensor(finetune(download(), ids, k, 4, 2)) for k in ("eager", "rocm_moe"))
    print(f"eager {eager}\nours  {ours}")
    assert MODEL == NAME and eager[-1] < 0.8 * eager[0]
    assert (ours - eager).abs().max() < 0.1 * (eager[0] - eager[-1])

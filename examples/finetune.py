"""Fine-tune an MoE model in transformers for a few steps, on its eager experts and then on ours.

    python examples/finetune.py [MODEL] [--steps N] [--layers N]

The default model is a download of 2.7 GB. With no GPU, our experts run their torch reference.
"""

from __future__ import annotations

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rocm_moe_plugin.transformers import register

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "The lighthouse at Marrow Point is kept by a retired cartographer named Ilse, who paints the "
    "door a different colour each spring, and logs every passing ship in green ink."
)


def finetune(
    name: str, ids: torch.Tensor, implementation: str, steps: int, layers: int, rate: float = 0.002
) -> list[float]:
    """Return the loss at each step of training the last `layers` MoE blocks on the tokens."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, experts_implementation=implementation
    )
    model.to(device).train().requires_grad_(False)
    for block in [module for module in model.modules() if hasattr(module, "experts")][-layers:]:
        block.requires_grad_()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=rate)
    ids, losses = ids.to(device), []
    for _ in range(steps):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--layers", type=int, default=2, help="eager experts are slow to train")
    arguments = parser.parse_args()

    register()
    ids = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids
    for implementation in "eager", "rocm_moe":
        losses = finetune(arguments.model, ids, implementation, arguments.steps, arguments.layers)
        print(f"{implementation:>8}:", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()

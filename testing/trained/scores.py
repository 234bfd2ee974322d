"""Perplexity and KL divergence, from a run's last hidden states."""

import functools
import json

from safetensors import safe_open

from .model import download


@functools.cache
def _head():
    """The output projection in fp32. It is tied to the embedding, and no format quantises it."""
    folder = download()
    divisor = json.loads((folder / "config.json").read_text())["logits_scaling"]
    with safe_open(folder / "model.safetensors", "pt") as file:
        return file.get_tensor("model.embed_tokens.weight").float() / divisor


def log_probabilities(hidden):
    """Return those of the whole vocabulary, [position, token]."""
    return (hidden.float() @ _head().T).log_softmax(1)


def perplexity(logprobs, tokens):
    return logprobs[:-1].gather(1, tokens[1:, None]).mean().neg().exp().item()


def kl(truth, other):
    """Return KL(truth || other) in nats, as a mean over positions."""
    return (truth.exp() * (truth - other)).sum(1).mean().item()

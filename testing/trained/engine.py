"""Serving the trained model in real vLLM, on the harness's CPU platform."""

import json

import torch

from ..engine import Run, child, engine_options, environment
from .model import HERE


def serve(folder, model, requests, switches=None, **job):
    """Return the run, and the results of its `requests` by name: see `engine_main`."""
    options = engine_options(cpu=True) | {
        "model": str(model),
        "max_model_len": 512,
        "max_num_batched_tokens": 512,
        "enable_prefix_caching": False,
    }
    job |= {"options": options, "requests": requests}
    env = environment(folder, cpu=True, switches=switches)
    # -P keeps this folder's modules off the child's path.
    with child(["-P", HERE / "engine_main.py", json.dumps(job)], folder, env) as process:
        if process.wait(timeout=3600):
            raise RuntimeError(f"vLLM failed; the end of {folder}/log:\n{Run(folder).log[-6000:]}")
    return Run(folder), torch.load(folder / "result.pt")

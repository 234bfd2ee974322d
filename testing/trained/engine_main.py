"""The vLLM process that `serve` starts. It writes result.pt. Its job, as JSON:

options        for vLLM's `LLM`
requests       by name: prompts (token ids), max_tokens, and wrong_scales for the control
triton_rows    if given, Triton's linear, experts and block leave larger batches to the reference
"""

import inspect
import json
import os
import re
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from importlib import import_module

import torch

END = 0  # the end-of-text token; with no tokenizer, vLLM does not stop at it unasked


def limit_triton(rows):
    """Keep prefills out of Triton's interpreter, where five tokens take six minutes."""

    def limit(package, name):
        triton = import_module(f"rocm_moe_plugin.{package}.triton_backend")
        kernel = getattr(triton, name)
        reference = getattr(import_module(f"rocm_moe_plugin.{package}.torch_backend"), name)
        operands = inspect.signature(reference).parameters  # all but Triton's launch settings

        def run(*args, **kwargs):
            if len(args[0]) <= rows:
                return kernel(*args, **kwargs)
            return reference(
                *args[: len(operands)], **{k: kwargs[k] for k in kwargs if k in operands}
            )

        setattr(triton, name, run)

    limit("block", "fused_moe")  # first, so that it imports the experts without their limit
    limit("gemm.linear", "blockscale_linear")
    limit("experts", "fused_experts")


def count_launches():
    """Return a live count, by kernel, of the plugin's launches in Triton's interpreter."""
    from triton.runtime.interpreter import GridExecutor

    counts, launch = Counter(), GridExecutor.__call__

    def counting(executor, *args, **kwargs):
        if executor.fn.__module__.startswith("rocm_moe_plugin."):
            counts[executor.fn.__name__] += 1
        return launch(executor, *args, **kwargs)

    GridExecutor.__call__ = counting
    return counts


@contextmanager
def wrong_scales(model):
    """Give each expert its neighbour's scales, or else weights, for the down projection."""
    named = dict(model.named_parameters())
    scales = [p.data for name, p in named.items() if re.search("w2_(weight_scale|scales)", name)]
    scales = scales or [p.data for name, p in named.items() if name.endswith("w2_weight")]
    for scale in scales:
        scale.copy_(scale.roll(1, 0))
    yield
    for scale in scales:
        scale.copy_(scale.roll(-1, 0))


def main(options, requests, triton_rows=None):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    if triton_rows:
        limit_triton(triton_rows)
    llm = LLM(**options)
    (model,) = llm.apply_model(lambda model: model)
    steps, launches, results = [], count_launches(), {}
    model.model.norm.register_forward_hook(lambda *call: steps.append(call[2].clone()))
    for name, request in requests.items():
        steps.clear()
        launches.clear()
        greedy = SamplingParams(
            temperature=0, max_tokens=request["max_tokens"], stop_token_ids=[END], detokenize=False
        )
        with wrong_scales(model) if request.get("wrong_scales") else nullcontext():
            outputs = llm.generate(
                [{"prompt_token_ids": prompt} for prompt in request["prompts"]],
                greedy,
                use_tqdm=False,
            )
        results[name] = {
            "tokens": [list(output.outputs[0].token_ids) for output in outputs],
            "hidden": list(steps),  # of each forward pass, after the last norm
            "launches": dict(launches),
        }
    torch.save(results, "result.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

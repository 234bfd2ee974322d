"""The process that `run_engine` starts. Its job, as JSON:

options    for vLLM's `LLM`
steps      decode steps a sequence
greedy     from how many prompts to generate freely as well: see `clearest_greedy_answer`
export     whether to save the weights with `save_sharded_state`, before decoding
reload     a second checkpoint, to reload and decode from afterwards
"""

import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

from .checkpoints import VOCABULARY

PROMPT_LENGTHS = (19, 3)


def log_probabilities(llm, steps):
    """The whole vocabulary's, at each step of sequences that are the same in every run."""
    from vllm import SamplingParams

    rng = random.Random(0)
    prompts, parameters = [], []
    for length in PROMPT_LENGTHS:
        tokens = rng.choices(range(2, VOCABULARY), k=length + steps + 1)
        prompts.append({"prompt_token_ids": tokens[:length]})
        parameters.append(
            SamplingParams(
                temperature=0,
                max_tokens=steps + 1,
                trace_decode_token_ids=tokens[length:],
                logprobs=VOCABULARY,
                detokenize=False,
            )
        )
    outputs = llm.generate(prompts, parameters, use_tqdm=False)
    return [
        [step[token].logprob for token in range(VOCABULARY)]
        for output in outputs
        for step in output.outputs[0].logprobs
    ]


def clearest_greedy_answer(llm, steps, count):
    """Of several prompts, the one whose greedy tokens win by most, so that no rounding tips one."""
    from vllm import SamplingParams

    def margin(step):
        best, second = sorted((token.logprob for token in step.values()), reverse=True)[:2]
        return best - second

    greedily = SamplingParams(
        temperature=0, max_tokens=steps, ignore_eos=True, logprobs=2, detokenize=False
    )
    prompts = [{"prompt_token_ids": [5, 6, last]} for last in range(7, 7 + count)]
    answers = [
        {
            "prompt": output.prompt_token_ids,
            "tokens": list(output.outputs[0].token_ids),
            "margin": min(map(margin, output.outputs[0].logprobs)),
        }
        for output in llm.generate(prompts, greedily, use_tqdm=False)
    ]
    return max(answers, key=lambda answer: answer["margin"])


def drafted_answers(llm, steps):
    """Greedy answers with the whole vocabulary's log-probabilities at each step."""
    from vllm import SamplingParams

    greedily = SamplingParams(
        temperature=0, max_tokens=steps, ignore_eos=True, logprobs=VOCABULARY, detokenize=False
    )
    prompts = [{"prompt_token_ids": [5, 6, last]} for last in (7, 8)]
    return [
        {
            "prompt": output.prompt_token_ids,
            "tokens": list(output.outputs[0].token_ids),
            "logprobs": [
                [s[t].logprob for t in range(VOCABULARY)] for s in output.outputs[0].logprobs
            ],
        }
        for output in llm.generate(prompts, greedily, use_tqdm=False)
    ]


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def triton_variants():
    """How many variants of our kernels this process has compiled."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("rocm_moe_plugin.")]
    kernels = {id(v): v for m in modules for v in vars(m).values() if "JITFunction" in str(type(v))}
    return sum(len(cache[0]) for k in kernels.values() for cache in k.device_caches.values())


def count_fusions():
    """A live count of each compiler pass's matches."""
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    counts, run_passes = Counter(), PostGradPassManager.__call__

    def counting(manager, graph):
        run_passes(manager, graph)
        counts.update({type(p).__name__: getattr(p, "matched_count", 0) for p in manager.passes})

    PostGradPassManager.__call__ = counting
    return counts


def main(options, steps=4, greedy=0, export=False, reload=None):
    if options.get("tensor_parallel_size", 1) == 1:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    fusions = count_fusions()
    drafts = "speculative_config" in options  # which cannot be made to follow given tokens
    llm = LLM(**options, enable_trace_replay=not drafts, max_logprobs=VOCABULARY)
    if export:
        llm.collective_rpc("save_sharded_state", kwargs={"path": os.getcwd()})
    compiled_at_start = triton_variants()
    if drafts:
        result = {"answers": drafted_answers(llm, steps)}
    else:
        result = {"logprobs": log_probabilities(llm, steps)}
    result["compiled_while_serving"] = triton_variants() - compiled_at_start
    result["fusions"] = fusions
    if greedy:
        result["greedy"] = clearest_greedy_answer(llm, steps, greedy)
    if reload:
        before = llm.apply_model(addresses)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        result["logprobs_reloaded"] = log_probabilities(llm, steps)
        result["storage_kept"] = llm.apply_model(addresses) == before
    result["plugin_file"] = getattr(sys.modules.get("rocm_moe_plugin"), "__file__", None)
    result["plugin_modules"] = sorted(m for m in sys.modules if m.startswith("rocm_moe_plugin"))
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

"""The harness's own vLLM entry points. `HARNESS` holds the scenario, as JSON."""

import json
import os
from dataclasses import replace

from .interpreter import quicken

ENTRY_POINTS = """\
[vllm.platform_plugins]
harness = testing.plugins:platform
[vllm.general_plugins]
harness = testing.plugins:apply_scenario
"""


def scenario():
    return json.loads(os.environ.get("HARNESS", "{}"))


def platform():
    return "testing.cpu_platform.HarnessPlatform" if scenario().get("cpu") else None


def apply_scenario():
    quicken()
    wanted = scenario()
    if name := wanted.get("pretend"):
        from rocm_moe_plugin.runtime import device

        from .machines import AMD

        device.describe = lambda where: AMD[name]
    if wanted.get("shuffle"):  # on a GPU where `auto` would not
        from rocm_moe_plugin.gemm.linear.operator import LINEAR

        rule = LINEAR.layout
        LINEAR.layout = lambda backend, problem, context: (
            LINEAR.layouts(problem)[-1] if backend == "triton" else rule(backend, problem, context)
        )
    if wanted.get("shuffle_kv_b_proj"):
        from rocm_moe_plugin.models import allow_list

        allow_list.keep_plain_reason = lambda *_: None
    if tokens := wanted.get("blocks_up_to"):
        _give_up_blocks_above(tokens)
    for operator, ranks in wanted.get("break_triton", {}).items():
        _break_triton(operator, ranks)


def _give_up_blocks_above(tokens):
    """Leave a block's longer batches to vLLM, as a race on a GPU may."""
    from rocm_moe_plugin.engines.plans import PLANS, in_capture_phase
    from rocm_moe_plugin.engines.vllm.served_block import ServedBlock
    from rocm_moe_plugin.planning.selection import ANY_SIZE, ENGINE, Step

    offer, run = ServedBlock.offer, ServedBlock.run

    def give_up_and_offer(block):
        steps = Step(tokens, PLANS[block.key].backend), Step(ANY_SIZE, ENGINE)
        PLANS[block.key] = replace(PLANS[block.key], steps=steps)
        offer(block)
        print("harness: the race is over", flush=True)

    def show_and_run(block, x, *rest):
        print(f"harness: {len(x)} tokens in our op, capturing: {in_capture_phase()}", flush=True)
        return run(block, x, *rest)

    ServedBlock.offer, ServedBlock.run = give_up_and_offer, show_and_run


def _break_triton(operator, ranks):
    """On these ranks, our Triton backend gives half the right answer."""
    import torch

    from rocm_moe_plugin.planning.selection import backend_module

    package, name = {
        "router": ("topk", "select_experts"),
        "linear": ("gemm.linear", "blockscale_linear"),
        "norm_quant": ("norm_quant", "norm_quant"),
    }[operator]
    module = backend_module(f"rocm_moe_plugin.{package}", "triton")
    right = getattr(module, name)

    def wrong(*args):
        result = right(*args)
        if operator == "norm_quant":  # it fills its last argument
            result = args[-1].scale
        if torch.distributed.get_rank() in ranks:
            (result[0] if operator == "router" else result).mul_(0.5)
        return result

    setattr(module, name, wrong)

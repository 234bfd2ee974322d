"""The harness's own vLLM entry points. `HARNESS` holds the scenario, as JSON."""

import json
import os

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
    for operator, ranks in wanted.get("break_triton", {}).items():
        _break_triton(operator, ranks)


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

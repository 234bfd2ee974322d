"""Compiling real vLLM layers with vLLM's own passes and Inductor, under the `rocm` fixture."""

import torch

from . import oracles


def compile_layers(vllm, block, batches=(1, 32), ops=None):
    """The compiled block, which takes [M, 256], and how often each pass matched.

    `ops` is a list, which gets the name of each op that the passes leave for Inductor.
    """
    from torch._inductor.compile_fx import compile_fx
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.compilation.passes.ir.inplace_functionalization import (
        VllmIRInplaceFunctionalizationPass,
    )
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config.utils import Range

    manager = PostGradPassManager()
    manager.configure(vllm.config)
    assert manager.passes[-1].uuid()
    # vLLM's own compiled ops are absent here, and so are the passes that are only for them.
    manager.fix_functionalization = lambda graph: None

    def run_passes(graph):
        manager(graph)
        if ops is not None:
            ops.extend(str(node.target) for node in graph.nodes if node.op == "call_function")

    settings = {
        "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(vllm.config),
        "post_grad_custom_post_pass": run_passes,
        "force_disable_caches": True,
        "enable_auto_functionalized_v2": False,
    }
    torch._dynamo.reset()
    compiled = torch.compile(
        block, fullgraph=True, backend=lambda g, x: compile_fx(g, x, config_patches=settings)
    )
    x = oracles.random_input(5, 256)
    torch._dynamo.mark_dynamic(x, 0)
    with pass_context(Range(*batches)):
        compiled(x)
    return compiled, {type(p).__name__: getattr(p, "matched_count", 0) for p in manager.passes}

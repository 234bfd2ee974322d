"""The two sample layers on which ours race a kernel of SGLang's that repacks its weights.

Each is a twin of a loaded layer that SGLang has not yet processed, with a few random experts.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput

from ...experts.case import ExpertsCheck
from ...experts.problem import ExpertsProblem
from ...planning.selection import EngineKernel
from .. import sample_race
from ..sample_race import KEY, Sides, empty_twin
from . import expert_formats, policy
from .expert_formats import GEMMS
from .experts_op import ServedExperts, runner_of
from .model_load import ModelLoad
from .server_facts import compute_device, option

Process = Callable[[Any, Any], None]  # SGLang's own post-load step, of a method and a layer


def after_race(
    load: ModelLoad, layer: Any, process: Process, problem: ExpertsProblem, engine: EngineKernel
) -> EngineKernel:
    """Return SGLang's kernel as the race on a sample of this layer leaves it."""
    if reason := policy.sample_refusal(functools.partial(option, load.runner)):
        return replace(engine, keep=reason)
    build = functools.partial(_sides, layer, process)
    return sample_race.after_race(load.planner, problem, engine, compute_device(load.runner), build)


def _sides(layer: Any, process: Process, sample: ExpertsProblem, drawn: ExpertsCheck) -> Sides:
    sglangs = _twin(layer, sample, drawn, shares=False)
    process(sglangs.scheme, sglangs)
    ours = _twin(layer, sample, drawn, shares=True)
    served = ServedExperts(ours, KEY, sample, runner_of(ours), drawn.weights[0].data.device)

    def bind(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Callable[[], Any]:
        picks = StandardTopKOutput(weights, ids, None)
        call = StandardDispatchOutput(hidden_states=x, hidden_states_scale=None, topk_output=picks)
        return lambda: sglangs.quant_method.apply(layer=sglangs, dispatch_output=call).hidden_states

    return Sides(lambda *batch: functools.partial(served.run, *batch), bind)


def _twin(layer: Any, sample: ExpertsProblem, drawn: ExpertsCheck, *, shares: bool) -> Any:
    """Return a layer as it is just after loading, which has all of the sample's experts."""
    twin, config = empty_twin(layer), copy.copy(layer.moe_runner_config)
    twin.num_experts = config.num_experts = sample.experts
    twin.num_local_experts = config.num_local_experts = sample.experts
    config.inplace = False  # the same input is timed again
    twin.scheme = copy.copy(layer.scheme)
    twin.moe_runner_config = twin.scheme.moe_runner_config = config
    for name, real in layer.named_parameters(recurse=False):
        like = torch.empty(sample.experts, *real.shape[1:], dtype=real.dtype, device="cpu")
        twin.register_parameter(name, torch.nn.Parameter(like, requires_grad=False))
    for gemm, weight in zip(GEMMS, drawn.weights, strict=True):
        parameters = expert_formats.parameters(twin, gemm)
        for parameter, values in zip(parameters, weight.parts().values(), strict=True):
            sample_race.load(parameter, values, shares=shares)
    return twin

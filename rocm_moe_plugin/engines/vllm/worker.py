"""Hooks on a vLLM worker: finish start-up once its model is loaded, and keep exports plain."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from vllm import distributed
from vllm.config import ParallelConfig
from vllm.v1.worker import workspace
from vllm.v1.worker.worker_base import WorkerBase

from .. import bypass
from ..discovery import finish, plan_layers
from ..patches import MissingSeamError, Patch, require, wrap
from ..planner import Gather, Planner
from ..plans import follow_captures
from ..sample_race import loading
from . import compile_ranges, weights
from .discover import discover
from .race_workspace import race_workspace

_PARALLEL_OPTIONS = "data_parallel_index", "enable_elastic_ep", "prefill_context_parallel_size"


def patches(planner: Planner) -> list[Patch]:
    def init(stock: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)
        _hook(worker, planner)  # on the instance, so whichever subclass it is

    require(workspace, "_manager")
    require(distributed.GroupCoordinator, "graph_capture")
    for name in _PARALLEL_OPTIONS:  # without them, ranks could wait for each other for ever
        if name not in {field.name for field in dataclasses.fields(ParallelConfig)}:
            raise MissingSeamError(f"ParallelConfig has no {name}")
    own = [wrap(WorkerBase, "__init__", init), compile_ranges.patch()]
    return own if planner.is_guest else [*own, *weights.patches()]


def _hook(worker: Any, planner: Planner) -> None:
    load_model = worker.load_model

    @functools.wraps(load_model)
    def load_and_report(*args: Any, **kwargs: Any) -> Any:
        with loading(planner, lambda own: _gather(worker.vllm_config.parallel_config, own)):
            result = load_model(*args, **kwargs)
        finish(planner, functools.partial(_start_up, worker, planner))
        return result

    worker.load_model = load_and_report
    for name in ("save_sharded_state", "save_tensorized_model", "reload_weights"):
        if hasattr(worker, name) and not planner.is_guest:  # a platform's own worker may lack it
            setattr(worker, name, _on_plain_weights(worker, getattr(worker, name)))


def _start_up(worker: Any, planner: Planner) -> None:
    """Plan, race and report a worker's loaded layers."""
    parallel = worker.vllm_config.parallel_config
    gather = functools.partial(_gather, parallel)
    layers = discover(planner, worker.get_model(), worker.vllm_config)
    blocks = plan_layers(planner, layers, gather)
    race(planner, gather)
    follow_captures(distributed.get_tp_group())
    compile_ranges.split(worker.vllm_config, planner.report)
    for block in blocks:
        block.attach()
    bypass.link(worker.get_model())
    replica = parallel.data_parallel_index
    planner.report.rank = replica * parallel.world_size + worker.rank % parallel.world_size
    planner.publish(log=worker.rank % parallel.tensor_parallel_size == 0)


def race(planner: Planner, gather: Gather) -> None:
    """Run the start-up race in a workspace of its own."""
    with race_workspace() as renew:
        planner.race(gather, renew)


def _gather(parallel: Any, own: Any) -> list[Any]:
    """Return what is offered by every rank that may route the same tokens as this one."""
    groups = [distributed.get_tp_group()]
    if parallel.prefill_context_parallel_size > 1:
        groups.append(distributed.get_pcp_group())
    # Ranks that join an elastic deployment load alone, and would wait for the others for ever.
    if parallel.data_parallel_size > 1 and not parallel.enable_elastic_ep:
        groups.append(distributed.get_dp_group())
    heard = [own]
    for group in groups:
        if group.world_size > 1:
            replies: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(replies, heard, group=group.cpu_group)
            heard = [vote for reply in replies for vote in reply]
    return heard


def _on_plain_weights(worker: Any, method: Any) -> Any:
    """Wrap a method that copies parameters out or in as they are, in vLLM's own layout."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # A reload from a checkpoint goes through the hook that shuffles.
        reprocessed = method.__name__ == "reload_weights" and kwargs.get(
            "is_checkpoint_format", args[2] if len(args) > 2 else True
        )
        if reprocessed:
            return method(*args, **kwargs)
        model, again = worker.get_model(), method.__name__ == "save_sharded_state"
        weights.require_vllms_layout(model, method.__name__, processes_again=again)
        with weights.unshuffled(model):
            return method(*args, **kwargs)

    return wrapper

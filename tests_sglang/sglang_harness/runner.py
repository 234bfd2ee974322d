"""SGLang's real `ModelRunner` in this process, loading one model after another."""

import gc
import os
import sys
from inspect import signature
from unittest import mock

import pytest
import sglang
import torch
import zmq
from packaging.version import Version

from rocm_moe_plugin.selection import Plan
from rocm_moe_plugin.settings import Settings

from .server import CPU_OPTIONS

RELEASE = Version(sglang.__version__).release


class _Loaded(BaseException):
    """Carries the runner out of the scheduler, past its `except Exception`."""


def start_runner(model):
    """Start a scheduler as a server does, and stop it once its runner has loaded `model`."""
    sys.modules["sgl_kernel.kvcacheio"] = mock.Mock()  # older releases import it even on a CPU
    from sglang.srt.managers import scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import PortArgs, prepare_server_args

    args = prepare_server_args([f"--model-path={model}", *CPU_OPTIONS])
    if hasattr(args, "resolve_once"):
        args.resolve_once()
    run, load = scheduler.run_scheduler_process, ModelRunner.load_model
    required = [p.name for p in signature(run).parameters.values() if p.default is p.empty]
    arguments = dict.fromkeys(required, 0) | {"dp_rank": None, "pipe_writer": None}

    def load_and_stop(runner):
        load(runner)
        raise _Loaded(runner)

    with (
        mock.patch.object(ModelRunner, "load_model", load_and_stop),
        mock.patch.object(scheduler, "configure_logger"),  # it would drop pytest's handlers
        mock.patch.object(scheduler, "psutil"),  # a failure would signal pytest's parent
        mock.patch.object(scheduler, "kill_itself_when_parent_died", create=True),
        pytest.raises(_Loaded) as loaded,
    ):
        run(**arguments | {"server_args": args, "port_args": PortArgs.init_new(args)})
    for item in gc.get_objects():  # the scheduler's: collecting one with open sockets would hang
        if type(item) is zmq.Context:
            item.destroy(linger=0)
    return loaded.value.args[0]


class Engine:
    """A runner, and the planner that its hooks hold."""

    def __init__(self, runner, planner):
        self.runner, self.planner = runner, planner

    def restart(self, switches):
        """Forget every decision, as a new process with these switches would have."""
        from rocm_moe_plugin.engines.sglang import experts, router

        aiter_off = None if switches.get("SGLANG_USE_AITER") else "SGLANG_USE_AITER is not 1"
        self.planner.__init__(Settings.read(os.environ | switches), "SGLang", aiter_off)
        router.plans.clear()
        # Checking our own kernels takes seconds when they are interpreted; the servers do it.
        check = type(self.planner).run_check
        self.planner.run_check = lambda backend, *rest: (
            check(self.planner, backend, *rest) if backend == "aiter" else None
        )
        experts.served.clear()

    def load(self, model):
        from sglang.srt.configs.model_config import ModelConfig

        runner = self.runner
        runner.model_config = ModelConfig.from_server_args(runner.server_args, str(model))
        vars(runner).pop("load_config", None)  # as in a new runner
        try:
            runner.load_model()
        finally:
            torch.set_default_dtype(torch.float32)  # older releases leave theirs after a failure
        return runner.model

    @property
    def updater(self):
        return self._component("weight_updater")

    @property
    def exporter(self):
        return self._component("weight_exporter")

    def _component(self, name):
        """Made afresh, for the model that is loaded now. Older runners do the work themselves."""
        getattr(self.runner, f"init_{name}", lambda: None)()
        return getattr(self.runner, name, self.runner)

    def entry(self, suffix):
        """The report's entry for the last layer whose name ends so."""
        layers = self.planner.report.layers
        return [entry for name, entry in layers.items() if name.endswith(suffix)][-1]

    def why(self, suffix):
        return why(self.entry(suffix))


def why(entry):
    return "; ".join([str(Plan(entry.backend, entry.passed_over)), *entry.notes])


def switch_aiter_on(monkeypatch, gpu, aiter):
    """Set what SGLang's modules set on import under SGLANG_USE_AITER=1, with the double."""
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.quantization import fp8, fp8_utils

    def shuffle_weight(weight, layout):
        n, k = weight.shape
        tiles = weight.view(torch.uint8).view(n // 16, 16, k // 16, 16)
        return tiles.transpose(1, 2).reshape(n, k).view(weight.dtype)

    gfx950 = gpu.arch == "gfx950"
    linear = {"_use_aiter_bpreshuffle_gfx95": gfx950, "_is_fp8_fnuz": not gfx950}
    names = {
        topk: {"_use_aiter": True, "aiter_biased_grouped_topk": aiter.biased_grouped_topk},
        fused_moe: {"_use_aiter": True},
        fp8: linear
        | {
            "shuffle_weight": shuffle_weight,
            "aiter_w8a8_block_fp8_linear": fp8_utils.aiter_w8a8_block_fp8_linear,
            "use_aiter_triton_gemm_w8a8_tuned_gfx950": lambda n, k: False,  # none of our shapes
        },
        fp8_utils: linear
        | {
            "_use_aiter": True,
            "_use_aiter_ck": True,
            "aiter": aiter,
            "aiter_per1x128_quant": aiter.get_hip_quant(aiter.QuantType.per_1x128),
            # aiter's wrapper hands the kernel the bytes, whatever the strides.
            "gemm_a8w8_blockscale_bpreshuffle": lambda x, w, x_scale, *rest, **options: (
                aiter.gemm_a8w8_blockscale_bpreshuffle(
                    x, w, x_scale.as_strided(x_scale.shape, (x_scale.shape[1], 1)), *rest, **options
                )
            ),
        },
    }
    for module, values in names.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value, raising=False)

"""SGLang's real `ModelRunner` in this process, loading one model after another."""

import functools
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

from rocm_moe_plugin.engines.sglang.policy import POLICY
from rocm_moe_plugin.planning.selection import Plan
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


def server_args(options, model="dummy"):
    """SGLang's own `ServerArgs`, from its command line with a list or a dict of flags added.

    With its name for no model, SGLang does not go on to refuse what a CPU cannot run.
    """
    from sglang.srt.server_args import prepare_server_args

    flags = (
        options
        if isinstance(options, list)
        else [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
            if value is not False
        ]
    )
    try:
        with mock.patch.dict(os.environ), mock.patch("logging.basicConfig"):
            return prepare_server_args([f"--model-path={model}", *CPU_OPTIONS, *flags])
    except SystemExit:
        if RELEASE < (1, 0):
            pytest.skip(f"this SGLang does not take {flags}")
        raise


class Engine:
    """A runner, and the planner that its hooks hold."""

    def __init__(self, runner, planner):
        self.runner, self.planner = runner, planner

    def restart(self, switches):
        """Forget every decision, as a new process with these switches would have."""
        from rocm_moe_plugin.engines.sglang import router, weights

        aiter_off = None if switches.get("SGLANG_USE_AITER") else "SGLANG_USE_AITER is not 1"
        settings = Settings.read(os.environ | switches)
        guest = POLICY.releases.guest_note(sglang.__version__, os.environ)
        self.planner.__init__(settings, "SGLang", aiter_off, guest=guest)
        router.plans.clear()
        weights._has_our_layout.clear()
        # Checking our own kernels takes seconds when they are interpreted; the servers do it.
        check = type(self.planner).run_check
        self.planner.run_check = lambda backend, *rest: (
            check(self.planner, backend, *rest) if backend == "aiter" else None
        )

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

    def report_on_dummy_weights(self, model, gpu, monkeypatch):
        """The start-up report for a config alone. No kernel runs."""
        from sglang.srt.model_loader import loader

        self.skip_preparing_experts(monkeypatch, unless=_is_cheap)
        monkeypatch.setattr(loader.DefaultModelLoader, "_get_all_weights", lambda *_: iter(()))
        fuse_shared_experts(monkeypatch, gpu)
        monkeypatch.setattr(self.planner, "run_check", lambda *_: None)
        self.load(model)
        return self.planner.report.as_json()

    def skip_preparing_experts(self, monkeypatch, unless=lambda method: False):
        """Leave out the post-load step of SGLang's that our hook wraps, which may need a GPU."""

        def skip(process, method, layer):
            return process(method, layer) if unless(method) else None

        for hook in self.hooks("experts"):
            if hook.target.endswith(".process_weights_after_loading"):
                spy = functools.partial(_with_original, hook.wrapper, skip)
                monkeypatch.setattr(hook, "wrapper", spy)

    def hooks(self, module):
        from rocm_moe_plugin.engines.sglang import hooks, install

        return [hook for hook in install.hooks[module] if isinstance(hook, hooks.Hook)]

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

    def reasons(self, operator):
        """What the report says of the operator's layers."""
        return {why(e) for e in self.planner.report.layers.values() if e.operator == operator}

    def why(self, suffix):
        return why(self.entry(suffix))


def fuse_shared_experts(monkeypatch, gpu):
    """Let models stack their shared expert with the routed ones, as on this AMD GPU."""
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models import deepseek_v2, glm4_moe

    for model_class in (deepseek_v2.DeepseekV2ForCausalLM, glm4_moe.Glm4MoeForCausalLM):
        name = "shared_experts_fusion_disable_reason"
        as_on_rocm = mock.patch.object(sys.modules[model_class.__module__], "_is_hip", True)
        monkeypatch.setattr(
            model_class, name, classmethod(as_on_rocm(getattr(model_class, name).__func__))
        )
    monkeypatch.setattr(model_runner, "model_execution_config", lambda _: None)  # ask again
    capability = (9, 0) if gpu.arch == "gfx90a" else (9, 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)


def _with_original(wrapper, change, original, *args):
    return wrapper(functools.partial(change, original), *args)


def _is_cheap(method):
    """FP8, and MXFP4 that the double lays out for aiter on gfx950."""
    if "MXFP4" in type(method).__name__.upper() or getattr(method, "is_fp4_expert", False):
        shuffles = sys.modules[type(method).__module__]._is_shuffle_moe_mxfp4
        return shuffles and method.runner.runner_backend.is_aiter()
    return type(method).__name__ == "Fp8MoEMethod"


def is_untouched(model):
    """Whether no call of the model's layers passes through the plugin."""
    from rocm_moe_plugin.engines.sglang import router

    layers = list(model.modules())
    methods = [
        getattr(layer, name, None) for layer in layers for name in ("quant_method", "scheme")
    ]
    held = (value for owner in (*layers, *filter(None, methods)) for value in vars(owner).values())
    homes = (
        type(getattr(value, "__self__", value)).__module__ for value in held if callable(value)
    )
    return not router.plans and not any(home.startswith("rocm_moe_plugin") for home in homes)


def why(entry):
    return "; ".join([str(Plan(entry.backend, entry.passed_over)), *entry.notes])


def switch_aiter_on(monkeypatch, gpu, aiter):
    """Set what SGLang's modules set on import under SGLANG_USE_AITER=1, with the double."""
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.quantization import fp8, fp8_utils

    def shuffle_weight(weight, layout):
        *stack, n, k = weight.shape
        tiles = weight.view(torch.uint8).view(*stack, n // 16, 16, k * weight.itemsize // 16, 16)
        return tiles.transpose(-3, -2).reshape(*stack, n, -1).view(weight.dtype)

    gfx950 = gpu.arch == "gfx950"
    linear = {"_use_aiter_bpreshuffle_gfx95": gfx950, "_is_fp8_fnuz": not gfx950}
    if RELEASE >= (1, 0):
        linear["_use_aiter_gfx942"] = not gfx950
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
    if not hasattr(fp8_utils, "triton_gemm_a8w8_blockscale"):  # a test may have its own
        names[fp8_utils]["triton_gemm_a8w8_blockscale"] = aiter.gemm_a8w8_blockscale
    names[fp8] |= {"_use_aiter": True, "_is_hip": True}
    names |= (_aiters_experts if RELEASE >= (1, 0) else _older_aiters_experts)(shuffle_weight, gpu)
    for module, values in _aiters_mx_experts().items() if gfx950 and RELEASE >= (1, 0) else ():
        names[module] = names.get(module, {}) | values
    for module, values in names.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value, raising=False)


def _aiters_mx_experts():
    """What SGLang's modules have of aiter's MX layouts on gfx950."""
    from aiter.ops import shuffle
    from aiter.utility.fp4_utils import e8m0_shuffle
    from sglang.srt.layers.moe.moe_runner import aiter as runner
    from sglang.srt.layers.quantization import fp8, mxfp4
    from sglang.srt.layers.quantization.quark.schemes import quark_w4a4_mxfp4_moe as quark

    gfx950 = {"is_gfx95_supported": lambda: True}
    on = {name: value for name, value in vars(shuffle).items() if name.startswith("shuffle_")}
    on |= gfx950 | {"e8m0_shuffle": e8m0_shuffle, "_is_shuffle_moe_mxfp4": True}
    return {
        runner: gfx950 | {"_SMALLM_MOE_ON": False},  # SGLang's own compiled kernel
        fp8: on,
        mxfp4: on,
        quark: on | {"_use_aiter_moe_layout": True, "_is_gfx95": True},
    }


def _aiters_experts(shuffle_weight, gpu):
    """SGLang's aiter runner on the double, which has block-FP8 and MX experts only."""
    from aiter import QuantType
    from aiter.fused_moe import fused_moe
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.moe_runner import aiter as runner
    from sglang.srt.layers.quantization import mxfp4, unquant
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w8a8_fp8_moe as compressed,
    )
    from sglang.srt.layers.quantization.quark.schemes import quark_w8a8_fp8_moe as quark

    own_run = getattr(runner.AiterRunnerCore.run, "own", runner.AiterRunnerCore.run)

    def run(core, given, weights, *rest, **options):
        if weights.quant_type == runner.AiterQuantType.PER_1X32:
            return own_run(core, given, weights, *rest, **options)
        routed = given.topk_weights, given.topk_ids
        scales = {"w1_scale": weights.w13_scale, "w2_scale": weights.w2_scale}
        operands = given.hidden_states, weights.w13_weight, weights.w2_weight, *routed
        y = fused_moe(*operands, quant_type=QuantType.per_1x128, **scales)
        return runner.AiterRunnerOutput(hidden_states=y)

    run.own = own_run
    on, fnuz = {"_use_aiter": True, "shuffle_weight": shuffle_weight}, gpu.arch == "gfx942"
    return {
        runner.AiterRunnerCore: {"run": run},
        layer: {"_use_aiter": True},
        mxfp4: {"_use_aiter": True},
        unquant: {
            "aiter_unquantized_moe_preshuffle_enabled": lambda *_: True,
            "is_gfx95_supported": lambda: not fnuz,
        }
        | on,
        compressed: on | {"is_fp8_fnuz": lambda: fnuz},
        quark: on | {"_is_fp8_fnuz": fnuz},
    }


def _older_aiters_experts(shuffle_weight, gpu):
    """The same before 1.0, whose aiter took weights as shuffled with no mark on them."""
    from aiter import QuantType
    from aiter.fused_moe import fused_moe
    from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

    stock = MoeRunner.run

    def run(runner, given, weights, *args, **kwargs):
        if not runner.runner_backend.is_aiter():
            return stock(runner, given, weights, *args, **kwargs)
        w13, w2 = weights.w13_weight.data, weights.w2_weight.data
        w13.is_shuffled = w2.is_shuffled = True
        scales = {"w1_scale": weights.w13_scale, "w2_scale": weights.w2_scale}
        picks = given.topk_output
        operands = given.hidden_states, w13, w2, picks.topk_weights.float(), picks.topk_ids.int()
        return StandardCombineInput(fused_moe(*operands, quant_type=QuantType.per_1x128, **scales))

    return {MoeRunner: {"run": run}}

"""Real SGLang on the CPU, with our Triton kernels interpreted. Run with `make test-sglang`."""

import functools
import inspect
import os
import sys
import types
from contextlib import nullcontext

import pytest
import torch

from testing.sglang.server import OFFLINE, ON_THE_CPU, write_site

os.environ.update(OFFLINE | ON_THE_CPU)

from rocm_moe_plugin.measure.race.referee import Referee
from rocm_moe_plugin.settings import Settings
from testing.checkpoints import COMPRESSED_TENSORS, FP8, TINY, write_checkpoint
from testing.oracles import aligned
from testing.sglang.runner import RELEASE, Engine, server_args, start_runner, switch_aiter_on

OPERATORS = ("ROUTER", "LINEAR", "EXPERTS", "BLOCK", "NORM_QUANT")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that share a runner share a worker: starting one takes as long as they do."""
    for item in items:
        if "engine" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("runner"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    written = {}

    def write(family, compressed_tensors=False, seed=0, size=TINY, quantization=None):
        if quantization is None:
            quantization = COMPRESSED_TENSORS if compressed_tensors else FP8
        if (key := repr((family, seed, size, quantization))) not in written:
            folder = tmp_path_factory.mktemp(family)
            written[key] = write_checkpoint(folder, family, size, quantization, seed)
        return written[key]

    return write


@pytest.fixture(scope="session")
def engine(tmp_path_factory, checkpoint):
    from sglang.srt.plugins import load_plugins

    from rocm_moe_plugin.engines.sglang.install import install

    sys.path.append(str(write_site(tmp_path_factory.mktemp("runner") / "site")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCM_MOE_PLUGIN", "1")
        load_plugins()
    engine = Engine(None, install(Settings.read(os.environ)))
    engine.restart({f"ROCM_MOE_{operator}": "off" for operator in OPERATORS})
    engine.runner = start_runner(checkpoint("minimax"))
    with getattr(engine.runner, "model_context", nullcontext)():  # as around a forward pass
        yield engine


@pytest.fixture
def start(engine, pretend, tables, monkeypatch):
    """`start("linear")` gives the engine with that operator on. With a `gpu`, aiter is on too.

    `options` are the server's, as `server_args` takes them. Comparing an unraced layer with
    SGLang's takes seconds when interpreted, so only the servers do it, and tests that `compare`.
    """
    default_args, verify = engine.runner.server_args, Referee.verify

    def restart(*operators, gpu=None, double=None, options=None, compare=False, **switches):
        off = {f"ROCM_MOE_{name}": "off" for name in OPERATORS if name.lower() not in operators}
        if gpu:
            switches.setdefault("SGLANG_USE_AITER", "1")
            engine.aiter = pretend(gpu, **double or {})
        if switches.get("SGLANG_USE_AITER"):
            switch_aiter_on(monkeypatch, gpu, engine.aiter)
        for name, value in switches.items():
            if name.startswith(("SGLANG_", "ROCM_MOE_ENGINE")) and name != "SGLANG_USE_AITER":
                monkeypatch.setenv(name, value)
        given = server_args(options) if options else default_args
        monkeypatch.setattr(engine.runner, "server_args", given)
        monkeypatch.setattr(Referee, "verify", verify if compare else lambda *_: None)
        engine.restart(off | switches)
        return engine

    return restart


@pytest.fixture
def acts_on(engine, monkeypatch):
    """`acts_on("load_format")` has SGLang itself follow these options of the last `start`."""
    if RELEASE < (1, 0):
        pytest.skip("the harness publishes options on SGLang 1.0 only")
    from sglang.srt.model_executor import model_runner
    from sglang.srt.runtime_context import get_context

    context, before = get_context(), {}

    def publish(*names):
        for name in names:
            before.setdefault(name, context.config_leaf(name))
            context.override("a test", **{name: getattr(engine.runner.server_args, name)})
        monkeypatch.setattr(model_runner, "model_execution_config", lambda _: None)  # ask again

    yield publish
    context.override("a test", **before)


@pytest.fixture
def experts_with(engine, monkeypatch):
    """`experts_with(activation="situ")` passes that to each `FusedMoE` built from now on."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    build = FusedMoE.__init__

    def change(**changes):
        if unknown := changes.keys() - inspect.signature(build).parameters.keys():
            pytest.skip(f"this SGLang's experts have no {unknown}")
        monkeypatch.setattr(FusedMoE, "__init__", lambda *a, **given: build(*a, **given | changes))

    return change


@pytest.fixture
def moe_runner(engine, monkeypatch):
    """`moe_runner("aiter")` gives layers that runner, as an option or a model's default would."""

    def choose(name):
        from sglang.srt.layers.moe import MoeRunnerBackend
        from sglang.srt.model_executor import model_runner
        from sglang.srt.runtime_context import get_flags

        monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend(name))
        monkeypatch.setattr(model_runner, "model_execution_config", lambda _: None)  # ask again

    return choose


@pytest.fixture
def triton_kernels(monkeypatch):
    """Makes the package that ROCm's images have importable. None of it runs."""
    for module in "triton_kernels", "triton_kernels.matmul":
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(matmul=None))


@pytest.fixture
def sglangs_triton(engine, monkeypatch):
    """Lets SGLang's Triton experts run in the interpreter."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    monkeypatch.setattr(fused_moe, "moe_align_block_size", aligned)
    # The ops are registered for GPUs alone, but their bodies are Python and Triton.
    as_if_on_a_gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for name in ("outplace_fused_experts", "inplace_fused_experts"):
        op = getattr(torch.ops.sglang, name).default
        monkeypatch.setattr(fused_moe, name, functools.partial(op.redispatch, as_if_on_a_gpu))


@pytest.fixture
def loaders_gpu_ops(engine, monkeypatch):
    """Stands in for what the loaders of per-tensor FP8 and of AWQ ask of a GPU."""

    def quantize(x, scale):  # it brings gate and up to one scale
        return (x / scale).to(sys.modules[f"{package}.fp8"].fp8_dtype), scale

    on_a_cpu = "sglang.srt.model_executor.model_runner.adjust_config_with_unaligned_cpu_tp"
    monkeypatch.setattr(on_a_cpu, lambda config, *_: config)  # it pads widths to whole groups
    package = "sglang.srt.layers.quantization"
    for name, module in list(sys.modules.items()):
        if name.startswith(package) and hasattr(module, "scaled_fp8_quant"):
            monkeypatch.setattr(module, "scaled_fp8_quant", quantize)
    monkeypatch.setattr(f"{package}.fp8._is_hip", True)
    if RELEASE >= (1, 0):
        monkeypatch.setattr(f"{package}.fp8._is_gfx95_supported", True)  # it is asked of MXFP8
    monkeypatch.setattr(f"{package}.moe_wna16.get_device_capability", lambda: (9, 4))

"""An AMD GPU for JAX on a CPU: the real jax-triton compiles, and the emulator runs the result.

Only jaxlib's launcher, which needs ROCm's libraries, is a double. Use one process for each target.
"""

import functools
import multiprocessing
import pkgutil
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import jax
import jax._src.lib
import numpy as np
import pytest
from jax.custom_batching import sequential_vmap
from triton.backends.amd.compiler import HIPBackend

from emulator import GPUS
from emulator.kernel import Buffer, Kernel

_decode = functools.cache(Kernel)
_one_at_a_time = threading.Lock()  # each of JAX's devices has a thread


@dataclass
class Launch:
    """What jax-triton hands to jaxlib."""

    name: str
    assembly: str  # that the binary was made from
    warps: int
    lds: int
    grid: tuple[int, int, int]


@dataclass
class JaxGpu:
    arch: str
    launches: list[Launch] = field(default_factory=list)  # as they are traced
    runs: int = 0


def pretend_device(gpu):
    """Return patches that make JAX report this GPU, and take a GPU's branch of each choice."""
    reported = SimpleNamespace(
        platform="gpu",
        device_kind=gpu.name,
        compute_capability=gpu.arch,
        core_count=gpu.compute_units,
    )
    return (
        patch.object(jax, "local_devices", lambda: [reported]),
        patch.object(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args)),
    )


def _install_launcher(gpu):
    sources, assemble = {}, HIPBackend.make_hsaco

    def make_hsaco(assembly, *rest):
        binary = assemble(assembly, *rest)
        sources[bytes(binary)] = assembly
        return binary

    def kernel(name, warps, ctas, lds, path, *rest):
        return name, sources[Path(path).read_bytes()], warps, lds

    def kernel_call(kernel, x, y, z, parameters):
        assert set(parameters) == {"array"}
        gpu.launches.append(Launch(*kernel, (x, y, z)))
        return SimpleNamespace(to_proto=lambda *names: b"")

    launcher = ModuleType("gpu_triton")
    vars(launcher).update(
        TritonKernel=kernel,
        TritonKernelCall=kernel_call,
        create_array_parameter=lambda zeroed, alignment: "array",
        get_arch_details=lambda device: f"{gpu.arch}:sramecc+:xnack-",
        get_compute_capability=lambda device: 94,
        get_serialized_metadata=None,
    )
    HIPBackend.make_hsaco = staticmethod(make_hsaco)
    jax._src.lib.gpu_triton = sys.modules["jax._src.lib.gpu_triton"] = launcher


def emulated(body):
    """Run a test on each target, in that target's process. It takes `gpu`, a `JaxGpu`."""

    @functools.wraps(body)
    def test(gpu, **parameters):
        if jax.default_backend() == "gpu":
            pytest.skip("needs JAX on the CPU: set JAX_PLATFORMS=cpu")
        name = f"{body.__module__}:{body.__name__}"
        if failure := _process(gpu).submit(_run, name, gpu, parameters).result():
            pytest.fail(failure, pytrace=False)

    return pytest.mark.parametrize("gpu", [arch for arch in GPUS if GPUS[arch].is_cdna])(test)


@functools.cache
def _process(arch):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(name, arch, parameters):
    """The test's traceback, or None if it passes."""
    gpu = install(arch)
    gpu.launches, gpu.runs = [], 0
    jax.clear_caches()
    try:
        pkgutil.resolve_name(name).__wrapped__(gpu=gpu, **parameters)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


@functools.cache
def install(arch):
    """Make JAX's CPU devices count as this GPU from now on."""
    gpu = JaxGpu(arch)
    jax.config.update("jax_num_cpu_devices", 4)
    sys.path[:] = [path for path in sys.path if not path.endswith("doubles")]  # no Primus-Turbo
    _install_launcher(gpu)
    for each in pretend_device(GPUS[arch]):
        each.start()
    import jax_triton

    real = jax_triton.triton_call

    @functools.wraps(real)
    def triton_call(*arrays, **options):
        result = options.get("out_type") or options["out_shape"]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]
            call = sequential_vmap(functools.partial(real, **options))  # as our code wraps it
            jax.jit(call).trace(*shapes).lower(lowering_platforms=("rocm",))
        run = functools.partial(emulate, gpu, gpu.launches[-1], result)
        return jax.pure_callback(run, result, *arrays)

    jax_triton.triton_call = triton_call
    return gpu


def emulate(gpu, launch, result, *arrays):
    """Return the result of a launch, which starts as NaNs."""
    held = [*map(np.asarray, arrays), np.full(result.shape, np.nan, result.dtype)]
    buffers = [Buffer(f"array {i}", each.reshape(-1).view(np.uint8)) for i, each in enumerate(held)]
    with _one_at_a_time:
        gpu.runs += 1
        kernel = _decode(launch.assembly, gpu.arch)
        kernel.launch(launch.grid, buffers, waves=launch.warps, lds=launch.lds)
    return held[-1]

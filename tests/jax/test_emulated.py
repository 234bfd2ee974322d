"""What jax-triton builds for gfx942 and gfx950, run in the emulator."""

import re
from unittest.mock import patch

import jax
import pytest
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPBackend

from emulator import LdsRace, MissingWait
from rocm_moe_plugin.jax import ragged_dot
from rocm_moe_plugin.kernels.barrier_lint import unwaited_barriers
from testing.jax_gpu import emulate, emulated
from testing.jax_oracles import assert_gradients, random

from .test_ragged_dot import assert_shared_weight, scanned, sharded

MFMA = {"gfx942": "v_mfma_f32_16x16x16_bf16", "gfx950": "v_mfma_f32_16x16x32_bf16"}


@emulated
@pytest.mark.parametrize(
    ("sizes", "rows", "k", "n", "dtype", "num_cu"),
    [
        pytest.param([19, 0, 11], 33, 256, 80, "bfloat16", None, id="two steps"),
        pytest.param([19, -1, 11], 33, 384, 72, "float16", 2, id="three steps, capped"),
        pytest.param([140, 5], 150, 192, 128, "bfloat16", 1, id="prefill tiles"),
    ],
)
def test_the_product_and_its_gradients(gpu, sizes, rows, k, n, dtype, num_cu):
    assert_gradients(sizes, rows, k, n, dtype, num_cu=num_cu)
    assert gpu.runs == 3
    assert num_cu is None or {launch.grid for launch in gpu.launches} == {(num_cu, 1, 1)}


@emulated
def test_under_every_transformation(gpu):
    assert_gradients([5, 0, 7], 14, 32, 32, wrap=lambda f: scanned(jax.checkpoint(f)))
    assert_shared_weight(sharded, 32, 32)
    assert gpu.runs >= 3 + 3 * 4


@emulated
def test_at_a_models_size_the_builds_fit_and_use_the_native_instructions(gpu):
    def loss(x, w, sizes):
        return ragged_dot(x, w, sizes).sum()

    shapes = ((32768, 7168), "bfloat16"), ((256, 7168, 2048), "bfloat16"), ((256,), "int32")
    jax.eval_shape(jax.grad(loss, (0, 1)), *(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert len({launch.assembly for launch in gpu.launches}) == 3
    for launch in gpu.launches:
        code = launch.assembly
        assert set(re.findall(r"v_mfma\w+", code)) == {MFMA[gpu.arch]}
        assert "buffer_load_dwordx4" in code
        assert re.search(r"\.vgpr_spill_count: +0", code) and unwaited_barriers(code) == []
        assert launch.lds <= (160 if gpu.arch == "gfx950" else 64) * 1024


def faulty_compiler():
    """Return a patch that makes Triton drop its waits for LDS before barriers."""
    make_amdgcn = HIPBackend.make_amdgcn

    def faulty(*stage):
        lines = make_amdgcn(*stage).split("\n")
        for i in reversed([i for i, line in enumerate(lines) if line == "\ts_barrier"]):
            if lines[i - 1] == "\ts_waitcnt lgkmcnt(0)":
                without = lines[: i - 1] + lines[i:]
                if i in unwaited_barriers("\n".join(without)):  # it was not for a scalar load
                    lines = without
        return "\n".join(lines)

    return patch.object(HIPBackend, "make_amdgcn", staticmethod(faulty))


@emulated
def test_the_barrier_repair_reaches_the_binary(gpu):
    """Rows are unaligned, so that gfx950 too writes its tiles to LDS from registers."""
    with faulty_compiler():
        assert_gradients([9, 8], 17, 257, 49)
        assert gpu.runs == 3 and not any(unwaited_barriers(x.assembly) for x in gpu.launches)

        arrays = random(18, 257), random(2, 257, 49), jax.numpy.array([9, 8])
        with patch("rocm_moe_plugin.jax.amd_build.add_missing_waits", str):
            result = jax.eval_shape(ragged_dot, *arrays)
    with pytest.raises((LdsRace, MissingWait)):
        emulate(gpu, gpu.launches[-1], result, *arrays)


@triton.jit
def _total(x_ptr, y_ptr):
    tl.store(y_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 4096))))


@emulated
def test_another_librarys_kernel_is_left_alone(gpu):
    import jax_triton

    from rocm_moe_plugin.jax import amd_build

    jax.eval_shape(ragged_dot, random(4, 16), random(1, 16, 16), jax.numpy.array([4]))
    make_llir, x = HIPBackend.make_llir, random(4096, dtype="float32")

    def with_num_ctas(source, metadata, options):  # jax-triton alone fails on Triton 3.8
        metadata["num_ctas"] = 1
        return make_llir(source, metadata, options)

    with (
        patch.object(HIPBackend, "make_llir", staticmethod(with_num_ctas)),
        patch.object(amd_build, "add_missing_waits", side_effect=AssertionError),
    ):
        y = jax_triton.triton_call(x, kernel=_total, grid=1, out_shape=x[:1])
    assert gpu.launches[-1].name == "_total" and abs(y[0] - x.sum()) < 1e-2

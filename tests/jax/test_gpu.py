"""`ragged_dot` at sizes and in ways that take a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.train_jax import train
from rocm_moe_plugin.jax import ragged_dot
from testing.jax_oracles import assert_close, assert_gradients, exact, random, with_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("num_cu", [None, 24])
def test_prefill_tiles(num_cu):
    assert_gradients([700, 0, 129, 1, 1000] * 4, 7400, 2048, 2176, num_cu=num_cu)


def test_a_step_runs_kernels_and_needs_no_scratch():
    shapes = (32768, 2048), (128, 2048, 1024), (32768, 1024)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    sizes = jax.ShapeDtypeStruct((128,), jnp.int32)
    step = jax.jit(partial(with_gradients, ragged_dot)).lower(*arrays, sizes).compile()
    assert "triton_kernel_call" in step.as_text() or "ck_grouped_gemm" in step.as_text()
    assert step.memory_analysis().temp_size_in_bytes < 1 << 20


def test_a_weight_past_two_to_the_31_elements():
    x, last, dy = random(40, 4096), random(1, 4096, 4096), random(40, 4096, seed=1)
    w, sizes = jnp.pad(last, ((129, 0), (0, 0), (0, 0))), jnp.array([0] * 129 + [40])
    y, dx, dw = jax.jit(partial(with_gradients, ragged_dot))(x, w, dy, sizes)
    for actual, expected in zip((y, dx, dw[-1:]), exact(x, last, dy, [40]), strict=True):
        assert_close(actual, expected)


def test_the_example_follows_jaxs_own():
    ours, theirs = train(jax.devices()), train(jax.devices(), jax.lax.ragged_dot)
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, theirs, rtol=0.03)

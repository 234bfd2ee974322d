"""`ragged_dot` on JAX's default device, under each of its transformations."""

import logging
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from examples.train_jax import train
from rocm_moe_plugin.jax import ragged_dot
from testing.jax_oracles import assert_close, assert_gradients, exact, random, with_gradients

SIZES = np.array([[5, 0, 7], [0, 14, 0], [1, 2, 3], [0, 0, 0]], np.int32)


@pytest.mark.parametrize(
    ("sizes", "rows", "k", "n", "dtype"),
    [
        pytest.param([5, 0, 70, 1], 90, 50, 136, "bfloat16", id="ragged"),
        pytest.param([130, 64], 194, 256, 128, "float16", id="float16"),
        pytest.param([9], 12, 32, 32, "bfloat16", id="one group"),
        pytest.param([4, -9, 7], 12, 32, 16, "bfloat16", id="negative size"),
        pytest.param([3, 2**31 - 1, 2**31 - 1], 12, 32, 16, "bfloat16", id="too many rows"),
        pytest.param([0, 0], 0, 32, 16, "bfloat16", id="no rows"),
    ],
)
def test_the_product_and_its_gradients(sizes, rows, k, n, dtype):
    assert_gradients(sizes, rows, k, n, dtype)


@pytest.mark.parametrize("index", [np.int32, np.int64, np.uint8])
def test_it_stands_in_for_jaxs_own(index):
    x, w = random(300, 32), random(3, 32, 16)
    with jax.enable_x64(index == np.int64):
        y = ragged_dot(lhs=x, rhs=w, group_sizes=np.array([200, 0, 90], index))
    theirs = jax.lax.ragged_dot(x, w, jnp.array([200, 0, 90]))
    assert y.dtype == theirs.dtype
    assert_close(y, np.asarray(theirs, np.float64), roundings=2)


def scanned(function):
    def run(x, w, sizes):
        stacked = w[None], sizes[None]
        return jax.lax.scan(lambda x, layer: (function(x, *layer), None), x, stacked)[0]

    return run


@pytest.mark.parametrize(
    "wrap",
    [jax.checkpoint, scanned, lambda f: scanned(jax.checkpoint(f))],
    ids=["checkpoint", "scan", "both"],
)
def test_under_checkpoint_and_scan(wrap):
    assert_gradients([5, 0, 7], 14, 32, 32, wrap=wrap, num_cu=2)


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_of_grad(axes):
    batch, dy = (random(4, 14, 32), random(4, 3, 32, 16), SIZES), random(14, 16)
    given = [each if axis == 0 else each[0] for each, axis in zip(batch, axes, strict=True)]
    ours = jax.vmap(lambda x, w, s: with_gradients(ragged_dot, x, w, dy, s), axes)(*given)
    for i in range(4):
        x, w, sizes = (each[i * (axis == 0)] for each, axis in zip(batch, axes, strict=True))
        for actual, expected in zip(ours, exact(x, w, dy, sizes), strict=True):
            assert_close(actual[i], expected)


def sharded(function):
    """Four devices, or as many as there are, share a batch of 4. Each has the whole weight."""
    devices = jax.devices()[: 4 if jax.device_count() >= 4 else 1]
    specs = {"in_specs": (P("data"), P(), P("data")), "out_specs": P("data")}
    return jax.shard_map(function, mesh=Mesh(devices, ("data",)), **specs)


def assert_shared_weight(wrap, k=32, n=16):
    x, w, dy = random(4, 14, k), random(3, k, n), random(4, 14, n, seed=1)
    function = wrap(jax.vmap(ragged_dot, (0, None, 0)))
    y, dx, dw = jax.jit(partial(with_gradients, function))(x, w, dy, SIZES)
    right = [np.stack(each) for each in zip(*map(exact, x, [w] * 4, dy, SIZES), strict=True)]
    assert_close(y, right[0])
    assert_close(dx, right[1])
    assert_close(dw, right[2].sum(0), roundings=3)  # three of the four have rows


@pytest.mark.parametrize("wrap", [lambda f: f, sharded], ids=["vmap", "shard_map"])
def test_a_shared_weights_gradient_is_summed(wrap):
    assert_shared_weight(wrap)


def test_the_gradients_have_gradients():
    x, w, dy, probe = random(14, 32), random(3, 32, 16), random(14, 16), random(3, 32, 16, seed=1)
    _, pull_back = jax.vjp(lambda x, dy: with_gradients(ragged_dot, x, w, dy, SIZES[0])[2], x, dy)
    of_dy, of_x, _ = exact(x, probe, dy, SIZES[0])
    for actual, expected in zip(pull_back(probe), (of_x, of_dy), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": lambda x: x.astype("float32")}, TypeError, "float16; got float32"),
        ({"rhs": lambda w: w.astype("float16")}, TypeError, "bfloat16, as lhs is; got float16"),
        ({"lhs": lambda x: x[:, :16]}, ValueError, r"\(M, 32\).*got \(5, 16\)"),
        ({"lhs": lambda x: x[None]}, ValueError, r"got \(1, 5, 32\)"),
        ({"rhs": lambda w: w[0]}, ValueError, r"\(G, K, N\).*got \(32, 16\)"),
        ({"rhs": lambda w: w[:0]}, ValueError, r"got \(0, 32, 16\)"),
        ({"group_sizes": lambda s: s[:1]}, ValueError, r"\(2,\); got \(1,\)"),
        ({"group_sizes": lambda s: s * 1.0}, TypeError, "integer type; got float32"),
        ({"group_sizes": lambda s: s.tolist()}, TypeError, r"list \[2, 3\]"),
        ({"num_cu": lambda _: 0}, ValueError, "at least 1; got 0"),
        ({"num_cu": lambda _: 1.5}, TypeError, "got 1.5"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"lhs": random(5, 32), "rhs": random(2, 32, 16), "group_sizes": jnp.array([2, 3])}
    with pytest.raises(error, match=message):
        ragged_dot(**arguments | {name: f(arguments.get(name)) for name, f in change.items()})


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="has a GPU")
def test_with_no_gpu_the_fallback_is_logged_once(fresh, caplog):
    with caplog.at_level(logging.INFO, "rocm_moe_plugin"):
        assert_gradients([5, 7], 12, 32, 16)
        assert_gradients([5, 0, 7], 14, 16, 48)
    assert caplog.messages == [
        "ragged_dot falls back to jax.lax.ragged_dot: JAX has no GPU, and runs on CPU"
    ]


def test_a_call_does_not_try_to_import_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    code = "from testing.jax_oracles import assert_gradients; assert_gradients([5, 7], 12, 32, 16)"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_the_example_on_four_devices_follows_jaxs_own_on_one():
    devices = jax.devices("cpu")  # with a GPU, this shows that arrays on the CPU fall back
    ours, theirs = train(devices), train(devices[:1], jax.lax.ragged_dot)
    assert len(devices) == 4 and ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, theirs, rtol=0.03)

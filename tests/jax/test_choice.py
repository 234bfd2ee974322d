"""Which backend serves a GPU that JAX is made to report. Primus-Turbo is the double."""

import logging
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest

from rocm_moe_plugin.jax import choice
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES, Device
from testing.jax_gpu import pretend_device
from testing.jax_oracles import assert_gradients

from .test_ragged_dot import assert_shared_weight, scanned, sharded

pytestmark = pytest.mark.skipif(jax.default_backend() == "gpu", reason="has a real GPU")


@pytest.fixture
def pretend(fresh, monkeypatch):
    """`pretend(name)` returns the list of the calls that Primus-Turbo's kernels get."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "testing/doubles")
    import primus_turbo

    primus_turbo.calls.clear()
    with ExitStack() as stack:

        def apply(name):
            for each in pretend_device(KNOWN_DEVICES[name]):
                stack.enter_context(each)
            return primus_turbo.calls

        yield apply


@pytest.mark.parametrize("sizes", [[5, 0, 7], [4, -9, 7], [9, 30, 2], [6]])
def test_primus_turbo_comes_first_with_int32_sizes_and_no_x64(sizes, pretend):
    calls = pretend("mi355x")
    assert_gradients(sizes, 14, 64, 128, num_cu=64)
    assert sorted(calls) == [("plain", 64), ("transposed", 64), ("variable_k", 64)]
    assert not jax.config.jax_enable_x64


def test_primus_turbo_under_every_transformation(pretend):
    calls = pretend("mi300x")
    assert_gradients([5, 0, 7], 14, 64, 64, wrap=lambda f: scanned(jax.checkpoint(f)))
    assert_shared_weight(sharded, 64, 64)
    assert set(calls) == {("plain", -1), ("transposed", -1), ("variable_k", -1)}


@pytest.mark.parametrize(
    ("gpu", "k", "reason"),
    [
        ("mi355x", 80, "jax_triton is not installed"),
        ("mi250x", 64, "jax_triton is not installed"),
        ("rx7900xtx", 64, "assumes waves of 64 lanes, and gfx1100 has 32"),
    ],
)
def test_what_no_kernel_takes_falls_back_with_a_warning(
    gpu, k, reason, pretend, monkeypatch, caplog
):
    calls = pretend(gpu)
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with caplog.at_level(logging.WARNING, "rocm_moe_plugin.jax"):
        assert_gradients([5, 0, 7], 14, k, 64)
    assert calls == [] and "falls back" in caplog.messages[-1] and reason in caplog.messages[-1]


@pytest.mark.parametrize("cache", [None, "/some/cache"])
def test_importing_jax_triton_leaves_tritons_cache_as_it_was(cache, pretend, monkeypatch, tmp_path):
    code = "import os; os.environ['TRITON_CACHE_DIR'] = ''; triton_call = None"  # as the real one
    (tmp_path / "jax_triton.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": cache} if cache else {})
    monkeypatch.setattr(choice, "default_device", lambda: Device("H100", "sm_90", 132))
    try:
        assert choice.choose(4, 64, 64, "bfloat16") == "triton"
    finally:
        del sys.modules["jax_triton"]
    assert os.environ.get("TRITON_CACHE_DIR") == cache

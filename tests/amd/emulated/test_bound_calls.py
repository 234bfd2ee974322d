"""A bound call launches what Triton's ordinary path would, through its real AMD launcher."""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import triton

from rocm_moe_plugin import blockscale_linear, prepare_weight, quantize, select_experts
from rocm_moe_plugin.block.dispatch import LayerWeights, MoeWeights, run_moe
from rocm_moe_plugin.engines.addresses import Addresses
from rocm_moe_plugin.gemm.linear import triton_backend
from rocm_moe_plugin.kernels import bound
from rocm_moe_plugin.norm_quant.dispatch import run_norm_quant
from rocm_moe_plugin.topk.problem import Routing
from testing.emulated import emulated
from testing.moe import Block
from testing.oracles import random_input, random_weight

on_gfx942 = emulated(archs=("gfx942",))


@contextmanager
def watched(gpu):
    """Yield `run(call)`, which returns whether the call was bound, once it has been found right."""
    from emulator.hip import through_hip

    def run(call):
        launched.clear()
        with patch.object(bound, "MAX_BYTES", -1), patch.object(bound.Bound, "seal"):
            expected, ordinary = call(), launched[:]
        launched.clear()
        stock = triton.JITFunction.run
        with patch.object(triton.JITFunction, "run", autospec=True, side_effect=stock) as jit:
            actual = call()
        assert launched == ordinary != []
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return not jit.called

    def forget():
        for each in gc.get_objects():
            if type(each) is bound.Bindings:
                each.cache_clear()

    forget()
    try:
        with through_hip(gpu) as launched:
            yield run
    finally:
        forget()


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def in_2_gib(tensor):
    storage = tensor.new_empty((1 << 31) // tensor.itemsize)  # its pages are never touched
    return storage[: tensor.numel()].view(tensor.shape).copy_(tensor)


def in_longer_rows(tensor):
    return tensor.new_empty(len(tensor), tensor.shape[1] + 1)[:, :-1].copy_(tensor)


def linear(n=32, k=256):
    return prepare_weight(*(part.cpu() for part in random_weight(n, k)), layout="plain")


def rows(tokens, k=256):
    return random_input(tokens, k).cpu()


@emulated("gate_logits", "select_experts", "gate_up_gemv", "down_gemv", "prepare", "sum_picks")
def test_the_block_is_bound_from_its_second_call_in_each_bucket(gpu):
    block = Block("plain", "plain", experts=2, top_k=1, hidden=128, width=128, device="cpu")
    with watched(gpu) as run:
        for first, second in (1, 1), (18, 17):
            x, other = block.inputs(first), block.inputs(second)
            assert not run(lambda x=x: block(x))
            assert run(lambda x=other: block(x))
        block.assert_right(block(other), other)


@on_gfx942
@pytest.mark.parametrize("odd", ["misaligned", "in_2_gib", "in_longer_rows"])
@pytest.mark.parametrize("operator", ["linear", "router", "norm_quant", "quantize"])
def test_an_input_that_triton_compiles_apart_for_takes_the_ordinary_path(gpu, operator, odd):
    weight, fp8 = linear(), getattr(torch, gpu.device.fp8)
    call = {
        "linear": lambda x: blockscale_linear(x, weight, backend="triton"),
        "router": lambda x: select_experts(x, None, 2, backend="triton"),
        "norm_quant": lambda x: run_norm_quant("triton", x, x, scale, 1e-6, fp8)[1:3],
        "quantize": lambda x: triton_backend.quantize(x, fp8)[1],
    }[operator]
    x, scale = rows(2), rows(1)[0]
    planted = globals()[odd](rows(2))
    with watched(gpu) as run:
        assert [run(lambda each=each: call(each)) for each in (x, x, planted, x)] == [0, 1, 0, 1]


@on_gfx942
def test_a_bound_linear_keeps_its_fp8_input_and_scales_apart_in_one_buffer(gpu):
    weight = linear(k=384)
    with watched(gpu) as run:
        for tokens, is_bound in (40, False), (33, True):  # too many to quantise inside the GEMM
            x = rows(tokens, 384)
            assert run(lambda x=x: blockscale_linear(x, weight, backend="triton")) == is_bound


@on_gfx942
def test_sizes_and_strides_of_1_do_not_stick_to_a_build(gpu):
    weight, x = linear(), rows(3)
    q, scale = quantize(x)
    with watched(gpu) as run:
        for tokens, is_bound in (1, False), (3, True):
            assert (
                run(lambda m=tokens: select_experts(x[:m], None, 2, backend="triton")) == is_bound
            )
        for given, is_bound in (scale.T.contiguous().T, False), (scale, True):
            options = {"x_scale": given, "backend": "triton"}
            assert run(lambda o=options: blockscale_linear(q, weight, **o)) == is_bound


@on_gfx942
def test_weights_that_are_reloaded_or_moved_are_read_where_they_now_lie(gpu):
    block = Block("plain", experts=2, top_k=1, hidden=128, width=128, device="cpu")
    routed, x = block.routed, block.inputs(1)
    with watched(gpu) as run:
        run(lambda: block(x))
        routed.w2.scale.mul_(2)  # a reload in place
        assert run(lambda: block(x))
        routed.w2.scale.data = routed.w2.scale * 3  # an offloader's move
        assert not run(lambda: block(x))
        gone = weakref.ref(routed.w13.data)
        routed.w13 = replace(routed.w13, data=routed.w13.data.flip(0))
        assert not run(lambda: block(x))
        gc.collect()
        assert gone() is None


@on_gfx942
def test_an_engines_block_is_viewed_again_only_when_a_parameter_has_moved(gpu):
    block = Block("plain", experts=2, top_k=1, hidden=128, width=128, device="cpu")
    module, x, viewed = torch.nn.Linear(1, 1, bias=False), block.inputs(1), []
    module.weight = torch.nn.Parameter(block.gate, requires_grad=False)

    def views():
        viewed.append(None)
        return MoeWeights(module.weight.data, block.bias, block.routed.w13, block.routed.w2)

    layer = LayerWeights(Addresses(module, lambda: block.bias), views)
    call = partial(run_moe, "triton", x, layer, Routing(2, 1))
    with watched(gpu) as run:
        assert [run(call), run(call), len(viewed)] == [False, True, 3]  # two are the oracle's
        module.weight = torch.nn.Parameter(-block.gate, requires_grad=False)
        assert not run(call)
        block.bias = -block.bias
        assert not run(call)


@on_gfx942
@pytest.mark.parametrize("unknown", ["launcher", "release", "profiler"])
def test_what_we_do_not_know_keeps_the_ordinary_launch(gpu, unknown):
    from triton.backends.amd.driver import HIPLauncher

    x, hooks = rows(2), triton.knobs.runtime.launch_enter_hook
    HIPLauncher.__name__ = "AnotherLauncher" if unknown == "launcher" else "HIPLauncher"
    release = "3.10.0" if unknown == "release" else triton.__version__
    watchers = [lambda metadata: None] * (unknown == "profiler")
    try:
        with (
            watched(gpu) as run,
            patch.object(triton, "__version__", release),
            patch.object(hooks, "calls", watchers),
        ):
            assert not any(run(lambda: select_experts(x, None, 2, backend="triton")) for _ in "12")
    finally:
        HIPLauncher.__name__ = "HIPLauncher"

"""Layers that run on the unmarked copies which SGLang's offloader makes of their weights."""

import pytest
import torch

from testing import oracles
from testing.expert_formats import FP4_EXPERTS
from testing.machines import MI300X, MI355X
from testing.sglang.runner import RELEASE

from . import test_formats
from .test_experts import BLOCKS, REQUANTIZED_ERROR, random_picks, routed_sum
from .test_refusals import OFFLOADING, SIZE

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="older ones keep these experts")


def offloaded(module):
    """Return the module's call, as SGLang's offloader makes it."""
    from sglang.srt.layers.offloader import _get_offloaded_device_state

    state = _get_offloaded_device_state(module.state_dict(keep_vars=True).items(), "cpu")
    assert not any(hasattr(copy, "is_shuffled") for copy in state.values())
    return lambda *inputs: torch.func.functional_call(module, state, inputs)


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
def test_experts_read_a_copy_in_the_planned_layout(gpu, start, checkpoint):
    engine, folder = start("experts", gpu=gpu, ROCM_MOE_EXPERTS="triton"), checkpoint("minimax")
    layer = engine.load(folder).get_submodule(BLOCKS["minimax"]).experts
    x, picks = oracles.random_input(3, 256), random_picks(absent=False)
    expected = routed_sum(folder, "minimax", x, *picks[:2])
    assert layer.w13_weight.is_shuffled
    assert oracles.worst_row(offloaded(layer)(x, picks), expected) < REQUANTIZED_ERROR


def test_so_does_the_fused_block(start, checkpoint):
    engine = start("router", "experts", "block", gpu=MI300X, ROCM_MOE_BLOCK="triton")
    block = engine.load(checkpoint("minimax", size=SIZE)).get_submodule(BLOCKS["minimax"])
    x = oracles.random_input(3, 256)
    assert engine.entry(BLOCKS["minimax"]).backend == "triton"
    assert block.experts.w13_weight.is_shuffled
    assert torch.equal(offloaded(block)(x.clone()), block(x.clone()))


@pytest.mark.parametrize("option", OFFLOADING)
def test_mxfp4_experts_are_still_served(option, start, checkpoint):
    engine = start("experts", gpu=MI300X, options={option: OFFLOADING[option]})
    folder = checkpoint("qwen", size=SIZE, quantization=FP4_EXPERTS)
    layer = engine.load(folder).get_submodule(test_formats.MOE)
    assert engine.entry(".experts").backend == "triton"
    assert test_formats.error(offloaded(layer), folder) < test_formats.FOUR_BIT_ERROR

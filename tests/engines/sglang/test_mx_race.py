"""MX experts beside SGLang's own kernels, on the bytes that its loaders and post-load steps leave.

aiter is its double. The right answers come from the checkpoint, by other people's decoders.
"""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin import Activation
from testing import expert_formats as formats
from testing.machines import MI300X, MI355X
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE, is_untouched

from . import test_formats
from .test_block import launched
from .test_experts import BLOCKS
from .test_formats import FOUR_BIT_ERROR, FP8_ERROR, GPT_OSS, MOE, NO_AITER, SILU, SIZE
from .test_race import UP_TO_1, on_aiter, picks

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="they are served from SGLang 1.0 on")
slow, model = pytest.mark.slow, test_formats.model
FP4_ERROR = 0.4  # of the worst row, where both GEMMs' inputs are rounded to FP4
KIMI_K3 = {"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0}
MINIMAX_M3 = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
SITU, SWIGLU = Activation("situ", beta=4, linear_beta=25), Activation("swigluoai", 7)
SEPARATED = {"SGLANG_USE_AITER_MOE_GU_ITLV": "0"}


@pytest.fixture
def race(start, monkeypatch):
    def load(folder, *operators, speeds=UP_TO_1, **how):
        set_speeds(monkeypatch, speeds)
        options = {"chunked_prefill_size": 2}
        engine = start("experts", *operators, gpu=MI355X, options=options, compare=True, **how)
        return engine, engine.load(folder)

    return load


def error(layer, folder, activation, tokens, hidden):
    x, routed = random_input(tokens, hidden), picks(tokens)
    experts = test_formats.stored_experts(folder, SIZE.experts)
    return worst_row(layer(x, routed), test_formats.expected(experts, x, *routed[:2], activation))


@pytest.mark.parametrize(
    ("name", "sizes", "activation", "switches", "stored", "engines"),
    [
        ("GPT_OSS_MXFP4", (192, 96), GPT_OSS, {}, ("256x256", "gate_up_panels"), FOUR_BIT_ERROR),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("QUARK_MXFP4", (256, 128), SILU, {}, ("256x256", "bpreshuffle"), FP4_ERROR),
                ("FP4_EXPERTS", (256, 128), SILU, {}, ("256x128", "gate_up_panels"), FP8_ERROR),
                ("FP4_EXPERTS", (256, 128), SILU, SEPARATED, ("256x128", "bpreshuffle"), FP4_ERROR),
                ("PACKED_MXFP4", (256, 128), SITU, {}, ("256x256", "gate_up_panels"), FP8_ERROR),
                ("PLAIN_MXFP8", (256, 128), SWIGLU, {}, ("256x128", "gate_up_panels"), FP8_ERROR),
            ]
        ),
    ],
    ids=["gpt-oss", "Quark", "DeepSeek-V4", "separated", "Kimi-K3", "MXFP8"],
)
@pytest.mark.usefixtures("loaders_gpu_ops")
def test_each_batch_goes_to_its_winner_on_aiters_one_copy(
    name, sizes, activation, switches, stored, engines, race, model, experts_with, moe_runner
):
    if name == "PLAIN_MXFP8":
        moe_runner("aiter")
    if arguments := {SITU: KIMI_K3, SWIGLU: MINIMAX_M3}.get(activation):
        experts_with(**arguments, gate_up_interleaved=False)
    folder = model(getattr(formats, name), replace(SIZE, hidden=sizes[0], width=sizes[1]))
    engine, loaded = race(folder, ROCM_MOE_STRICT="1", **switches)
    layer, entry = loaded.get_submodule(MOE), engine.entry(".experts")
    assert stored[0] in entry.shape and entry.layout == stored[1], engine.why(".experts")
    assert ("they stay in 16 bits" in engine.why(".experts")) == (name == "QUARK_MXFP4")
    for tokens, bound in (1, FP8_ERROR if "FP8" in name else FOUR_BIT_ERROR), (2, engines):
        found, aiter = on_aiter(engine, lambda: error(layer, folder, activation, tokens, sizes[0]))  # noqa: B023
        assert found < bound and aiter == (tokens == 2)

    untouched = race(folder, ROCM_MOE_EXPERTS="off", **switches)[1].get_submodule(MOE)
    for ours, sglangs in zip(layer.parameters(), untouched.parameters(), strict=True):
        assert torch.equal(ours.view(torch.uint8), sglangs.view(torch.uint8))


def test_a_layout_that_aiter_reads_otherwise_stays_with_it(race, model):
    engine, loaded = race(model(formats.QUARK_MXFP4), double={"mx_misreads": "scales"})
    assert "so does our reference" in engine.why(".experts") and is_untouched(loaded)


@slow
def test_the_fused_block_takes_them(race, checkpoint):
    folder = checkpoint("minimax", size=replace(SIZE, experts=4), quantization=formats.FP4_EXPERTS)
    engine, loaded = race(folder, "router", "block", ROCM_MOE_STRICT="1")
    assert engine.entry(BLOCKS["minimax"]).layout == "gate_up_panels"
    x, module = random_input(2, SIZE.hidden), loaded.get_submodule(BLOCKS["minimax"])
    aiters, reached = on_aiter(engine, lambda: module(x.clone()))
    assert reached and worst_row(module(x[:1].clone()), aiters[:1]) < FP8_ERROR
    assert "gate_logits" in launched(module, x[:1])


def test_silu_that_sglang_has_aiter_compute_otherwise_is_left_to_it(race, model):
    engine, loaded = race(model(formats.PACKED_MXFP4), ROCM_MOE_STRICT="1")
    assert "in place of silu" in engine.why(".experts") and is_untouched(loaded)


def test_what_sglang_would_expand_to_bf16_stays_packed(start, model):
    (engine := start("experts", gpu=MI355X, **NO_AITER)).load(model(formats.GPT_OSS_MXFP4))
    assert engine.entry(".experts").backend == "triton"


def test_a_kernel_of_sglangs_is_not_replaced_without_a_race(
    start, model, monkeypatch, triton_kernels
):
    engine, prepared = start("experts", gpu=MI300X), []
    engine.skip_preparing_experts(monkeypatch, unless=prepared.append)
    loaded = engine.load(model(formats.QUARK_MXFP4))
    assert "no race on a sample" in engine.why(".experts")
    assert len(prepared) == SIZE.layers and is_untouched(loaded)

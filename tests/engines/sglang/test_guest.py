"""The plugin as a guest in real SGLang under another number, as it is and with planted changes."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.engines import skipped_code
from rocm_moe_plugin.engines.block_site import block_sites
from rocm_moe_plugin.models.families import family_of
from testing import expert_formats
from testing.checkpoints import TINY
from testing.launches import triton_runs
from testing.machines import MI300X
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE, is_untouched

from .test_experts import BLOCKS, REQUANTIZED_ERROR

SIZE = replace(TINY, layers=1, experts=8, top_k=2, width=128)
MOE, O_PROJ = "model.layers.0.block_sparse_moe", "model.layers.0.self_attn.o_proj"
OURS_WIN = {"engine": lambda tokens: 10, "triton": lambda tokens: 5}
newest = pytest.mark.skipif(RELEASE < (1, 0), reason="a guest lacks the workarounds for this one")


@pytest.fixture
def visit(start, engine, checkpoint, monkeypatch):
    """Return a function that loads a model twice: with the plugin off, and with it as a guest."""
    from rocm_moe_plugin.engines.sglang import install

    for hook in (*engine.hooks("linear"), *engine.hooks("experts")):
        monkeypatch.setattr(hook, "active", False)
    monkeypatch.delitem(install.hooks, "norm_quant")

    def run(*operators, speeds=OURS_WIN, quantization=None):
        set_speeds(monkeypatch, speeds)
        folder = checkpoint("minimax", size=SIZE, quantization=quantization)
        how = {"gpu": MI300X, "options": {"chunked_prefill_size": 1}, "compare": True}
        off = start(**how).load(folder)
        return off, start(*operators, **how, ROCM_MOE_ENGINE_VERSION="9.9").load(folder)

    return run


def kernels_of(path, off, on):
    """Return the kernels of ours that a module launches, once its answer is found to be right."""
    x, answers = random_input(1, 256), []
    for model in off, on:
        with triton_runs() as launched:
            answer = model.get_submodule(path)(x.clone())
        answers.append(answer[0] if isinstance(answer, tuple) else answer)
    assert worst_row(*answers) < REQUANTIZED_ERROR
    return launched


def test_it_changes_no_parameter_and_is_right_in_any_release(visit, engine):
    off, on = visit("router", "linear", "experts", "block")
    for ours, stock in zip(on.parameters(), off.parameters(), strict=True):
        assert (ours.shape, ours.stride()) == (stock.shape, stock.stride())
        assert torch.equal(ours.flatten().view(torch.uint8), stock.flatten().view(torch.uint8))
    block, linear = kernels_of(MOE, off, on), kernels_of(O_PROJ, off, on)
    assert "shuffles and repacks no weight" in engine.planner.report.as_json()["guest"]
    if RELEASE >= (1, 0):
        assert "gate_logits" in block, engine.why(MOE)
        assert linear and engine.entry("o_proj").layout == "bpreshuffle"


@newest
def test_it_leaves_nothing_behind_where_it_loses(visit):
    speeds = {"engine": lambda tokens: 5, "triton": lambda tokens: 10}
    assert is_untouched(visit("router", "linear", "experts", "block", speeds=speeds)[1])


def with_a_new_argument(stock):
    return lambda self, layer, dispatch_output, stream=None: stock(self, layer, dispatch_output)


def counting_calls(stock):
    def apply(self, layer, dispatch_output):
        self.calls = getattr(self, "calls", 0) + 1
        return stock(self, layer, dispatch_output)

    return apply


def with_experts_reversed(stock):
    def apply(self, layer, dispatch_output):
        picks = dispatch_output.topk_output
        picks = picks._replace(topk_ids=SIZE.experts - 1 - picks.topk_ids)
        return stock(self, layer, dispatch_output._replace(topk_output=picks))

    return apply


@newest
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_new_argument, "takes stream"),
        (counting_calls, "changes Fp8MoEMethod.calls"),
        (with_experts_reversed, "no layout that we read"),
    ],
)
def test_changed_experts_stay_with_sglang(change, reason, visit, engine, monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    monkeypatch.setattr(Fp8MoEMethod, "apply", change(Fp8MoEMethod.apply))
    assert not kernels_of(MOE, *visit("experts", "block"))
    assert reason in engine.why(".experts")


@newest
def test_a_renamed_method_is_still_served(visit, engine, monkeypatch):
    from sglang.srt.layers.quantization import fp8

    monkeypatch.setattr(fp8, "Fp8MoEMethod", type("BlockFp8Experts", (fp8.Fp8MoEMethod,), {}))
    off, on = visit("experts")
    assert kernels_of(MOE, off, on) and engine.entry(".experts").layout == "bpreshuffle"


@newest
def test_a_block_whose_forward_does_one_thing_more_is_not_fused(visit, engine, monkeypatch):
    from sglang.srt.models.minimax_m2 import MiniMaxM2MoE

    def forward(self, x):
        logits, _ = self.gate(x.float())
        seen.append(logits.max())
        return self.experts(x, self.topk(x, logits))

    seen = []
    monkeypatch.setattr(MiniMaxM2MoE, "forward", forward)
    launched = kernels_of(MOE, *visit("router", "experts", "block"))
    assert launched and "gate_logits" not in launched
    assert "not code that we have read" in engine.why(MOE)


@newest
def test_an_error_after_the_load_costs_the_plugin_and_not_the_start(visit, engine, monkeypatch):
    def race(gather):
        if engine.planner.is_guest:
            raise KeyError("planted")

    monkeypatch.setattr(engine.planner, "race", race, raising=False)
    assert not kernels_of(MOE, *visit("router", "experts", "block"))


@newest
@pytest.mark.parametrize("family", BLOCKS)
def test_the_newest_releases_blocks_are_the_code_that_we_have_read(family, start, checkpoint):
    from sglang.srt.models.glm4_moe import Glm4MoeSparseMoeBlock

    from rocm_moe_plugin.engines.sglang import block, release

    engine = start()
    model, config = engine.load(checkpoint(family)), engine.runner.model_config.hf_config
    site, *_ = block_sites(model, family_of(config.architectures[0]), config.model_type)
    (_, pattern), *_ = skipped = list(block.skipped(site))
    found = dict(skipped_code.digests([*skipped, (Glm4MoeSparseMoeBlock, pattern)]))
    assert found == {name: release.READ_CODE.get(name) for name in found}


@pytest.mark.skipif(RELEASE >= (1, 0), reason="the newest release marks its layouts")
@pytest.mark.parametrize("name", ["UNQUANTIZED", "TENSOR_FP8"])
def test_before_1_0_a_trial_finds_the_other_formats(name, start, checkpoint, loaders_gpu_ops):
    folder = checkpoint("minimax", size=SIZE, quantization=getattr(expert_formats, name))
    off = start().load(folder)
    engine = start("router", "experts", "block", options={"chunked_prefill_size": 1})
    assert "gate_logits" in kernels_of(MOE, off, engine.load(folder)), engine.why(".experts")

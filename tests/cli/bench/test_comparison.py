"""The arithmetic of `rocm-moe bench`, on figures that the tests set, and its dummy weights."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin import Int4Weight, Mxfp8Weight, prepare_weight
from rocm_moe_plugin.cli.bench.client import Answer, Arrival, Round, summarize
from rocm_moe_plugin.cli.bench.comparison import Comparison, Side
from rocm_moe_plugin.cli.bench.dummy_weights import DEVIATION, randomize
from rocm_moe_plugin.cli.bench.server import ServerError

STEP = {token: -1.0 - token for token in range(20)}
ANSWER = Answer([0, 0, 0], [STEP] * 3)


def side(tpot=10.0, ttft=50.0, noise=0.002, rng=None):
    rng = rng or random.Random(f"{tpot} {ttft}")
    rounds = {
        n: [Round(*(x * rng.gauss(1, noise) for x in (tpot, ttft, n / tpot))) for _ in range(5)]
        for n in (1, 16, 64)
    }
    return Side(rounds, [ANSWER])


def verdict(off, on, backend="triton"):
    return Comparison.of(off, on, [{"backend": backend}]).verdict()


def test_a_rounds_figures_count_tokens_and_not_events():
    streams = [
        [Arrival(0.1, 1), Arrival(0.2, 2), Arrival(0.5, 5)],
        [Arrival(0.3, 3), Arrival(0.7, 5)],
        [Arrival(0.2, 1), Arrival(1.8, 5)],
    ]
    assert summarize(streams, 2.0) == pytest.approx(Round(200, 200, 7.5))
    with pytest.raises(ServerError, match="in one piece"):
        summarize([[Arrival(0.1, 5)]], 1.0)


@pytest.mark.parametrize(
    ("on", "finding", "text"),
    [
        (side(tpot=8), "faster", "in 6 of 9 measures and slower in none; time per output token is"),
        (side(tpot=8), "faster", "is 1.25x faster at concurrency"),
        (side(ttft=75), "slower", "time to first token is 1.50x slower"),
        (side(tpot=8, ttft=75), "mixed", ", but time to first token is 1.50x slower"),
        (side(tpot=9.9), "same", "no measurable difference"),
        (side(tpot=9.5, noise=0.1), "same", "no measurable difference"),
    ],
)
def test_the_verdict(on, finding, text):
    found, line = verdict(side(), on)
    assert found == finding and text in line


def test_a_difference_is_not_credited_to_a_plugin_that_changed_nothing():
    assert verdict(side(), side(tpot=5), "engine") == (
        "same",
        "no measurable difference: the plugin changed no kernel",
    )


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(Answer([0] * 3, [{t: 2 * p for t, p in STEP.items()}] * 3), id="far off"),
        pytest.param(Answer([99] * 3, [{99: -1.0}] * 3), id="other tokens, as likely"),
        pytest.param(Answer([0] * 3, [STEP | {19: math.nan}] * 3), id="NaN"),
        pytest.param(Answer([0] * 3, [STEP | {0: None}] * 3), id="NaN, as SGLang writes it"),
    ],
)
def test_wrong_answers_disagree(wrong):
    assert verdict(side(), Side(side(tpot=5).rounds, [wrong]))[0] == "disagree"


def module(**tensors):
    layer = torch.nn.Module()
    for name, tensor in tensors.items():
        setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
    return layer


def dummy_model():
    layers = {
        "embed_tokens": module(weight=torch.zeros(64, 256)),
        "layers": torch.nn.ModuleList(
            [torch.nn.ModuleDict({"norm": module(weight=torch.zeros(256))})]
        ),
        "norm": module(weight=torch.zeros(256)),
        "lm_head": module(weight=torch.zeros(1000, 256)),
        "gate": module(weight=torch.zeros(32, 256), e_score_correction_bias=torch.zeros(32)),
        "fp8": module(
            weight=torch.zeros(128, 256, dtype=torch.float8_e4m3fn),
            weight_scale_inv=torch.zeros(1, 2),
        ),
        "int4": module(
            w2_weight_packed=torch.zeros(2, 64, 32, dtype=torch.int32),
            w2_weight_scale=torch.zeros(2, 64, 8),
            w2_weight_g_idx=torch.zeros(2, 256, dtype=torch.int32),
        ),
        "awq": module(
            w2_qweight=torch.zeros(2, 64, 128, dtype=torch.uint8),
            w2_scales=torch.zeros(2, 64, 2),
            w2_qzeros=torch.zeros(2, 32, 2, dtype=torch.uint8),
        ),
        "mxfp8": module(
            w2_weight=torch.zeros(2, 64, 256, dtype=torch.float8_e4m3fn),
            w2_weight_scale=torch.zeros(2, 64, 8, dtype=torch.uint8),
        ),
    }
    randomize(model := torch.nn.ModuleDict(layers))
    return model


def picks_and_logits(model, added):
    """What a router and the head make of each token, once the layers have `added` to it."""
    hidden = torch.nn.functional.rms_norm(model.embed_tokens.weight + added, (256,))
    scores = (hidden * model.layers[0].norm.weight @ model.gate.weight.T).sigmoid()
    picks = (scores + model.gate.e_score_correction_bias).topk(4).indices
    return picks, hidden * model.norm.weight @ model.lm_head.weight.T


def test_dummy_weights_spread_tokens_over_the_experts():
    assert len(picks_and_logits(dummy_model(), 0)[0].unique()) > 28


def test_what_the_layers_add_decides_the_dummy_logits_and_hardly_moves_the_routing():
    model, rng = dummy_model(), torch.Generator().manual_seed(0)
    (picks, logits), (other_picks, other_logits) = (
        picks_and_logits(model, torch.randn(64, 256, generator=rng)) for _ in range(2)
    )
    assert (picks[:, :, None] == other_picks[:, None]).any(2).float().mean() > 0.95
    assert torch.cosine_similarity(logits.flatten(), other_logits.flatten(), 0).abs() < 0.1


def test_shards_of_the_dummy_vocabulary_differ_and_a_tied_head_leaves_the_embeddings():
    def embeddings(first_token, tied):
        layers = {name: module(weight=torch.zeros(8, 16)) for name in ("embed_tokens", "lm_head")}
        layers["embed_tokens"].shard_indices = SimpleNamespace(org_vocab_start_index=first_token)
        if tied:
            layers["lm_head"].weight = layers["embed_tokens"].weight
        randomize(torch.nn.ModuleDict(layers))
        return layers["embed_tokens"].weight

    assert torch.equal(embeddings(0, tied=True), embeddings(0, tied=False))
    assert not torch.equal(embeddings(0, tied=False), embeddings(8, tied=False))


def test_quantised_dummy_weights_have_a_models_size_and_are_alike_in_every_process():
    model, again = dummy_model(), dummy_model()
    fp8 = prepare_weight(model.fp8.weight, model.fp8.weight_scale_inv, layout="plain")
    nibbles = (model.int4.w2_weight_packed[..., None] >> torch.arange(0, 32, 4) & 15) - 8
    for codes, scale in (fp8.data, fp8.scale), (nibbles, model.int4.w2_weight_scale):
        assert (codes.float() * scale.mean()).std().item() == pytest.approx(DEVIATION, rel=0.2)
    packed, *others = model.awq.parameters()
    awq = Int4Weight(packed.view(torch.int32), *others)
    for weight in awq, Mxfp8Weight(*model.mxfp8.parameters()):
        assert DEVIATION / 2 < weight.dequantize().square().mean().sqrt() < 2 * DEVIATION
    assert not model.int4.w2_weight_g_idx.any()
    for a, b in zip(model.parameters(), again.parameters(), strict=True):
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8))

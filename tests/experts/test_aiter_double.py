"""The aiter adapter, against the double."""

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, fused_experts
from testing import oracles
from testing.machines import MI250X, MI300X, MI355X
from testing.oracles import worst_row

from .test_fused_experts import ROW_ERROR, Layer


@pytest.mark.parametrize("gpu", [MI355X, MI300X], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("tokens", [3, 80])
def test_padding_ids_and_an_unordered_expert_map(gpu, tokens, pretend, monkeypatch):
    aiter = pretend(gpu)
    monkeypatch.setattr(  # aiter scales fnuz to 240
        oracles, "quantized", lambda x, *_: aiter.quant.quantized(x, aiter.dtypes.fp8, False)
    )
    layer = Layer(experts=3, layout=None)
    x = layer.inputs(tokens)[0]
    weights, ids = oracles.random_picks(tokens, 5, 3)
    expert_map, ids[1], ids[0, 0] = torch.tensor([2, -1, 0, -1, 1]), -1, -1
    y = layer(x, weights.bfloat16(), ids.long(), expert_map=expert_map, backend="aiter")
    local = torch.where(ids < 0, -1, expert_map[ids])
    expected = oracles.experts(x.float(), *layer.raw, weights.bfloat16(), local)  # unrounded gate
    assert worst_row(y, expected) < ROW_ERROR
    assert aiter.calls == ["fused_moe"]


@pytest.mark.parametrize(
    ("gpu", "layout", "tokens", "calls"),
    [(MI355X, None, 80, 1), (MI355X, None, 2, 0), (MI355X, "plain", 80, 0), (MI250X, None, 80, 0)],
)
def test_when_it_is_chosen(gpu, layout, tokens, calls, pretend):
    aiter = pretend(gpu)
    layer = Layer(experts=2, hidden=128, layout=layout)
    layer(*layer.inputs(tokens), backend=None)
    assert len(aiter.calls) == calls


def test_named_it_runs_or_says_why_not(pretend):
    pretend(MI355X)
    layer = Layer(layout="plain")
    x, *picks = layer.inputs(2)
    with pytest.raises(BackendUnavailableError, match="reads shuffled weights only"):
        fused_experts(x, *layer.weights, *picks, backend="aiter")

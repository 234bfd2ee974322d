"""The router as AMD code, against float64."""

import pytest
import torch

from rocm_moe_plugin import select_experts
from rocm_moe_plugin.topk.dispatch import run_router
from rocm_moe_plugin.topk.problem import Routing
from testing.emulated import emulated
from testing.oracles import assert_routes


@emulated("select_experts")
@pytest.mark.parametrize(
    ("experts", "top_k", "has_bias", "options"),
    [
        (256, 8, True, {"num_groups": 8, "topk_groups": 4, "scale": 2.5}),
        (384, 6, True, {"scoring": "sqrtsoftplus"}),
        (32, 8, False, {"scoring": "softmax", "renormalize": False}),
    ],
    ids=["sigmoid", "sqrtsoftplus", "softmax"],
)
def test_routing(gpu, experts, top_k, has_bias, options):
    logits = (torch.randn(6, experts) * 2).bfloat16()
    bias = torch.randn(experts) / 10 if has_bias else None
    result = select_experts(logits, bias, top_k, backend="triton", **options)
    assert_routes(result, logits, bias, top_k, **options)

    logits[0] = 0.5  # all tie
    logits[1, ::3], logits[2, 5], logits[3, 1::2] = torch.nan, 60, -torch.inf
    (weights, ids), (right_weights, right_ids) = (
        select_experts(logits, bias, top_k, backend=backend, **options)
        for backend in ("triton", "torch")
    )
    assert torch.equal(ids.sort().values, right_ids.sort().values), (ids, right_ids)
    torch.testing.assert_close(weights.sort().values, right_weights.sort().values)


@emulated("select_experts")
def test_shared_columns(gpu):
    routing = Routing(256, 8, 8, 4, scale=2.5, shared_experts=1, shared_weight=0.4)
    logits, bias, padding = torch.randn(3, 256), torch.randn(256) / 10, torch.arange(3) == 1
    ours, right = (run_router(name, logits, bias, routing, padding) for name in ("triton", "torch"))
    torch.testing.assert_close(ours, right)

"""The columns that an engine's fused shared experts add to the router's outputs."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.aiter_tables.installed import AiterTables
from rocm_moe_plugin.planning.choose import choose
from rocm_moe_plugin.planning.operator import Context
from rocm_moe_plugin.planning.selection import EngineKernel, Host
from rocm_moe_plugin.topk.case import RouterCheck
from rocm_moe_plugin.topk.dispatch import run_router
from rocm_moe_plugin.topk.operator import ROUTER
from rocm_moe_plugin.topk.problem import RouterProblem, Routing
from testing.machines import MI355X
from testing.oracles import DEVICE, assert_routes

ROUTED = Routing(64, 4, 8, 4, scale=2.5)
SHARED = replace(ROUTED, shared_experts=2, shared_weight=0.25)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_they_follow_the_routed_picks_unscaled(backend):
    logits, bias = torch.randn(3, 64, device=DEVICE), torch.randn(64, device=DEVICE) / 10
    weights, ids = run_router(backend, logits, bias, SHARED, torch.arange(3, device=DEVICE) == 2)
    picks = weights[:2, :4].contiguous(), ids[:2, :4].contiguous()
    assert_routes(picks, logits[:2], bias, 4, num_groups=8, topk_groups=4, scale=2.5)
    assert ids[:2, 4:].tolist() == [[64, 65]] * 2 and weights[:2, 4:].tolist() == [[0.25] * 2] * 2
    assert ids[2].tolist() == [-1] * 6 and weights[2].tolist() == [0] * 6
    assert run_router(backend, logits[:0], bias, SHARED)[1].shape == (0, 6)


def test_the_self_check_finds_a_wrong_shared_weight():
    check = RouterCheck(RouterProblem(routing=SHARED), torch.device(DEVICE))
    assert check.fault("triton", 2) is None
    wrong = replace(SHARED, shared_weight=0.3)
    fault = check.judge(lambda x: run_router("torch", x, check.bias, wrong), 8, torch.float32)
    assert "the worst row is off by" in fault


def test_a_kernel_that_writes_them_is_preferred_unless_another_is_named():
    context = Context(Host.assumed(MI355X), AiterTables(None), EngineKernel("", vendor="aiter"))
    assert choose(ROUTER, RouterProblem(routing=ROUTED), context).backend == "aiter"
    assert choose(ROUTER, RouterProblem(routing=SHARED), context).backend == "triton"
    named = replace(context, prefer="aiter")
    assert choose(ROUTER, RouterProblem(routing=SHARED), named).backend == "aiter"


def test_an_entry_tuned_without_them_is_still_found():
    class Entries:
        def find(self, operator, key, device):
            return "routed" if key == ROUTER.tuning_key(RouterProblem(routing=ROUTED)) else None

    assert ROUTER.tuning_key(RouterProblem(routing=SHARED))["shared_experts"] == 2
    assert ROUTER.measurement(RouterProblem(routing=SHARED), Entries(), MI355X) == "routed"

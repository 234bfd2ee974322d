"""The MoE block as the engines plan, check and tune it."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.aiter_tables.installed import AiterTables
from rocm_moe_plugin.block.dispatch import Gated, run_moe
from rocm_moe_plugin.block.launch import rule
from rocm_moe_plugin.block.operator import MOE
from rocm_moe_plugin.block.problem import MoeProblem
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import BLOCK_FP8, FORMATS, INT4_BY_GROUP, MXFP4
from rocm_moe_plugin.planning.choose import choose
from rocm_moe_plugin.planning.operator import Context
from rocm_moe_plugin.planning.selection import EngineKernel, Host, Plan
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES, Device
from rocm_moe_plugin.topk.problem import Routing
from testing.machines import MI300X
from testing.oracles import DEVICE


def problem(routing, hidden=256, width=128, spec=BLOCK_FP8, **more):
    sizes = {"experts": routing.experts, "hidden": hidden, "width": width, "top_k": routing.top_k}
    experts = ExpertsProblem(**sizes | more, fp8="float8_e4m3fn", format=spec)
    return MoeProblem(routing=routing, experts=experts, shared_layouts=("plain", "plain"))


SMALL = problem(Routing(16, 2, 4, 2, scale=2.5))
DEEPSEEK = problem(Routing(256, 8, 8, 4, scale=2.5), 7168, 256)


STACKED = MoeProblem(
    routing=replace(SMALL.routing, shared_experts=1, shared_weight=0.4),
    experts=replace(SMALL.experts, experts=17, top_k=3),
)
ONE_RANK = problem(SMALL.routing, spec=MXFP4, experts=4, global_experts=16, has_bias=True)


EXTRAS = ("has_gate_bias", "has_gate_input", "has_shared_gate", "has_expert_scale")
GATED = replace(STACKED, **dict.fromkeys(EXTRAS, True))
ON_LOGITS = replace(ONE_RANK, shared_layouts=None, takes_logits=True)
PADDED = problem(SMALL.routing, spec=MXFP4, hidden_padding=64)


@pytest.mark.parametrize("case", [SMALL, STACKED, ONE_RANK, GATED, PADDED, ON_LOGITS])
def test_our_kernels_pass_the_self_check(case):
    assert MOE.checks.self_check(case, "plain", torch.device(DEVICE)).fault("triton", 2) is None


@pytest.mark.parametrize("spec", [MXFP4, INT4_BY_GROUP[32]], ids=str)
def test_they_pass_it_in_aiters_four_bit_layouts(spec):
    case = replace(problem(Routing(4, 2), spec=spec), shared_layouts=None)
    check = MOE.checks.self_check(case, spec.layouts[-1], torch.device(DEVICE))
    assert check.weights.w13.layout != "plain" and check.fault("triton", 1) is None


def test_the_self_check_finds_a_lost_shared_expert_scale_or_bias():
    check = MOE.checks.self_check(SMALL, "plain", torch.device(DEVICE))
    weights, routing = check.weights, SMALL.routing
    for wrong in [
        (weights._replace(shared=None), routing),
        (weights._replace(bias=weights.bias * 0), routing),
        (weights, replace(routing, scale=2.4)),
    ]:
        fault = check.judge(lambda x, wrong=wrong: run_moe("torch", x, *wrong), 13)
        assert "the worst row is off by" in fault


@pytest.mark.parametrize(
    ("field", "said"),
    [
        ("normed", "the norm is off by"),
        ("logits", "behind its norm"),
        ("q_scale", "behind its norm"),
    ],
)
def test_the_self_check_covers_the_norm_before_the_block(field, said, monkeypatch):
    from rocm_moe_plugin.block import norm

    check = MOE.checks.self_check(replace(SMALL, norm_offset=1.0), "plain", torch.device(DEVICE))
    assert check.fault("triton", 1) is None

    def spoilt(*operands, right=norm.norm_gate):
        gated, total = right(*operands)
        part = getattr(gated, field)
        return gated._replace(**{field: None if part is None else -part}), total

    monkeypatch.setattr(norm, "norm_gate", spoilt)
    assert said in check.fault("triton", 1)


def test_the_reference_runs_its_own_gate_behind_the_fused_norm():
    weights = MOE.checks.self_check(SMALL, "plain", torch.device(DEVICE)).weights
    x = torch.randn(2, SMALL.experts.hidden, dtype=torch.bfloat16, device=DEVICE)
    gated = Gated(x, torch.zeros(2, SMALL.routing.experts, device=DEVICE))
    alone = run_moe("torch", x, weights, SMALL.routing)
    assert torch.equal(run_moe("torch", x, weights, SMALL.routing, gated=gated), alone)


def test_a_race_is_not_remembered_for_a_block_that_does_more():
    cases = STACKED, *(replace(STACKED, **{name: True}) for name in (*EXTRAS, "takes_logits"))
    assert len({str(MOE.tuning_key(case)) for case in cases}) == len(cases)


def test_aiter_stays_without_a_measurement():
    def chosen(engine):
        return choose(MOE, DEEPSEEK, Context(Host.assumed(MI300X), AiterTables(None), engine))

    assert chosen(EngineKernel("stock")).backend == "triton"
    assert chosen(EngineKernel("stock", is_aiter=True)).backend == "engine"


def test_every_launch_that_serving_reaches_is_checked():
    checked = {trial.kernel for trial in MOE.checks.trials(DEEPSEEK, Plan("triton"), MI300X)}
    assert checked == {str(rule(DEEPSEEK, tokens, MI300X)) for tokens in range(1, 8193)}


@pytest.mark.parametrize("name", ["fp8_block", "fp8_channel", "int4_g128", "mxfp4"])
def test_the_rule_gives_the_experts_a_valid_launch(name):
    for gpu in *KNOWN_DEVICES.values(), Device("H200", "sm_90", 132), Device("CPU", "cpu", 1):
        for hidden, top_k in (7168, 8), (2944, 31), (128, 1):
            case = problem(Routing(64, top_k), hidden, 256, FORMATS[name])
            for tokens in 1, 4, 16, 32, 8192:
                launch = rule(case, tokens, gpu).experts
                assert EXPERTS.search.fits(launch, tokens, case.all_experts), (gpu, case, launch)


def test_a_router_that_does_not_fit_the_experts_is_refused():
    with pytest.raises(ValueError, match="top-4 of 16 experts does not fit"):
        replace(SMALL, routing=Routing(16, 4))

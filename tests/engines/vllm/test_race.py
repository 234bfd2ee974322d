"""The start-up race on vLLM's real layers, with speeds that the tests set."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.engines.planner import alone
from rocm_moe_plugin.engines.plans import PLANS
from testing import oracles
from testing.checkpoints import TINY, model_config
from testing.machines import MI300X, MI355X, write_table
from testing.oracles import random_input, random_picks, worst_row
from testing.racing import set_speeds
from testing.vllm_layers import (
    AITER,
    FUSED_SHARED,
    NO_AITER,
    assert_answers,
    load_experts,
    logits,
    make_experts,
    said,
    survey,
)

TOKENS = {"max_num_batched_tokens": 4, "max_model_len": 4}
OURS_FOR_ONE_TOKEN = {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens}
GROUPED = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}


def finish_start_up(vllm, *layers):
    from rocm_moe_plugin.engines.vllm.worker import race

    survey(vllm, torch.nn.ModuleList(layers))
    race(vllm.planner, alone)
    return vllm.planner.report.layers


@pytest.mark.parametrize(("gpu", "ep"), [(MI300X, False), (MI355X, True)], ids=["MI300X", "EP"])
def test_our_experts_take_the_batches_that_they_win_on_aiters_weights(
    gpu, ep, rocm, workspace, aiter_experts, monkeypatch
):
    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    parallel = {"tp": 2, "rank": 1, "enable_expert_parallel": True} if ep else {}
    vllm = rocm(gpu, AITER | {"ROCM_MOE_ROUTER": "off"}, **TOKENS, **parallel)
    workspace()
    batches, layer = aiter_experts(), make_experts(vllm)
    raw, routed = load_experts(layer), layer.routed_experts
    entry = finish_start_up(vllm, layer)["model.layers.0.mlp.experts.routed_experts"]
    assert (entry.layout, [(s.first, s.last) for s in entry.swaps]) == ("bpreshuffle", [(1, 1)])

    batches.clear()
    for tokens in 1, 3:
        x, (weights, _) = random_input(tokens, 256), random_picks(tokens, 4, 2)
        ids = torch.tensor([[0, 3]] * tokens, dtype=torch.int32)
        expected = oracles.experts(x, *raw, weights, ids - 2 * ep, routed.w2_weight.dtype)
        y = routed.forward_modular(x, weights, ids)
        assert worst_row(y, expected) < 2 * oracles.ROW_ERROR[y.dtype]
    assert batches == [3]


def test_fused_shared_experts_race_as_more_picks(
    rocm, workspace, aiter_experts, shared_buffer, monkeypatch
):
    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    vllm = rocm(MI300X, FUSED_SHARED | {"ROCM_MOE_ROUTER": "off"}, **TOKENS)
    workspace()
    aiter_experts()
    shared_buffer()
    fuse = {} if vllm.release < (0, 30) else {"fuse_shared_experts": True}
    layer = make_experts(vllm, n_shared_experts=1, **fuse)
    load_experts(layer)
    entry = finish_start_up(vllm, layer)["model.layers.0.mlp.experts.routed_experts"]
    assert entry.shape == "5 experts of 256x128, top-3" and len(entry.swaps) == 1


def test_experts_that_read_aiters_weights_wrongly_never_serve(
    rocm, workspace, aiter_experts, monkeypatch
):
    """As if a newer aiter shuffled otherwise, which the self-check on its own cannot see."""
    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    vllm = rocm(MI300X, AITER | {"ROCM_MOE_ROUTER": "off"}, **TOKENS)
    workspace()
    aiter_experts()
    layer = make_experts(vllm)
    load_experts(layer)
    monkeypatch.setattr("aiter.gemm.unshuffled", lambda weight: weight)
    entry = finish_start_up(vllm, layer)["model.layers.0.mlp.experts.routed_experts"]
    assert entry.backend == "engine" and "triton differs from Aiter" in said(entry)


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
def test_a_linear_is_shared_with_aiters_gemm_on_vllms_own_weight(gpu, rocm, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: tokens / 2})
    vllm = rocm(gpu)
    layer = vllm.linear(k=512)  # whose rows vLLM pads
    entry = finish_start_up(vllm, layer)[layer.prefix]
    assert (entry.layout, entry.swaps[-1].last) == ("plain", 16)
    assert layer.weight.stride(0) > 512
    for tokens, calls in (5, 0), (20, 1):
        vllm.aiter.calls.clear()
        assert_answers(layer, tokens)
        assert vllm.aiter.calls.count("gemm_a8w8_blockscale") == calls


@pytest.mark.parametrize(
    ("env", "options", "baseline"),
    [
        ({}, {"linear_backend": "triton"}, "Triton"),
        ({"VLLM_ROCM_USE_AITER_LINEAR": "0"}, {}, "Triton"),
        ({}, {"linear_backend": "aiter"}, "Aiter"),
    ],
)
def test_a_recipes_flag_names_the_linears_baseline(
    env, options, baseline, rocm, tables, monkeypatch
):
    if baseline == "Triton":  # which would otherwise bring in aiter's shuffled GEMM
        write_table(tables["bpreshuffle"], MI355X, [(256, 384)], ms=(16, 32))
    vllm = rocm(MI355X, AITER | env, **TOKENS, **options)
    monkeypatch.setattr("rocm_moe_plugin.measure.timer.can_time", lambda where: True)
    plan = (kernel := vllm.linear().quant_method.fp8_linear).decision.plan
    assert type(kernel.stock).__name__.startswith(baseline)
    assert (plan.contenders, plan.engine_layout, "aiter" in plan.backends) == (
        ("triton",),
        True,
        False,
    )
    assert kernel.decision.race.baseline == "engine" and not vllm.aiter.calls


@pytest.mark.parametrize(
    ("env", "options", "baseline"),
    [
        ({}, {"moe_backend": "aiter"}, "Aiter"),
        ({}, {"moe_backend": "triton"}, "Triton"),
        ({"VLLM_ROCM_USE_AITER_MOE": "0"}, {}, "Triton"),
    ],
)
def test_a_recipes_flag_names_the_experts_baseline(env, options, baseline, rocm, monkeypatch):
    vllm = rocm(MI300X, AITER | env, **TOKENS, **options)
    monkeypatch.setattr("rocm_moe_plugin.measure.timer.can_time", lambda where: True)
    monkeypatch.setattr(vllm.planner, "run_check", lambda *_: None)
    race = make_experts(vllm).routed_experts.moe_config.rocm_moe_decision.race
    assert race.engine.name.startswith(baseline)
    assert (race.baseline, race.plan.contenders) == ("engine", ("triton",))


def test_layers_that_lose_every_batch_are_vllms_own_again(
    rocm, workspace, aiter_experts, monkeypatch
):
    set_speeds(monkeypatch, {"engine": lambda tokens: 1, "triton": lambda tokens: 2})
    vllm = rocm(MI300X, AITER | {"ROCM_MOE_ROUTER": "off"}, **TOKENS)
    workspace()
    aiter_experts()
    linear, moe = vllm.linear(), make_experts(vllm)
    load_experts(moe)
    finish_start_up(vllm, linear, moe)
    from rocm_moe_plugin.engines.vllm import linear as hook

    monkeypatch.setattr(hook, "step_now", None)
    for _ in "raced", "reloaded":
        assert_answers(linear, 3)
        assert linear.quant_method.fp8_linear.plan is None
        vllm.planner.started = True
        linear.quant_method.fp8_linear.stock.process_weights_after_loading = lambda layer: None
        linear.quant_method.process_weights_after_loading(linear)
    experts = moe.routed_experts.quant_method.moe_kernel.fused_experts
    assert type(experts).__module__.startswith("vllm.") and "Aiter" in type(experts).__name__


def test_the_baseline_is_timed_with_no_wrapper(rocm, monkeypatch):
    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    vllm = rocm(MI300X, **TOKENS)
    from rocm_moe_plugin.engines.vllm import linear as hook
    from rocm_moe_plugin.measure import timer

    wrapped, step_now = {}, hook.step_now

    def host_us(pair, gpu_us):
        for [call] in pair:
            with mock.patch.object(hook, "step_now", side_effect=step_now) as spy:
                call()
            wrapped[call.plan.backend] = spy.called
        return [0.0, 0.0]

    monkeypatch.setattr(timer, "host_us", host_us)
    monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 0)
    finish_start_up(vllm, vllm.linear())
    assert wrapped == {"triton": True, "engine": False}


def test_the_benchmark_times_the_engines_kernels_with_and_without_our_wrappers(
    rocm, workspace, aiter_experts, host_times, monkeypatch
):
    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    vllm = rocm(MI300X, AITER, enforce_eager=False, **TOKENS)
    monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 1)
    workspace()
    module = "vllm.model_executor.layers.fused_moe.router.fused_topk_router"
    monkeypatch.setattr(f"{module}.fused_topk", route := mock.Mock(return_value=[None] * 3))
    batches, moe = aiter_experts(), make_experts(vllm)
    load_experts(moe)
    linears = vllm.linear(), vllm.linear("mlp.shared_experts.down_proj", k=128)
    survey(vllm, torch.nn.ModuleList([moe, *linears]))
    entrants, served = list(vllm.planner._entrants.values()), dict(PLANS)

    times = host_times(entrants)
    assert all("ours" in us for us in times.values())
    compiled = [t for t, us in times.items() if not {"engine", "added"} <= {*us}]
    assert compiled == ["linear 256x384, 16-bit input", "linear 256x384, FP8 input"]
    assert len(times) == 5  # with the router, the experts and the shared expert's linear
    # Two steps of each side, and the call that follows binding.
    assert batches == [3] * 5 and route.call_count == 5 and served == PLANS


def test_vllms_questions_to_a_mixed_layer_run_no_code_of_ours(
    rocm, workspace, aiter_experts, monkeypatch
):
    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    vllm = rocm(MI300X, AITER | {"ROCM_MOE_ROUTER": "off"}, **TOKENS)
    workspace()
    aiter_experts()
    load_experts(layer := make_experts(vllm))
    finish_start_up(vllm, layer)
    experts = layer.routed_experts.quant_method.moe_kernel.fused_experts
    assert experts.workspace_shapes.__func__ is experts.stock.workspace_shapes
    assert type(experts).expects_unquantized_inputs is True  # and no property


@pytest.fixture
def raced_router(rocm, monkeypatch):
    """Return a function that races a grouped router. `change` alters what vLLM's own returns."""

    def run(env, rival, change=lambda weights, ids: (weights, ids)):
        set_speeds(monkeypatch, {rival: lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
        vllm = rocm(MI300X, env | {"ROCM_MOE_EXPERTS": "off"}, **TOKENS)

        def torch_router(gating_output, topk, **_):  # in place of vLLM's, which would be compiled
            scores, ids = gating_output.sigmoid().topk(topk)
            return change(scores / scores.sum(1, keepdim=True), ids)

        module = "vllm.model_executor.layers.fused_moe.router.grouped_topk_router"
        monkeypatch.setattr(f"{module}.grouped_topk", torch_router)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        options = {"scoring_func": "sigmoid", "e_score_correction_bias": torch.zeros(32).float()}
        layer = make_experts(vllm, 32, **GROUPED, **options)
        return layer.router, finish_start_up(vllm, layer)["model.layers.0.mlp.experts"]

    return run


@pytest.mark.parametrize(("env", "rival"), [(AITER, "aiter"), (NO_AITER, "engine")])
def test_the_router_changes_with_the_batch(env, rival, raced_router, monkeypatch):
    router, entry = raced_router(env, rival)
    from rocm_moe_plugin.engines.vllm import router as hook

    assert [(s.first, s.last, s.backend) for s in entry.swaps] == [(1, 1, "triton")], said(entry)
    ran, run = [], hook.run_router
    monkeypatch.setattr(hook, "run_router", lambda *call: ran.append(call[0]) or run(*call))
    for tokens in 1, 3:
        router._compute_routing(x := logits(tokens, experts=32), x, None)
    assert ran == ["triton", "aiter"][: 1 + (rival == "aiter")]


@pytest.mark.parametrize(
    "change",
    [
        lambda weights, ids: (weights * 1.02, ids),
        lambda weights, ids: (weights, ids.where(ids != 7, 6)),
    ],
    ids=["one more factor", "one expert remapped"],
)
def test_a_router_that_vllm_computes_otherwise_stays_with_it(change, raced_router):
    router, entry = raced_router(NO_AITER, "engine", change)
    assert "_compute_routing" not in vars(router)
    assert entry.backend == "engine" and "triton differs from vLLM" in said(entry)


def test_the_race_leaves_vllms_workspace_empty_and_explain_recalls_it(
    rocm, workspace, aiter_experts, monkeypatch, capsys
):
    from rocm_moe_plugin.cli import main

    set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
    model = model_config("qwen", replace(TINY, experts=4, width=128, top_k=2))
    vllm = rocm(MI300X, AITER | {"ROCM_MOE_ROUTER": "off"}, model=model, **TOKENS)
    workspace()
    aiter_experts()
    from vllm.v1.worker.workspace import current_workspace_manager

    layer = make_experts(vllm)
    load_experts(layer)
    served = finish_start_up(vllm, layer)["model.layers.0.mlp.experts.routed_experts"]
    assert current_workspace_manager()._current_workspaces == [None]
    assert served.swaps

    capsys.readouterr()
    command = [vllm.config.model_config.model, "--engine=vllm", "--max-tokens=4", "--json"]
    assert main(["explain", *command]) == 0
    entries = json.loads(capsys.readouterr().out)["entries"]
    (explained,) = (entry for entry in entries if entry["operator"] == "experts")
    assert explained["notes"] == list(served.notes)

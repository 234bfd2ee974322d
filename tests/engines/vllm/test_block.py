"""The fused block in the MoE modules of vLLM's own models, against those modules unfused."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.cli.bench.dummy_weights import randomize
from rocm_moe_plugin.engines import bypass
from rocm_moe_plugin.engines.planner import Planner, alone
from rocm_moe_plugin.planning.report import Report
from testing import expert_formats
from testing.checkpoints import COMPRESSED_TENSORS, TINY, model_config
from testing.launches import our_functions, triton_launches, triton_runs
from testing.machines import MI300X
from testing.oracles import random_input, random_weight, worst_row
from testing.racing import set_speeds
from testing.vllm_compiler import compile_layers
from testing.vllm_layers import FUSED_SHARED, NO_AITER, load_experts, said, survey

SIZE = replace(TINY, experts=8, top_k=2, width=128)
ONE_GROUP = {"n_group": 1, "topk_group": 1}
GLM = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "head_dim": 128}
GLM |= {"n_routed_experts": 8, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
MODELS = {
    "deepseek": model_config("deepseek", SIZE) | ONE_GROUP,
    "glm": model_config("qwen", SIZE) | ONE_GROUP | GLM,
    "minimax": model_config("minimax", SIZE),
    "granite": model_config("granite", SIZE),
}
TOKENS = {"max_num_batched_tokens": 4, "max_model_len": 4}
NAME = "model.layers.1.mlp"
# The unfused block rounds to bf16 before it quantises, and so tips some FP8 roundings.
DECODE = ["gate_logits", "gate_up_gemv", "down_gemv"]
ROUNDING = 0.06


def build(vllm, family):
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.models import deepseek_v2, glm4_moe, granitemoe, minimax_m2

    hf, options = vllm.config.model_config.hf_config, {"quant_config": vllm.config.quant_config}
    if family == "deepseek":
        options["parallel_config"] = vllm.config.parallel_config
        if hasattr(config, "RoutedScaleMode"):
            options["routed_scale_mode"] = config.RoutedScaleMode.OUTPUT
    classes = deepseek_v2.DeepseekV2MoE, glm4_moe.Glm4MoE, minimax_m2.MiniMaxM2MoE
    classes = dict(zip(MODELS, (*classes, granitemoe.GraniteMoeMoE), strict=True))
    sizes = (SIZE.experts, SIZE.top_k, SIZE.hidden, SIZE.width) if family == "granite" else (hf,)
    module = classes[family](*sizes, prefix=NAME, **options)
    if (
        hasattr(routed := module.experts.routed_experts, "w2_weight_scale_inv")
        or family != "granite"
    ):
        load_experts(module.experts)
    else:
        randomize(routed)  # as `bench --dummy` does
        routed.quant_method.process_weights_after_loading(routed)
    module.gate.weight.normal_(0, 0.1)
    if family != "granite":
        module.experts.router.e_score_correction_bias.normal_(0, 0.1)
    if shared := getattr(module, "shared_experts", None):
        shared.act_fn.forward = shared.act_fn.forward_native  # vLLM's own needs a GPU
    for linear in module.modules():
        if hasattr(linear, "weight_scale_inv"):
            values, scale = random_weight(*linear.weight.shape)
            linear.weight.data.copy_(values)
            linear.weight_scale_inv.data.copy_(scale)
            linear.quant_method.process_weights_after_loading(linear)
    return module


@pytest.fixture
def start(rocm, workspace, shared_buffer, aiter_experts, monkeypatch):
    """Return a function that gives a loaded module's forward, its blocks and its report entry."""

    def run(family, env=None, changes=None, **options):
        model = MODELS[family] | (changes or {})
        vllm = rocm(MI300X, NO_AITER | (env or {}), model=model, **TOKENS, **options)
        from vllm.distributed import get_tp_group
        from vllm.forward_context import set_forward_context

        from rocm_moe_plugin.engines.vllm.worker import race

        workspace()
        shared_buffer()
        aiter_experts()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(vllm.planner, "run_check", lambda *_: None)  # tests/moe has that
        monkeypatch.setattr("vllm.envs.VLLM_DISABLE_SHARED_EXPERTS_STREAM", True)
        monkeypatch.setattr("vllm.envs.VLLM_ROCM_USE_SKINNY_GEMM", False)  # compiled for a GPU
        module = build(vllm, family)
        monkeypatch.setattr(get_tp_group(), "all_reduce", lambda y: y)
        blocks = survey(vllm, torch.nn.ModuleDict({"mlp": module}))
        for key in [key for key in vllm.planner._entrants if not key.startswith("block")]:
            del vllm.planner._entrants[key]  # vLLM's own kernels do not run here
        race(vllm.planner, alone)

        def forward(x):
            with set_forward_context(None, vllm.config):
                return module(x)

        return forward, blocks, vllm.planner.report.layers["mlp"]

    return run


@pytest.mark.parametrize(
    ("family", "parallel"),
    [*((name, {}) for name in MODELS), ("minimax", {"tp": 2, "enable_expert_parallel": True})],
    ids=[*MODELS, "EP"],
)
def test_three_launches_give_the_unfused_modules_result(family, parallel, start):
    forward, [block], entry = start(family, **parallel)
    x = random_input(3, 256)
    unfused = forward(x)
    block.attach()
    assert entry.backend == "triton" and worst_row(forward(x), unfused) < ROUNDING
    with triton_launches() as launched:
        forward(x)
    assert launched == DECODE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AWQ", "UNQUANTIZED", "MXFP8", "NVFP4"])
def test_it_takes_experts_in_other_formats(name, start):
    declared = {"quantization_config": getattr(expert_formats, name) or None}
    forward, [block], entry = start("granite", changes=declared)
    x = random_input(2, 256)
    unfused = forward(x)
    block.attach()
    with triton_launches() as launched:
        forward(x[:1] if name == "MXFP8" else x)  # which takes the GEMVs for one token only
    assert entry.backend == "triton" and launched == DECODE
    assert unfused.any() and worst_row(forward(x), unfused) < ROUNDING


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("deepseek", {"tp": 2, "enable_expert_parallel": True, "changes": {"n_shared_experts": 4}}),
        pytest.param("glm", {"changes": {"n_shared_experts": 2}}, marks=pytest.mark.slow),
        pytest.param("deepseek", {"dtype": "float16"}, marks=pytest.mark.slow),
    ],
    ids=["EP", "wider", "fp16"],
)
def test_the_runner_keeps_a_shared_expert_that_cannot_be_a_pick(family, how, start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 4 * tokens})
    forward, [block], entry = start(family, **how)
    x = random_input(3, 256, dtype=block.vllm_config.model_config.dtype)
    unfused = forward(x)
    block.attach()
    assert "shared expert" not in entry.shape
    for tokens in 2, 3:
        with triton_launches() as launched:
            forward(x[:tokens])
        assert worst_row(forward(x[:tokens]), unfused[:tokens]) < ROUNDING
        assert ("gate_logits" in launched) == (tokens == 2), said(entry)


@pytest.mark.parametrize("family", ["granite", "minimax"], ids=["gate bypassed", "replaced"])
def test_a_traced_module_holds_no_gate(family, start):
    forward, [block], _ = start(family)
    block.attach()
    graphs, eager = [], forward(x := random_input(1, 256))
    record = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    block.site.module.compile(backend=record, fullgraph=True)
    assert torch.equal(forward(x), eager)
    inputs = [node.name for node in graphs[0].graph.find_nodes(op="placeholder")]
    assert inputs and not [name for name in inputs if "gate" in name]


EIGHT_GROUPS = {"n_routed_experts": 32, "n_group": 8, "topk_group": 4}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("glm", {}), pytest.param("deepseek", EIGHT_GROUPS, marks=pytest.mark.slow)],
    ids=["one group", "eight"],
)
def test_a_shared_expert_that_vllm_has_stacked_is_one_more_pick(
    family, changes, start, monkeypatch
):
    """Unfused, vLLM's own router and aiter's experts run. Only DeepSeek scales their output."""
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 5})
    forward, [block], entry = start(family, FUSED_SHARED, changes)
    x = random_input(3, 256)
    unfused = forward(x)
    block.attach()
    assert entry.backend == "triton" and worst_row(forward(x), unfused) < ROUNDING
    with triton_launches() as launched:
        forward(x)
    assert launched == DECODE

    routing = block.problem.routing
    wrong = replace(routing, shared_weight=routing.shared_weight / 2.5)
    block.problem = replace(block.problem, routing=wrong)
    assert worst_row(forward(x), unfused) > ROUNDING


@pytest.mark.parametrize("family", ["deepseek", pytest.param("glm", marks=pytest.mark.slow)])
def test_batches_that_it_loses_go_back_to_the_runner(family, start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    forward, [block], entry = start(family)
    assert [(swap.first, swap.last) for swap in entry.swaps] == [(1, 1)], said(entry)
    x = random_input(3, 256)
    unfused = forward(x)
    block.attach()
    assert worst_row(forward(x), unfused) < 0.01
    for tokens in 1, 3:
        with triton_launches() as launched:
            forward(x[:tokens])
        assert ("gate_logits" in launched) == (tokens == 1)


@pytest.mark.parametrize("keeps_shared", [False, True])
def test_only_a_block_inside_vllms_op_is_bypassed(keeps_shared, start, monkeypatch):
    """Any other one's graph may have dropped the gate, and vLLM's call needs its logits."""
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    forward, [block], _ = start("deepseek", changes={"n_shared_experts": 1 + keeps_shared})
    x = random_input(3, 256)
    unfused = forward(x)
    block.attach()
    ends = [(torch.nn.Module(), bypass.Mixed()) for _ in range(2)]
    for layer, served in ends:
        bypass.offer(layer, block.key, served)
    layers = torch.nn.ModuleList([ends[0][0], block.runner, ends[1][0]])
    bypass.link(torch.nn.ModuleDict({"layers": layers}))
    if notify := ends[0][1].notify:
        notify(True)
    with our_functions() as functions:
        assert worst_row(forward(x), unfused) < 0.01
    assert ("_unfused" in functions) != keeps_shared


def test_a_first_run_that_is_ours_reserves_the_workspace_for_those_that_are_not(start, monkeypatch):
    """vLLM sizes its workspace on the longest batch, and then locks it."""
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda m: 20 if m == 2 else 5})
    forward, [block], _ = start("minimax")
    from vllm.v1.worker.workspace import current_workspace_manager

    block.attach()
    forward(random_input(4, 256))
    current_workspace_manager().lock()
    assert forward(random_input(2, 256)).isfinite().all()


@pytest.mark.parametrize("family", ["deepseek", "minimax"])
def test_the_benchmark_runs_a_lost_batch_in_vllms_op_and_in_ours(
    family, start, host_times, monkeypatch
):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    entrants, race = [], Planner.race
    monkeypatch.setattr(
        Planner, "race", lambda *call: entrants.extend(call[0]._entrants.values()) or race(*call)
    )
    _, [block], _ = start(family)
    block.stock = ours = mock.Mock(side_effect=block.stock)
    block.runner._forward_impl = vllms = mock.Mock(side_effect=block.runner._forward_impl)
    [us] = host_times(entrants).values()
    assert "added" in us and (ours.call_count, vllms.call_count) == (3, 2)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek", {}), ("minimax", {}), ("glm", {"n_shared_experts": 2})],
    ids=["deepseek", "minimax", "shared expert apart, gate in the model"],
)
def test_a_compile_range_that_it_loses_has_vllms_own_ops(family, changes, start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 4 * tokens})
    passes = {"fuse_norm_quant": False, "fuse_act_quant": False}  # they are traced on a GPU
    compilation = {"cudagraph_mode": "NONE", "pass_config": passes}
    _, [block], _ = start(family, {}, changes, enforce_eager=False, compilation_config=compilation)
    from vllm.forward_context import get_forward_context, set_forward_context

    from rocm_moe_plugin.engines.vllm import compile_ranges

    monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 1)
    vllm, x = SimpleNamespace(config=block.vllm_config), random_input(3, 256)
    block.offer()

    def compiled(batches, tokens):
        with set_forward_context(None, vllm.config):
            get_forward_context().all_moe_layers = None  # it is called more than once
            layer, _ = compile_layers(vllm, lambda x: block.site.module(x * 2), batches, ops := [])
            with triton_runs() as launched:
                return ops, layer(x[:tokens]), "gate_logits" in launched

    stock_ops, stock, _ = compiled((3, 4), 3)
    compile_ranges.split(vllm.config, Report("vLLM"))
    block.attach()
    assert vllm.config.compilation_config.compile_ranges_endpoints == [2, 4]
    ops, long, is_fused = compiled((3, 4), 3)
    assert ops == stock_ops and torch.equal(long, stock) and not is_fused
    ops, short, is_fused = compiled((1, 2), 2)
    assert is_fused and worst_row(short, stock[:2]) < 0.01
    if changes:
        assert not [op for op in ops if re.search("mm|linear", op)]
    else:
        assert ops == ["aten.mul.Tensor", "rocm_moe.vllm_block.default"]


def test_a_lost_batch_costs_one_op_more_and_no_allocation(start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    forward, [block], _ = start("deepseek")
    block.attach()
    shared, routed = random_input(6, 256).split(3)
    block.scale, block.stock = 2.5, lambda *_: (shared, routed)
    right = shared.float() + 2.5 * routed.float()
    with triton_launches() as launched:
        y = forward(shared)
    assert launched == ["add"] and y.data_ptr() == routed.data_ptr()
    assert worst_row(y, right) < 0.01


def test_a_block_that_never_wins_leaves_the_model_as_it_is(start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 10})
    _, [block], entry = start("minimax")
    before = dict(vars(block.site.module)), dict(vars(block.runner))
    block.attach()
    assert entry.backend == "engine" and (vars(block.site.module), vars(block.runner)) == before


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"env": {"ROCM_MOE_BLOCK": "off"}}, "ROCM_MOE_BLOCK=off"),
        ({"env": {"ROCM_MOE_ROUTER": "torch"}}, "ROCM_MOE_ROUTER=torch"),
        ({"env": {"ROCM_MOE_EXPERTS": "off"}}, "its experts are left to the engine"),
        ({"env": {"ROCM_MOE_ROUTER": "off"}}, "its router is left to the engine"),
    ],
)
def test_the_report_says_why_a_block_is_not_fused(how, reason, start):
    _, blocks, entry = start("deepseek", **how)
    assert not blocks and entry.backend == "engine" and reason in said(entry)


@pytest.mark.parametrize("switch", [{}, {"ROCM_MOE_AUTOTUNE": "0"}, {"ROCM_MOE_BLOCK": "triton"}])
@pytest.mark.parametrize(
    "change",
    [lambda x, y: y / 2, lambda x, y: y * 1.1, lambda x, y: y + y.roll(1, 1) / 8],
    ids=["halved", "10% more", "one more term"],
)
def test_a_forward_that_does_more_than_the_block_keeps_every_batch(
    change, switch, start, monkeypatch
):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 5})
    start("minimax", {"ROCM_MOE_BLOCK": "off"})  # so that vLLM's models can be imported
    from vllm.model_executor.models.minimax_m2 import MiniMaxM2MoE

    stock = MiniMaxM2MoE.forward
    monkeypatch.setattr(MiniMaxM2MoE, "forward", lambda self, x: change(x, stock(self, x)))
    forward, [block], entry = start("minimax", {"ROCM_MOE_BLOCK": "auto"} | switch)
    untouched = forward(x := random_input(3, 256))
    block.attach()
    assert torch.equal(forward(x), untouched) and "triton differs from" in said(entry)


def test_picks_are_recorded_for_whoever_asks_after_start_up(start):
    forward, [block], entry = start("minimax")
    block.attach()
    recorded = []
    block.runner.router.set_capture_fn(recorded.append)
    forward(random_input(3, 256))
    assert entry.backend == "triton" and [ids.shape for ids in recorded] == [(3, SIZE.top_k)]


def test_a_pruned_checkpoints_block_is_not_fused(start, rocm):
    if rocm().release < (0, 36):
        pytest.skip("this vLLM substitutes no FP8 experts")
    pruned = {"moe_sparsity_config": {"method": "novice", "num_experts": [None, 6]}}
    _, blocks, entry = start(
        "minimax", changes={"quantization_config": COMPRESSED_TENSORS | pruned}
    )
    assert not blocks and "its own SubstitutedRoutedExperts" in said(entry)

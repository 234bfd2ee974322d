"""SGLang's own `select_experts`, with our gates in it."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.engines.planner import StrictModeError, alone
from testing import oracles
from testing.machines import MI300X, MI355X
from testing.sglang.runner import RELEASE, why

DEEPSEEK = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 4}
KIMI = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
MINIMAX = {}
STYLES = pytest.mark.parametrize("style", [DEEPSEEK, KIMI, MINIMAX], ids=["8", "1", "ungrouped"])


@pytest.fixture
def topk(engine):
    from sglang.srt.layers.moe import topk

    return topk


@pytest.fixture
def launched(engine, monkeypatch):
    """The backend of each call that reached one of ours."""
    from rocm_moe_plugin.engines.sglang import router

    calls, run = [], router.run_router
    monkeypatch.setattr(router, "run_router", lambda *args: calls.append(args[0]) or run(*args))
    return calls


def configure(topk, top_k=4, experts=32, shared=0, **fields):
    fields = {"correction_bias": torch.randn(experts) / 8, "scoring_func": "sigmoid"} | fields
    if shared and "shared_experts" in {f.name for f in dataclasses.fields(topk.TopKConfig)}:
        fields["shared_experts"] = topk.SharedExpertsConfig(num_fused_shared_experts=shared)
    elif shared:
        fields["num_fused_shared_experts"] = shared
    return topk.TopKConfig(top_k + shared, **fields)


def plan(engine, config, experts=32):
    from rocm_moe_plugin.engines.sglang.router import plan_router

    layer = SimpleNamespace(topk_config=config)
    # A router with no bias takes its size from the model that was loaded last.
    with mock.patch(f"{plan_router.__module__}._count_experts", return_value=experts):
        return plan_router(engine.planner, engine.runner, layer, alone, "topk")


def select(topk, config, logits, **options):
    hidden = torch.zeros(len(logits), 8)
    return topk.select_experts(hidden, logits, config, layer_id=0, **options)[:2]


def assert_routes(result, logits, config, scale=1.0):
    groups = {"num_groups": config.num_expert_group or 1, "topk_groups": config.topk_group or 1}
    how = {"scoring": config.scoring_func, "renormalize": config.renormalize, "scale": scale}
    oracles.assert_routes(result, logits, config.correction_bias, 4, **how, **groups)


@STYLES
@pytest.mark.parametrize("native", [False, True])
def test_every_style_goes_to_aiter_in_one_launch(style, native, start, topk):
    from testing.launches import launches

    engine, logits = start("router", gpu=MI355X), torch.randn(9, 32)
    config = configure(topk, torch_native=native, **style)
    assert plan(engine, config).backend == "aiter"
    hidden = torch.zeros(9, 8)
    with launches() as seen:
        result = topk.select_experts(hidden, logits, config, layer_id=0)[:2]
    assert seen == ["biased_grouped_topk"]
    assert_routes(result, logits, config)


def test_a_shape_that_aiter_gets_wrong_goes_to_triton(start, topk, launched):
    engine, logits = start("router", gpu=MI300X), torch.randn(9, 64)
    config = configure(topk, experts=64, use_grouped_topk=True, num_expert_group=4, topk_group=1)
    assert why(plan(engine, config)).startswith("triton; not aiter: scores 1 or 8 groups")
    assert_routes(select(topk, config, logits), logits, config)
    assert launched == ["triton"]


@STYLES
@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(("aiter", "backend"), [(0, "torch"), (1, "aiter"), (1, "torch")])
def test_the_scale_is_applied_once(style, asked, aiter, backend, start, topk, launched):
    """By the gate exactly where SGLang tells its models that the gate has applied it."""
    if asked and not style and not hasattr(topk, "is_routed_scaling_factor_fused_in_topk"):
        pytest.skip("this SGLang has no such flag for ungrouped routing")
    engine = start("router", gpu=MI355X if aiter else None, ROCM_MOE_ROUTER=backend)
    config = configure(
        topk, routed_scaling_factor=2.5, apply_routed_scaling_factor_on_output=asked, **style
    )
    in_gate = asked or bool(aiter and style)
    if hasattr(topk, "is_routed_scaling_factor_fused_in_topk"):
        assert topk.is_routed_scaling_factor_fused_in_topk(config) == in_gate
    plan(engine, config)
    logits = torch.randn(5, 32)
    assert_routes(select(topk, config, logits), logits, config, 2.5 if in_gate else 1.0)
    assert launched == [backend]


@STYLES
def test_an_fp32_bias_is_not_rounded_to_the_logits(style, start, topk):
    engine = start("router", gpu=MI355X)
    config = configure(topk, correction_bias=7 + torch.arange(32) / 4000, **style)
    plan(engine, config)
    _, ids = select(topk, config, torch.zeros(3, 32, dtype=torch.bfloat16))
    assert ids.sort().values.tolist() == [[28, 29, 30, 31]] * 3


def test_a_bias_that_sglang_has_rounded_is_reported(start, topk):
    config = configure(topk, correction_bias=torch.zeros(32, dtype=torch.bfloat16))
    assert "bfloat16, which rounds it" in plan(start("router", gpu=MI355X), config).notes[0]


def test_with_aiter_on_sglang_appends_the_shared_expert_to_our_picks(start, topk, launched):
    engine, logits = start("router", gpu=MI355X), torch.randn(5, 32)
    config = configure(topk, shared=1, routed_scaling_factor=2.5, **DEEPSEEK)
    plan(engine, config)
    weights, ids = select(topk, config, logits)
    assert launched == ["aiter"]
    assert (ids[:, 4:].tolist(), weights[:, 4:].tolist()) == ([[32]] * 5, [[1.0]] * 5)
    assert_routes((weights[:, :4].contiguous(), ids[:, :4].contiguous()), logits, config, 2.5)


@pytest.mark.skipif(RELEASE < (0, 5, 22), reason="older ones have no split-K gate")
@pytest.mark.parametrize("shared", [0, 1])
def test_a_named_router_also_serves_the_split_k_gates_partial_sums(
    shared, start, topk, launched, monkeypatch, caplog
):
    """SGLang passes them for DeepSeek-V4.1's decode batches, and leaves the logits unwritten."""

    def add_up(partials, logits):  # a HIP kernel
        torch.sum(partials, 0, out=logits)

    monkeypatch.setattr(topk, "rocm_router_reduce_partials", add_up, raising=False)
    config = configure(topk, shared=shared, scoring_func="sqrtsoftplus", sqrtsoftplus_log1p=True)
    assert "sums the gate's split-K partials" in why(plan(start("router", gpu=MI355X), config))
    assert plan(start("router", gpu=MI355X, ROCM_MOE_ROUTER="triton"), config).backend == "triton"

    partials, logits = torch.randn(3, 5, 32), torch.full((5, 32), torch.nan)
    weights, ids = select(topk, config, logits, router_logits_partials=partials)
    assert launched == ["triton"] and "leaves a call" not in caplog.text
    assert_routes((weights[:, :4].contiguous(), ids[:, :4].contiguous()), partials.sum(0), config)
    assert (ids[:, 4:].tolist(), weights[:, 4:].tolist()) == (
        [[32] * shared] * 5,
        [[1] * shared] * 5,
    )


@pytest.mark.parametrize("asked", [False, True])
def test_without_aiter_our_kernel_writes_the_shared_column(asked, start, topk, launched):
    scale = {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": asked}
    config, logits = configure(topk, shared=1, **scale, **DEEPSEEK), torch.randn(5, 32)
    engine = start("router")
    with torch.compiler.set_stance("force_eager"):
        their_weights, their_ids = select(topk, config, logits)
    assert plan(engine, config).backend == "triton"
    weights, ids = select(topk, config, logits)
    assert launched == ["triton"] and ids[:, -1].tolist() == [32] * 5
    assert torch.equal(ids.sort().values, their_ids.sort().values)
    torch.testing.assert_close(
        weights.gather(1, ids.argsort()), their_weights.gather(1, their_ids.argsort())
    )


@pytest.mark.parametrize("fields", [{"shared": 2, **DEEPSEEK}, {"shared": 1, **MINIMAX}])
def test_other_fused_shared_experts_are_left_to_sglang(fields, start, topk):
    entry = plan(start("router"), configure(topk, **fields))
    assert "--disable-shared-experts-fusion lets the plugin route" in why(entry)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"scoring_func": "softmax"}, "disagree on whether a correction bias counts"),
        ({"scoring_func": "tanh"}, "scoring must be one of"),
        ({"custom_routing_function": max}, "routing function of its own"),
    ],
)
def test_other_routers_are_left_to_sglang(fields, reason, start, topk):
    entry = plan(start("router"), configure(topk, **fields))
    assert entry.backend == "engine" and reason in why(entry)


SOFTMAX = {"scoring_func": "softmax", "correction_bias": None}
OTHER_SCORINGS = {
    "qwen": SOFTMAX,
    "unnormalised": SOFTMAX | {"renormalize": False},
    "deepseek-v2": SOFTMAX | DEEPSEEK,
    "unbiased-sigmoid": {"correction_bias": None},
    "deepseek-v4": {"scoring_func": "sqrtsoftplus"},
}


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("name", OTHER_SCORINGS)
def test_every_scoring_is_served(name, native, start, topk, launched):
    if name == "deepseek-v4" and RELEASE < (0, 5, 12):
        pytest.skip("this SGLang has no sqrtsoftplus")
    config = configure(topk, torch_native=native, **OTHER_SCORINGS[name])
    assert plan(start("router"), config).backend == "triton"
    logits = torch.randn(9, 32)
    assert_routes(select(topk, config, logits), logits, config)
    assert launched == ["triton"]


@pytest.mark.parametrize("name", ["qwen", "deepseek-v2", "deepseek-v4"])
@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("gpu", [None, MI355X], ids=["no aiter", "aiter"])
def test_their_scale_is_applied_once(gpu, asked, name, start, topk, launched):
    if not hasattr(topk, "is_routed_scaling_factor_fused_in_topk"):
        pytest.skip("this SGLang does not say who scales")
    scale = {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": asked}
    config, logits = configure(topk, **scale, **OTHER_SCORINGS[name]), torch.randn(5, 32)
    plan(start("router", gpu=gpu, ROCM_MOE_ROUTER="torch"), config)
    in_gate = topk.is_routed_scaling_factor_fused_in_topk(config)
    assert_routes(select(topk, config, logits), logits, config, 2.5 if in_gate else 1.0)
    assert launched == ["torch"]


@pytest.mark.parametrize("name", ["qwen", "deepseek-v4"])
def test_they_go_to_topk_gating_if_aiter_is_named(name, start, topk):
    if name == "deepseek-v4" and RELEASE < (0, 5, 12):
        pytest.skip("this SGLang has no sqrtsoftplus")
    config, logits = configure(topk, **OTHER_SCORINGS[name]), torch.randn(9, 32)
    assert plan(start("router", gpu=MI355X), config).backend == "engine"
    engine = start("router", gpu=MI355X, ROCM_MOE_ROUTER="aiter")
    assert plan(engine, config).backend == "aiter"
    engine.aiter.calls.clear()
    assert_routes(select(topk, config, logits), logits, config)
    assert engine.aiter.calls == ["topk_gating_fwd"]


def test_a_softmax_model_is_planned_from_its_config(start, checkpoint):
    engine = start("router")
    engine.load(checkpoint("qwen"))
    entry = engine.entry("topk")
    assert entry.backend == "triton" and "top-4 of 32 experts" in entry.shape


def test_a_hash_layer_is_reported_as_sglangs(start, checkpoint, monkeypatch):
    hash_topk = pytest.importorskip("sglang.srt.layers.moe.hash_topk")
    from sglang.srt.models import minimax_m2

    block = minimax_m2.MiniMaxM2MoE
    build = block.__init__

    def build_with_a_hash_router(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.hashed = hash_topk.HashTopK.__new__(hash_topk.HashTopK)
        torch.nn.Module.__init__(self.hashed)
        self.hashed.topk, self.hashed.tid2eid = 4, torch.zeros(8, 4)

    monkeypatch.setattr(block, "__init__", build_with_a_hash_router)
    engine = start("router")
    engine.load(checkpoint("minimax"))
    assert engine.why("hashed").startswith("engine; not the plugin: a hash layer")


K3 = {"experts": 896, "top_k": 16, **KIMI}


@pytest.mark.parametrize(
    ("fields", "flag", "reason"),
    [
        (K3, "SGLANG_K3_RADIX4_TOPK", "radix router"),
        (DEEPSEEK, "SGLANG_OPT_USE_JIT_KERNEL_GROUPED_TOPK", "Triton router"),
        (SOFTMAX | {"top_k": 10}, "SGLANG_UNRELATED", "by batch size"),
    ],
)
def test_a_specialised_router_stays_unless_a_backend_is_named(fields, flag, reason, start, topk):
    from rocm_moe_plugin.engines.sglang import router

    config = configure(topk, **fields)
    entry = plan(start("router", gpu=MI355X, **{flag: "1"}), config, 512)
    assert entry.backend == "engine" and reason in why(entry) and not router.plans
    named = start("router", gpu=MI355X, ROCM_MOE_ROUTER="triton")
    assert plan(named, config, 512).backend == "triton"


def test_the_radix_flag_leaves_other_shapes_on_aiter(start, topk):
    engine = start("router", gpu=MI355X, SGLANG_K3_RADIX4_TOPK="1")
    assert plan(engine, configure(topk, **KIMI)).backend == "aiter"


def test_a_call_of_an_unplanned_shape_is_handed_back_aloud(start, topk, launched, caplog):
    plan(start("router", ROCM_MOE_ROUTER="torch"), configure(topk))
    select(topk, configure(topk, torch_native=True, **SOFTMAX), torch.randn(2, 32))
    assert launched == [] and "no router of its shape is ours" in caplog.text


def test_a_positional_call_is_ours_too(start, topk, launched):
    config, logits = configure(topk, **DEEPSEEK), torch.randn(5, 32)
    plan(start("router", ROCM_MOE_ROUTER="torch"), config)
    routed = topk.biased_grouped_topk(logits, logits, config.correction_bias, 4, True, 8, 4)
    assert_routes(routed, logits, config)
    assert launched == ["torch"]


@pytest.mark.parametrize("name", ["packed_out", "dp_real_rows", "an_argument_of_the_future"])
def test_a_call_that_asks_for_more_is_handed_back_aloud(name, start, topk, caplog):
    from rocm_moe_plugin.engines.sglang.router import _gate

    config = configure(topk)
    plan(start("router", ROCM_MOE_ROUTER="torch"), config)
    call = {"gating_output": torch.randn(2, 32), "correction_bias": config.correction_bias}
    call |= {"topk": 4, "renormalize": True, "scoring_func": "sigmoid", name: torch.zeros(2)}
    assert _gate("sigmoid", lambda **call: "SGLang's", **call) == "SGLang's"
    assert f"leaves a call of the router to SGLang: it passes {name}" in caplog.text


@STYLES
def test_padding_rows_and_an_empty_batch(style, start, topk, launched):
    engine, logits = start("router"), torch.randn(6, 32)
    config = configure(topk, **style)
    plan(engine, config)
    logits[4:] = torch.nan
    weights, ids = select(topk, config, logits, num_token_non_padded=torch.tensor(4))
    assert_routes((weights[:4], ids[:4]), logits[:4], config)
    assert weights.isfinite().all() and ids.min() >= -1 and ids.max() < 32
    assert [tuple(t.shape) for t in select(topk, config, logits[:0])] == [(0, 4)] * 2
    assert launched == ["triton"] * 2


def test_it_compiles_into_one_graph(start, topk, launched):
    engine, logits = start("router", gpu=MI355X), torch.randn(5, 32)
    config = configure(topk, **DEEPSEEK)
    plan(engine, config)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def gate(logits):
        return topk.biased_grouped_topk(
            hidden_states=logits,
            gating_output=logits,
            correction_bias=config.correction_bias,
            topk=4,
            renormalize=True,
            num_expert_group=8,
            topk_group=4,
            routed_scaling_factor=2.5,
        )

    assert_routes(gate(logits), logits, config, 2.5)
    assert launched == ["aiter"]


def test_a_backend_that_fails_its_check_is_passed_over_or_stops_the_start(start, topk, monkeypatch):
    engine = start("router", gpu=MI355X)
    monkeypatch.setattr(engine.aiter, "biased_grouped_topk", lambda *args: args[3].fill_(-5))
    assert "triton; not aiter: failed the self-check" in why(plan(engine, configure(topk)))
    with pytest.raises(StrictModeError, match="passing over aiter for router"):
        plan(start("router", gpu=MI355X, ROCM_MOE_STRICT="1"), configure(topk))

"""What serving does with a tuning file: the choice, and the planner that both engines share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.aiter_tables.installed import AiterTables
from rocm_moe_plugin.engines.planner import Planner, StrictModeError, Vote
from rocm_moe_plugin.experts import tuned as experts_tuned
from rocm_moe_plugin.experts.case import ExpertsCheck
from rocm_moe_plugin.experts.launch import ExpertsLaunch
from rocm_moe_plugin.experts.operator import EXPERTS as EXPERTS_OPERATOR
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import MXFP4, Activation
from rocm_moe_plugin.gemm.linear import triton_backend
from rocm_moe_plugin.gemm.linear import tuned as gemm_tuned
from rocm_moe_plugin.gemm.linear.case import LinearCheck
from rocm_moe_plugin.gemm.linear.launch import launch_settings
from rocm_moe_plugin.gemm.linear.operator import LINEAR as LINEAR_OPERATOR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.kernels.launch import Launch
from rocm_moe_plugin.planning.choose import choose
from rocm_moe_plugin.planning.operator import Context
from rocm_moe_plugin.planning.selection import (
    ANY_SIZE,
    FALLBACK,
    PRIVATE,
    EngineKernel,
    Host,
    Ownership,
)
from rocm_moe_plugin.planning.tuning import Tuning
from rocm_moe_plugin.runtime import device
from rocm_moe_plugin.settings import Settings
from rocm_moe_plugin.topk.case import RouterCheck
from rocm_moe_plugin.topk.operator import ROUTER
from rocm_moe_plugin.topk.problem import RouterProblem, Routing
from testing.machines import AMD, MI300X, MI355X
from tests.measure.examples import measured, write

HOST = Host(MI300X, lambda name: None)
LINEAR = LinearProblem(n=128, k=256, fp8=MI300X.fp8, max_tokens=16)
EXPERTS = ExpertsProblem(experts=2, hidden=256, width=128, top_k=2, fp8=MI300X.fp8, max_tokens=1)
AITERS, OWN = (
    EngineKernel("AiterKernel", is_aiter=True),
    EngineKernel("Cutlass", weights=FALLBACK),
)
TILE = Launch(16, 64, splits=2, stages=1)
SHUFFLED = measured(
    LINEAR, {8: TILE, 16: "aiter"}, MI300X, "bpreshuffle", "engine", engine_kernel=AITERS.name
)
MIXED = measured(LINEAR, {8: "triton", 16: "engine"}, engine_kernel=OWN.name)
NO_TABLES = AiterTables(None)
CPU = torch.device("cpu")


def followed(measurement, problem=LINEAR, host=HOST, engine=AITERS, **options):
    tuning = Tuning((measurement,))
    return choose(
        LINEAR_OPERATOR, problem, Context(host, NO_TABLES, engine, tuning=tuning, **options)
    )


def test_an_mi300x_gets_the_shuffled_gemm():
    choice = followed(SHUFFLED)
    assert choice.layout == "bpreshuffle" and "1.25x the default" in choice.notes[0]
    assert [choice.at(m).backend for m in (1, 8, 9, 999)] == ["triton"] * 2 + ["aiter"] * 2


@pytest.mark.parametrize(
    ("measurement", "options", "said"),
    [
        (SHUFFLED, {"engine": replace(AITERS, name="aiter_2")}, "not timed against aiter_2"),
        (SHUFFLED, {"host": replace(HOST, aiter_off="it is off")}, "needs aiter: it is off"),
        (SHUFFLED, {"prefer": "sgl_kernel"}, "asked for by name"),
        (replace(SHUFFLED, default="triton"), {}, "not timed against AiterKernel"),
        (replace(SHUFFLED, layout="zigzag"), {}, "laid out as 'zigzag'"),
        (replace(MIXED, layout="bpreshuffle"), {"engine": OWN}, "cannot read a weight"),
        (measured(LINEAR, {8: Launch(16, 64, splits=3)}), {"engine": OWN}, "does not fit M=8"),
        (measured(LINEAR, {8: Launch(16, 256)}), {"engine": OWN}, "does not fit M=8"),
        (measured(LINEAR, {8: Launch(16, "64")}), {"engine": OWN}, "'block_n' cannot be '64'"),
        (measured(LINEAR, {8: "flydsl"}), {"engine": OWN}, "it needs flydsl"),
    ],
)
def test_an_entry_that_does_not_hold_leaves_the_default_and_says_why(measurement, options, said):
    choice = followed(measurement, **options)
    assert said in choice.notes[0]
    assert replace(choice, notes=choice.notes[1:]) == followed(
        replace(measurement, operator=""), **options
    )


def test_a_weight_that_the_model_reads_is_not_shuffled_for_its_shapes_sake():
    choice = followed(SHUFFLED, replace(LINEAR, keep_plain="the model reads it directly"))
    assert (choice.backend, choice.layout) == ("engine", "plain")


@pytest.mark.parametrize(
    ("engine", "at_16"),
    [
        (OWN, "engine"),
        (replace(OWN, weights=PRIVATE), "triton"),
        (EngineKernel("X"), "triton"),
    ],
)
def test_the_engine_takes_the_sizes_that_it_won_only_with_the_kernel_that_won(engine, at_16):
    assert [followed(MIXED, engine=engine).at(m).backend for m in (8, 16)] == ["triton", at_16]


def test_experts_go_to_the_engine_where_it_won_however_it_maps_their_ids():
    shard = replace(EXPERTS, global_experts=16)
    tuning = Tuning((measured(shard, {1: "engine"}, engine_kernel=OWN.name),))
    assert choose(EXPERTS_OPERATOR, shard, Context(HOST, NO_TABLES, OWN)).backend == "triton"
    for problem in (shard, EXPERTS):
        assert (
            choose(EXPERTS_OPERATOR, problem, Context(HOST, NO_TABLES, OWN, tuning=tuning)).backend
            == "engine"
        )


@pytest.mark.parametrize("gpu", [*AMD.values(), device.Device("H200", "sm_90", 132)], ids=str)
def test_the_search_can_start_from_every_default_launch(gpu):
    linear, experts = (
        LinearProblem(n=2112, k=7168, fp8=gpu.fp8),
        ExpertsProblem(experts=256, hidden=7168, width=256, top_k=8, fp8=gpu.fp8),
    )
    for m in (8, 64, 512, 4096):
        launch = launch_settings(gpu, m, linear.n, linear.k, shuffled=True, quantized=False)
        assert gemm_tuned.fits(launch, m, linear.n, linear.k)
        assert gemm_tuned.nearby_launches(launch, m, linear, gpu)
    for tokens in (1, 16, 512, 8192):
        launch = experts_tuned.rule(experts, tokens, gpu)
        assert experts_tuned.fits(launch, tokens, experts)
        nearby = experts_tuned.nearby_launches(launch, tokens, experts, gpu)
        assert any(near.gate_up.stages != launch.gate_up.stages for near in nearby)
        assert any(near.down.stages != launch.down.stages for near in nearby)


@pytest.mark.parametrize("name", ["MI300X", "MI355X"])
def test_the_search_tries_what_only_hardware_can_decide(name):
    gpu = AMD[name]
    linear = LinearProblem(n=2112, k=7168, fp8=gpu.fp8)
    experts = ExpertsProblem(experts=256, hidden=7168, width=256, top_k=8, fp8=gpu.fp8)

    def near_experts(tokens):
        rule = experts_tuned.rule(experts, tokens, gpu)
        return [near.gate_up for near in experts_tuned.nearby_launches(rule, tokens, experts, gpu)]

    rule = launch_settings(gpu, 1, linear.n, linear.k, shuffled=True, quantized=False)
    near_linear = gemm_tuned.nearby_launches(rule, 1, linear, gpu)
    for tiles in near_linear, near_experts(1):
        assert any(tile.sums_apart for tile in tiles)
        assert any(tile.waves_per_eu for tile in tiles)
        assert any(tile.stages == 3 for tile in tiles)
    assert any(tile.warps == 1 for tile in near_linear)
    assert any(tile.gemv for tile in near_linear)
    assert any(tile.block_m == 128 for tile in near_experts(8192))


def test_a_search_for_picks_is_not_stretched_over_a_larger_batch():
    launch = ExpertsLaunch(Launch(16, 128, splits=0), Launch(16, 128), search=16)
    assert experts_tuned.fits(launch, 8, EXPERTS) and not experts_tuned.fits(launch, 9, EXPERTS)


def test_the_search_varies_every_setting_of_the_experts():
    gpu, problem = (
        device.Device("H200", "sm_90", 132),
        ExpertsProblem(experts=256, hidden=7168, width=256, top_k=8, fp8="fp8"),
    )
    launch = experts_tuned.rule(problem, 16, gpu)
    nearby = experts_tuned.nearby_launches(launch, 16, problem, gpu)
    for name, value in vars(launch).items():
        assert any(getattr(near, name) != value for near in nearby), name
    assert not experts_tuned.fits(replace(launch, run=0), 16, problem)


@pytest.fixture
def planner(pretend, tables, tmp_path):
    def start(*measurements, gpu=MI300X, strict="0", **double):
        pretend(gpu, **double)
        path = write(tmp_path / "tuning.json", *measurements)
        settings = Settings.read({"ROCM_MOE_TUNING": str(path), "ROCM_MOE_STRICT": strict})
        return Planner(settings, "SGLang 1.0.1", None)

    return start


def spy(monkeypatch, module, name):
    """The settings that reach a kernel, which is still run."""
    kernel, seen = getattr(module, name), []

    class Spy:
        def __getattr__(self, attribute):
            return getattr(kernel, attribute)

        def __getitem__(self, grid):
            return lambda **settings: seen.append(settings) or kernel[grid](**settings)

    monkeypatch.setattr(module, name, Spy())
    return seen


def test_a_measured_launch_is_checked_and_then_reaches_the_linears_kernel(planner, monkeypatch):
    start = planner(SHUFFLED)
    seen = spy(monkeypatch, triton_backend, "blockscale_linear_kernel")
    choice = start.plan(LINEAR_OPERATOR, LINEAR, AITERS, CPU).plan
    assert choice.tuned and start.report.checked_kernels == 3
    assert LinearCheck(LINEAR, choice.layout, CPU).fault("triton", 3, choice.at(3).launch) is None
    assert [(launch["SPLITS"], launch["T"].STAGES) for launch in seen] == [(2, 1)] * 4


def test_a_measured_launch_reaches_the_experts_kernels(planner, monkeypatch):
    from rocm_moe_plugin.experts import triton_backend

    launch = ExpertsLaunch(Launch(16, 128, splits=0, stages=1), Launch(16, 64, stages=1), 16)
    plan = planner(measured(EXPERTS, {1: launch})).plan(EXPERTS_OPERATOR, EXPERTS, OWN, CPU).plan
    seen = spy(monkeypatch, triton_backend, "down_kernel")
    assert ExpertsCheck(EXPERTS, CPU).fault("triton", 1, plan.at(1).launch) is None
    assert [(launch["T"].BLOCK_N, launch["T"].STAGES) for launch in seen] == [(64, 1)]


SMALL_ROUTER = RouterProblem(routing=Routing(32, 2), max_tokens=4, logits_dtypes=("float32",))
TRITON_WON = measured(SMALL_ROUTER, {4: "triton"}, default="aiter")
STOCK = EngineKernel("SGLang", vendor="aiter")


def test_a_measured_router_wins_over_aiters(planner):
    scaled = replace(SMALL_ROUTER, routing=Routing(32, 2, scale=2.5))
    assert planner(TRITON_WON).plan(ROUTER, scaled, STOCK, CPU).plan.backend == "triton"


def test_a_measured_router_that_fails_its_check_gives_way_to_aiters(planner, monkeypatch):
    monkeypatch.setattr(
        RouterCheck, "fault", lambda _, backend, *__: {"triton": "off"}.get(backend)
    )
    plan = planner(TRITON_WON).plan(ROUTER, SMALL_ROUTER, STOCK, CPU).plan
    assert plan.backend == "aiter" and "triton failed the self-check" in plan.notes[0]


def test_ranks_whose_tuning_files_differ_still_route_alike(planner, tmp_path):
    """Two real planners, in step. Only the first has the file."""
    ranks = [planner(TRITON_WON), Planner(Settings(), "SGLang 1.0.1", None)]
    votes, together = [Vote("", {})] * 2, threading.Barrier(2, timeout=60)
    for rank in ranks:  # the interpreter is not thread-safe, and the checks are remembered
        rank.plan(ROUTER, SMALL_ROUTER, STOCK, CPU)

    def start(index):
        def gather(own):
            votes[index] = own
            together.wait()
            heard = list(votes)
            together.wait()
            return heard

        return ranks[index].plan(ROUTER, SMALL_ROUTER, STOCK, CPU, gather).plan

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(start, (0, 1))
    assert first.backend == second.backend
    assert "the ranks chose differently" in str(second)


def test_two_linears_of_one_size_each_keep_their_own_launch(planner):
    kept = replace(LINEAR, keep_plain="the model reads it directly")
    tiles = {LINEAR: TILE, kept: Launch(16, 32)}
    start = planner(*(measured(p, {16: tile}) for p, tile in tiles.items()))
    plans = {p: start.plan(LINEAR_OPERATOR, p, OWN, CPU).plan for p in tiles}
    assert {p: plan.at(16).launch for p, plan in plans.items()} == tiles


def test_the_last_launch_takes_larger_batches_only_while_it_fits():
    launch = ExpertsLaunch(Launch(16, 128, splits=0), Launch(16, 128), search=16)
    context = Context(HOST, NO_TABLES, OWN, tuning=Tuning((measured(EXPERTS, {1: launch}),)))
    plan = choose(EXPERTS_OPERATOR, EXPERTS, context)
    assert [plan.at(t).launch for t in (1, 8, 9, ANY_SIZE)] == [launch, launch, None, None]


@pytest.mark.parametrize(
    "other", [{"format": MXFP4}, {"activation": Activation(limit=7)}, {"has_bias": True}]
)
def test_a_measurement_is_not_taken_for_other_experts_of_its_size(other):
    tuning = Tuning((measured(EXPERTS, {1: "triton"}),))
    assert EXPERTS_OPERATOR.measurement(EXPERTS, tuning, MI300X)
    assert EXPERTS_OPERATOR.measurement(replace(EXPERTS, **other), tuning, MI300X) is None


def test_strict_mode_starts_where_aiters_compiled_kernels_never_run(planner):
    start = planner(SHUFFLED, gpu=AMD["Radeon AI PRO R9700"], strict="1")
    assert start.plan(LINEAR_OPERATOR, LINEAR, AITERS, CPU).plan.backend == "engine"


def test_a_winner_that_fails_the_self_check_gives_way_to_the_default(planner, caplog):
    entry = replace(SHUFFLED, steps=SHUFFLED.steps[1:])
    plan = planner(entry, wrong_from_m=16).plan(LINEAR_OPERATOR, LINEAR, AITERS, CPU)
    assert (plan.intended.backend, plan.plan.backend) == ("aiter", "engine")
    assert "passing over the tuning file" in caplog.text
    with pytest.raises(StrictModeError, match="tuning file"):
        planner(entry, strict="1", wrong_from_m=16).plan(LINEAR_OPERATOR, LINEAR, AITERS, CPU)


def test_another_devices_entries_are_ignored_with_a_warning(planner, caplog):
    assert planner(SHUFFLED, gpu=MI355X).plan(LINEAR_OPERATOR, LINEAR, OWN, CPU).plan.tuned is False
    assert "measured on MI300X (gfx942, 304 CUs): this is MI355X" in caplog.text


def test_a_tuned_router_is_checked_though_the_engine_has_the_longest_batches(planner, monkeypatch):
    engine = EngineKernel("SGLang", weights=Ownership("shared", "plain"))
    entry = measured(SMALL_ROUTER, {2: "triton", 4: "engine"}, engine_kernel=engine.name)
    assert planner(entry).plan(ROUTER, SMALL_ROUTER, engine, CPU).plan.at(1).backend == "triton"
    monkeypatch.setattr(RouterCheck, "fault", lambda _, name, *__: {"triton": "off"}.get(name))
    assert "triton" not in planner(entry).plan(ROUTER, SMALL_ROUTER, engine, CPU).plan.backends

"""What serving does with a tuning file: the choice, and the planner that both engines share."""

from dataclasses import replace

import pytest
import torch

from harness.machines import AMD, MI300X, MI355X
from rocm_moe_plugin import device
from rocm_moe_plugin.engines.planner import Planner, RouterProblem, StrictModeError, alone
from rocm_moe_plugin.experts import tuned as experts_tuned
from rocm_moe_plugin.experts.choose import choose_experts
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.experts.self_check import ExpertsCheck
from rocm_moe_plugin.experts.triton_launch import ExpertsLaunch
from rocm_moe_plugin.gemm import triton_backend
from rocm_moe_plugin.gemm import tuned as gemm_tuned
from rocm_moe_plugin.gemm.choose import EngineKernel, choose_linear
from rocm_moe_plugin.gemm.problem import LinearProblem
from rocm_moe_plugin.gemm.self_check import LinearCheck
from rocm_moe_plugin.gemm.triton_launch import Launch, launch_settings
from rocm_moe_plugin.selection import Host
from rocm_moe_plugin.settings import Settings
from rocm_moe_plugin.topk.routing import Routing
from rocm_moe_plugin.tuning.aiter_tables import AiterTables
from rocm_moe_plugin.tuning.measured import Tuning

from .examples import measured, write

HOST = Host(MI300X, lambda name: None)
LINEAR = LinearProblem(128, 256, MI300X.fp8, max_tokens=16)
EXPERTS = ExpertsProblem(2, 256, 128, 2, MI300X.fp8, max_tokens=1)
AITERS, OWN = EngineKernel("AiterKernel", is_aiter=True), EngineKernel("Cutlass", stands_in=True)
TILE = Launch(16, 64, splits=2, stages=1)
SHUFFLED = measured(
    LINEAR, {8: TILE, 16: "aiter"}, MI300X, "bpreshuffle", "engine", engine_kernel=AITERS.name
)
MIXED = measured(LINEAR, {8: "triton", 16: "engine"}, engine_kernel=OWN.name)
CPU = torch.device("cpu")


def choose(measurement, problem=LINEAR, host=HOST, engine=AITERS, **options):
    tuning = Tuning((measurement,))
    return choose_linear(problem, host, AiterTables(None), engine=engine, tuning=tuning, **options)


def test_an_mi300x_gets_the_shuffled_gemm():
    choice = choose(SHUFFLED)
    assert choice.layout == "bpreshuffle" and "1.25x the default" in choice.tuning_note
    assert [choice.backend_for(m) for m in (1, 8, 9, 999)] == ["triton"] * 2 + ["aiter"] * 2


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
    choice = choose(measurement, **options)
    assert said in choice.tuning_note
    assert replace(choice, tuning_note=None) == choose(replace(measurement, operator=""), **options)


def test_a_weight_that_the_model_reads_is_not_shuffled_for_its_shapes_sake():
    choice = choose(SHUFFLED, replace(LINEAR, keep_plain="the model reads it directly"))
    assert (choice.backend, choice.layout) == ("engine", "plain")


@pytest.mark.parametrize(
    ("engine", "at_16"),
    [(OWN, "engine"), (replace(OWN, stands_in=False), "triton"), (EngineKernel("X"), "triton")],
)
def test_the_engine_takes_the_sizes_that_it_won_only_with_the_kernel_that_won(engine, at_16):
    assert [choose(MIXED, engine=engine).backend_for(m) for m in (8, 16)] == ["triton", at_16]


def test_experts_go_to_the_engine_where_it_won_however_it_maps_their_ids():
    shard = replace(EXPERTS, global_experts=16)
    tuning = Tuning((measured(shard, {1: "engine"}, engine_kernel=OWN.name),))
    assert choose_experts(shard, HOST, engine=OWN).backend == "triton"
    for problem in (shard, EXPERTS):
        assert choose_experts(problem, HOST, engine=OWN, tuning=tuning).backend == "engine"


@pytest.mark.parametrize("gpu", [*AMD.values(), device.Device("H200", "sm_90", 132)], ids=str)
def test_the_search_can_start_from_every_default_launch(gpu):
    linear, experts = LinearProblem(2112, 7168, gpu.fp8), ExpertsProblem(256, 7168, 256, 8, gpu.fp8)
    for m in (8, 64, 512, 4096):
        launch = launch_settings(gpu, m, linear.n, linear.k, shuffled=True, quantized=False)
        assert gemm_tuned.fits(launch, m, linear.n, linear.k)
        assert gemm_tuned.nearby_launches(launch, m, linear, gpu)
    for tokens in (1, 16, 512, 8192):
        launch = experts_tuned.rule(experts, tokens, gpu)
        assert experts_tuned.fits(launch, tokens, experts)
        assert experts_tuned.nearby_launches(launch, tokens, experts, gpu)


def test_a_search_for_picks_is_not_stretched_over_a_larger_batch():
    launch = ExpertsLaunch(Launch(16, 128, splits=0), Launch(16, 128), search=16)
    assert experts_tuned.fits(launch, 8, EXPERTS) and not experts_tuned.fits(launch, 9, EXPERTS)


def test_the_search_varies_every_setting_of_the_experts():
    gpu, problem = device.Device("H200", "sm_90", 132), ExpertsProblem(256, 7168, 256, 8, "fp8")
    launch = experts_tuned.rule(problem, 16, gpu)
    nearby = experts_tuned.nearby_launches(launch, 16, problem, gpu)
    for name, value in vars(launch).items():
        assert any(getattr(near, name) != value for near in nearby), name
    assert not experts_tuned.fits(replace(launch, run=0), 16, problem)


@pytest.fixture
def planner(pretend, tables, tmp_path, monkeypatch):
    for operator in ("gemm", "experts"):
        monkeypatch.setattr(f"rocm_moe_plugin.{operator}.dispatch.schedules", {})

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
        def __getitem__(self, grid):
            return lambda *args, **settings: (
                seen.append(settings),
                kernel[grid](*args, **settings),
            )

    monkeypatch.setattr(module, name, Spy())
    return seen


def test_a_measured_launch_is_checked_and_then_reaches_the_linears_kernel(planner, monkeypatch):
    start = planner(SHUFFLED)
    seen = spy(monkeypatch, triton_backend, "blockscale_linear_kernel")
    choice = start.plan_linear(LINEAR, AITERS, CPU).choice
    assert choice.schedule and start.report.checked_kernels == 3
    assert LinearCheck(LINEAR, choice.layout, CPU).fault("triton", 3) is None
    assert [(launch["SPLITS"], launch["STAGES"]) for launch in seen] == [(2, 1)] * 4


def test_a_measured_launch_reaches_the_experts_kernels(planner, monkeypatch):
    from rocm_moe_plugin.experts import triton_backend

    launch = ExpertsLaunch(Launch(16, 128, splits=0, stages=1), Launch(16, 64, stages=1), 16)
    assert planner(measured(EXPERTS, {1: launch})).plan_experts(EXPERTS, OWN, CPU).schedule
    seen = spy(monkeypatch, triton_backend, "down_kernel")
    assert ExpertsCheck(EXPERTS, CPU).fault("triton", 1) is None
    assert [(launch["BLOCK_N"], launch["STAGES"]) for launch in seen] == [(64, 1)]


def test_a_measured_router_wins_over_aiters(planner):
    routing = Routing(32, 2)
    start = planner(measured(routing, {4: "triton"}, default="aiter"))
    problem = RouterProblem(replace(routing, scale=2.5), 4, (torch.float32,), torch.float32)
    assert start.plan_router(problem, CPU, alone).backend == "triton"


def test_a_winner_that_fails_the_self_check_gives_way_to_the_default(planner, caplog):
    entry = replace(SHUFFLED, steps=SHUFFLED.steps[1:])
    plan = planner(entry, wrong_from_m=16).plan_linear(LINEAR, AITERS, CPU)
    assert (plan.intended.backend, plan.choice.backend) == ("aiter", "engine")
    assert "passing over the tuning file" in caplog.text
    with pytest.raises(StrictModeError, match="tuning file"):
        planner(entry, strict="1", wrong_from_m=16).plan_linear(LINEAR, AITERS, CPU)


def test_another_devices_entries_are_ignored_with_a_warning(planner, caplog):
    assert planner(SHUFFLED, gpu=MI355X).plan_linear(LINEAR, OWN, CPU).choice.schedule is None
    assert "measured on MI300X (gfx942, 304 CUs): this is MI355X" in caplog.text

"""`rocm-moe tune` from end to end on a pretended GPU: real answers, and made-up times."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin.cli.tune import worker
from rocm_moe_plugin.engines.planner import Planner
from rocm_moe_plugin.engines.standalone import Standalone
from rocm_moe_plugin.gemm.linear import torch_backend
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.measure.tuning_file import read_tuning
from rocm_moe_plugin.planning.selection import EngineKernel, Step
from rocm_moe_plugin.settings import Settings
from testing.machines import MI250X, MI300X

FILE = Path("tuning.json")
ONLY_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "ignored_layers": ["self_attn"],
    },
}


@pytest.fixture
def tune(rocm_moe, model, kernels, pretend, tables, monkeypatch):
    """`us(what)` times a launch of ours, the name of aiter's last kernel, or "engine"."""
    state = SimpleNamespace(engine=lambda y: y)

    def linear(problem, weight):
        def run(x, x_scale):
            kernels.ran.append("engine")
            return state.engine(torch_backend.blockscale_linear(x, None, weight, None, x.dtype))

        return Standalone(state.kernel, run)

    monkeypatch.setitem(
        sys.modules, "rocm_moe_plugin.engines.vllm.standalone", SimpleNamespace(linear=linear)
    )

    def run(us, *flags, gpu=MI300X, engine=None, fields=None, **double):
        aiter = pretend(gpu, **double)
        state.engine = engine or (lambda y: y)
        name = "AiterFp8BlockScaledMMKernel" if gpu is MI300X else "TritonFp8BlockScaledMMKernel"
        state.kernel = EngineKernel(name, is_aiter=gpu is MI300X)

        def samples(calls):
            kernels.ran.clear()
            aiter.calls.clear()
            calls[0]()
            return [us((kernels.ran or aiter.calls or [None])[-1])] * 5

        monkeypatch.setattr(worker, "wall_timer", lambda each: list(map(samples, each)))
        flags = "--max-tokens=16", "--engine=vllm", "--budget=1e6", "--jobs=1", "--json", *flags
        return rocm_moe("tune", model(**fields or {}), "-o", FILE, *flags)

    return run


def winners():
    return [(entry.backends, entry.layout) for entry in read_tuning(FILE).measurements]


def shuffled_is_fastest(what):
    return {"gemm_a8w8_blockscale_bpreshuffle": 5.0, "engine": 10.0}.get(what, 20.0)


def test_an_mi300x_gets_the_shuffled_gemm_and_serving_would_use_it(
    tune, rocm_moe, model, monkeypatch
):
    result = tune(shuffled_is_fastest)
    assert result.status == 0 and winners() == [(["aiter"], "bpreshuffle")] * 2
    summary = rocm_moe("tune", model(), "-o", FILE, "--max-tokens=16").out
    assert "6 faster, 0 slower, 2.00x" in summary and "from an earlier run" in summary
    entry = json.loads(FILE.read_text())["entries"][0]
    assert [(s["tokens"], s["us"], s["default_us"]) for s in entry["steps"]] == [
        (1, 5, 10),
        (8, 5, 10),
        (16, 5, 10),
    ]
    assert entry["device"]["arch"] == "gfx942" and entry["versions"]["torch"] in torch.__version__

    monkeypatch.setenv("ROCM_MOE_TUNING", str(FILE))
    served = rocm_moe("explain", model(), "--device=mi300x", "--engine=vllm", "--verbose").out
    assert served.count(": aiter, bpreshuffle") == served.count("2.00x the default") == 2


CK = "a8w8_blockscale_bpreshuffle_1x128x128_256x{}x64x128_8x16_16x16_4_1x1_intrawave_v1".format


@pytest.mark.parametrize("fastest", [CK(16), "asm 32 split 2"])
def test_aiters_kernels_are_searched_by_name_and_the_winner_is_served(tune, tables, fastest):
    with tables["bpreshuffle"].open("a") as table:  # for another GPU, as in aiter's own tables
        table.writelines(f"gfx950,256,{m},64,128,ck,0,0,9,{CK(m)},1,1,0\n" for m in (16, 32))
    times = {fastest: 5.0, "engine": 10.0}
    assert tune(lambda what: times.get(what, 20.0), built=[CK(16)]).status == 0

    import aiter

    planner = Planner(Settings(tuning=FILE, strict=True), "vLLM", None)
    problem = LinearProblem(n=384, k=256, fp8=MI300X.fp8, max_tokens=16)
    aiter.calls.clear()
    engine = EngineKernel("AiterFp8BlockScaledMMKernel", is_aiter=True)
    decision = planner.plan(LINEAR, problem, engine, torch.device("cpu"))
    assert decision.entry.runs == "aiter, bpreshuffle" and fastest in aiter.calls
    assert "gemm_a8w8_blockscale_bpreshuffle" not in aiter.calls
    assert ("not bitwise repeatable" in str(decision.entry.notes)) == fastest.startswith("asm")


def test_aiter_is_not_charged_for_transposing_scales_that_arrive_transposed(pretend, tables):
    pretend(MI300X)
    for copies_scales in (False, True):
        problem = LinearProblem(n=128, k=256, fp8=MI300X.fp8, copies_scales=copies_scales)
        case = LINEAR.checks.timed_case()(problem, ["bpreshuffle"], torch.device("cpu"))
        call = case.calls(case.runs(Step(8, "aiter"), "bpreshuffle"), 8, 1)[0]
        assert call.args[-1].stride() == ((2, 1) if copies_scales else (1, 8))


def test_the_engines_kernel_may_win(tune):
    assert tune(lambda what: 5.0 if what == "engine" else 10.0, gpu=MI250X).status == 0
    assert winners() == [(["engine"], "plain")] * 2


def test_a_fast_kernel_with_wrong_answers_is_a_finding_and_no_winner(tune):
    result = tune(shuffled_is_fastest, wrong_from_m=9)
    assert result.status == 1 and "worst row is off" in result.json["findings"][0]
    assert winners() == [(["engine"], "plain")] * 2


@pytest.mark.parametrize("fields", [{}, ONLY_EXPERTS], ids=["linear", "experts"])
def test_the_fastest_launch_that_is_right_wins(fields, tune, kernels):
    def stages(launch):
        return getattr(getattr(launch, "down", launch), "stages", None)

    kernels.wrong = lambda launch: stages(launch) == 1
    times = {1: 2.0, 3: 5.0}
    flags = "--engine=none", "--max-tokens=1"
    assert not tune(lambda w: times.get(stages(w), 10.0), *flags, gpu=MI250X, fields=fields).status
    [step] = read_tuning(FILE).measurements[0].steps
    assert (step.launch.get("down", step.launch)["stages"], step.us, step.default_us) == (3, 5, 10)


def test_an_engine_kernel_that_aborts_costs_one_process_and_no_shape(tune):
    deaths = []

    def abort(y):
        deaths.append(y)
        raise SystemExit("illegal memory access")

    result = tune(lambda what: 10.0, gpu=MI250X, engine=abort)
    assert (result.status, len(deaths)) == (0, 1) and "illegal memory" in str(result.json["notes"])
    assert winners() == [(["triton"], "bpreshuffle")] * 2


def test_nothing_replaces_a_default_that_could_not_be_timed(tune):
    result = tune(shuffled_is_fastest, engine=lambda y: y * 2)
    assert result.status == 1 and len(result.json["not_tuned"]) == 2 and not FILE.exists()


def test_after_ctrl_c_the_file_is_whole_and_the_same_command_goes_on(tune):
    def interrupted(what):
        if FILE.exists():
            raise KeyboardInterrupt
        return shuffled_is_fastest(what)

    result = tune(interrupted)
    assert (result.status, result.json["not_tuned"]) == (130, ["linear 256x128"])
    assert "tuning 1 of 2 shapes" in tune(lambda what: 5.0 if what == "engine" else 10.0).err
    assert winners() == [(["aiter"], "bpreshuffle"), (["engine"], "plain")]
    assert "tuning 0 of 2" in tune(interrupted).err
    assert "tuning 2 of 2" in tune(shuffled_is_fastest, "--again").err


def test_each_run_on_a_spent_budget_still_gets_further(tune):
    for left in (["linear 256x128"], []):
        result = tune(lambda what: 10.0, "--budget=1e-9")
        assert (result.status, result.json["not_tuned"]) == (0, left)
    assert [entry.complete for entry in read_tuning(FILE).measurements] == [False, False]


def test_a_file_that_is_not_ours_is_left_as_it_is(tune):
    FILE.write_text('{"hidden_size": 1}')
    result = tune(shuffled_is_fastest)
    assert result.status == 2 and "not a tuning file" in result.err
    assert FILE.read_text() == '{"hidden_size": 1}'


def test_it_needs_a_gpu(rocm_moe, kernels, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = rocm_moe("tune", "glm-5", "-o", FILE)
    assert result.status == 2 and "finds none here" in result.err and not FILE.exists()

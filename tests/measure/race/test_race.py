"""What the race chooses, what it costs, and what it says."""

import functools
import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin.engines.planner import StrictModeError
from rocm_moe_plugin.engines.plans import follow_captures, step_now
from rocm_moe_plugin.gemm.linear import torch_backend, triton_backend
from rocm_moe_plugin.measure import timer
from rocm_moe_plugin.measure.race import heats, race
from testing.machines import MI300X, MI355X, write_table
from testing.racing import set_speeds

from .conftest import AITER, UNTUNED

FAST_DECODE = {"engine": lambda m: 10.0, "triton": lambda m: 5.0 if m <= 16 else 12.0}


def test_each_range_goes_to_its_winner_and_the_report_has_both_times(server, monkeypatch):
    set_speeds(monkeypatch, FAST_DECODE)
    started = server().start()
    assert started.runs() == started.runs(quantized=True) == [(16, "triton"), (64, "engine")]
    assert (started.entry.backend, started.entry.layout) == ("triton", "plain")
    text = started.planner.report.text()
    assert (
        "triton beat Stock on 16-bit input at M=1 (5 vs 10 us), 2-8 (5 vs 10 us), 9-16 (5" in text
    )
    assert "Stock keeps M=17-64 on 16-bit input" in text and "not triton" not in text
    [entry] = json.loads(json.dumps(started.planner.report.as_json()))["entries"]
    assert entry["swaps"][0] == {
        "first": 1,
        "last": 1,
        "input": "16-bit",
        "backend": "triton",
        "us": 5.0,
        "default": "engine",
        "default_us": 10.0,
        "host_us": None,
        "default_host_us": None,
    }


@pytest.mark.parametrize(
    ("ours", "winner"),
    [(9.6, "triton"), (9.8, "engine"), (11.0, "engine"), ([9.4, 9.8] * 5, "engine")],
    ids=["4% faster", "2% faster", "slower", "4% faster, within 2% of noise"],
)
def test_the_engine_stays_unless_beaten_by_3_percent_beyond_the_noise(
    server, monkeypatch, ours, winner
):
    set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: ours})
    started = server().start()
    assert started.runs() == [(64, winner)] and started.entry.backend == winner
    if winner == "engine":
        reason = dict(started.entry.passed_over)["triton"]
        assert reason == "in the race it was not 3% faster than Stock"


def test_a_winner_must_not_lose_at_the_short_end_of_its_range(server, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda m: 4.0 if m == 17 else 10.0, "triton": lambda m: 5.0})
    assert server().start().runs() == [(16, "triton"), (32, "engine"), (64, "triton")]


@pytest.mark.parametrize(
    ("gpu", "host", "captured", "eager"),
    [
        (80, 200, "triton", "triton"),
        (80, 220, "triton", "engine"),
        (80, 207, "triton", "triton"),
        (100, 100, "engine", "triton"),
        (100, 190, "engine", "engine"),
        (104, 100, "engine", "triton"),
        (104, 179, "engine", "engine"),
        (115, 10, "engine", "engine"),
    ],
    ids=[
        *("faster GPU", "slower host", "a loss too small to matter", "faster host"),
        *("host within its noise", "a little for much", "a little for little", "too much"),
    ],
)
def test_captured_calls_go_by_the_gpu_and_eager_ones_lose_on_neither_side(
    server, monkeypatch, gpu, host, captured, eager
):
    speeds = {"engine": lambda m: 100.0, "triton": lambda m: float(gpu)}
    timed = set_speeds(monkeypatch, speeds | {("engine", "host"): 200, ("triton", "host"): host})
    for _ in "raced", "remembered":
        timed.clear()
        started = server().start()
        assert (started.runs(), started.runs(eager=True)) == ([(64, captured)], [(64, eager)])
    assert not timed
    [entry] = started.planner.report.as_json()["entries"]
    assert [entry[name][0]["backend"] for name in ("batches", "eager_batches")] == [captured, eager]
    for swap in entry["swaps"] + entry["eager_swaps"]:
        times = [swap[name] for name in ("us", "default_us", "host_us", "default_host_us")]
        assert times == [gpu, 100, host, 200]
    both = f"at M=1-64 (at 64: GPU {gpu} vs 100 us, host {host} vs 200 us)"
    assert (both in started.planner.report.text()) == (eager == "triton")


def test_a_call_goes_by_whether_it_is_captured_or_warms_up_for_that(server, monkeypatch):
    set_speeds(monkeypatch, FAST_DECODE | {("engine", "host"): 20, ("triton", "host"): 30})
    key = server().start().decisions[128, 256].key

    class Group:
        @contextmanager
        def graph_capture(self, stream):
            yield stream

    follow_captures(group := Group())
    with group.graph_capture(stream=7) as context:
        assert (context, step_now(key, 1).backend) == (7, "triton")
    assert step_now(key, 1).backend == "engine"
    asked = []
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: not asked.append(1))
    assert [step_now(key, m).backend for m in (1, 64)] == ["triton", "engine"]
    assert len(asked) == 1  # at 64 tokens, both kinds of call take the same step


def test_a_batch_too_large_for_both_sides_at_once_is_timed_in_turns(server, monkeypatch):
    monkeypatch.setattr(race, "SIDE_BY_SIDE_BYTES", 2 * 16 * 4 * (128 + 256))
    set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: 9.0})
    paper, sizes = timer.cold_timer(None), set()
    paper.in_turns = lambda pair, release: sizes.add(pair[0][0].tokens) or paper(pair)
    assert server().start().runs() == [(64, "triton")] and sizes == {17, 32, 33, 64}


def test_each_form_of_input_has_its_own_winners(server, monkeypatch):
    set_speeds(monkeypatch, FAST_DECODE | {("engine", "FP8"): lambda m: 4.0})
    started = server().start()
    assert started.runs() == [(16, "triton"), (64, "engine")]
    assert started.runs(quantized=True) == [(64, "engine")]


def test_an_untuned_engine_takes_back_what_it_runs_faster(server, monkeypatch):
    set_speeds(monkeypatch, FAST_DECODE)
    assert server(kernel=UNTUNED).start().runs() == [(16, "triton"), (64, "engine")]
    by_rule = server(kernel=UNTUNED, environ={"ROCM_MOE_AUTOTUNE": "0"}).start()
    assert (by_rule.runs(), by_rule.entry.layout) == ([(64, "triton")], "bpreshuffle")


@pytest.mark.parametrize("switch", [("ROCM_MOE_AUTOTUNE", "0"), ("ROCM_MOE_LINEAR", "triton")])
def test_nothing_races_if_the_user_has_decided(server, monkeypatch, tmp_path, switch):
    timed = set_speeds(monkeypatch, FAST_DECODE)
    started = server(environ=[switch]).start()
    assert not timed and started.planner.report.race is None and not (tmp_path / "cache").exists()


def test_ours_races_aiters_shuffled_gemm_where_its_tables_chose_that(server, monkeypatch, tables):
    write_table(tables["bpreshuffle"], MI300X, [(128, 256)], ms=(16, 32, 64))
    set_speeds(monkeypatch, {"aiter": FAST_DECODE["engine"], "triton": FAST_DECODE["triton"]})
    started = server().start()
    assert started.runs() == [(16, "triton"), (32, "aiter"), (64, "aiter")]
    assert started.entry.layout == "bpreshuffle" and started.entry.swaps[0].default == "aiter"


def test_an_engine_kernel_that_is_known_to_be_wrong_does_not_race(server, monkeypatch, pretend):
    pretend(type(MI355X)(MI355X.name, "gfx950", 256, (7, 0)))
    timed = set_speeds(monkeypatch, {"engine": lambda m: 1.0, "triton": lambda m: 9.0})
    assert server().start().runs() == [(64, "triton")] and not timed


def test_a_kernel_that_fails_its_check_is_never_timed(server, monkeypatch, caplog):
    def wrong(*arguments):
        return torch_backend.blockscale_linear(*arguments) * 1.1

    monkeypatch.setattr(triton_backend, "blockscale_linear", wrong)
    timed = set_speeds(monkeypatch, FAST_DECODE)
    started = server().start()
    assert started.runs() == [(64, "engine")] and not timed
    assert "passing over triton for linear 128x256: failed the self-check" in caplog.text
    assert dict(started.entry.passed_over)["triton"].startswith("failed the self-check")
    with pytest.raises(StrictModeError):
        server(environ={"ROCM_MOE_STRICT": "1"}).start()


@pytest.mark.parametrize("kernel", [AITER, UNTUNED], ids=["aiter", "an untuned kernel"])
def test_a_busy_gpu_gives_no_verdict_and_the_next_start_races(server, monkeypatch, kernel):
    server = functools.partial(server, kernel=kernel)
    set_speeds(monkeypatch, FAST_DECODE | {"engine": lambda m: [100.0, 300.0] * 5})
    started = server().start()
    assert started.runs() == [(64, "engine")]
    assert started.entry.notes[-1] == "M=1 and up wait for the next start: the GPU is busy"
    set_speeds(monkeypatch, FAST_DECODE)
    assert server().start().runs() == [(16, "triton"), (64, "engine")]


@pytest.mark.parametrize("from_sample", [0, 3], ids=["from the start", "from half-way"])
def test_a_steady_load_gives_no_verdict_and_nothing_is_remembered(
    server, monkeypatch, tmp_path, from_sample
):
    timed = set_speeds(monkeypatch, FAST_DECODE, lambda: 2.0 if len(timed) >= from_sample else 1.0)
    started = server().start()
    assert started.runs() == [(64, "engine")] and bool(timed) == bool(from_sample)
    assert started.entry.notes[-1] == "M=1 and up wait for the next start: the GPU is busy"
    assert not list(tmp_path.rglob("*.json"))


def test_a_load_that_comes_later_leaves_earlier_results_standing(server, monkeypatch):
    looks = iter([1.0, 1.0])  # before and after the first shape
    set_speeds(monkeypatch, FAST_DECODE, lambda: next(looks, 2.0))
    first, second = server(shapes=((128, 256), (128, 128))).start().planner.report.layers.values()
    assert first.swaps and not second.swaps and "the GPU is busy" in second.notes[-1]


def test_results_are_not_kept_unlooked_at_when_time_runs_out(server, monkeypatch, tmp_path):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(heats, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def slow_to_time(tokens):
        clock.seconds += 5.0
        return 5.0

    speeds = {"engine": lambda m: 10.0, "triton": slow_to_time}
    set_speeds(monkeypatch, speeds, lambda: 2.0 if clock.seconds else 1.0)
    assert server().start().runs() == [(64, "engine")] and not list(tmp_path.rglob("*.json"))


def test_one_noisy_shape_does_not_end_the_other_races(server, monkeypatch):
    noisy = iter([[100.0, 300.0] * 5] * 2)
    set_speeds(
        monkeypatch, FAST_DECODE | {"engine": lambda m: next(noisy, FAST_DECODE["engine"](m))}
    )
    started = server(shapes=((128, 256), (128, 128))).start()
    first, second = started.planner.report.layers.values()
    assert "the GPU is busy" in first.notes[-1] and not first.swaps
    assert second.swaps and "busy" not in str(second.notes)


def test_a_gpu_that_stays_busy_is_not_tried_for_every_shape(server, monkeypatch):
    timed = set_speeds(monkeypatch, FAST_DECODE | {"engine": lambda m: [100.0, 300.0] * 5})
    started = server(shapes=[(128 * n, 128) for n in range(1, 6)]).start()
    assert timed.count(("engine", 1)) == 3 * 2
    assert all("the GPU is busy" in e.notes[-1] for e in started.planner.report.layers.values())


def test_a_kernel_far_behind_is_not_compiled_for_longer_batches(server, monkeypatch):
    timed = set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: 20.0})
    assert server(kernel=UNTUNED, max_tokens=1024).start().runs() == [(1024, "engine")]
    assert max(tokens for _, tokens in timed) == 128


@pytest.mark.parametrize("kernel", [AITER, UNTUNED], ids=["aiter", "an untuned kernel"])
@pytest.mark.parametrize(("us", "beyond"), [(7.9, "triton"), (8.1, "engine")])
def test_batches_past_the_memory_limit_go_only_to_a_winner_by_20_percent(
    server, monkeypatch, kernel, us, beyond
):
    monkeypatch.setattr(race.Race, "fits", lambda _, tokens: tokens <= 32)
    timed = set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: us})
    runs = server(kernel=kernel).start().runs()
    assert (runs[0][1], runs[-1]) == ("triton", (64, beyond))
    assert max(tokens for _, tokens in timed) == 32


@pytest.mark.parametrize(("us", "beyond"), [(9.0, "triton"), (10.0, "engine")])
def test_an_eager_win_on_the_host_goes_on_only_with_a_win_on_the_gpu(
    server, monkeypatch, us, beyond
):
    monkeypatch.setattr(race.Race, "fits", lambda _, tokens: tokens <= 32)
    speeds = {"engine": lambda m: 10.0, "triton": lambda m: us}
    set_speeds(monkeypatch, speeds | {("engine", "host"): 30, ("triton", "host"): 20})
    started = server().start()
    assert (started.runs()[-1][1], started.runs(eager=True)[-1][1]) == ("engine", beyond)
    assert started.runs(eager=True)[0][1] == "triton"


def test_the_report_names_the_batches_that_are_ours_with_no_race(server, monkeypatch):
    monkeypatch.setattr(race.Race, "fits", lambda _, tokens: tokens <= 32)
    set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: 5.0 if m > 8 else 11.0})
    started = server().start()
    assert "triton also takes M=33-64 on FP8 input, too large to race" in started.entry.notes[-1]
    [entry] = started.planner.report.as_json()["entries"]
    assert entry["batches"][:2] == [
        {"first": 1, "last": 8, "input": "16-bit", "backend": "engine"},
        {"first": 9, "last": 64, "input": "16-bit", "backend": "triton"},
    ]


def test_the_budget_goes_to_the_largest_gain_and_the_next_start_goes_on(server, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(heats, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def slow_to_time(tokens):
        clock.seconds += 1.4
        return 5.0

    set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": slow_to_time})
    shapes = (128, 128), (128, 256), (128, 256)
    first = server(shapes=shapes).start()
    assert first.planner.report.race.timing_seconds == clock.seconds <= 30
    assert len(first.planner.report.layers["layers.1"].swaps) == 10
    assert first.runs() == [(1, "triton"), (64, "engine")]
    assert first.entry.notes[-1].endswith("wait for the next start: the 30 s for timing are spent")
    assert server(shapes=shapes).start().runs() == [(64, "triton")]


def test_compiling_is_bounded_and_the_engine_keeps_what_waits(server, monkeypatch):
    monkeypatch.setattr(heats, "COMPILING_SECONDS", 0.0)
    set_speeds(monkeypatch, FAST_DECODE)
    started = server(kernel=UNTUNED).start()
    assert started.runs() == [(64, "engine")] and "for compiling" in started.entry.notes[-1]


def test_the_baselines_first_build_is_not_charged_to_the_race(server, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(heats, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    built = set()

    def build_each_size_once(y):
        clock.seconds += 125 * (len(y) not in built)
        built.add(len(y))
        return y

    set_speeds(monkeypatch, FAST_DECODE)
    started = server(engine_result=build_each_size_once).start()
    assert started.runs() == [(16, "triton"), (64, "engine")] and clock.seconds > 500


def test_a_reload_keeps_the_raced_plan(server, monkeypatch):
    timed = set_speeds(monkeypatch, FAST_DECODE)
    started = server().start()
    race = started.decisions[128, 256].race
    timed.clear()
    again = started.planner.plan(race.operator, race.problem, race.engine, started.planner._where)
    started.planner.enter(again, "layers.0", None)
    started.planner.race()
    assert not timed and again.entry == started.entry
    assert started.runs() == [(16, "triton"), (64, "engine")]

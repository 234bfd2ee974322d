"""The race on a sample layer: its size, its verdict, and ranks. The reference plays both sides."""

import functools
from dataclasses import replace

import pytest

from rocm_moe_plugin.engines.planner import Planner, alone
from rocm_moe_plugin.engines.sample_race import Sides, after_race, loading
from rocm_moe_plugin.experts import torch_backend, triton_backend
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import MXFP4
from rocm_moe_plugin.measure.race import crashes
from rocm_moe_plugin.measure.race.race import MAX_BYTES, Race
from rocm_moe_plugin.measure.race.sample import sample_race
from rocm_moe_plugin.measure.tuning_file import read_tuning
from rocm_moe_plugin.planning.selection import EngineKernel
from rocm_moe_plugin.settings import Settings
from testing.machines import MI300X
from testing.racing import set_speeds

from .conftest import CPU
from .test_ranks import race_together, rank

STOCK = EngineKernel("Stock", keep="it is not raced", races_on_sample=True)
SMALL = ExpertsProblem(
    experts=4, hidden=64, width=32, top_k=2, fp8=MI300X.fp8, format=MXFP4, max_tokens=16
)
FASTER = {"engine": lambda tokens: 100.0, "triton": lambda tokens: 50.0}


@pytest.fixture
def start(pretend, tables, tmp_path, monkeypatch):
    """`start()` is a start of one rank. It returns why the engine keeps the experts, or None."""
    pretend(MI300X)
    monkeypatch.setattr(triton_backend, "fused_experts", torch_backend.fused_experts)

    def run(switches=(), gather=alone, problem=SMALL, built=lambda: None):
        def build(sample, drawn):
            built()
            sides = (functools.partial(drawn.run, name, None) for name in ("triton", "torch"))
            return Sides(*(functools.partial(functools.partial, side) for side in sides))

        settings = Settings.read({"ROCM_MOE_CACHE": str(tmp_path / "cache"), **dict(switches)})
        with loading(planner := Planner(settings, "Toy 1.0", None), gather):
            return after_race(planner, problem, STOCK, CPU, build).keep

    return run


def slow_at(size):
    return FASTER | {"triton": lambda tokens: 104.0 if tokens == size else 50.0}


@pytest.mark.parametrize(
    ("experts", "hidden", "width", "top_k"),
    [(128, 2880, 2880, 4), (32, 2880, 2880, 4), (256, 4096, 2048, 6), (384, 7168, 384, 6)],
    ids=["gpt-oss-120b", "gpt-oss-20b", "DeepSeek-V4-Flash", "DeepSeek-V4-Pro at TP8"],
)
def test_a_sample_fits_and_loads_an_expert_as_the_layer_does(experts, hidden, width, top_k):
    layer = replace(
        SMALL, experts=experts, hidden=hidden, width=width, top_k=top_k, max_tokens=8192
    )
    sample = sample_race(layer, STOCK).problem
    weights = 2 * sample.experts * 3 * hidden * width * 17 // 32
    assert weights + sample.max_tokens * EXPERTS.checks.bytes_per_token(sample) <= MAX_BYTES
    assert sample.max_tokens / sample.experts >= 8192 / experts and sample.experts >= top_k


def test_experts_that_are_too_large_stay(start, monkeypatch):
    timed = set_speeds(monkeypatch, FASTER)
    assert "1 GiB" in start(problem=replace(SMALL, hidden=8192, width=8192)) and not timed


@pytest.mark.parametrize("size", [5, 8])
def test_a_loss_at_either_end_of_a_range_ends_the_race(size, start, monkeypatch):
    timed = set_speeds(monkeypatch, slow_at(size))
    assert f"slower than Stock at M={size} " in start() and max(timed)[1] == size


def test_an_eager_call_goes_by_its_longer_time(start, monkeypatch, tmp_path):
    set_speeds(monkeypatch, FASTER | {("triton", "host"): 102.0, ("engine", "host"): 20.0})
    assert start() is None
    set_speeds(monkeypatch, FASTER | {("triton", "host"): 104.0, ("engine", "host"): 20.0})
    assert "in eager calls at M=1 (104 vs 100 us)" in start({"ROCM_MOE_CACHE": str(tmp_path / "b")})


def test_what_is_remembered_holds_only_for_its_own_batches(start, monkeypatch):
    timed = set_speeds(monkeypatch, slow_at(16))
    assert start(problem=replace(SMALL, max_tokens=8)) is None
    timed.clear()
    assert "at M=16" in start() and {tokens for _, tokens in timed} == {9, 16}
    assert start(problem=replace(SMALL, max_tokens=8)) is None


def test_its_times_are_never_taken_for_another_races_winners(start, monkeypatch, tmp_path):
    set_speeds(monkeypatch, slow_at(16))
    start()
    [path] = (tmp_path / "cache").glob("*.json")
    sample, remembered = sample_race(SMALL, STOCK), read_tuning(path)
    assert any(sample.recall(remembered, MI300X))
    assert not any(Race(EXPERTS, SMALL, sample.plan, STOCK).recall(remembered, MI300X))
    assert not EXPERTS.measurement(SMALL, remembered, MI300X)


def test_an_unfinished_race_is_no_win(start, monkeypatch):
    set_speeds(monkeypatch, FASTER, slowdown=lambda: 2.0)
    assert start().endswith("wait for the next start: the GPU is busy")
    set_speeds(monkeypatch, FASTER)
    assert start() is None


def test_a_race_that_keeps_ending_the_process_sits_out(start, monkeypatch, tmp_path):
    set_speeds(monkeypatch, FASTER)
    left = {}

    def die():
        left.update({path: path.read_bytes() for path in (tmp_path / "cache").glob("running-*")})
        raise KeyboardInterrupt

    for _ in range(crashes.STRIKES):
        with pytest.raises(KeyboardInterrupt):
            start(built=die)
        for path, text in left.items():
            path.write_bytes(text)
    assert "an earlier start died" in start(built=die)


def test_one_rank_times_it_for_all(start, monkeypatch):
    timed = set_speeds(monkeypatch, FASTER)
    shares = [replace(SMALL, experts=held, global_experts=5) for held in (3, 2)]
    assert race_together(shares, lambda own, gather: start((), gather, own)) == [None, None]
    assert len(timed) == len(set(timed))


def test_an_error_on_one_rank_leaves_every_rank_to_the_engine(start, monkeypatch):
    def fail_on_the_second():
        if rank.index:
            raise MemoryError("no room")

    set_speeds(monkeypatch, FASTER)
    kept = race_together([(), ()], functools.partial(start, built=fail_on_the_second))
    assert all("no room" in reason for reason in kept)


def test_so_does_a_failed_self_check_on_one_rank(start, monkeypatch):
    set_speeds(monkeypatch, FASTER)
    monkeypatch.setattr(Planner, "run_check", lambda *_: "it failed" if rank.index else None)
    assert race_together([(), ()], start) == ["on another rank, it failed", "it failed"]


def test_no_rank_waits_for_one_that_does_not_race(start, monkeypatch):
    timed = set_speeds(monkeypatch, FASTER)
    kept = race_together([(), {"ROCM_MOE_AUTOTUNE": "0"}], start)
    assert "ranks differ" in kept[0] and kept[1] == STOCK.keep and not timed

"""Ranks end with the same plans, whatever each remembers and whatever fails on one."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rocm_moe_plugin.gemm.linear import torch_backend, triton_backend
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.measure import timer
from rocm_moe_plugin.planning.selection import Ownership
from testing.racing import set_speeds

from .conftest import UNTUNED
from .test_race import FAST_DECODE

rank = threading.local()


def _race(server, gather):
    server.load().planner.race(gather)
    return server.runs()


def race_together(servers, start=_race):
    """Race each server in a thread. Only one runs at a time, since they share `PLANS`."""
    slots, barrier = [None] * len(servers), threading.Barrier(len(servers), timeout=60)
    turn = threading.Lock()

    def gather(own):
        slots[rank.index] = pickle.dumps(own)
        turn.release()
        barrier.wait()
        heard = list(map(pickle.loads, slots))
        barrier.wait()
        turn.acquire()
        return heard

    def run(index, server):
        rank.index = index
        with turn:
            return start(server, gather)

    with ThreadPoolExecutor(len(servers)) as pool:
        return list(pool.map(run, range(len(servers)), servers))


def test_ranks_share_out_the_races_and_take_each_others_results(server, monkeypatch, tmp_path):
    timed = set_speeds(monkeypatch, FAST_DECODE)
    shapes = (128, 256), (128, 128)
    server(tmp_path / "alone", shapes=shapes).start()
    alone = sorted(timed)
    timed.clear()
    ranks = [server(tmp_path / name, shapes=shapes) for name in "ab"]
    assert race_together(ranks) == [[(16, "triton"), (64, "engine")]] * 2
    assert sorted(timed) == alone and all(each.planner.report.race.timing_seconds for each in ranks)
    assert ranks[0].planner.report.layers == ranks[1].planner.report.layers


def test_ranks_with_caches_that_disagree_follow_one(server, monkeypatch, tmp_path):
    for name, us in ("a", 5.0), ("b", 20.0):
        set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m, us=us: us})
        server(tmp_path / name).start()
    assert race_together([server(tmp_path / name) for name in "cba"]) == [[(64, "engine")]] * 3


def test_a_winner_that_is_wrong_on_one_rank_runs_on_none(server, monkeypatch):
    def wrong_on_rank_1(*arguments):
        return torch_backend.blockscale_linear(*arguments) * (1 + rank.index)

    monkeypatch.setattr(triton_backend, "blockscale_linear", wrong_on_rank_1)
    set_speeds(monkeypatch, FAST_DECODE)
    assert race_together([server(kernel=UNTUNED), server(kernel=UNTUNED)]) == [[(64, "engine")]] * 2


def test_a_rank_that_runs_out_of_memory_holds_up_no_other(server, monkeypatch, caplog):
    def no_memory(where):
        raise MemoryError

    set_speeds(monkeypatch, FAST_DECODE)
    monkeypatch.setattr(timer, "cold_timer", no_memory)
    assert race_together([server(kernel=UNTUNED), server(kernel=UNTUNED)]) == [[(64, "engine")]] * 2
    assert caplog.text.count("it raised MemoryError()") == 2


def test_ranks_with_other_shapes_race_their_own(server, monkeypatch):
    """As under expert parallelism that does not divide the experts."""
    set_speeds(monkeypatch, FAST_DECODE)
    ranks = [server(shapes=[(n, 256)]) for n in (128, 256, 256)]
    assert race_together(ranks) == [[(16, "triton"), (64, "engine")]] * 3


@pytest.mark.parametrize("odd_one", [0, 1])
def test_what_ranks_must_agree_on_stays_with_the_engine_if_they_differ(
    server, monkeypatch, odd_one
):
    timed, ranks = set_speeds(monkeypatch, FAST_DECODE), []
    for at in range(2):
        switch = {"ROCM_MOE_AUTOTUNE": str(int(at != odd_one))}
        ranks.append(
            server(kernel=replace(UNTUNED, weights=Ownership("engine", "plain")), environ=switch)
        )
    monkeypatch.setattr(type(LINEAR), "ranks_must_agree", True)
    assert race_together(ranks) == [[(64, "engine")]] * 2 and not timed
    assert all("the ranks differ" in dict(each.entry.passed_over)["triton"] for each in ranks)


def test_of_the_partitions_of_one_gpu_only_one_times(server, monkeypatch):
    timers = set()
    set_speeds(monkeypatch, FAST_DECODE, lambda: timers.add(rank.index) or 1.0)
    monkeypatch.setattr(timer, "card", lambda where: f"card {rank.index // 2}")
    shapes = [(128 * n, 128) for n in range(1, 5)]
    assert (
        race_together([server(shapes=shapes) for _ in range(4)])
        == [[(16, "triton"), (64, "engine")]] * 4
    )
    assert timers == {0, 2}

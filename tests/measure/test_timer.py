"""The timer's arithmetic, on a paper GPU."""

from functools import partial
from types import SimpleNamespace

import pytest

from rocm_moe_plugin.measure import compat, timer
from rocm_moe_plugin.measure.timer import ColdTimer, GraphTimer, host_us
from rocm_moe_plugin.measure.verdict import BUSY_SLOWDOWN
from testing.paper_gpu import install_paper_gpu


@pytest.fixture
def gpu(monkeypatch):
    return install_paper_gpu(monkeypatch, eager_us=lambda us: 1e6)  # compiling, say


def test_contenders_take_turns_and_each_gets_its_own_time_a_call(gpu):
    launch = gpu.launch
    samples = GraphTimer()([[partial(launch, 125)] * 4, [partial(launch, 500)] * 3])
    assert samples == [[125] * 10, [500] * 10] and gpu.replays == [125, 500] * 12

    gpu.replays.clear()
    samples = GraphTimer(partial(launch, 1))([[partial(launch, 125)] * 4] * 2, head_start=8)
    assert samples == [[125] * 10] * 2 and gpu.replays == [1] + [125] * 24


def test_a_stall_does_not_count_as_the_hosts_time(gpu, monkeypatch):
    clock = SimpleNamespace(s=0.0, perf_counter=lambda: clock.s)
    monkeypatch.setattr("rocm_moe_plugin.measure.timer.time", clock)
    stalls = [1.0]

    def call():
        clock.s += stalls.pop() if stalls else 40e-6

    assert host_us([[call, call]]) == pytest.approx([40])


def test_a_host_that_slows_down_slows_both_contenders(gpu, monkeypatch):
    clock = SimpleNamespace(s=0.0, perf_counter=lambda: clock.s)
    monkeypatch.setattr("rocm_moe_plugin.measure.timer.time", clock)

    def call(us):
        clock.s += us * (3e-6 if clock.s > 190e-6 else 1e-6)

    assert host_us([[partial(call, 40)] * 2, [partial(call, 20)] * 2]) == pytest.approx([120, 60])


LOADS = {  # how long `us` of work lasts from `now`, and whether that is a busy GPU
    "none": (lambda now, us: us + 5, False),
    "one stall": (lambda now, us: us + 5 + 30_000 * (2e6 + 12_000 < now < 2e6 + 22_000), False),
    "a slow GPU": (lambda now, us: 4 * us + 5, False),
    "every other 2 ms": (lambda now, us: us + 5 + (now % 2000 + us) // 2000 * 2000, True),
}


@pytest.mark.parametrize(("load", "busy"), LOADS.values(), ids=LOADS)
def test_only_a_lasting_load_slows_long_runs_more_than_single_calls(gpu, load, busy):
    gpu.takes = lambda us: load(gpu.us, us)
    assert (GraphTimer().slowdown(partial(gpu.launch, 25), 400) > BUSY_SLOWDOWN) == busy


@pytest.mark.parametrize("eviction_us", [20, 90, 800], ids=["H200", "MI300X", "Strix Halo"])
def test_a_look_for_other_processes_is_sized_by_time(gpu, eviction_us):
    gpu.eviction_us = eviction_us
    cold = ColdTimer(None)
    cold.slowdown()
    before = gpu.us
    assert cold.slowdown() <= 1
    assert 30_000 < (gpu.us - before) % 1e6 < 70_000  # each call outside a graph adds 1e6


@pytest.mark.parametrize("call_raises", [True, False])
def test_a_broken_capture_raises_its_first_error_and_is_cleared_up(gpu, monkeypatch, call_raises):
    def capture_end(graph):
        raise RuntimeError("a previous error during capture")

    def call():
        if call_raises and gpu.capturing is not None:
            raise RuntimeError("not permitted when stream is capturing")

    monkeypatch.setattr(timer.torch.cuda.CUDAGraph, "capture_end", capture_end)
    monkeypatch.setattr(compat, "forget_failed_capture", (forgotten := []).append)
    with pytest.raises(RuntimeError, match="not permitted" if call_raises else "previous error"):
        GraphTimer()([[call]])
    assert len(forgotten) == 1

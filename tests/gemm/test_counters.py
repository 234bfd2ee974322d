"""Which launches share split-K counters, and how many are kept. The GPU's state is a stand-in."""

import threading
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin.gemm import counters as split_k
from rocm_moe_plugin.kernels.launch import MAX_COUNTERS

RESERVE = 4 * MAX_COUNTERS


@pytest.fixture
def gpu(monkeypatch):
    """`gpu.launch(...)` gives the index in the reserve of a launch's first counter, or None."""
    state = SimpleNamespace(zeros=torch.zeros(RESERVE, dtype=torch.int32), allocated_by=[])

    def allocate(where):
        state.allocated_by.append(threading.current_thread())
        split_k._reserves[where] = split_k.Reserve(state.zeros)

    def launch(tiles=30, stream=0, captured_at=None):
        active = SimpleNamespace(get_current_stream=lambda index: stream)
        monkeypatch.setattr(split_k, "driver", SimpleNamespace(active=active))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(captured_at))
        like = SimpleNamespace(device=torch.device("cuda", 0), new_zeros=state.zeros.new_zeros)
        counters = split_k.split_k_counters(tiles, captured_at or 0, like)
        assert len(counters) >= tiles and not counters.any() and counters.data_ptr() % 16 == 0
        return counters.storage_offset() if counters._base is state.zeros else None

    monkeypatch.setattr(split_k, "_reserves", {})
    monkeypatch.setattr(split_k, "_allocate_reserve", allocate)
    state.launch = launch
    return state


def test_only_launches_that_cannot_overlap_share_counters(gpu):
    launches = [{"stream": 0}, {"stream": 512}, {"captured_at": 512}, {"captured_at": 1024}]
    launches += [{"captured_at": 512, "tiles": 100}]
    for _ in range(100):  # as many layers and graphs as there may be
        assert [gpu.launch(**launch) for launch in launches] == [0, 1024, 2048, 2080, 2112]


def test_the_reserve_is_made_once_and_outside_the_callers_memory_pool(gpu):
    taken = [gpu.launch(stream=stream) for stream in range(6)]
    assert taken == [0, 1024, 2048, 3072, None, None]
    assert gpu.launch(captured_at=512) is None and gpu.launch(stream=1) == 1024
    [thread] = gpu.allocated_by
    assert thread is not threading.current_thread()


def test_a_capture_before_any_eager_launch_clears_its_own_counters(gpu):
    assert gpu.launch(captured_at=512) is None and gpu.allocated_by == []


def test_a_launch_at_shutdown_clears_its_own_counters(gpu, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert gpu.launch() is None


@pytest.mark.gpu
def test_graphs_reuse_counters_and_nothing_waits_for_the_gpu():
    from rocm_moe_plugin import blockscale_linear, prepare_weight
    from testing.oracles import random_input, random_weight

    weight, x = prepare_weight(*random_weight(7168, 2048)), random_input(7, 2048)
    expected, pool = blockscale_linear(x, weight, backend="triton"), torch.cuda.graph_pool_handle()
    reserve, graphs = split_k._reserves[x.device], [torch.cuda.CUDAGraph() for _ in range(40)]
    free = len(reserve._free)
    for graph in graphs:
        with torch.cuda.graph(graph, pool):
            for _ in range(100):
                y = blockscale_linear(x, weight, backend="triton")
        graph.replay()
        assert torch.equal(y, expected)
    assert 0 < free - len(reserve._free) <= 8 * MAX_COUNTERS

    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            y = blockscale_linear(x, weight, backend="triton")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(y, expected)

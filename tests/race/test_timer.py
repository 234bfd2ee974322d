"""The timer's arithmetic, on a paper GPU."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from rocm_moe_plugin.race.timer import GraphTimer


def test_contenders_take_turns_and_each_gets_its_own_time_a_call(monkeypatch):
    gpu = SimpleNamespace(us=0.0, capturing=None, replays=[])

    def launch(us):
        if gpu.capturing is None:
            gpu.us += 1e6  # compiling, say
        else:
            gpu.capturing.append(us)

    class Graph(list):
        def capture_begin(self, pool, capture_error_mode):
            gpu.capturing = self

        def capture_end(self):
            gpu.capturing = None

        def pool(self):
            return 0

        def replay(self):
            gpu.us += sum(self)
            gpu.replays.append(self[0])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.us = gpu.us

        def elapsed_time(self, end):
            return (end.us - self.us) / 1000

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        Event=Event,
        Stream=lambda: SimpleNamespace(synchronize=lambda: None),
        stream=nullcontext,
        synchronize=lambda: None,
    )
    monkeypatch.setattr("rocm_moe_plugin.race.timer.torch", SimpleNamespace(cuda=cuda))
    samples = GraphTimer()([[partial(launch, 125)] * 4, [partial(launch, 500)] * 3])
    assert samples == [[125] * 10, [500] * 10] and gpu.replays == [125, 500] * 12

    gpu.replays.clear()
    samples = GraphTimer(partial(launch, 1), head_start=8)([[partial(launch, 125)] * 4] * 2)
    assert samples == [[125] * 10] * 2 and gpu.replays == [1] + [125] * 24

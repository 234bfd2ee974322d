"""A GPU that only keeps time, under the real timer."""

from contextlib import nullcontext
from types import SimpleNamespace

from rocm_moe_plugin.measure import timer


def install_paper_gpu(monkeypatch, eager_us=lambda us: us):
    """Return a GPU whose clock is `us`, and on which `launch(us)` is a kernel of that length.

    `takes(us)` is how long a graph of that much work lasts, if it starts now, and `eager_us` the
    same for a kernel outside any graph. `replays` has the first kernel of each replay.
    """
    gpu = SimpleNamespace(us=0.0, capturing=None, replays=[], takes=lambda us: us, eviction_us=0)

    def launch(us):
        if gpu.capturing is None:
            gpu.us += eager_us(us)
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
            gpu.us += gpu.takes(sum(self))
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
        graph_pool_handle=lambda: 0,
        Stream=lambda: SimpleNamespace(synchronize=lambda: None),
        stream=nullcontext,
        synchronize=lambda: None,
        empty_cache=lambda: None,
    )
    buffer = SimpleNamespace(max=lambda: launch(gpu.eviction_us))
    torch = SimpleNamespace(cuda=cuda, empty=lambda *_, **__: buffer, int32=None)
    monkeypatch.setattr(timer, "torch", torch)
    monkeypatch.setattr(timer, "cache_bytes", lambda where: 0)
    gpu.launch = launch
    return gpu

"""What the race runs inside a graph, it has run outside one first."""

import pytest

from rocm_moe_plugin.engines.plans import in_capture_phase
from rocm_moe_plugin.gemm.linear import torch_backend, triton_backend
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.measure import timer
from testing.paper_gpu import install_paper_gpu


@pytest.fixture
def calls(server, monkeypatch):
    """Race a layer whose baseline has two winners inside it, as an unfused block may.

    Return where each of the baseline's calls was made, which winner it ran, and its batch size.
    """
    gpu, calls, place = install_paper_gpu(monkeypatch), [], ["outside"]
    gpu.eviction_us, host_us = 20, timer.host_us

    def ours(*args, **kwargs):
        gpu.launch(10)
        return torch_backend.blockscale_linear(*args, **kwargs)

    def baseline(y):
        in_graph = gpu.capturing is not None
        winner = "captured" if in_graph or in_capture_phase() else "eager"
        calls.append(("graph" if in_graph else place[-1], winner, len(y)))
        gpu.launch(20)
        return y

    def timing_the_host(*args):
        place.append("host")
        us = host_us(*args)
        place.pop()
        return us

    monkeypatch.setattr(timer, "can_time", lambda where: True)
    monkeypatch.setattr(timer, "host_us", timing_the_host)
    monkeypatch.setattr(triton_backend, "blockscale_linear", ours)
    monkeypatch.setattr(type(LINEAR), "races_last", True)
    assert server(engine_result=baseline, max_tokens=16, forms=1).start().runs() == [(16, "triton")]
    return calls


def test_no_kernel_is_first_run_inside_a_graph(calls):
    """It might grow the engine's workspace there, which breaks the capture."""
    captured = [index for index, call in enumerate(calls) if call[0] == "graph"]
    assert captured and all(("outside", *calls[i][1:]) in calls[:i] for i in captured)


def test_the_host_is_timed_on_the_eager_winners_once_they_have_run(calls):
    timed = [index for index, call in enumerate(calls) if call[0] == "host"]
    assert {calls[i][1] for i in timed} == {"eager"}
    assert all(("outside", *calls[i][1:]) in calls[:i] for i in timed)

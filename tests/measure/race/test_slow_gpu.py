"""The race and its real timer on a simulated clock, with a twentieth of an MI300X's bandwidth."""

from types import SimpleNamespace

import pytest

from rocm_moe_plugin.measure import timer
from rocm_moe_plugin.measure.race import heats, race
from testing.paper_gpu import install_paper_gpu

BYTES_PER_US, FLOP_PER_US = 5.3e6 / 20, 50e6
LAYERS, EXPERTS, TOP_K, WEIGHTS = 48, 128, 8, 3 * 2048 * 768  # Qwen3-30B-A3B's experts


def four_bit_experts_us(tokens, of_bandwidth, of_arithmetic):
    busy = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** tokens)
    reading = busy * WEIGHTS / 2 / BYTES_PER_US / of_bandwidth
    return max(reading, tokens * TOP_K * WEIGHTS * 2 / FLOP_PER_US / of_arithmetic)


@pytest.fixture
def raced(server, monkeypatch):
    """`raced(speeds)` starts a server. It returns that, and the most layers that a graph held."""
    gpu, layers = install_paper_gpu(monkeypatch), {}
    gpu.eviction_us = (48 << 20) / BYTES_PER_US
    clock = SimpleNamespace(monotonic=lambda: gpu.us / 1e6, perf_counter=lambda: 0.0)
    for module in heats, timer:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(timer, "can_time", lambda where: True)
    monkeypatch.setattr(race, "SIDE_BY_SIDE_BYTES", 2 * 2048 * 4 * (128 + 128))

    def start(speeds):
        def paper_call(plans, key, plan, tokens, form, run):
            def call():
                gpu.launch(speeds[plan.backend](tokens))
                layers[tokens] = max(layers.get(tokens, 0), len(gpu.capturing or ()))

            return call

        monkeypatch.setattr(heats, "Call", paper_call)
        return server(shapes=[(128, 128)] * LAYERS, max_tokens=8192, forms=1).start(), layers

    return start


@pytest.mark.parametrize("of_bandwidth", [0.02, 0.07, 0.5])
def test_every_batch_size_is_raced_in_time_however_slow_the_engine(raced, of_bandwidth):
    started, _ = raced(
        {
            "triton": lambda tokens: four_bit_experts_us(tokens, 0.7, 0.4),
            "engine": lambda tokens: four_bit_experts_us(tokens, of_bandwidth, 0.1),
        }
    )
    assert started.runs() == [(8192, "triton")] and "next start" not in str(started.entry.notes)
    assert 1 < started.planner.report.race.timing_seconds < heats.TIMING_SECONDS


def test_short_calls_are_still_timed_on_every_layer(raced):
    _, layers = raced({"triton": lambda tokens: 50 * tokens, "engine": lambda tokens: 10 * tokens})
    assert (layers[1], layers[8], layers[64]) == (LAYERS, 20, 2)

"""How often `rocm-moe bench` sees a difference, in simulated runs. `-rP` prints the shares."""

import itertools
import math
import random

import pytest

from rocm_moe_plugin.cli.bench.client import Round
from rocm_moe_plugin.cli.bench.comparison import Side, speed_cells
from rocm_moe_plugin.cli.bench.noise import critical_t, log_ratio, margins

SHAPES = {  # each has a standard deviation of about 1
    "normal": lambda rng: rng.gauss(0, 1),
    "uniform": lambda rng: rng.uniform(-1.73, 1.73),
    "skewed": lambda rng: rng.expovariate(1),
    "hiccups": lambda rng: rng.gauss(0, 0.4) + 3 * (rng.random() < 0.1),
    "two speeds": lambda rng: rng.gauss(0, 0.1) + rng.choice((-1, 1)),
}


def side(rng, rounds, noise, shape="normal", *, gain=1.0, starts=1, sizes=(1, 16, 64), **links):
    """Simulate one server. `gain` is its speed-up in decoding.

    A round's measures have a correlation of `shared`, and successive rounds one of `lasting`.
    Starts differ by `luck` times the noise.
    """
    draw, measured = SHAPES[shape], {size: [] for size in sizes}
    shared, lasting, luck = (links.get(name, 0) for name in ("shared", "lasting", "luck"))

    def errors():
        common = math.sqrt(shared) * draw(rng)
        return [common + math.sqrt(1 - shared) * draw(rng) for _ in range(3 * len(sizes))]

    for _ in range(starts):
        offset, state = luck * rng.gauss(0, 1), errors()
        for _ in range(rounds):
            slow = iter([math.exp(noise * (offset + error)) for error in state])
            for size in sizes:
                tpot, ttft, seconds = next(slow) / gain, next(slow), next(slow) / gain
                measured[size].append(Round(10 * tpot, 50 * ttft, 100 * size / seconds))
            fresh = math.sqrt(1 - lasting**2)
            state = [lasting * a + fresh * b for a, b in zip(state, errors(), strict=True)]
    return Side(measured, starts=starts)


def share(wanted, runs, *arguments, gain=1.0, **options):
    """The share of runs in which the changes that are seen, taken together, are `wanted`."""
    rng, count = random.Random(0), 0
    for _ in range(runs):
        off, on = (side(rng, *arguments, gain=g, **options) for g in (1.0, gain))
        count += wanted({cell.change for cell in speed_cells(off, on)} - {"same"})
    print(f"{count / runs:.1%} of {runs} runs")
    return count / runs


def false_alarms(rounds, *arguments, **options):
    return share(bool, max(60, 2400 // rounds), rounds, *arguments, **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rounds", "noise"), [(3, 0.02), (3, 0.2), (4, 0.05), (5, 0.1), (30, 0.3)])
def test_identical_servers_are_seldom_called_different(rounds, noise, shape):
    assert false_alarms(rounds, noise, shape) <= 0.05


@pytest.mark.parametrize("rounds", [3, 5, 30])
@pytest.mark.parametrize(
    "options",
    [
        {"shared": 0.8},
        {"lasting": 0.5},
        {"luck": 0.5},
        {"luck": 2, "starts": 2},
        {"luck": 5, "starts": 2},
        {"sizes": (16,), "shape": "two speeds"},
        {"sizes": (1, 2, 4, 8, 16, 32)},
    ],
    ids=str,
)
def test_nor_when_measures_or_rounds_move_together_or_are_more_or_fewer(rounds, options):
    assert false_alarms(rounds, 0.1, **options) <= 0.05


@pytest.mark.parametrize(
    ("rounds", "starts", "noise", "gain"),
    [(3, 1, 0.005, 1.04), (3, 1, 0.03, 1.25), (5, 1, 0.03, 1.12), (20, 1, 0.03, 1.08),
     (5, 2, 0.03, 1.1)],
)  # fmt: skip
@pytest.mark.parametrize("change", ["faster", "slower"])
def test_a_real_change_is_found(rounds, starts, noise, gain, change):
    gain = gain if change == "faster" else 1 / gain
    assert share({change}.__eq__, 100, rounds, noise, gain=gain, starts=starts) >= 0.9


def test_one_stalled_first_token_hides_no_change_in_decoding():
    steady = ([10.0, 10.01, 10.02], [10.0, 10.02, 10.01])
    pairs = dict.fromkeys(itertools.product(("tpot", "ttft", "throughput"), (1, 16, 64)), steady)
    pairs["tpot", 1] = [4.76, 4.77, 4.78], [2.78, 2.78, 2.83]
    pairs["ttft", 1] = [1354, 112, 99], [73, 57, 67]
    pairs["throughput", 1] = [39, 154, 159], [255, 258, 272]
    assert -log_ratio(*pairs["tpot", 1]) > margins(pairs, 1)["tpot", 1]


def test_one_noisy_concurrency_hides_no_change_at_another():
    rng = random.Random(0)
    off, on = side(rng, 5, 0.005), side(rng, 5, 0.005, gain=1.05)
    on.rounds[64] = side(rng, 5, 0.5).rounds[64]
    assert [cell.change for cell in speed_cells(off, on)[:3]] == ["faster", "faster", "same"]


@pytest.mark.parametrize(
    ("chance", "freedom", "tabulated"),
    [(0.05, 2, 4.303), (0.01, 4, 4.604), (0.001, 8, 5.041), (0.05, 1000, 1.962)],
)
def test_students_t(chance, freedom, tabulated):
    assert critical_t(chance, freedom) == pytest.approx(tabulated, abs=1e-3)

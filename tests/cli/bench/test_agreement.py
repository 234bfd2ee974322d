"""What `rocm-moe bench` takes for rounding, and what for a fault, in simulated answers."""

import math

import pytest
import torch

from rocm_moe_plugin.cli.bench.agreement import Agreement
from rocm_moe_plugin.cli.bench.client import Answer

STEP = {token: -1.0 - token for token in range(20)}


def moved(*gaps, concurrency=1):
    """An answer with the right tokens, whose steps are off by these gaps."""
    steps = [{token: p - gap for token, p in STEP.items()} for gap in gaps]
    return Answer([0] * len(gaps), steps, concurrency)


def among_right_ones(answer, count=200):
    right = moved(*[0] * len(answer.steps))
    return Agreement.of([right] * count, [right] * (count - 1) + [answer])


def greedy(logits):
    """The answers that logits [answer, step, token] give."""
    top = logits.log_softmax(-1).topk(20)
    return [
        Answer([step[0] for step in tokens], [*map(dict, map(zip, tokens, values))])
        for tokens, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def test_answers_are_compared_up_to_the_first_token_that_differs():
    near = moved(0.1).steps[0]
    agreement = Agreement.of([moved(0, 0, 0)], [Answer([0, 1, 7], [near, near, {7: 0.0}])])
    assert (agreement.steps, agreement.same_token) == (2, 0.5)
    assert agreement.gap == pytest.approx(0.1) and agreement.agrees


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(moved(0, 0, 4, 0), id="one step"),
        pytest.param(moved(*[1] * 16), id="a misread weight"),
        pytest.param(moved(*[0] * 100, 2, 2, 2), id="late"),
        pytest.param(Answer([0, 99], [STEP, {99 + t: p for t, p in STEP.items()}]), id="garbage"),
        pytest.param(Answer([1, 0], [STEP, STEP | {3: math.nan}]), id="NaN after a fork"),
    ],
)
def test_one_wrong_answer_disagrees_however_many_are_right(wrong):
    assert not among_right_ones(wrong).agrees


def test_a_routing_tie_that_tips_one_step_agrees():
    flat = {token: -3.0 - token / 8 for token in range(20)}
    tipped = {token if token < 3 else 100 + token: p for token, p in flat.items()}
    assert Agreement.of(
        [Answer([0], [flat])] * 9, [Answer([0], [s]) for s in [flat] * 8 + [tipped]]
    ).agrees
    assert among_right_ones(moved(0.2, 2, 0.5, 0.2)).agrees
    assert among_right_ones(moved(*[0.46] * 128)).agrees


def test_a_small_fault_at_one_concurrency_is_not_averaged_away():
    off = [moved(0, 0, concurrency=n) for n in [1] * 8 + [64] * 64]
    on = [moved(0.6, 0.6)] * 8 + off[8:]
    [fault] = Agreement.of(off, on).faults
    assert fault.startswith("at concurrency 1, ") and "differ by 0.60 on average" in fault


def test_near_ties_may_fork_every_answer_at_once():
    off, on = STEP | {1: -1.01}, STEP | {0: -1.01, 1: -1.0}
    agreement = Agreement.of([Answer([0], [off])] * 8, [Answer([1], [on])] * 8)
    assert agreement.agrees and agreement.same_token == 0


def test_a_probability_of_zero_is_a_number_however_it_is_written():
    off, on = (Answer([0], [{0: 0.0, 1: zero}]) for zero in (-math.inf, -9999.0))
    assert Agreement.of([off], [on]).gap == 0


@pytest.mark.parametrize(
    ("deviation", "rounding"),
    [(0.001, 0.0001), (0.85, 0.12), (3, 0.2)],
    ids=["tiny dummy weights", "dummy weights", "trained"],
)
def test_rounding_agrees_and_a_fault_does_not_at_any_scale_of_logits(deviation, rounding):
    rng = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape or (64, 16, 4096), generator=rng)

    logits = deviation * normal()
    rounded = logits + rounding * (0.4 * normal(64, 16, 1)).exp() * normal()
    off, on = greedy(logits), greedy(rounded)
    agreement = Agreement.of(off, on)
    assert agreement.agrees and agreement.same_token < 0.95
    assert not Agreement.of(off, greedy(deviation * normal(1, 16, 4096)) + on[1:]).agrees
    assert not Agreement.of(off, greedy(0.7 * logits + 0.7 * deviation * normal())).agrees

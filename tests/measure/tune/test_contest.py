"""The search and its rules for a winner, on made-up times."""

import itertools
import time

import pytest

from rocm_moe_plugin.measure.tune.contest import Candidate, CannotRunError, Contest, NoBaselineError

OURS, SHUFFLED = Candidate("triton", "plain"), Candidate("triton", "bpreshuffle")
AITER, ENGINE = Candidate("aiter", "bpreshuffle"), Candidate("engine", "engine")
LONG = 1e6  # seconds


class Paper:
    """A bench whose launches are the numbers 1 to 5, with the rule's own at 3."""

    spans = (range(1, 9), range(9, 17))

    def __init__(self, us, entrants=(OURS,), order=None, wrong=lambda candidate, m: False):
        self.us, self._entrants, self.wrong = us, list(entrants), wrong
        self.order = order or entrants
        self.ran, self.host = [], {}

    def entrants(self):
        return self._entrants

    def default(self, span, failed):
        return next((c for c in self.order if c.backend not in failed), ENGINE)

    def variants(self, entrant, span):
        return []

    def neighbours(self, candidate, span):
        at = candidate.launch or 3
        return [
            Candidate("triton", candidate.group, n) for n in (at - 1, at + 1) if n in (1, 2, 4, 5)
        ]

    def compile(self, work, deadline):
        return {candidate for candidate, _ in work} if deadline < time.monotonic() else set()

    def fault(self, candidate, tokens):
        self.ran.append(candidate)
        return "off by 0.08" if self.wrong(candidate, tokens) else None

    def forms(self, candidate):
        return 2

    def host_us(self, candidates, tokens):
        return [self.host.get(candidate.backend, 0.0) for candidate in candidates]

    def time(self, candidates, tokens, form):
        self.ran += candidates
        samples = [self.us(candidate, tokens, form) for candidate in candidates]
        return [us if isinstance(us, list) else [us] * 5 for us in samples]


def winners(bench, seconds=LONG, barred=None):
    result = Contest(bench, seconds, barred).run()
    return [
        (won.candidate.backend, won.candidate.group, won.candidate.launch) for won in result.winners
    ]


def launches(bench, **options):
    return [launch for *_, launch in winners(bench, **options)]


def by_launch(times):
    return lambda candidate, m, form: times.get(candidate.launch, 10.0)


def test_each_span_climbs_to_its_own_best_launch():
    def us(candidate, m, form):
        return 10 + abs((candidate.launch or 3) - (1 if m <= 8 else 4))

    result = Contest(Paper(us), LONG).run()
    assert [(w.candidate.launch, w.us, w.default_us) for w in result.winners] == [
        (1, 10, 12),
        (4, 10, 11),
    ]
    assert result.complete


@pytest.mark.parametrize(
    ("samples", "kept"),
    [(9.8, None), (9.6, 2), ([8.0, 8.5, 9.5, 10.5, 11.0], None)],
    ids=["within the margin", "beyond it", "within the samples' spread"],
)
def test_a_gain_within_the_noise_changes_nothing(samples, kept):
    assert launches(Paper(by_launch({2: samples}))) == [kept, kept]


def test_a_lucky_first_time_does_not_win():
    times = iter([5.0])
    bench = Paper(lambda c, m, form: next(times, 10.0) if c.launch == 2 else 10.0)
    assert launches(bench) == [None, None]


@pytest.mark.parametrize("where", [(9, 0), (16, 1), (9, 1)], ids=["low end", "FP8 input", "both"])
def test_a_launch_that_is_slower_anywhere_in_its_span_gives_way(where):
    def us(candidate, m, form):
        return (
            10.5
            if (candidate.launch, (m, form)) == (2, where)
            else {2: 5, 4: 8}.get(candidate.launch, 10)
        )

    assert launches(Paper(us)) == [2, 4]


def test_the_fastest_does_not_win_if_it_is_wrong_or_cannot_run():
    def us(candidate, m, form):
        if candidate.launch == 1:
            raise CannotRunError("out of shared memory")
        return {2: 5, 4: 8}.get(candidate.launch, 10)

    result = Contest(Paper(us, wrong=lambda c, m: c.launch == 2 and m == 1), LONG).run()
    assert [won.candidate.launch for won in result.winners] == [4, 4]
    assert result.wrong == {Candidate("triton", "plain", 2): "off by 0.08"}


def test_a_shuffled_weight_mixes_its_backends_to_beat_the_engine_everywhere():
    def us(candidate, m, form):
        if candidate.group != "bpreshuffle":
            return 10
        return 7 if (candidate.backend == "aiter") == (m > 8) else 12

    bench = Paper(us, (ENGINE, OURS, SHUFFLED, AITER))
    assert winners(bench) == [("triton", "bpreshuffle", None), ("aiter", "bpreshuffle", None)]


def test_no_gain_elsewhere_pays_for_one_slower_size():
    bench = Paper(lambda c, m, form: 10 if c == ENGINE else 10.4 if m == 9 else 2, (ENGINE, AITER))
    assert winners(bench) == [("engine", "engine", None)] * 2


def test_the_engine_may_win_but_must_beat_our_tuned_launches_to():
    def race(engine_us):
        times = {None: 10, 2: 7}
        return winners(
            Paper(
                lambda c, *_: engine_us if c == ENGINE else times.get(c.launch, 11), (OURS, ENGINE)
            )
        )

    assert race(6) == [("engine", "engine", None)] * 2
    assert race(8) == [("triton", "plain", 2)] * 2


def test_a_default_that_is_wrong_at_one_size_is_replaced_as_serving_would_replace_it():
    bench = Paper(
        lambda c, *_: 1 if c == AITER else 10,
        (AITER, SHUFFLED),
        wrong=lambda c, m: c == AITER and m == 16,
    )
    result = Contest(bench, LONG).run()
    assert result.defaults == [won.candidate for won in result.winners] == [SHUFFLED] * 2


@pytest.mark.parametrize("winner", [Candidate("triton", "plain", 2), ENGINE], ids=str)
def test_a_winner_that_loses_its_last_timing_is_not_recorded(winner):
    def timings(slow_at):
        count = itertools.count(1)

        def us(candidate, m, form):
            if (candidate, m) != (winner, 16):
                return 5 if candidate == winner else 10 if candidate == OURS else 20
            return 10.05 if next(count) == slow_at else 5

        return Contest(Paper(us, (OURS, ENGINE)), LONG).run().winners, next(count) - 1

    fair, last = timings(None)
    won, _ = timings(last)
    assert [w.candidate for w in fair] == [winner] * 2
    assert won[1].candidate == OURS and all(w.us <= w.default_us for w in won)


def test_a_rival_that_trails_on_small_batches_is_not_run_on_large_ones():
    def us(candidate, m, form):
        assert candidate != ENGINE or m <= 8
        return 11 if candidate == ENGINE else 10

    assert winners(Paper(us, (OURS, ENGINE))) == [("triton", "plain", None)] * 2


def test_nothing_wins_against_an_engine_that_could_not_be_timed():
    with pytest.raises(NoBaselineError, match="engine"):
        Contest(Paper(by_launch({}), (OURS,), order=(ENGINE,)), LONG).run()


def test_a_barred_candidate_never_runs():
    barred = {AITER: "it aborted", Candidate("triton", "plain", 2): "it hung"}
    bench = Paper(by_launch({2: 1}), (OURS, AITER))
    assert launches(bench, barred=barred) == [None, None] and not barred.keys() & set(bench.ran)


def test_out_of_time_the_backends_are_still_compared_and_the_search_is_marked_unfinished():
    bench = Paper(lambda c, *_: 5 if c == ENGINE or c.launch else 10, (OURS, ENGINE))
    result = Contest(bench, -1).run()
    assert [won.candidate for won in result.winners] == [ENGINE] * 2
    bench = Paper(by_launch({2: 5}))
    assert not Contest(bench, -1).run().complete and set(bench.ran) == {OURS}


def test_a_winner_that_costs_the_host_more_takes_only_captured_calls():
    default = Candidate("engine", "plain")
    bench = Paper(lambda c, m, form: 10.0 if c == default else 5.0, entrants=(default, OURS))
    for host, eager in (20.0, OURS), (40.0, default):
        bench.host = {"engine": 20.0, "triton": host}
        result = Contest(bench, 0).run()
        assert {won.candidate for won in result.winners} == {OURS}
        assert {won.candidate for won in result.eager_winners} == {eager}

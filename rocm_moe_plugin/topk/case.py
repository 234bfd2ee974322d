"""Logits on which a router is checked and timed. The forms of input are their types."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from ..planning.selection import Step
from ..planning.self_check import SelfCheck, cycled
from ..planning.timed_case import CANDIDATE_ROWS, Calls, Margin, Run, TunedCase, clearest, normal
from . import torch_backend
from .dispatch import run_router
from .problem import RouterProblem, Routing

TOLERANCE = 1e-3
DISTINCT_ROWS = 127
MARGIN = 1e-5  # a pick that is won by less than this may fairly go either way

CALLS = 32
ROUNDING = 0.01  # an engine may compute in its bias's type, and bf16 gives 0.004
_DTYPES = ("float32", "bfloat16")  # aiter has to cast the second


class RouterCheck(SelfCheck):
    """Random logits, and a bias if the routing has one."""

    def __init__(self, problem: RouterProblem, where: torch.device) -> None:
        super().__init__(where)
        self._routing = routing = problem.routing
        self._logits_dtypes = [getattr(torch, name) for name in problem.logits_dtypes]
        # Real biases lie close together and far from zero, where any rounding of them shows.
        bias = 4 + self._normal(routing.experts) / 8
        dtype = getattr(torch, problem.bias_dtype or "float32")
        self.bias = bias.to(dtype) if routing.has_bias else None

    def fault(self, backend: str, tokens: int, launch: None = None) -> str | None:
        """Describe what the backend gets wrong, with or without padding rows, or return None."""
        run = functools.partial(run_router, backend, bias=self.bias, routing=self._routing)
        faults = (
            self.judge(run, tokens, dtype, padded=padded, repeatable=self._can_vary(backend))
            for dtype in self._logits_dtypes
            for padded in (False, True)
        )
        return next(filter(None, faults), None)

    def judge(
        self,
        run: Callable[..., tuple[torch.Tensor, torch.Tensor]],
        tokens: int,
        logits_dtype: torch.dtype,
        *,
        padded: bool = False,
        repeatable: bool = False,
    ) -> str | None:
        """Describe what `run(logits)` gets wrong, or return None.

        With `padded`, it is also given a `padding` mask, whose rows must get id -1 and weight 0.
        """
        logits = self._normal(2 * DISTINCT_ROWS, self._routing.experts).to(logits_dtype)
        logits = logits[has_clear_winners(logits, self.bias, self._routing)][:DISTINCT_ROWS]
        padding = torch.arange(len(logits), device=self._where) % 5 == 4 if padded else None
        right_weights, right_ids = _sorted_by_id(
            *run_router("torch", logits, self.bias, self._routing, padding)
        )
        if padding is not None:
            run = functools.partial(run, padding=cycled(padding, tokens))
        misrouted = torch.zeros(tokens, dtype=torch.bool, device=self._where)

        def routed_weights() -> torch.Tensor:
            weights, ids = _sorted_by_id(*run(cycled(logits, tokens)))
            misrouted.logical_or_((ids != cycled(right_ids, tokens)).any(1))
            return weights

        size = f"{tokens} tokens"
        fault = self._compare(
            routed_weights,
            right_weights,
            tokens,
            size=size,
            tolerance=TOLERANCE,
            repeatable=repeatable,
        )
        if count := int(misrouted.sum()):
            return f"the wrong experts are picked at {size} (rows affected: {count})"
        return fault


def _sorted_by_id(weights: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort each token's picks by expert id, since backends return them in different orders."""
    ids, order = ids.sort(1)
    return weights.gather(1, order), ids


def has_clear_winners(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
) -> torch.Tensor:
    """Return a mask of the rows whose groups and experts are all won by more than MARGIN."""
    return pick_margins(logits, bias, routing) > MARGIN


def pick_margins(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> torch.Tensor:
    """Return by how much each row's last group or last expert wins, whichever is less."""
    _, choice = torch_backend.scores(logits, bias, routing)
    candidates = choice.masked_fill(~torch_backend.kept_experts(choice, routing), -torch.inf)
    groups = torch_backend.group_scores(choice, routing)
    return _margin(candidates, routing.top_k).minimum(_margin(groups, routing.topk_groups))


def _margin(values: torch.Tensor, keep: int) -> torch.Tensor:
    best = torch.nn.functional.pad(values, (0, 1), value=-torch.inf).topk(keep + 1).values
    return best[:, -2] - best[:, -1]


class TimedRouter(TunedCase):
    forms = len(_DTYPES)

    def __init__(self, problem: RouterProblem, layouts: Sequence[str], where: torch.device) -> None:
        super().__init__(problem, layouts, where)
        self._routing, self._check = problem.routing, RouterCheck(problem, where)
        shape = problem.max_tokens, problem.routing.experts
        self._logits = [normal(self._rng, *shape, dtype=dtype) for dtype in _DTYPES]
        self.engine_operands = (self._check.bias,)

    def runs(self, step: Step, layout: str) -> list[Run]:
        return [lambda logits: run_router(step.backend, logits, self._check.bias, self._routing)]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        faults = (
            self._check.judge(run, tokens, getattr(torch, dtype)) for dtype in _DTYPES[:forms]
        )
        return next(filter(None, faults), None)

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        return [functools.partial(runs[0], self._logits[form][:tokens])] * CALLS

    @staticmethod
    def inputs(
        problem: RouterProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor]]:
        logits = normal(rng, tokens, problem.routing.experts, dtype=problem.logits_dtypes[0])
        return itertools.repeat((logits,))

    @classmethod
    def probe(
        cls, problem: RouterProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor]:
        logits = normal(rng, CANDIDATE_ROWS, problem.routing.experts, dtype="float32")
        return (clearest(logits, margin),)

    @staticmethod
    def as_rows(problem: RouterProblem, output: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return each token's weight for each expert, whatever the order of its picks."""
        weights, ids = (part[-CANDIDATE_ROWS:] for part in output[:2])
        known = problem.routing.experts + problem.routing.shared_experts
        column = ids.long().clamp(-1, known) + 1  # the first and the last take any other id
        return weights.new_zeros(len(ids), known + 2).scatter_add_(1, column, weights)

    @staticmethod
    def rounding(problem: RouterProblem) -> float:
        return ROUNDING

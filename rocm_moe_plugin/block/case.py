"""Operands on which an MoE block is checked and timed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ..experts.case import (
    DISTINCT_TOKENS,
    PICKS_PER_REPLAY,
    TOLERANCE,
    TimedExperts,
    bias_dtype,
    exact_rows,
    sample_weights,
)
from ..formats.spec import BLOCK, PLAIN, blocks
from ..planning.self_check import SelfCheck, cycled, worst_row_error
from ..planning.timed_case import CANDIDATE_ROWS, FP8_ROUNDING, Margin, TimedCase, clearest, normal
from ..runtime import device
from ..topk.case import has_clear_winners, pick_margins
from ..topk.problem import Routing
from .dispatch import MoeWeights, Norm, run_moe
from .launch import MoeLaunch, norm_tokens
from .problem import MoeProblem
from .torch_backend import gate_logits, normalized

NORM_TOLERANCE = 0.01  # a few roundings to bf16


class MoeCheck(SelfCheck):
    """Random weights and tokens of one shape, and the reference's output.

    The weights have a layer's size, but only a few experts are filled, and the gate favours them.
    With `compact`, the experts overlap in memory.
    """

    def __init__(
        self,
        problem: MoeProblem,
        where: torch.device,
        layout: str = PLAIN,
        *,
        compact: bool = False,
    ) -> None:
        super().__init__(where)
        p, routing = problem.experts, problem.routing
        self._problem, dtype = problem, getattr(torch, p.dtype)
        routed = p.experts - routing.shared_experts
        count = min(routed, 2 * p.top_k)
        filled = [(routed - 1) * i // max(count - 1, 1) for i in range(count)]
        first = routing.experts - routed  # this rank has the last ones

        # As in the experts' check, x has few bits, so that it is quantised exactly.
        x = self._signs(4 * DISTINCT_TOKENS, p.hidden) * 1.75
        halved = self._uniform(len(x), blocks(p.hidden)) < 0.5
        x = torch.where(halved.repeat_interleave(BLOCK, 1)[:, : p.hidden], x / 2, x)
        columns = p.hidden - p.hidden_padding
        gate = self._normal(routing.experts, columns) * p.hidden**-0.5
        x[:, 0] = 1.75
        gate[:, 0] = -4
        gate[[0, *(first + expert for expert in filled)], 0] = 0
        gate = gate.to(getattr(torch, problem.gate_dtype))
        bias = (4 + self._normal(len(gate)) / 32).to(
            getattr(torch, problem.bias_dtype or "float32")
        )

        every = torch.arange(first + p.experts, dtype=torch.int32, device=where)
        filled += range(routed, p.experts)
        w13, w2 = sample_weights(p, layout, None if compact else filled, self._rng)
        shared = [
            sample_weights(replace(p, experts=1), own, [0], self._rng)[index].expert(0)
            for index, own in enumerate(problem.shared_layouts or ())
        ]
        biases = [self._signs(*w.shape[:2]) / 2 for w in (w13, w2) if p.has_bias]
        self.weights = MoeWeights(
            gate,
            bias if routing.has_bias else None,
            w13,
            w2,
            (shared[0], shared[1]) if shared else None,
            (every - first).clamp_min(-1) if p.global_experts else None,
            p.activation,
            *(each.to(bias_dtype(p, layout)) for each in biases),
        )
        if problem.has_gate_bias:
            self.weights = self.weights._replace(gate_bias=self._normal(len(gate)).to(gate.dtype))
        if problem.has_shared_gate:
            shared_gate = self._normal(1, columns) * p.hidden**-0.5
            self.weights = self.weights._replace(shared_gate=shared_gate.to(dtype))
        if problem.has_expert_scale:
            expert_scale = self._uniform(len(gate)) + 0.5
            self.weights = self.weights._replace(expert_scale=expert_scale.to(dtype))
        logits = gate_logits(x, gate, self.weights.gate_bias)
        clear = has_clear_winners(logits, self.weights.bias, routing)
        self._x = x[clear][:DISTINCT_TOKENS].to(dtype)
        self._expected = self.run("torch", None, self._x)

    def _signs(self, *shape: int) -> torch.Tensor:
        return (self._uniform(*shape) < 0.5) * 2.0 - 1

    def run(self, backend: str, launch: MoeLaunch | None, x: torch.Tensor) -> torch.Tensor:
        """Run a backend on these weights."""
        problem, w = self._problem, self.weights
        logits = gate_logits(x, w.gate) if problem.takes_logits else None
        routed = experts_input(problem, x)
        return run_moe(backend, routed, w, problem.routing, None, launch, x, logits=logits)

    def fault(self, backend: str, tokens: int, launch: MoeLaunch | None = None) -> str | None:
        """Describe what the backend gets wrong at this batch size, or return None."""
        run = functools.partial(self.run, backend, launch)
        fault = self.judge(run, tokens, repeatable=self._can_vary(backend))
        if fault or backend != "triton" or self._problem.norm_offset is None:
            return fault
        return self._norm_fault(tokens, launch, self._problem.norm_offset)

    def _norm_fault(self, tokens: int, launch: MoeLaunch | None, offset: float) -> str | None:
        """Check the norm against the reference, and the block behind it against the block alone."""
        from .norm import norm_gate

        problem, x = self._problem, cycled(self._x, min(tokens, DISTINCT_TOKENS))  # a program each
        residual = self._normal(*x.shape).to(x.dtype) / 8
        norm = Norm((self._uniform(x.shape[1]) / 8 + 1 - offset).to(x.dtype), 0.1, offset)
        joins = tokens <= norm_tokens(problem, device.describe(x.device))
        for block in (None, self.weights)[: 1 + joins]:
            gated, total = norm_gate(x, residual, norm, block)
            error = worst_row_error(
                torch.stack([gated.normed, total]), normalized(x, residual, norm)
            )
            if error > NORM_TOLERANCE:
                return f"the norm is off by {error:.3g} at {tokens} tokens"
        if joins:
            run = functools.partial(run_moe, "triton", gated.normed, self.weights, problem.routing)
            if (
                error := worst_row_error(run(launch=launch, gated=gated), run(launch=launch))
            ) > TOLERANCE:
                return f"behind its norm, the worst row is off by {error:.3g} at {tokens} tokens"
        return None

    def judge(
        self,
        run: Callable[[torch.Tensor], torch.Tensor],
        tokens: int,
        tolerance: float = TOLERANCE,
        *,
        repeatable: bool = False,
    ) -> str | None:
        """Describe what `run(x)` gets wrong, or return None."""
        return self._compare(
            lambda: run(cycled(self._x, tokens)),
            self._expected,
            tokens,
            size=f"{tokens} tokens",
            tolerance=tolerance,
            repeatable=repeatable,
        )


def experts_input(problem: MoeProblem, x: torch.Tensor) -> torch.Tensor:
    """Return the experts' input for a gate's, which differs if the block takes two."""
    return x.flip(1) if problem.has_gate_input else x


def block_margins(x: torch.Tensor, weights: MoeWeights, routing: Routing) -> torch.Tensor:
    """Return by how much each token of x wins its picks."""
    return pick_margins(gate_logits(x, weights.gate, weights.gate_bias), weights.bias, routing)


class TimedMoe(TimedCase):
    near_ties = 0.25  # an engine may round its logits, its scores and its bias to bf16

    @staticmethod
    def inputs(
        problem: MoeProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor]]:
        """Yield one x after another. They repeat once every expert has had several picks."""
        p, count = problem.experts, max(PICKS_PER_REPLAY // (tokens * problem.routing.top_k), 2)
        return itertools.cycle(
            (normal(rng, tokens, p.hidden, dtype=p.dtype),) for _ in range(count)
        )

    @classmethod
    def probe(
        cls, problem: MoeProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor]:
        return (clearest(exact_rows(problem.experts, CANDIDATE_ROWS, rng), margin),)

    @staticmethod
    def rounding(problem: MoeProblem) -> float:
        return max(FP8_ROUNDING, TimedExperts.rounding(problem.experts))

    @staticmethod
    def own_rounding(problem: MoeProblem) -> float | None:
        return TimedExperts.own_rounding(problem.experts)

    @staticmethod
    def compile(
        problem: MoeProblem, layout: str, launch: MoeLaunch, tokens: int, where: torch.device
    ) -> None:
        MoeCheck(problem, where, layout).fault("triton", tokens, launch)

"""Operands on which the experts are checked and timed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ..formats.draw import Draw
from ..formats.spec import BLOCK, PLAIN, blocks, gemm_layouts
from ..formats.weight import Weight, holder
from ..gemm.linear.torch_backend import quantize
from ..planning.selection import Step
from ..planning.self_check import SelfCheck, cycled
from ..planning.timed_case import (
    FP4_ROUNDING,
    FP8_ROUNDING,
    PROBE_ROWS,
    SIXTEEN_BIT_ROUNDING,
    Calls,
    Margin,
    Run,
    TunedCase,
    exact_in_fp8,
    normal,
)
from .dispatch import run_experts
from .launch import ExpertsLaunch
from .problem import ExpertsProblem

TOLERANCE = 0.01  # rounding to bf16 gives 0.003
# For aiter's and the engines' kernels, which may round the FP8 between the two GEMMs afresh.
# That gives 0.04, and one pick in eight lost gives 0.35.
OWN_ROUNDING = 0.1
DISTINCT_TOKENS = 13

PICKS_PER_REPLAY = 4096  # several to each expert, so that all the weights pass through the cache
MAX_CALLS = 48


def sample_weights(
    p: ExpertsProblem, layout: str, filled: Sequence[int] | None, rng: torch.Generator
) -> tuple[Weight, Weight]:
    """Return random w13 and w2 at the layer's full size. `filled` is as in `Draw`.

    With FP8, gate and up come out exact in any order of summation. Otherwise the FP8 rounding after
    them would magnify noise. They are about half of the activation's limit, so some are clamped.
    """

    def sample(gemm: int, projections: int, gain: float) -> Weight:
        (n, k), own = p.shapes[gemm], gemm_layouts(layout)[gemm]
        draw = Draw(
            rng=rng, experts=p.experts, n=n, k=k, projections=projections, layout=own,
            filled=filled, fp8=p.fp8, dtype=p.dtype, few_bits=gemm == 0,
            exponent=round(math.log2(gain * k**-0.5)),
        )  # fmt: skip
        return holder(p.format).sample(p.format, draw)

    spread = (p.activation.limit or p.activation.beta or 2.0) / 2
    return sample(0, p.activation.projections, spread), sample(1, 1, 1 / spread)


def bias_dtype(p: ExpertsProblem, layout: str) -> torch.dtype:
    """Return the type of a layer's biases. For aiter's MX kernels the engines widen them."""
    return torch.float32 if p.format.shuffles_scales(layout) else getattr(torch, p.dtype)


def exact_rows(p: ExpertsProblem, rows: int, rng: torch.Generator) -> torch.Tensor:
    """Return random tokens that the engine's quantiser keeps exactly, and that it has padded."""
    x = exact_in_fp8(rng, rows, p.hidden, p.dtype)
    x[:, p.hidden - p.hidden_padding :] = 0
    return x.div_(1.75) if p.engine_input_bits == 4 else x  # MXFP4 holds powers of two


class ExpertsCheck(SelfCheck):
    """Random weights, tokens and picks of one shape, and the reference's output.

    The weights have a layer's size, so that the same kernels compile, but only a few experts are
    filled and picked. `like_a_model` fills them all and uses no id of -1, as timing and the
    engines' kernels need. With `compact`, the experts overlap in memory.
    """

    def __init__(
        self,
        problem: ExpertsProblem,
        where: torch.device,
        layout: str = PLAIN,
        *,
        like_a_model: bool = False,
        compact: bool = False,
    ) -> None:
        super().__init__(where)
        p = self._problem = problem
        self._dtype, count = getattr(torch, p.dtype), min(p.experts, p.top_k + 4)
        used = [(p.experts - 1) * i // max(count - 1, 1) for i in range(count)]
        filled = range(p.experts) if like_a_model else used
        self.weights = sample_weights(p, layout, None if compact else filled, self._rng)
        self.biases: dict[str, torch.Tensor] = {}  # by the name of `run_experts`' argument
        for name, n in (("w13_bias", p.shapes[0][0]), ("w2_bias", p.hidden)) if p.has_bias else ():
            bias = self._powers_of_two(p.experts, n) * 2 - 1.5
            self.biases[name] = bias.to(bias_dtype(p, layout))
        x = self._powers_of_two(DISTINCT_TOKENS, p.hidden) * 1.75  # as 224 and 448 are
        sizes = self._powers_of_two(DISTINCT_TOKENS, blocks(p.hidden))
        x *= sizes.repeat_interleave(BLOCK, 1)[:, : p.hidden]
        self._x = torch.where(self._uniform(*x.shape) < 0.5, x, -x).to(self._dtype)

        self.expert_map, first = None, 0
        if p.global_experts:  # this rank has the last ones
            first = p.global_experts - p.experts
            every = torch.arange(p.global_experts, dtype=torch.int32, device=where)
            self.expert_map = (every - first).clamp_min(-1)
        idle = list(range(min(first, p.top_k))) if like_a_model else [-1, 0] if first else [-1]
        pool = [first + expert for expert in used] + idle
        ids = torch.tensor(pool + [-1] * (p.top_k - len(pool)), dtype=torch.int32, device=where)
        self._ids = ids[self._uniform(DISTINCT_TOKENS, len(ids)).argsort(1)[:, : p.top_k]]
        self._topk_weights = self._uniform(*self._ids.shape) + 0.5
        self._expected = self._run("torch", None, self._x, self._topk_weights, self._ids)

    def _powers_of_two(self, *shape: int) -> torch.Tensor:
        return (self._uniform(*shape) < 0.5).float() / 2 + 0.5

    def run(
        self,
        backend: str,
        launch: ExpertsLaunch | None,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Run a backend on these weights, with the input in the form that the engine gives."""
        x_scale = None
        if self._problem.quantized_input and self._problem.format.quantizes_inputs:
            x, x_scale = quantize(x, self.weights[0].data.dtype)
        (w13, w2), routed = self.weights, (topk_weights, topk_ids, self.expert_map)
        return run_experts(
            backend, x, x_scale, w13, w2, *routed, out, launch,
            activation=self._problem.activation, **self.biases,
        )  # fmt: skip

    def _run(
        self, backend: str, launch: ExpertsLaunch | None, x: torch.Tensor, *routed: torch.Tensor
    ) -> torch.Tensor:
        topk_weights, topk_ids = routed
        return self.run(backend, launch, x, topk_weights, topk_ids, torch.full_like(x, torch.nan))

    def fault(self, backend: str, tokens: int, launch: ExpertsLaunch | None = None) -> str | None:
        """Describe what the backend gets wrong at this batch size, or return None."""
        run = functools.partial(self._run, backend, launch)
        if backend == "aiter":  # it adds a token's picks with atomics, so its bits vary
            return self.judge(run, tokens, OWN_ROUNDING)
        return self.judge(run, tokens, repeatable=self._can_vary(backend))

    def judge(
        self,
        run: Callable[..., torch.Tensor],
        tokens: int,
        tolerance: float = TOLERANCE,
        *,
        repeatable: bool = False,
    ) -> str | None:
        """Describe what `run(x, topk_weights, topk_ids)` gets wrong, or return None."""
        inputs = self._x, self._topk_weights, self._ids
        return self._compare(
            lambda: run(*(cycled(distinct, tokens) for distinct in inputs)),
            self._expected,
            tokens,
            size=f"{tokens} tokens",
            tolerance=tolerance,
            repeatable=repeatable,
        )


class TimedExperts(TunedCase):
    def __init__(
        self, problem: ExpertsProblem, layouts: Sequence[str], where: torch.device
    ) -> None:
        super().__init__(problem, layouts, where)
        p = self._problem = problem
        # Each layout holds the same values, as the checks are seeded alike.
        self._checks = {
            layout: ExpertsCheck(p, where, layout, like_a_model=True) for layout in layouts
        }
        self._check = self._checks[layouts[0]]
        self._batches = functools.lru_cache(1)(self._new_batches)  # the same for each contender
        self.engine_operands = (*self._check.weights, *self._check.biases.values())

    def runs(self, step: Step, layout: str) -> list[Run]:
        return [functools.partial(self._checks[layout].run, step.backend, step.launch)]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        return self._check.judge(run, tokens, TOLERANCE if ours else OWN_ROUNDING)

    def _new_batches(self, tokens: int) -> list[tuple[torch.Tensor, ...]]:
        count = min(max(PICKS_PER_REPLAY // (tokens * self._problem.top_k), 2), MAX_CALLS)
        return list(itertools.islice(self.inputs(self._problem, tokens, 0, self._rng), count))

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        return [functools.partial(runs[0], *batch) for batch in self._batches(tokens)]

    @staticmethod
    def inputs(
        problem: ExpertsProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield x, routing weights and ids. The picks are uniformly random, and new each time."""
        x = normal(rng, tokens, problem.hidden, dtype=problem.dtype)
        while True:
            scores = normal(rng, tokens, problem.global_experts or problem.experts, dtype="float32")
            best = scores.topk(problem.top_k)
            yield x, best.values.softmax(1), best.indices.int()

    @classmethod
    def probe(
        cls, problem: ExpertsProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor, ...]:
        _, weights, ids = next(cls.inputs(problem, PROBE_ROWS, form, rng))
        return exact_rows(problem, PROBE_ROWS, rng), weights, ids

    @staticmethod
    def as_rows(problem: ExpertsProblem, output: torch.Tensor) -> torch.Tensor:
        return output[:, : problem.hidden - problem.hidden_padding]  # aiter may skip the rest

    @staticmethod
    def rounding(problem: ExpertsProblem) -> float:
        bits = 8 if problem.format.quantizes_inputs else problem.engine_input_bits
        return {4: FP4_ROUNDING, 8: FP8_ROUNDING, 16: SIXTEEN_BIT_ROUNDING}[bits]

    @staticmethod
    def own_rounding(problem: ExpertsProblem) -> float | None:
        is_finer = problem.engine_input_bits < 16 and not problem.format.quantizes_inputs
        return SIXTEEN_BIT_ROUNDING if is_finer else None

    @staticmethod
    def compile(
        problem: ExpertsProblem,
        layout: str,
        launch: ExpertsLaunch,
        tokens: int,
        where: torch.device,
    ) -> None:
        def nowhere(*shape: int) -> torch.Tensor:  # no token is routed, so the GPU does no work
            return torch.full(shape, -1, dtype=torch.int32, device=where)

        p = problem
        x = torch.zeros(tokens, p.hidden, dtype=getattr(torch, p.dtype), device=where)
        w13, w2 = sample_weights(p, layout, (), torch.Generator(where))
        zeros = functools.partial(x.new_zeros, dtype=bias_dtype(p, layout))
        w13_bias, w2_bias = (zeros(w.shape[:2]) if p.has_bias else None for w in (w13, w2))
        routed = torch.ones(tokens, p.top_k, device=where), nowhere(tokens, p.top_k)
        expert_map = nowhere(p.global_experts) if p.global_experts else None
        run_experts(
            "triton", x, None, w13, w2, *routed, expert_map, None, launch,
            activation=p.activation, w13_bias=w13_bias, w2_bias=w2_bias,
        )  # fmt: skip

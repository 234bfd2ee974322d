"""Operands on which a linear is checked and timed. Form 0 is 16-bit input, and form 1 is FP8."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from ...aiter_tables.installed import AiterKernel, installed_tables
from ...formats.block_fp8 import BlockScaleWeight
from ...formats.layout import shuffle
from ...formats.spec import BLOCK, BPRESHUFFLE, PLAIN, blocks
from ...kernels.launch import Launch
from ...planning.selection import Step
from ...planning.self_check import SelfCheck, cycled
from ...planning.timed_case import (
    PROBE_ROWS,
    SIXTEEN_BIT_ROUNDING,
    Calls,
    Margin,
    Run,
    TunedCase,
    cache_bytes,
    exact_in_fp8,
    normal,
)
from ...runtime import device
from . import torch_backend
from .aiter_coverage import UNTUNED, AiterCoverage
from .dispatch import run_linear
from .problem import LinearProblem

TOLERANCE = 0.01  # rounding to bf16 gives 0.002; the miscompiled kernels on record gave 0.08
DISTINCT_ROWS = 61
MAX_COPIES = 512
FLOPS_PER_REPLAY = 2e11  # a large product hardly notices whether its weight is cached


class LinearCheck(SelfCheck):
    """A random weight and input of one shape, and the reference's output."""

    def __init__(self, problem: LinearProblem, layout: str, where: torch.device) -> None:
        super().__init__(where)
        self._problem = problem
        n, k, fp8 = problem.n, problem.k, getattr(torch, problem.fp8)
        self._dtype = getattr(torch, problem.out_dtype)

        def integers(limit: int, *shape: int) -> torch.Tensor:
            return torch.randint(limit, shape, generator=self._rng, device=where, dtype=torch.uint8)

        data = integers(256, n, k).bitwise_and_(0xF7).bitwise_or_(1).view(fp8)  # never a NaN
        scale = (integers(64, blocks(n), blocks(k)).float() + 16) / (4096 * k**0.5)
        # Within a block, inputs differ by powers of two. Every quantiser then keeps them exactly,
        # whether it scales to 224, 240 or 448, and so has the same right answer.
        peaks = (integers(64, DISTINCT_ROWS, blocks(k)).float() + 8) / 32
        steps = integers(8, DISTINCT_ROWS, k).float()
        x = (steps % 2 * 2 - 1) * torch.exp2(-(steps // 2))
        self._x = (x * peaks.repeat_interleave(BLOCK, 1)[:, :k]).to(self._dtype)
        self._q, self._x_scale = torch_backend.quantize(self._x, fp8)

        plain, inputs = BlockScaleWeight(data, scale, PLAIN), (self._q, self._x_scale)
        self._expected = torch_backend.blockscale_linear(*inputs, plain, None, torch.float32)
        self.weight = BlockScaleWeight(data if layout == PLAIN else shuffle(data), scale, layout)
        bias = (self._normal(n) * self._expected.square().mean().sqrt()).to(self._dtype)
        # A layer with a bias also runs without: only one tensor-parallel rank may add it.
        self._biases = [None, bias] if problem.has_bias else [None]

    def fault(
        self, backend: str, tokens: int, launch: Launch | AiterKernel | None = None
    ) -> str | None:
        """Describe what the backend gets wrong on 16-bit or FP8 input, or return None."""
        repeatable = self._can_vary(backend) and (
            backend != "aiter" or self._aiter_repeats(tokens, launch)
        )
        for bias in self._biases:
            run = functools.partial(
                run_linear,
                backend,
                weight=self.weight,
                bias=bias,
                out_dtype=self._dtype,
                launch=launch,
            )
            if fault := self.judge(run, tokens, bias=bias, repeatable=repeatable):
                return fault
        return None

    def _aiter_repeats(self, m: int, named: object) -> bool:
        layout, gpu = self.weight.layout, device.describe(self._where)
        coverage = AiterCoverage(self._problem, layout, gpu, installed_tables())
        kernel = named if isinstance(named, AiterKernel) else coverage.kernel(m)
        return coverage.repeatable(kernel or UNTUNED)

    def judge(
        self,
        run: Run,
        m: int,
        forms: tuple[bool, ...] = (False, True),
        *,
        bias: torch.Tensor | None = None,
        repeatable: bool = False,
    ) -> str | None:
        """Describe what `run(x, x_scale)` gets wrong, or return None.

        It runs once for each of `forms`: False for 16-bit input, True for FP8. It adds `bias`.
        """
        for quantized in forms:
            x = cycled(self._q if quantized else self._x, m)
            x_scale = cycled(self._x_scale, m) if quantized else None
            fault = self._compare(
                functools.partial(run, x, x_scale),
                self._expected if bias is None else self._expected + bias,
                m,
                size=f"M={m}" if bias is None else f"M={m} with a bias",
                tolerance=TOLERANCE,
                repeatable=repeatable,
            )
            if fault:
                return fault
        return None


class _ByColumn(functools.partial[torch.Tensor]):
    """A kernel whose input comes with column-major scales."""


class TimedLinear(TunedCase):
    forms = 2

    def __init__(self, problem: LinearProblem, layouts: Sequence[str], where: torch.device) -> None:
        super().__init__(problem, layouts, where)
        p = self._problem = problem
        self._check = LinearCheck(p, PLAIN, where)

        weight = self._check.weight
        self.engine_operands = (weight,)
        self.copies = min(3 * cache_bytes(where) // (p.n * p.k) + 1, MAX_COPIES)

        def copy(layout: str) -> BlockScaleWeight:
            data = weight.data.clone() if layout == PLAIN else shuffle(weight.data)
            return BlockScaleWeight(data, weight.scale, layout)

        self._weights = {layout: [copy(layout) for _ in range(self.copies)] for layout in layouts}

    def runs(self, step: Step, layout: str) -> list[Run]:
        dtype = getattr(torch, self._problem.out_dtype)
        run = functools.partial(
            run_linear, step.backend, bias=None, out_dtype=dtype, launch=step.launch
        )
        # In serving, the quantisers before aiter's shuffled GEMM write its layout, if they can.
        by_column = (step.backend, layout) == ("aiter", BPRESHUFFLE)
        bound = _ByColumn if by_column and not self._problem.copies_scales else functools.partial
        return [bound(run, weight=weight) for weight in self._weights[layout]]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        return self._check.judge(run, tokens, (False, True)[:forms])

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        p = self._problem
        x, x_scale = next(self.inputs(p, tokens, form, self._rng))
        if x_scale is not None and isinstance(runs[0], _ByColumn):
            x_scale = x_scale.T.contiguous().T
        count = min(max(len(runs), 32), max(3, int(FLOPS_PER_REPLAY / (2 * tokens * p.n * p.k))))
        return [functools.partial(runs[at % len(runs)], x, x_scale) for at in range(count)]

    @staticmethod
    def inputs(
        problem: LinearProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        x = normal(rng, min(tokens, DISTINCT_ROWS), problem.k, dtype=problem.out_dtype)
        rows = torch.arange(tokens, device=x.device) % len(x)  # the quantiser works in fp32
        if not form:
            return itertools.repeat((x[rows], None))
        q, scale = torch_backend.quantize(x, getattr(torch, problem.fp8))
        return itertools.repeat((q.view(torch.uint8)[rows].view(q.dtype), scale[rows]))

    @classmethod
    def probe(
        cls, problem: LinearProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = exact_in_fp8(rng, PROBE_ROWS, problem.k, problem.out_dtype)
        return torch_backend.quantize(x, getattr(torch, problem.fp8)) if form else (x, None)

    @staticmethod
    def rounding(problem: LinearProblem) -> float:
        return SIXTEEN_BIT_ROUNDING

    @staticmethod
    def compile(
        problem: LinearProblem, layout: str, launch: Launch, tokens: int, where: torch.device
    ) -> None:
        x = torch.zeros(tokens, problem.k, dtype=getattr(torch, problem.out_dtype), device=where)
        weight = empty_weight(problem.fp8, layout, (problem.n, problem.k), where)
        run_linear("triton", x, None, weight, None, x.dtype, launch)


def empty_weight(
    fp8: str, layout: str, shape: tuple[int, ...], where: torch.device
) -> BlockScaleWeight:
    """Return a weight of uninitialised values, for compiling."""
    *experts, n, k = shape
    data = torch.empty(shape, dtype=getattr(torch, fp8), device=where)
    return BlockScaleWeight(data, torch.ones(*experts, blocks(n), blocks(k), device=where), layout)

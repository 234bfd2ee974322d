"""Checking a linear's kernels against the reference, on the GPU that will serve."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from .. import device
from ..formats.block_fp8 import BlockScaleWeight
from ..formats.layout import shuffle
from ..self_check import SelfCheck, cycled
from ..tuning.aiter_tables import AiterKernel, installed_tables
from . import torch_backend
from .aiter_coverage import UNTUNED, AiterCoverage
from .dispatch import run_linear
from .problem import BLOCK, PLAIN, LinearProblem, blocks
from .triton_launch import Launch

TOLERANCE = 0.01  # rounding to bf16 gives 0.002; the miscompiled kernels on record gave 0.08
DISTINCT_ROWS = 61
Run = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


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

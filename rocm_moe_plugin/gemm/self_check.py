"""Checking a linear's kernels against the reference, on the GPU that will serve."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable

import torch

from .. import device
from ..self_check import SelfCheck
from ..tuning.aiter_tables import installed_tables
from . import torch_backend
from .aiter_coverage import UNTUNED, AiterCoverage
from .choose import LinearChoice
from .dispatch import run_linear
from .layout import shuffle
from .problem import BLOCK, BPRESHUFFLE, PLAIN, LinearProblem, blocks
from .triton_launch import bucket, launch_settings
from .tuned import fits
from .weight import BlockScaleWeight

TOLERANCE = 0.01  # rounding to bf16 gives 0.002; the miscompiled kernels on record gave 0.08
DISTINCT_ROWS = 61
CK_TILE_ROWS = (16, 32, 64, 128, 256)
# Newer aiter runs an untuned shape on CK for a few hundred tokens, and on its Triton GEMM above.
UNTUNED_CK_TOKENS = 128
Run = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


def kernels_to_check(
    choice: LinearChoice, problem: LinearProblem, gpu: device.Device
) -> list[tuple[str, int, str]]:
    """Return (backend, M, kernel name) for the launches that cover every kernel that can serve.

    Each kernel runs at its largest M, since the known faults appear above some M.
    """
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    schedule, fits_this = choice.schedule, functools.partial(fits, n=problem.n, k=problem.k)
    for m in _candidate_sizes(choice, problem):
        backend, kernel = choice.backend_for(m), "default"
        if backend == "aiter" and choice.coverage and (tuned := choice.coverage.kernel(m)):
            kernel = f"{tuned.library} {tuned.name} splitK={tuned.split_k}"
            if tuned == UNTUNED:
                kernel = "untuned, decode" if m <= UNTUNED_CK_TOKENS else "untuned, prefill"
        elif backend == "triton":
            kernel = _triton_variant(m, choice.layout, problem, gpu)
            if schedule and (launch := schedule.launch_for(m, fits_this)):
                kernel = f"{launch}, or else {kernel}"
        if backend != "engine":
            sizes[backend, kernel].append(m)
    return [
        (backend, m, kernel)
        for (backend, kernel), served in sizes.items()
        for m in (_both_instances(served) if backend == "aiter" else served[-1:])
    ]


def _both_instances(sizes: list[int]) -> list[int]:
    """Return the largest size, the largest odd one, and the one that fills the largest tiles.

    Each CK kernel is compiled twice: for an M that is a whole number of tiles, and with padding.
    """
    odd = max(sizes, key=lambda m: (m % 2, m))
    whole = max(sizes, key=lambda m: (sum(m % rows == 0 for rows in CK_TILE_ROWS), m))
    return sorted({max(sizes), odd, whole})


def _candidate_sizes(choice: LinearChoice, problem: LinearProblem) -> list[int]:
    """Return each M after which the kernel may change and, for aiter, the sizes just below."""
    limit = problem.max_tokens
    ends = {bucket(1 << power) for power in range(limit.bit_length())} | {limit}
    ends.update(choice.schedule.limits if choice.schedule else ())
    if choice.coverage:
        ends.update(tokens[-1] for tokens, _ in choice.coverage.spans())
        ends |= {m - 1 for m in ends} | {m - m % rows for m in ends for rows in CK_TILE_ROWS}
    return sorted(m for m in ends if 0 < m <= limit)


def _triton_variant(m: int, layout: str, problem: LinearProblem, gpu: device.Device) -> str:
    n, k, shuffled = problem.n, problem.k, layout == BPRESHUFFLE
    launches = {
        launch_settings(gpu, bucket(m), n, k, shuffled=shuffled, quantized=quantized): None
        for quantized in (False, True)
    }
    # On AMD, Triton compiles again for each tensor that passes 2 GiB.
    large = sum(m * width >= 1 << 31 for width in (problem.k, 2 * problem.k, 2 * problem.n))
    return f"{list(launches)}, {large} tensors past 2 GiB" if large else f"{list(launches)}"


class LinearCheck(SelfCheck):
    """A random weight and input of one shape, and the reference's output."""

    def __init__(
        self, problem: LinearProblem, layout: str, where: torch.device, *, has_bias: bool = False
    ) -> None:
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

        parts = [  # a slice at a time, since the reference holds its weight in fp32
            torch_backend.blockscale_linear(
                self._q, self._x_scale, BlockScaleWeight(*part, PLAIN), None, torch.float32
            )
            for part in zip(data.split(8 * BLOCK), scale.split(8), strict=True)
        ]
        self._expected = torch.cat(parts, 1)
        self.weight = BlockScaleWeight(data if layout == PLAIN else shuffle(data), scale, layout)
        bias = (self._normal(n) * self._expected.square().mean().sqrt()).to(self._dtype)
        # A layer with a bias also runs without: only one tensor-parallel rank may add it.
        self._biases = [None, bias] if has_bias else [None]

    def fault(self, backend: str, m: int) -> str | None:
        """Describe what the backend gets wrong at M tokens of 16-bit or FP8 input, if anything."""
        repeatable = self._can_vary(backend) and (backend != "aiter" or self._aiter_repeats(m))
        for bias in self._biases:
            run = functools.partial(
                run_linear, backend, weight=self.weight, bias=bias, out_dtype=self._dtype
            )
            if fault := self.judge(run, m, bias=bias, repeatable=repeatable):
                return fault
        return None

    def _aiter_repeats(self, m: int) -> bool:
        layout, gpu = self.weight.layout, device.describe(self._where)
        coverage = AiterCoverage(self._problem, layout, gpu, installed_tables())
        return coverage.repeatable(coverage.kernel(m) or UNTUNED)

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
            x = self._batch(self._q if quantized else self._x, m)
            x_scale = self._batch(self._x_scale, m) if quantized else None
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

"""The batch sizes at which a linear's self-check reaches every kernel. Needs no torch."""

from __future__ import annotations

from collections import defaultdict

from ...planning.operator import Trial
from ...planning.selection import Plan, Step
from ...runtime.device import Device
from .aiter_coverage import UNTUNED
from .problem import LinearProblem
from .tuned import rule_launches

CK_TILE_ROWS = (16, 32, 64, 128, 256)
# Newer aiter runs an untuned shape on CK for a few hundred tokens, and on its Triton GEMM above.
UNTUNED_CK_TOKENS = 128


def trials(problem: LinearProblem, plan: Plan, gpu: Device) -> list[Trial]:
    """Return each kernel at its largest M, since the known faults appear above some M."""
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for m in _candidate_sizes(plan, problem.max_tokens):
        step = plan.at(m)
        sizes[step.backend, _kernel_name(step, m, problem, plan.layout, gpu)].append(m)
    return [
        Trial(plan.at(m), m, kernel)
        for (backend, kernel), served in sizes.items()
        for m in (_both_instances(served) if backend == "aiter" else served[-1:])
    ]


def _candidate_sizes(plan: Plan, limit: int) -> list[int]:
    """Return each M after which the kernel may change and, for aiter, the sizes just below."""
    ends = {1, *(1 << power for power in range(3, limit.bit_length()))}
    ends |= {sizes[-1] for sizes, _ in plan.spans(limit)}
    below = {m - 1 for m in ends} | {m - m % rows for m in ends for rows in CK_TILE_ROWS}
    return sorted(ends | {m for m in below if m and plan.at(m).backend == "aiter"})


def _kernel_name(step: Step, m: int, problem: LinearProblem, layout: str, gpu: Device) -> str:
    if step.kernel == UNTUNED:
        return "untuned, decode" if m <= UNTUNED_CK_TOKENS else "untuned, prefill"
    if step.backend != "triton":
        return str(step.kernel or "default")
    launches = dict.fromkeys(filter(None, (step.launch, *rule_launches(problem, layout, m, gpu))))
    # On AMD, Triton compiles again for each tensor that passes 2 GiB.
    large = sum(m * width >= 1 << 31 for width in (problem.k, 2 * problem.k, 2 * problem.n))
    return f"{list(launches)}, {large} tensors past 2 GiB" if large else f"{list(launches)}"


def _both_instances(sizes: list[int]) -> list[int]:
    """Return the largest size, the largest odd one, and the one that fills the largest tiles.

    Each CK kernel is compiled twice: for an M that is a whole number of tiles, and with padding.
    """
    odd = max(sizes, key=lambda m: (m % 2, m))
    whole = max(sizes, key=lambda m: (sum(m % rows == 0 for rows in CK_TILE_ROWS), m))
    return sorted({max(sizes), odd, whole})

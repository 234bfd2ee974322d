"""Checking the experts' kernels against the reference, on the GPU that will serve."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..formats.spec import BLOCK, PLAIN
from ..gemm.problem import blocks
from ..gemm.torch_backend import quantize
from ..self_check import SelfCheck, cycled
from .dispatch import run_experts
from .problem import ExpertsProblem
from .sample_weights import sample_weights
from .triton_launch import ExpertsLaunch

TOLERANCE = 0.01  # rounding to bf16 gives 0.003
# For aiter's and the engines' kernels, which may round the FP8 between the two GEMMs afresh.
# That gives 0.04, and one pick in eight lost gives 0.35.
OWN_ROUNDING = 0.1
DISTINCT_TOKENS = 13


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
        for name, n in (("w13_bias", 2 * p.width), ("w2_bias", p.hidden)) if p.has_bias else ():
            self.biases[name] = (self._powers_of_two(p.experts, n) * 2 - 1.5).to(self._dtype)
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
        if self._problem.quantized_input and self._problem.format.is_fp8:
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

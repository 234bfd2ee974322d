"""Routed experts but for their tensors, and which backends can run them. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass

from ..formats.spec import (
    BLOCK,
    BLOCK_FP8,
    BPRESHUFFLE,
    EXPERTS_LAYOUTS,
    PLAIN,
    SILU,
    Activation,
    WeightFormat,
)
from ..planning.selection import Backend, Backends, Host

# For fewer tokens, aiter's tables may pick a kernel that takes every id for a local expert's.
AITER_MIN_TOKENS = 65
MAX_SIZE = 1 << 16  # of a row, so that a chunk's offsets fit 32 bits
MAX_TOP_K = 32


@dataclass(frozen=True, kw_only=True)
class ExpertsProblem:
    experts: int  # on this rank
    hidden: int
    width: int  # on this rank
    top_k: int
    fp8: str  # the type of FP8 weights; other formats ignore it
    dtype: str = "bfloat16"
    max_tokens: int = 8192
    global_experts: int | None = None  # the length of the expert map, if there is one
    quantized_input: bool = False  # the engine hands over FP8 and its scales
    format: WeightFormat = BLOCK_FP8
    activation: Activation = SILU
    has_bias: bool = False  # on both GEMMs
    hidden_padding: int = 0  # columns of `hidden` that the engine has added, and drops again
    engine_input_bits: int = 16  # its kernel may round four-bit experts' activations to so few

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """[N, K] of an expert's w13 and of its w2."""
        return (self.activation.projections * self.width, self.hidden), (self.hidden, self.width)

    def __str__(self) -> str:
        share = f" of {self.global_experts}" if self.global_experts else ""
        details = {
            f"top-{self.top_k}": True,
            str(self.format): self.format != BLOCK_FP8,
            str(self.activation): self.activation != SILU,
            "biases": self.has_bias,
        }
        named = ", ".join(text for text, applies in details.items() if applies)
        return f"{self.experts}{share} experts of {self.hidden}x{self.width}, {named}"


def _aiter_refusal(problem: ExpertsProblem, layout: str, host: Host) -> str | None:
    device = host.device
    if reason := host.aiter_refusal("fused_moe.fused_moe"):
        return reason
    if problem.format != BLOCK_FP8:
        return f"is called only for block FP8, not {problem.format}"
    if problem.activation != SILU or problem.has_bias:
        found = "biases" if problem.has_bias else problem.activation
        return f"is called only for plain SiLU with no biases, not {found}"
    if problem.fp8 != device.fp8:
        return f"needs {device.fp8} weights on {device.arch}, not {problem.fp8}"
    if problem.dtype == "float32":
        return "takes bfloat16 or float16, not float32"
    for name, size in _sizes(problem):
        if size % BLOCK:
            return f"a {name} of {size} cuts a scale block"
    return _size_refusal(problem)


def _triton_refusal(problem: ExpertsProblem, layout: str, host: Host) -> str | None:
    spec = problem.format
    if layout not in spec.layouts:
        return f"reads {spec} weights only in the {' or '.join(spec.layouts)} layout"
    if not spec.quantizes_inputs and problem.dtype == "float32":
        return f"takes bfloat16 or float16 with {spec} weights, not float32"
    return _size_refusal(problem) or host.triton_refusal()


def format_refusal(problem: ExpertsProblem, layout: str) -> str | None:
    """Return why no weights of these sizes exist in the problem's format and this layout."""
    spec = problem.format
    for name, size in _sizes(problem):
        if size % spec.size_step:
            return f"a {name} of {size} cuts a scale group of {spec}"
        if layout != PLAIN and size % spec.shuffle_step:
            return f"a {name} of {size} cannot be shuffled: {spec.shuffle_step} must divide it"
    return None


def _sizes(problem: ExpertsProblem) -> tuple[tuple[str, int], ...]:
    return ("width", problem.width), ("hidden size", problem.hidden)


def _size_refusal(problem: ExpertsProblem) -> str | None:
    for name, size in _sizes(problem):
        if size > MAX_SIZE:
            return f"takes a {name} up to {MAX_SIZE}, not {size}"
    if problem.top_k > MAX_TOP_K:
        return f"takes top_k up to {MAX_TOP_K}, not {problem.top_k}"
    return None


def unpadded_refusal(problem: ExpertsProblem, backend: str) -> str | None:
    """Return why a call of `max_tokens` tokens should not go to a backend that could run it."""
    if backend == "aiter" and problem.max_tokens < AITER_MIN_TOKENS:
        return f"would need the batch padded to {AITER_MIN_TOKENS} tokens"
    return None


BACKENDS: Backends[ExpertsProblem] = Backends(
    __package__,
    "fused_experts",
    [
        Backend("aiter", _aiter_refusal, (BPRESHUFFLE,), may_abort=True),
        Backend("triton", _triton_refusal, EXPERTS_LAYOUTS),
    ],
)

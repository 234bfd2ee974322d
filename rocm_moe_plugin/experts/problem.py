"""An experts problem: everything about a layer's routed experts but their tensors."""

from __future__ import annotations

from dataclasses import dataclass

from ..formats.spec import BLOCK_FP8, SILU, Activation, WeightFormat


@dataclass(frozen=True, kw_only=True)
class ExpertsProblem:
    experts: int  # on this rank
    hidden: int
    width: int  # on this rank: w13 is [experts, 2 * width, hidden], w2 [experts, hidden, width]
    top_k: int
    fp8: str  # the type of FP8 weights; four-bit formats ignore it
    dtype: str = "bfloat16"
    max_tokens: int = 8192
    global_experts: int | None = None  # the length of the expert map, if there is one
    quantized_input: bool = False  # the engine hands over FP8 and its scales
    format: WeightFormat = BLOCK_FP8
    activation: Activation = SILU
    has_bias: bool = False  # on both GEMMs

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

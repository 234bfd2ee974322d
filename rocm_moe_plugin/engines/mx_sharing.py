"""MX experts as an engine's own kernel holds them, where ours read those bytes. Needs no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..experts.problem import ExpertsProblem
from ..formats.spec import BPRESHUFFLE, GATE_UP_PANELS, PLAIN

UNRACED = (
    "the engine repacks MXFP4 for its own kernel, so ours cannot race it; "
    "ROCM_MOE_EXPERTS=triton replaces it"
)
SAMPLE_DECIDES = (
    "the engine repacks MXFP4 for its own kernel, and no race on a sample layer has shown ours to "
    "be as fast; ROCM_MOE_EXPERTS=triton replaces it"
)


def no_sample_under(option: str) -> str:
    """Return why MXFP4 that the engine repacks stays with it under one of the server's options."""
    return (
        "the engine repacks MXFP4 for its own kernel, and there is no race on a sample layer under "
        f"--{option.replace('_', '-')}; ROCM_MOE_EXPERTS=triton replaces it"
    )


class Sharing(NamedTuple):
    layout: str
    input_bits: int  # the fewest that the engine's kernel rounds activations to, at any batch size

    def pose(self, problem: ExpertsProblem, hidden: int, width: int) -> ExpertsProblem:
        """Return a model's experts as that kernel has them, padded to these sizes."""
        activation = problem.activation
        if self.layout != PLAIN:  # for aiter, gpt-oss's alternating rows are sorted into halves
            activation = replace(activation, interleaved=False)
        return replace(
            problem,
            hidden=hidden,
            width=width,
            activation=activation,
            hidden_padding=hidden - problem.hidden,
            engine_input_bits=self.input_bits,
        )


# aiter's two gate modes, and the activations that it multiplies in each.
INTERLEAVED, SEPARATED = Sharing(GATE_UP_PANELS, 8), Sharing(BPRESHUFFLE, 4)


def rounded_up(size: int, step: int) -> int:
    return size + -size % step

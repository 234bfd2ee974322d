"""Finding the MoE blocks of a loaded model, and the parts that their family's record names."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..block.problem import MoeProblem
from ..forecast.fusion_rules import Part, Parts
from ..models.families import Family, MoeModule, fused_block, path_from
from ..runtime.tensors import dtype_name


@dataclass(frozen=True)
class BlockSite:
    """One block of a model."""

    model: Any
    name: str
    module: Any
    record: MoeModule

    def find(self, path: str) -> Any:
        """Return the module or the parameter at one of the record's paths."""
        return functools.reduce(getattr, path_from(self.name, path).split("."), self.model)

    @functools.cached_property
    def gate(self) -> Any:
        return self.find(self.record.gate)

    def parts(self, router: Part | None, experts: Part | None) -> Parts:
        """Return the block's layers, with its gate as it was loaded."""
        weight, bias = map(self.gate._parameters.get, ("weight", "bias"))
        is_plain = weight is not None and weight.is_floating_point() and weight.element_size() > 1
        record = replace(self.record, has_gate_bias=bias is not None)
        return Parts(record, dtype_name(weight.dtype) if is_plain else None, router, experts)

    def holders(self) -> torch.nn.Module:
        """Return a module that has all of the block's tensors below it."""
        return torch.nn.ModuleList([self.module, self.gate])

    def gate_tensors(self, problem: MoeProblem) -> dict[str, Any]:
        """Return the fields of `MoeWeights` that neither the router nor the experts hold."""
        found, record = {"gate": self.gate.weight}, self.record
        if problem.takes_logits:  # read only by `sample_logits` and the race's margins
            found["gate"] = self.gate.weight[:, : problem.experts.hidden]
        if problem.has_gate_bias:
            found["gate_bias"] = self.gate.bias
        if problem.has_shared_gate and record.shared_gate:
            found["shared_gate"] = self.find(record.shared_gate).weight
        if record.expert_scale:
            found["expert_scale"] = self.find(record.expert_scale)
        return {name: parameter.data for name, parameter in found.items()}

    def sample_logits(self, problem: MoeProblem, x: torch.Tensor) -> torch.Tensor:
        """Return logits for a race, which has only the experts' input x. The gate may be wider."""
        gate = self.gate_tensors(problem)["gate"]
        return (x[:, : gate.shape[1]].to(gate.dtype) @ gate.T).float()


def block_sites(model: Any, family: Family, model_type: str) -> Iterator[BlockSite]:
    """Yield a model's blocks, if its family has any that can be fused."""
    if record := fused_block(family, model_type):
        for name, module in model.named_modules():
            if type(module).__name__ in record.classes and module._modules.get("experts"):
                yield BlockSite(model, name, module, record)

"""Which linears read a decoder layer's norms, by the names that both engines give them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ..norm.problem import NormQuantProblem

_QKV = "fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa", "qkv_proj", "q_proj", "kv_a_proj_with_mqa"
_READERS = {  # by a norm's name, the paths from its parent to the linears that may read it
    "input_layernorm": tuple(f"self_attn.{name}" for name in _QKV),
    "q_a_layernorm": ("q_b_proj",),
    "post_attention_layernorm": ("mlp.gate_up_proj",),
}
NORMS = "input_layernorm", "self_attn.q_a_layernorm", "post_attention_layernorm"  # in a layer
LINEAR_NOT_SERVED = "the linear that it feeds is left to the engine"


class Readers(NamedTuple):
    """Where a norm stands in its model."""

    linears: list[str]
    has_residual: bool
    has_indexer: bool  # sparse attention's, which reads the norm too


class Norm(NamedTuple):
    """The facts on which an engine's policy decides whether to fuse a norm."""

    problem: NormQuantProblem
    readers: Readers
    epsilon: float | None
    unusual: str | None  # its class, unless it is a plain RMSNorm
    weight_dtype: str

    def kind_refusal(self) -> str | None:
        return self.unusual and f"this {self.unusual} is not a plain RMSNorm"


def readers_of(name: str, modules: Container[str]) -> Readers | None:
    """Return the readers of the module `name`, if it is a norm that feeds a linear."""
    parent, _, own = name.rpartition(".")
    paths = (f"{parent}.{path}" for path in _READERS.get(own, ()))
    if not (linears := [path for path in paths if path in modules]):
        return None
    has_indexer = f"{linears[0].rpartition('.')[0]}.indexer" in modules
    return Readers(linears, own != "q_a_layernorm", has_indexer)


def feeding_norms(model: Any) -> Iterator[tuple[str, Any, Readers]]:
    """Yield the name, module and readers of each norm of a loaded model that feeds a linear."""
    modules, seen = dict(model.named_modules(remove_duplicate=False)), set()
    for name, module in modules.items():
        if module not in seen and (readers := readers_of(name, modules)):
            seen.add(module)
            yield name, module, readers

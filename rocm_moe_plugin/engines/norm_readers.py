"""Which linears read a decoder layer's norms, by the names that both engines give them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

_QKV = "fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa", "qkv_proj", "q_proj", "kv_a_proj_with_mqa"
_READERS = {  # by a norm's name, the paths from its parent to the linears that may read it
    "input_layernorm": tuple(f"self_attn.{name}" for name in _QKV),
    "q_a_layernorm": ("q_b_proj",),
    "post_attention_layernorm": ("mlp.gate_up_proj",),
}
LINEAR_NOT_SERVED = "the linear that it feeds is left to the engine"


class FeedingNorm(NamedTuple):
    name: str
    module: Any
    linears: list[Any]
    has_residual: bool
    has_other_readers: bool  # than one linear: a second one, or sparse attention's indexer


def feeding_norms(model: Any) -> Iterator[FeedingNorm]:
    """Yield each norm of a model that a linear reads."""
    modules, seen = dict(model.named_modules(remove_duplicate=False)), set()
    for name, module in modules.items():
        parent, _, own = name.rpartition(".")
        paths = [f"{parent}.{path}" for path in _READERS.get(own, ())]
        if module not in seen and (paths := [path for path in paths if path in modules]):
            seen.add(module)
            has_indexer = f"{paths[0].rpartition('.')[0]}.indexer" in modules
            linears = [modules[path] for path in paths]
            shared = has_indexer or len(linears) > 1
            yield FeedingNorm(name, module, linears, own != "q_a_layernorm", shared)

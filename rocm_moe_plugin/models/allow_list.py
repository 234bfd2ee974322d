"""Which weights may be shuffled.

A model that reads a weight's bytes itself gets garbage from a shuffled one, and no error: MLA
builds its decode matrices from `kv_b_proj`, so the first token is right and the rest are not.
Only the layers that a family's record lists as `shuffleable` are allowed.
"""

from __future__ import annotations

import re

from .families import FAMILIES, family_of

SHUFFLEABLE = {name for family in FAMILIES if family.shuffleable for name in family.architectures}
_READ_DIRECTLY = {"self_attn.kv_b_proj", "self_attn.indexer.wk"}


def keep_plain_reason(architecture: str, layer: str, num_layers: int) -> str | None:
    """Why the weight of a layer like "model.layers.3.self_attn.o_proj" must not be shuffled."""
    shuffleable = family_of(architecture).shuffleable
    if not shuffleable:
        return f"{architecture} is not on the allow-list"
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", layer)
    if match is None or int(match[1]) >= num_layers:  # a draft model, whose code may be anything
        return "the layer is not one of the main model's"
    if match[2] in _READ_DIRECTLY:
        return "the model reads it directly"
    return None if match[2] in shuffleable else "the layer is not on the allow-list"

"""Which family a `config.json` is of. The layers of any other are not guessed at."""

from __future__ import annotations

from dataclasses import replace

from ..runtime.files import InputError
from .config import Config
from .families import FAMILIES

_BY_ARCHITECTURE = {name: f for f in FAMILIES for name in (*f.architectures, *f.wrappers)}
_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}


def identify(config: Config) -> tuple[str, Config]:
    """Return the architecture that the engine loads, and the config with its family set."""
    outer, text = (
        Config(config.name, {k: v for k, v in fields.items() if k != "text_config"})
        for fields in (config.outer, config.text)
    )
    named = [*outer.get("architectures", default=[]), *text.get("architectures", default=[])]
    model_type = text.get("model_type", default="")
    name = str(next(iter(named), model_type))
    if not name:
        raise InputError(f"{config.name} has no architectures or model_type")
    family = (_BY_ARCHITECTURE if named else _BY_MODEL_TYPE).get(name)
    if family is None:
        raise InputError(
            f"{config.name}: the layers of {name:.80} are not known here, and config.json alone "
            "does not tell them. A server's start-up report lists them, and `rocm-moe bench` "
            "times them"
        )
    is_sketch = not (named and model_type in _BY_MODEL_TYPE)
    if is_sketch:  # like a built-in model, it has the usual layers and no other fields
        widths = "moe_intermediate_size", "intermediate_size"
        family = replace(family, implied={}, gates=(), expert_width=widths)
    config = replace(config, family=family.built_by(config.engine), is_sketch=is_sketch)
    return name if named else family.architectures[0], config

"""SGLang's on/off variables, read as SGLang reads them."""

from collections.abc import Mapping

TRUE_VALUES = ("true", "1", "yes", "y", "on")


def is_on(environ: Mapping[str, str], flag: str) -> bool:
    return environ.get(flag, "").lower() in TRUE_VALUES

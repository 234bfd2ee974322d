"""The plugin's switches, read from the environment."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

SWITCHES = (
    "ROCM_MOE_PLUGIN",
    "ROCM_MOE_ROUTER",
    "ROCM_MOE_LINEAR",
    "ROCM_MOE_EXPERTS",
    "ROCM_MOE_BLOCK",
    "ROCM_MOE_NORM_QUANT",
    "ROCM_MOE_TUNING",
    "ROCM_MOE_STRICT",
    "ROCM_MOE_REPORT",
    "ROCM_MOE_ENGINE_VERSION",
    "ROCM_MOE_AUTOTUNE",
    "ROCM_MOE_CACHE",
    "ROCM_MOE_WARMING",
)
_MODES = ("auto", "off", "aiter", "triton", "sgl_kernel", "torch")  # valid for every operator
SGLANG_TRUE_VALUES = ("true", "1", "yes", "y", "on")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def plugin_switch(environ: Mapping[str, str], *, strict: bool = False) -> bool | None:
    """Return ROCM_MOE_PLUGIN, or None to go by the engine's aiter flag. Only `strict` raises."""
    if strict:
        _one_of(environ, "ROCM_MOE_PLUGIN", tuple(_FLAGS), "0")
    value = environ.get("ROCM_MOE_PLUGIN", "").strip()
    if value and value.lower() not in _FLAGS:
        logger.warning(
            "ignoring ROCM_MOE_PLUGIN=%r: it must be one of %s", value, ", ".join(_FLAGS)
        )
    return _FLAGS.get(value.lower())


def is_on(environ: Mapping[str, str], flag: str) -> bool:
    """Return whether one of SGLang's on/off variables is on, as SGLang reads it."""
    return environ.get(flag, "").lower() in SGLANG_TRUE_VALUES


@dataclass(frozen=True)
class Settings:
    router: str = "auto"
    linear: str = "auto"
    strict: bool = False
    report: Path | None = None
    experts: str = "auto"
    tuning: Path | None = None
    engine_version: str | None = None  # the release that an untagged engine is taken for
    autotune: bool = True
    cache: Path = Path("~/.cache/rocm-moe")  # where races are remembered
    block: str = "auto"
    norm_quant: str = "auto"
    warming: bool = False  # the race has no time limit, and logs its progress

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> Settings:
        """Read the switches. A misspelt value raises, so call this only if the plugin is on."""
        from .operators import OPERATORS  # late, so that a plugin that is off imports little

        for name in environ:
            if name.startswith("ROCM_MOE_") and name not in SWITCHES:
                logger.warning("ignoring %s: the switches are %s", name, ", ".join(SWITCHES))
        return cls(
            **{name: _mode(environ, name, op.backends.by_name) for name, op in OPERATORS.items()},
            strict=_FLAGS[_one_of(environ, "ROCM_MOE_STRICT", tuple(_FLAGS), "0")],
            report=_path(environ, "ROCM_MOE_REPORT"),
            tuning=_path(environ, "ROCM_MOE_TUNING"),
            engine_version=_version(environ, "ROCM_MOE_ENGINE_VERSION"),
            autotune=_FLAGS[_one_of(environ, "ROCM_MOE_AUTOTUNE", tuple(_FLAGS), "1")],
            warming=_FLAGS[_one_of(environ, "ROCM_MOE_WARMING", tuple(_FLAGS), "0")],
            cache=_path(environ, "ROCM_MOE_CACHE") or _default_cache(environ),
        )

    def mode(self, operator: str) -> str:
        """Return "auto", "off" or a backend's name."""
        return getattr(self, operator)

    def preferred(self, operator: str) -> str | None:
        """Return the backend that is named for an operator, if one is."""
        mode = self.mode(operator)
        return None if mode in ("auto", "off") else mode


def _mode(environ: Mapping[str, str], operator: str, backends: Iterable[str]) -> Any:
    valid = dict.fromkeys((*_MODES, *backends))
    return _one_of(environ, f"ROCM_MOE_{operator.upper()}", tuple(valid), "auto")


def _path(environ: Mapping[str, str], name: str) -> Path | None:
    return Path(os.path.expanduser(environ[name])) if environ.get(name) else None


def _default_cache(environ: Mapping[str, str]) -> Path:
    caches = _path(environ, "XDG_CACHE_HOME")
    return caches / "rocm-moe" if caches else Settings.cache


def _version(environ: Mapping[str, str], name: str) -> str | None:
    value = environ.get(name, "").strip()
    if value and not re.fullmatch(r"[vV]?[0-9]{1,4}(\.[0-9]{1,4}){1,2}([.+a-z][\w.+]*)?", value):
        raise ValueError(f"{name}={value!r} is not valid; use a release number like 0.35.0")
    return value.lstrip("vV") or None


def _one_of(environ: Mapping[str, str], name: str, valid: tuple[str, ...], default: str) -> str:
    value = environ.get(name, "").strip() or default
    if value.lower() not in valid:
        raise ValueError(f"{name}={value!r} is not valid; use one of {', '.join(valid)}")
    return value.lower()

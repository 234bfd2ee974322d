"""The engine releases that we have read, and the terms on which the plugin is a guest in others."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..planning.selection import EITHER, EngineKernel, Ownership

if TYPE_CHECKING:
    from packaging.version import Version

SWITCH = "ROCM_MOE_ENGINE_VERSION"
ONLY_WINNERS = "a guest serves only what has won a race"
KEEPS_WEIGHTS = "a guest changes no weight"
NO_READING = "no layout that we read gives the engine's result"


class Releases(NamedTuple):
    """An engine's known releases, from `first` to any that begins with `last`."""

    engine: str
    first: str
    last: str
    guest_fuses_norms: bool = False

    def known(self, own: str, environ: Mapping[str, str]) -> Version | None:
        """Return the version that a build is taken for, or None if we are its guest."""
        return _known(self, environ.get(SWITCH, "").strip() or own)

    def guest_note(self, own: str, environ: Mapping[str, str]) -> str | None:
        """Return why the plugin is a guest in a build and what that costs, or None if it is not."""
        if self.known(own, environ):
            return None
        stated = environ.get(SWITCH, "").strip() or own
        norms = "only norms that it has read and tried" if self.guest_fuses_norms else "no norm"
        return (
            f"the plugin knows {self.engine} {self.first} to {self.last}, not {stated}. So it "
            f"shuffles and repacks no weight, fuses {norms}, repairs no fault of the engine's, and "
            "serves only layers that agree and win a race. If this build has a known release's "
            f"code, name that in {SWITCH}"
        )


@functools.cache
def _known(releases: Releases, stated: str) -> Version | None:
    from packaging.version import InvalidVersion, Version

    try:
        version = Version(stated)
    except InvalidVersion:  # "dev"
        return None
    first, last = Version(releases.first).release, Version(releases.last).release
    return version if first <= version.release and version.release[:2] <= last else None


def as_guest(kernel: EngineKernel, layout: str | None = None) -> EngineKernel:
    """Return the engine's kernel without what only a known release tells of it.

    `layout` is that of its weights. A router has none.
    """
    weights = Ownership("engine", layout) if layout else EITHER
    unknown = {"is_wrong": False, "is_tuned": False, "vendor": None, "same_as": None}
    return replace(kernel, keep=ONLY_WINNERS, weights=weights, **unknown)  # type: ignore[arg-type]

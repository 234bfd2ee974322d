"""Which builds of vLLM the plugin hooks. Within these, each hook probes for its own seams."""

from __future__ import annotations

import vllm

from ...settings import Settings
from . import compat

OLDEST, NEWEST = (0, 26), (0, 36)
_SWITCH = "ROCM_MOE_ENGINE_VERSION"


def release_refusal(settings: Settings) -> str | None:
    """Return why this vLLM is not hooked at all. Nightlies of the next release are."""
    version = compat.version()
    is_next_nightly = version.is_prerelease and version.release[:2] == (NEWEST[0], NEWEST[1] + 1)
    if OLDEST <= version.release[:2] <= NEWEST or is_next_nightly:
        return None
    known = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    return (
        f"it knows vLLM {known}, not {settings.engine_version or vllm.__version__}. "
        f"For a build without a tag, set {_SWITCH} to the release that it was built from"
    )


def shuffle_refusal() -> str | None:
    """Return why no weight is shuffled: no probe can show that a newer model leaves it unread."""
    if compat.version().release[:2] <= NEWEST:
        return None
    return "this vLLM's models are newer than the allow-list ({}={}.{} overrides)".format(
        _SWITCH, *NEWEST
    )

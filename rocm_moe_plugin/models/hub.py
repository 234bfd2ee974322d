"""Finding the `config.json` of a Hugging Face model: in the local cache, or else on the Hub."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path


class NotFoundError(LookupError):
    """The model is not cached. The message says why it was not downloaded."""


def is_id(model: str) -> bool:
    """Return whether this has the form "owner/name", and does not look like a path."""
    return bool(re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", model)) and model[-5:] != ".json"


def find_config(model: str) -> Path:
    """Return the path of the model's `config.json`. No other file is ever downloaded."""
    return _cached(model) or _downloaded(model)


def _cached(model: str) -> Path | None:
    """Look in the cache without `huggingface_hub`, which a bare Python lacks."""
    environ = os.environ
    home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    folder = Path(os.path.expanduser(cache), f"models--{model.replace('/', '--')}")
    paths = sorted(filter(os.path.isfile, folder.glob("snapshots/*/config.json")))
    with suppress(OSError, ValueError):  # a download of one commit leaves no refs/main
        main = (folder / "refs/main").read_text().strip()
        paths = [path for path in paths if path.parent.name == main] or paths
    return max(paths, key=os.path.getmtime, default=None)


def _downloaded(model: str) -> Path:
    try:
        from huggingface_hub import constants, hf_hub_download
    except ImportError:
        raise NotFoundError("huggingface_hub is not installed to fetch it") from None
    if constants.HF_HUB_OFFLINE:
        raise NotFoundError("HF_HUB_OFFLINE is set")
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # its own errors, and those of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise NotFoundError(f"fetching it raised {type(error).__name__}: {reason:.100}") from None

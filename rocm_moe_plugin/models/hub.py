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
    """Return the cached file of the main branch, or else of the commit that was fetched last."""
    from huggingface_hub import constants, try_to_load_from_cache

    with suppress(OSError, ValueError):  # an unreadable cache, or an id that the Hub forbids
        if isinstance(path := try_to_load_from_cache(model, "config.json"), str):
            return Path(path)
    # A download of one commit records no branch, and the library finds it only by its hash.
    folder = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    paths = filter(os.path.isfile, folder.glob("snapshots/*/config.json"))
    return max(paths, key=os.path.getmtime, default=None)


def _downloaded(model: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    if constants.HF_HUB_OFFLINE:
        raise NotFoundError("HF_HUB_OFFLINE is set")
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # its own errors, and those of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise NotFoundError(f"fetching it raised {type(error).__name__}: {reason:.100}") from None

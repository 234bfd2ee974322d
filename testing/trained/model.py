"""The trained model: its download, and the cache of what is derived from it."""

import hashlib
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import cached_assets_path, snapshot_download

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"  # 24 layers; softmax top-8 of 32 experts
HERE = Path(__file__).parent
TEXT = (HERE / "text.txt").read_text(encoding="utf-8")


class DownloadError(RuntimeError):
    """The model is neither in the Hugging Face cache nor within reach."""


def download():
    """Return the folder of the original bf16 checkpoint, downloading it the first time."""
    try:
        folder = Path(snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
        (folder / "model.safetensors").stat()  # offline, the client returns a partial download
    except Exception as error:  # the client passes on its HTTP library's own errors
        raise DownloadError(
            f"{NAME} (2.7 GB) could not be downloaded from Hugging Face, and is not in its cache. "
            "Check the network, HF_HUB_OFFLINE and HF_ENDPOINT, or point HF_HOME at a cache that "
            f"has it. The client said: {type(error).__name__}: {error}"
        ) from error
    return folder


def cached(name, sources, write):
    """Return the folder that `write(folder)` fills, reusing it until one of `sources` changes.

    The folders are in Hugging Face's assets cache, which HF_ASSETS_CACHE moves.
    """
    content = NAME.encode() + b"".join((HERE / source).read_bytes() for source in sources)
    root = cached_assets_path("rocm-moe-plugin", "trained", name)
    folder = root / hashlib.sha256(content).hexdigest()[:12]
    if not folder.exists():
        with _renamed_when_complete(folder) as draft:
            write(draft)
    return folder


@contextmanager
def _renamed_when_complete(folder):
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    try:
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""Tests on a trained model, which they download. `make test-trained` runs them."""

import pytest
from huggingface_hub.utils import disable_progress_bars

from testing.trained.layer import TrainedLayer
from testing.trained.model import DownloadError, download

disable_progress_bars()


def _or_exit(load):
    """Without the model nothing is shown, so the run fails, with one message and no traceback."""
    try:
        return load()
    except DownloadError as error:
        pytest.exit(str(error), returncode=1)


@pytest.fixture(scope="session")
def tokenizer():
    folder = _or_exit(download)
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="session")
def layer():
    return _or_exit(lambda: TrainedLayer("cuda"))

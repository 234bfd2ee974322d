"""The same tests run our Triton kernels on a GPU where there is one, and interpreted otherwise."""

import gc
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from testing.interpreter import quicken

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # the tensors are tiny, and each core has a worker
quicken()
gc.set_threshold(100_000)  # an engine's imports make each collection slow

DOUBLES = Path(__file__).parents[1] / "testing/doubles"


# Each engine has an environment of its own, as JAX has, and the trained model must be asked for.
collect_ignore = [
    "trained",
    "jax",
    *(f"engines/{e}" for e in ("vllm", "sglang") if not find_spec(e)),
]
collect_ignore += [] if find_spec("transformers") else ["transformers"]


def pytest_collection_modifyitems(items):
    # The longest first, so that the workers finish together.
    items.sort(key=lambda item: [not item.get_closest_marker(m) for m in ("engine", "xdist_group")])
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _forget_the_machine():
    """Drop what the package has cached about its device, libraries and tables."""
    for name, module in list(sys.modules.items()):
        if name.startswith("rocm_moe_plugin."):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(gpu)` makes CPU tensors count as that GPU's, with the doubles as its libraries."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter: hide the GPU with CUDA_VISIBLE_DEVICES=")

    def apply(gpu, **aiter_settings):
        from rocm_moe_plugin.runtime import device

        monkeypatch.syspath_prepend(DOUBLES)
        settings = {"gfx": gpu.arch, "cus": gpu.compute_units, **aiter_settings}
        monkeypatch.setenv("AITER_DOUBLE", json.dumps(settings))
        _forget_the_machine()
        monkeypatch.setattr(device, "describe", lambda where: gpu)
        import aiter

        aiter.calls.clear()
        return aiter

    yield apply
    monkeypatch.undo()
    _forget_the_machine()


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Paths at which aiter, and so the plugin, looks for its tables, by layout."""
    from rocm_moe_plugin.aiter_tables.installed import GEMM_FAMILIES
    from testing.machines import TABLE_HEADER

    paths = {layout: tmp_path / f"{layout}.csv" for layout in GEMM_FAMILIES}
    for layout, path in paths.items():
        path.write_text(TABLE_HEADER + "\n")
        monkeypatch.setenv(GEMM_FAMILIES[layout].variable, str(path))
    return paths


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """An empty Hugging Face cache, with the Hub out of this process's reach."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))  # the library reads it on import
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture(autouse=True)
def _no_remembered_races(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_MOE_CACHE", str(tmp_path / "races"))

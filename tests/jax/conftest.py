"""The JAX tests need no torch, so `make test-jax` runs them without the suite's own conftest.

With a GPU they run our kernels on it. With none they run the fallback, and emulate AMD GPUs.
"""

import os

import jax
import pytest

os.environ.pop("TRITON_INTERPRET", None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start other processes
jax.config.update("jax_num_cpu_devices", 4)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def fresh():
    """Forget what has been chosen and traced, before the test and after it."""
    from rocm_moe_plugin.jax import choice
    from rocm_moe_plugin.runtime import libraries

    def forget():
        for cached in choice.choose, choice._warn_of_fallback, libraries.missing, libraries._load:
            cached.cache_clear()
        jax.clear_caches()

    forget()
    yield
    forget()

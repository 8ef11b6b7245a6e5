"""Settings shared by the tests and the doctests."""

import os

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _short_arrays():
    with np.printoptions(precision=4, suppress=True):
        yield


@pytest.fixture(autouse=True, scope="session")
def _modules_share_compiled_code(tmp_path_factory):
    folder = jax.config.jax_compilation_cache_dir or str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Each compiled kernel holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def compilations(caplog):
    """A function that counts the kernels compiled so far in this test."""
    with jax.log_compiles():
        yield lambda: sum("Finished XLA compilation" in r.getMessage() for r in caplog.records)

"""Settings and fixtures for the whole suite."""

import gc
import os
import re
import signal

# The models are tiny, and threads that share a core spend their time waiting. NumPy reads this when it is imported.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

from longstride.platform.user_cache import cache_folder
from tests.backends import GPU
from tests.interpreter import use_interpreter

torch.set_num_threads(1)

os.environ["USE_HUB_KERNELS"] = "0"  # transformers, the oracle, then runs its own code and fetches none

# A shell starts a background job with SIGINT ignored. The processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not GPU:
    use_interpreter()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPU_TEST_PATTERN = re.compile(rb"\b(TRITON|TRITON_ON_GPU|NATIVE|ALL)\b|mark\.gpu")


def pytest_ignore_collect(collection_path, config):
    """Makes `-m gpu` skip the files that name no GPU back end, so that it runs without the C++ and the HTTP stack."""
    if config.option.markexpr != "gpu":
        return None

    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    has_gpu_tests = any(GPU_TEST_PATTERN.search(file.read_bytes()) for file in files)
    return None if has_gpu_tests else True


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Freezes what collection imports. It is never freed, so the garbage collector need not search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Freezes what outlives a file's tests, which is mostly the modules that they were the first to import."""
    yield
    if nextitem and nextitem.path != item.path:
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("gpu"):
        pytest.importorskip("triton")


@pytest.fixture(autouse=True, scope="session")
def private_cache_folder(tmp_path_factory):
    """Keeps what engines learn about this machine out of the user's cache. On a GPU, workers share compiled kernels."""
    folder = tmp_path_factory.mktemp("cache")
    if GPU:
        cubins = cache_folder("cubins")
        cubins.mkdir(parents=True, exist_ok=True)
        (folder / "cubins").symlink_to(cubins)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGSTRIDE_CACHE", str(folder))
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    if GPU:
        torch.manual_seed(0)
    else:  # the call above formats a traceback for each kind of GPU that has not started
        torch.default_generator.manual_seed(0)

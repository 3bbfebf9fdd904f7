import gc
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends import GPU
from tests.interpreter import use_interpreter

torch.set_num_threads(1)  # the models are tiny, and threads that share a core spend their time waiting

if not GPU:
    use_interpreter()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` skips the files that name no GPU back end, so it runs without the C++ and the HTTP stack."""
    if config.option.markexpr != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    wanted = (re.search(rb"\b(TRITON(_ON_CARD)?|NATIVE|ALL)\b|mark\.gpu", file.read_bytes()) for file in files)
    return None if any(wanted) else True


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("gpu"):
        pytest.importorskip("triton")


@pytest.fixture(autouse=True, scope="session")
def private_costs(tmp_path_factory):
    """Keeps what engines learn about this machine out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGSTRIDE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

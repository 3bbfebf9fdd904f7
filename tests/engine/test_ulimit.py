"""Under ulimit, caches are sized to the limit, or the start names it."""

import resource
from contextlib import closing, contextmanager

import psutil
import pytest

from longstride import LLM
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from tests.checkpoints import write_checkpoint
from tests.engines import generate, new_engine, random_prompt

LIMITS = {"ulimit -v": (resource.RLIMIT_AS, "vms"), "ulimit -d": (resource.RLIMIT_DATA, "data")}


@contextmanager
def limited(command, room):
    kind, figure = LIMITS[command]
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), figure) + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose default KV cache takes 4 GiB."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama", max_position_embeddings=2**17)
    return folder


@pytest.mark.parametrize("command", LIMITS)
def test_default_caches_fit_the_limit(folder, command):
    with limited(command, 2**30), closing(new_engine(folder, max_running_requests=None)) as engine:
        [(_, updates)] = generate(engine, [(random_prompt(5), SamplingParams(max_tokens=3))])
        assert len(updates) == 3
        assert 2**26 < engine.capacity.cache_tokens * 512 < 2**30


@pytest.mark.parametrize("command", LIMITS)
def test_a_limit_that_is_too_low_is_named(folder, command):
    with limited(command, 2**28), pytest.raises(LongstrideError, match=f"too little memory under `{command} "):
        LLM(folder)
    with limited(command, 2**30), pytest.raises(LongstrideError, match=f"raise the limit of `{command} "):
        new_engine(folder, max_total_tokens=2**22, max_running_requests=64)

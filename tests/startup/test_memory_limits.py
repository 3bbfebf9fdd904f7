"""Under ulimit or a container's limit, caches are sized to the limit, or the start names it."""

import resource
from contextlib import closing, contextmanager

import psutil
import pytest

from longstride import LLM
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.platform import cgroup
from longstride.platform.memory import Memory, host_memory
from tests.checkpoints import write_checkpoint
from tests.engines import generate, new_engine, random_prompt

LIMITS = {"ulimit -v": (resource.RLIMIT_AS, "vms"), "ulimit -d": (resource.RLIMIT_DATA, "data")}


@contextmanager
def limited(command, free_bytes):
    """Sets the soft limit that far above what the process uses."""
    kind, figure = LIMITS[command]
    used_bytes = getattr(psutil.Process().memory_info(), figure)
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (used_bytes + free_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(kind, (soft, hard))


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
        assert 2**26 < engine.capacity.kv_cache_tokens * 512 < 2**30


@pytest.mark.parametrize("command", LIMITS)
def test_a_limit_that_is_too_low_is_named(folder, command):
    with limited(command, 2**28), pytest.raises(LongstrideError, match=f"too little memory under `{command} "):
        LLM(folder)
    with limited(command, 2**30), pytest.raises(LongstrideError, match=f"raise the limit of `{command} "):
        new_engine(folder, max_total_tokens=2**22, max_running_requests=64)


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "stat"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon 300\nfile 600"),
        ("5:cpu:/other\n4:memory:/pod/box", "memory", "memory.limit_in_bytes", "total_cache 600\ntotal_rss 300"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, folder, limit_file, stat):
    (tmp_path / folder).mkdir()
    (tmp_path / "self").write_text(membership)
    (tmp_path / folder / limit_file).write_text("1000\n")
    (tmp_path / folder / "memory.stat").write_text(stat)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    assert host_memory() == Memory(700, 1000)

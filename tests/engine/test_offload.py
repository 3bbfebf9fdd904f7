"""Prefixes come back from the host cache and the disk cache with the bits of a cold run."""

import logging
import shutil
import threading
import time
from contextlib import closing, contextmanager
from itertools import product
from unittest import mock

import pytest
import torch

from longstride.cache.offload import disk_reader
from longstride.cache.offload.copier import CpuCopier
from longstride.cache.offload.files import CacheFiles
from longstride.cache.offload.host_cache import HostCache
from longstride.cache.offload.worker import TransferWorker
from longstride.config.sampling_params import SamplingParams
from longstride.engine.request import RequestStatus
from longstride.errors import LongstrideError
from longstride.startup import offload_setup
from tests.adapters import AdaptedPrompt, random_adapter
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.deepseek import VERSIONS, write_deepseek
from tests.engines import (
    assert_all_free,
    drain,
    generate,
    new_engine,
    random_prompt,
    step,
    submit,
    updates_of,
    without_ids,
)
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.speculation.drafters import write_target_and_drafter

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])

PARAMS = SamplingParams(max_tokens=6, temperature=1, seed=1, logprobs=2, ignore_eos=True)
PROMPTS = [random_prompt(340, seed, vocab_size=90) for seed in range(3)]
NUM_CACHED = 320  # whole pages on a CPU and on a GPU
ONE_PROMPT = {"context_length": 384, "max_total_tokens": 384, "max_running_requests": 2}
HOST = {"prefix_cache_host_gb": 0.05}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {"qwen3_5": tmp_path_factory.mktemp("qwen3_5")}
    write_checkpoint(made["qwen3_5"], "qwen3_5", **SHARDABLE_GDN)
    for family in ("llama", "mistral", "gpt_oss", "nemotron_h", "qwen4_exp", "gemma4"):
        made[family] = tmp_path_factory.mktemp(family)
        write_checkpoint(made[family], family)
    return made


def run(engine, prompt, params=PARAMS):
    """Returns how many tokens were cached, and the output."""
    [(request, updates)] = generate(engine, [(prompt, params)])
    return request.cached_tokens, without_ids(updates)


def finish_writes(engine):
    engine.scheduler.kv_cache.offloader.finish_writes(max_seconds=60)


def stored(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def check_both_caches(start_engine, cache_dir):
    """Each prompt evicts the one before it. They come back from the host, and after a restart from disk."""
    with start_engine(**ONE_PROMPT, **HOST, prefix_cache_dir=cache_dir) as engine:
        expected = []
        for prompt in PROMPTS:
            expected.append((NUM_CACHED, run(engine, prompt)[1]))
            finish_writes(engine)
        assert [run(engine, prompt) for prompt in PROMPTS] == expected
        assert engine.stats().num_host_hit_tokens > 2 * NUM_CACHED
        assert engine.stats().num_disk_hit_tokens == 0
        assert_all_free(engine)

    with start_engine(**ONE_PROMPT, prefix_cache_host_gb=0, prefix_cache_dir=cache_dir) as engine:
        assert [run(engine, prompt) for prompt in PROMPTS] == expected
        assert engine.stats().num_disk_hit_tokens == 3 * NUM_CACHED
        assert engine.stats().num_failed_loads == 0


@backends
@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [("qwen3_5", "auto"), ("llama", "fp8_e4m3"), ("mistral", "auto"), ("gpt_oss", "fp8_e4m3")],
)
def test_pages_and_snapshots_come_back(folders, tmp_path, backend, family, kv_cache_dtype):
    def start_engine(**options):
        return closing(new_engine(folders[family], backend, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, **options))

    check_both_caches(start_engine, tmp_path)


@pytest.mark.parametrize("family", ["nemotron_h", "qwen4_exp", "gemma4"])
def test_mamba_states_index_keys_and_shared_kv_come_back(folders, tmp_path, family):
    check_both_caches(lambda **options: closing(new_engine(folders[family], **options)), tmp_path)


@pytest.mark.parametrize("version", VERSIONS)
def test_compressed_kv_and_window_caches_come_back(tmp_path, version):
    (tmp_path / "model").mkdir()
    write_deepseek(tmp_path / "model", version)
    check_both_caches(lambda **options: closing(new_engine(tmp_path / "model", **options)), tmp_path / "cache")


@pytest.mark.parametrize(("family", "tp", "dcp"), [("qwen3_5", 2, 1), ("llama", 2, 2)])
def test_each_rank_gets_its_shard_back(folders, tmp_path, family, tp, dcp):
    check_both_caches(lambda **options: threaded_engine(folders[family], tp=tp, dcp=dcp, **options), tmp_path)


def test_a_draft_models_cache_comes_back(tmp_path):
    """The output would be the same without it, but the draft tokens would not."""
    _, _, options = write_target_and_drafter(tmp_path, "dflash-early")
    options |= {"prefix_cache_dir": tmp_path / "cache", "speculative_verify": "fixed", "speculative_mix": "none"}

    def draft_tokens():
        with closing(new_engine(tmp_path, **ONE_PROMPT, **options)) as engine:
            process_results = mock.Mock(wraps=engine.scheduler.process_results)
            engine.scheduler.process_results = process_results
            num_cached, _ = run(engine, PROMPTS[0])
        results = [call.args[1] for call in process_results.call_args_list]
        return num_cached, [samples["logprob"].tolist() for each in results for samples in each.draft_samples]

    _, cold_drafts = draft_tokens()
    assert cold_drafts
    assert draft_tokens() == (NUM_CACHED, cold_drafts)


def test_files_serve_only_an_engine_with_the_same_bits(folders, tmp_path):
    def num_cached(folder, params=PARAMS, **options):
        with closing(new_engine(folder, prefix_cache_dir=tmp_path / "cache", **ONE_PROMPT | options)) as engine:
            return run(engine, PROMPTS[0], params)[0]

    copy = shutil.copytree(folders["llama"], tmp_path / "copy")
    assert num_cached(folders["llama"]) == 0
    assert num_cached(copy, threads=1, max_running_requests=3, enforce_eager=True) == NUM_CACHED

    assert num_cached(copy, SamplingParams(max_tokens=1, cache_salt="other")) == 0
    assert num_cached(copy, quantization="int8") == 0
    assert num_cached(copy, json_model_override_args={"rms_norm_eps": 0.1}) == 0
    with mock.patch.object(torch, "__version__", "99"):
        assert num_cached(copy) == 0
    if len(ISAS) > 1:
        assert num_cached(copy, backend=ISAS[-1]) == 0

    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert num_cached(copy) == 0


def test_files_serve_only_their_own_adapter_whatever_the_room_for_adapters(folders, tmp_path):
    options = ONE_PROMPT | {"prefix_cache_dir": tmp_path, "enable_lora": True}
    with closing(new_engine(folders["llama"], **options, max_loras=1, max_lora_rank=16)) as engine:
        first = AdaptedPrompt(PROMPTS[0], random_adapter(engine, 4))
        second = AdaptedPrompt(PROMPTS[0], random_adapter(engine, 4))
        _, cold = run(engine, first)

    with closing(new_engine(folders["llama"], **options, max_loras=2, max_lora_rank=32)) as engine:
        assert run(engine, PROMPTS[0])[0] == 0
        assert run(engine, second)[0] == 0
        assert run(engine, first) == (NUM_CACHED, cold)


def test_a_damaged_shard_on_one_rank_is_a_miss_on_all_and_is_replaced(folders, tmp_path):
    def run_once():
        with threaded_engine(folders["llama"], tp=2, prefix_cache_dir=tmp_path, **ONE_PROMPT) as engine:
            return run(engine, PROMPTS[0])

    _, cold = run_once()
    for rank_folder in tmp_path.glob("*/*"):
        root_first = sorted(stored(rank_folder), key=lambda path: -path.stat().st_mtime_ns)
        root_first[4].write_bytes(b"damaged")
        assert run_once() == (4 * 32, cold)
        assert run_once() == (NUM_CACHED, cold)


def test_a_flush_empties_both_caches_and_a_deleted_or_full_disk_costs_only_hits(folders, tmp_path, caplog):
    with closing(new_engine(folders["llama"], prefix_cache_dir=tmp_path, **ONE_PROMPT, **HOST)) as engine:
        cold = [run(engine, prompt) for prompt in PROMPTS]
        engine.flush_cache()
        assert run(engine, PROMPTS[0]) == cold[0]
        finish_writes(engine)
        assert len(stored(tmp_path)) == NUM_CACHED // 32

    with closing(new_engine(folders["llama"], prefix_cache_dir=tmp_path, **ONE_PROMPT)) as engine:
        shutil.rmtree(tmp_path)
        with mock.patch.object(CacheFiles, "write", side_effect=OSError("No space left on device")):
            assert [run(engine, prompt) for prompt in PROMPTS] == cold
            finish_writes(engine)
        assert engine.stats().num_failed_loads == 1
    assert [record.levelno for record in caplog.records if "No space" in record.message] == [logging.WARNING]


@contextmanager
def held(owner, method_name, thread_name=""):
    """Keeps calls of a method from starting until the block ends. The event is set once one is waiting."""
    is_waiting = threading.Event()
    released = threading.Event()
    method = getattr(owner, method_name)

    def call_later(*args):
        if thread_name in threading.current_thread().name:
            is_waiting.set()
            assert released.wait(20)
        return method(*args)

    with mock.patch.object(owner, method_name, call_later):
        try:
            yield is_waiting
        finally:
            released.set()


def test_a_page_that_is_overwritten_before_its_copy_is_not_written(folders, tmp_path):
    with closing(new_engine(folders["llama"], prefix_cache_dir=tmp_path, **ONE_PROMPT)) as engine:
        with held(CpuCopier, "copy_out"):
            cold = [run(engine, prompt)[1] for prompt in PROMPTS]
        finish_writes(engine)
        assert [run(engine, prompt)[1] for prompt in PROMPTS] == cold


@pytest.mark.parametrize(
    ("backend", "family"),
    [*product(ISAS[:1], ["llama", "nemotron_h"]), pytest.param("triton", "qwen3_5", marks=TRITON_ON_GPU.marks)],
)
def test_a_slow_disk_gets_evicted_prefixes_from_the_host_cache(folders, tmp_path, backend, family):
    options = ONE_PROMPT | {"prefix_cache_dir": tmp_path, "dtype": "bfloat16"}
    with closing(new_engine(folders[family], backend, **options, **HOST)) as engine, held(CacheFiles, "write"):
        expected = [(NUM_CACHED, run(engine, prompt)[1]) for prompt in PROMPTS]

    with closing(new_engine(folders[family], backend, **options)) as engine:
        assert [run(engine, prompt) for prompt in PROMPTS] == expected


def test_each_rank_copies_again_what_moves_to_the_host_cache_during_a_write(folders, tmp_path):
    options = ONE_PROMPT | {"prefix_cache_dir": tmp_path, "tp": 2}
    with threaded_engine(folders["qwen3_5"], **options, **HOST) as engine, held(CpuCopier, "copy_out", "disk-write"):
        expected = [(NUM_CACHED, run(engine, prompt)[1]) for prompt in PROMPTS]

    with threaded_engine(folders["qwen3_5"], **options) as engine:
        assert [run(engine, prompt) for prompt in PROMPTS] == expected


def test_nothing_is_written_once_collectives_are_interrupted(folders, tmp_path):
    """An engine that is dropped stops its ranks with no failure, and a GPU's step in flight then computes nonsense."""
    with threaded_engine(folders["llama"], tp=2, prefix_cache_dir=tmp_path, **ONE_PROMPT) as engine:
        with held(CpuCopier, "copy_out") as is_copying:
            run(engine, PROMPTS[0])
            engine.scheduler.kv_cache.offloader.finish_writes(max_seconds=0)
            assert is_copying.wait(20)
            engine.ranks.close()
        disk = engine.scheduler.transfers.worker.disk
        disk._writer.submit(lambda: None).result()
        assert disk.files.num_bytes == 0


def test_a_block_of_the_host_cache_that_is_reused_before_its_copy_is_not_written(folders, tmp_path):
    options = ONE_PROMPT | {"prefix_cache_dir": tmp_path}
    page_bytes = new_engine(folders["llama"], **ONE_PROMPT, **HOST).scheduler.transfers.plan.host.block_bytes
    host_gb = 14 * page_bytes / 2**30
    with (
        closing(new_engine(folders["llama"], **options, prefix_cache_host_gb=host_gb)) as engine,
        held(HostCache, "read") as is_reading,
    ):
        with held(CacheFiles, "create_folder"):
            cold = [run(engine, prompt)[1] for prompt in PROMPTS[:2]]
        assert is_reading.wait(20)
        cold.append(run(engine, PROMPTS[2])[1])

    with closing(new_engine(folders["llama"], **options)) as engine:
        num_cached, outputs = zip(*(run(engine, prompt) for prompt in PROMPTS), strict=True)
    assert list(outputs) == cold
    assert num_cached[0] < NUM_CACHED
    assert num_cached[1:] == (NUM_CACHED, NUM_CACHED)


def test_steps_go_on_during_a_load_which_choices_share(folders, tmp_path):
    options = ONE_PROMPT | {"max_total_tokens": 640, "prefix_cache_dir": tmp_path}
    with closing(new_engine(folders["qwen3_5"], **options)) as engine:
        _, cold = run(engine, PROMPTS[0])

    with closing(new_engine(folders["qwen3_5"], **options)) as engine:
        with held(CpuCopier, "copy_in"):
            aborted, *choices = [submit(engine, PROMPTS[0], PARAMS) for _ in range(3)]
            short = submit(engine, [1, 2, 3], PARAMS)
            while not short.finished:
                step(engine)
            assert {request.status for request in choices} == {RequestStatus.LOADING}
            assert engine.stats().num_waiting == 3
            engine.abort(aborted.request_id)

        updates = drain(engine)
        assert [(request.cached_tokens, updates_of(request, updates)) for request in choices] == [
            (NUM_CACHED, cold)
        ] * 2
        assert_all_free(engine)


def test_a_read_that_hangs_is_a_miss_and_overwrites_nothing_when_it_returns(folders, tmp_path, monkeypatch, caplog):
    options = ONE_PROMPT | {"prefix_cache_dir": tmp_path}
    with closing(new_engine(folders["qwen3_5"], **options)) as engine:
        cold = []
        for prompt in PROMPTS:
            cold.append(run(engine, prompt))
            finish_writes(engine)

    with closing(new_engine(folders["qwen3_5"], **options)) as engine:
        reader = engine.scheduler.transfers.worker.disk.reader
        with monkeypatch.context() as patch, mock.patch.object(CpuCopier, "copy_in") as copy_in:
            patch.setattr(disk_reader, "HUNG_SECONDS", 0.05)
            with held(CacheFiles, "_checksum", "disk-read"):
                assert [run(engine, prompt) for prompt in PROMPTS[:2]] == cold[:2]
                assert engine.stats().num_failed_loads == 1  # the second prompt did not wait for the disk
                assert_all_free(engine)
            while reader._start_times:
                time.sleep(0.001)
        copy_in.assert_not_called()
        assert run(engine, PROMPTS[2]) == (NUM_CACHED, cold[2][1])
    assert [record.levelno for record in caplog.records if " hangs;" in record.message] == [logging.WARNING]


def test_a_load_that_an_exception_has_orphaned_ends_before_the_next_step(folders, tmp_path, monkeypatch):
    options = ONE_PROMPT | {"prefix_cache_dir": tmp_path}
    with closing(new_engine(folders["llama"], **options)) as engine:
        run(engine, PROMPTS[0])

    with closing(new_engine(folders["llama"], **options)) as engine:
        events = []
        copy_in = CpuCopier.copy_in
        start_load = TransferWorker._start_load
        has_begun = threading.Event()

        def copy_slowly(*args):
            has_begun.set()
            time.sleep(0.1)
            copy_in(*args)
            events.append("loaded")

        def start_and_raise(*args):
            start_load(*args)
            assert has_begun.wait(20)
            raise KeyboardInterrupt

        monkeypatch.setattr(CpuCopier, "copy_in", copy_slowly)
        monkeypatch.setattr(TransferWorker, "_start_load", start_and_raise)
        with pytest.raises(KeyboardInterrupt):
            run(engine, PROMPTS[0])
        drain(engine)
        assert events == ["loaded"]
        assert_all_free(engine)


def test_the_host_cache_does_not_grow_while_memory_is_short(folders, monkeypatch):
    monkeypatch.setattr(offload_setup, "MIN_FREE_FRACTION", 100)
    engine = new_engine(folders["llama"], **ONE_PROMPT, **HOST)
    assert [run(engine, prompt)[0] for prompt in PROMPTS * 2] == [0] * 6
    assert engine.stats().host_cache_bytes == 0


def test_a_folder_that_cannot_be_used_is_refused(folders, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LongstrideError, match="cannot use --prefix-cache-dir"):
        new_engine(folders["llama"], prefix_cache_dir=tmp_path / "file")

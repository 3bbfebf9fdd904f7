"""What building an engine does before the first request, and how it refuses."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.startup.build import build_engine
from tests.backends import GPU
from tests.checkpoints import write_checkpoint
from tests.engines import generate, new_engine, random_prompt

START_AND_SERVE = """
import json, logging, sys
from pathlib import Path
import triton
from longstride.checkpoint.source import ModelSource
from longstride.startup.build import build_engine
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.frontend.request_builder import RequestBuilder

logging.basicConfig(level="INFO")
loaded = []
triton.knobs.runtime.jit_post_compile_hook = lambda **kernel: loaded.append(kernel["repr"])
options = EngineOptions(device="cuda", chunked_prefill_size=128, enforce_eager=sys.argv[2] == "1")
engine = build_engine(ModelSource(sys.argv[1]), options)
at_start = len(loaded)
for length in (1, 5, 16, 77, 128, 333):
    params = SamplingParams(max_tokens=9, top_p=0.5, logprobs=length % 3)
    engine.add(RequestBuilder(engine.info).build([7] * length, params))
    engine.step()
while engine.busy:
    engine.step()
built = {str(file): file.stat().st_mtime_ns for file in Path(triton.knobs.cache.dir).rglob("*.cubin")}
print(json.dumps({"at_start": at_start, "while_serving": loaded[at_start:], "built": built}))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, dtype=torch.bfloat16)
    return folder


@pytest.mark.gpu
@pytest.mark.needs_gpu
def test_a_second_start_compiles_nothing_and_no_request_waits_for_a_compile(folder, tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    runs = []
    for enforce_eager in ("0", "0", "1"):
        command = [sys.executable, "-c", START_AND_SERVE, str(folder), enforce_eager]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "compile and capture" in done.stderr
        runs.append(json.loads(done.stdout))

    assert runs[0]["built"]
    for run in runs:
        assert run["at_start"]
        assert not run["while_serving"]
        assert run["built"] == runs[0]["built"]


def test_each_start_logs_its_phases_and_new_lengths_only_replay_captures(folder, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "longstride")
    for _ in range(2):
        caplog.clear()
        engine = build_engine(ModelSource(folder), EngineOptions(device="cpu"))
        assert all(phase in caplog.text for phase in ("device", "files", "weights", "compile and capture"))
        for operation in ("capture", "linear", "prepare_metadata"):
            monkeypatch.setattr(engine.runner.kernels, operation, None)
        jobs = [(random_prompt(length), SamplingParams(max_tokens=3)) for length in (1, 5, 77, 333, 900)]
        assert [len(updates) for _, updates in generate(engine, jobs, [0, 1, 2, 3, 4])] == [3] * 5


def test_torchs_thread_setting_is_put_back(folder):
    before = torch.get_num_threads()
    build_engine(ModelSource(folder), EngineOptions(device="cpu", threads=1))
    assert torch.get_num_threads() == before


def test_the_instruction_set_can_be_chosen(folder):
    engine = build_engine(ModelSource(folder), EngineOptions(device="cpu", cpu_isa="portable"))
    assert "portable" in engine.runner.kernels.name
    with pytest.raises(LongstrideError, match=r"cannot run the instruction set mmx; choose from .*portable"):
        build_engine(ModelSource(folder), EngineOptions(device="cpu", cpu_isa="mmx"))


@pytest.mark.skipif(GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_asking_for_an_absent_gpu_names_the_way_out(folder, device):
    with pytest.raises(LongstrideError, match=f"cannot use --device {device}.*--device cpu"):
        build_engine(ModelSource(folder), EngineOptions(device=device))


def test_a_failed_allocation_is_explained(folder, monkeypatch):
    monkeypatch.setattr("longstride.engine.model_runner.Cache", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(LongstrideError, match=r"out of memory.*--mem-fraction-static"):
        new_engine(folder, "reference")


def test_a_tp_worker_under_torchrun_is_refused_an_engine(folder, monkeypatch):
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LongstrideError, match="only rank 0 has an engine"):
        build_engine(ModelSource(folder), EngineOptions(device="cpu", tp_size=2))

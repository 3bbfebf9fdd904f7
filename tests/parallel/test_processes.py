"""Ranks as real processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch.distributed as dist

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels
from longstride.parallel import links
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt, submit, without_ids
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.server.running import LONGSTRIDE, client_for, server_process, wait_until
from tests.speculation.drafters import replace_proposals, write_target_and_drafter

JOBS = [(random_prompt(length), SamplingParams(max_tokens=12, seed=length, logprobs=3)) for length in (1, 3, 150, 170)]
# The same request, for an engine and for a server.
SHORT_JOB = JOBS[1]
SHORT_REQUEST = {"model": "m", "prompt": random_prompt(3), "max_tokens": 12, "seed": 3}
TWO_RANKS_FLAGS = ["--tp-size", "2", "--dcp-size", "2", "--device", "cpu"]


class Target(NamedTuple):
    folder: Path
    hf_model: object
    drafter_options: dict


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    hf_model, _, drafter_options = write_target_and_drafter(folder, "nextn", **SHARDABLE_GDN)
    return Target(folder, hf_model, drafter_options)


@pytest.fixture(scope="module")
def expected_tokens(target):
    """The output for the short request, from two ranks that are threads."""
    with threaded_engine(target.folder, tp=2, dcp=2) as engine:
        return generate_short_job(engine)


def new_cpu_engine(folder, tp=2, dcp=2, **options):
    return closing(new_engine(folder, threads=1, tp_size=tp, dcp_size=dcp, device="cpu", **options))


def generate_short_job(engine):
    [(_, updates)] = generate(engine, [SHORT_JOB])
    return [update.token for update in updates]


def send_short_request(address):
    with client_for(address) as client:
        completion = client.completions.create(**SHORT_REQUEST, extra_body={"return_token_ids": True})
    return completion.choices[0].token_ids


def worker_processes(engine):
    return [psutil.Process(link.process.pid) for link in engine.ranks._links]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def record_step_affinities(engine):
    """Returns a list to which the driver's CPUs are added at each step."""
    affinities = []
    launch = engine.runner.launch

    def recording_launch(batch):
        affinities.append(os.sched_getaffinity(0))
        return launch(batch)

    engine.runner.launch = recording_launch
    return affinities


def assert_cpus_are_divided(cpus_by_rank, allowed_cpus):
    assert set().union(*cpus_by_rank) == allowed_cpus
    are_disjoint = sum(map(len, cpus_by_rank)) == len(allowed_cpus)
    are_all_shared = all(cpus == allowed_cpus for cpus in cpus_by_rank)  # with fewer cores than ranks
    assert are_disjoint or are_all_shared


@pytest.mark.parametrize(("tp", "dcp"), [(2, 1), (4, 2)])
def test_processes_match_transformers_and_the_same_layout_with_every_feature_off(target, tp, dcp):
    with threaded_engine(target.folder, tp=tp, dcp=dcp, enforce_eager=True, disable_radix_cache=True) as engine:
        plain_runs = generate(engine, JOBS)
    for request, updates in plain_runs:
        assert logprob_errors(target.hf_model, request, updates).max() < 2e-3

    allowed_cpus = os.sched_getaffinity(0)
    with new_cpu_engine(target.folder, tp, dcp, speculative_verify="fixed", **target.drafter_options) as engine:
        driver_affinities = record_step_affinities(engine)
        replace_proposals(engine, [request.tokens.tolist() for request, _ in plain_runs], accuracy=0.7)

        assert completions(engine, JOBS) == [([], without_ids(updates)) for _, updates in plain_runs]
        assert engine.stats().num_prefix_hit_tokens == 128
        assert sum(engine.stats().num_accepted_by_position) > 10

        workers = worker_processes(engine)
        worker_cpus = [set(worker.cpu_affinity()) for worker in workers]
        assert_cpus_are_divided([driver_affinities[-1], *worker_cpus], allowed_cpus)
        assert os.sched_getaffinity(0) == allowed_cpus  # the caller's thread is bound only during a step
    assert all(map(has_exited, workers))


@pytest.mark.parametrize(
    ("signum", "cause"), [(signal.SIGKILL, "rank 2 was ended by SIGKILL"), (signal.SIGSTOP, "rank 2 has .* for 3 s")]
)
def test_a_worker_that_dies_or_hangs_in_a_step_is_named_and_all_ranks_stop(target, signum, cause):
    with new_cpu_engine(target.folder, tp=3, dcp=1, watchdog_timeout=3) as engine:
        submit(engine, random_prompt(5), SamplingParams())
        engine.step()
        workers = worker_processes(engine)

        workers[1].send_signal(signum)

        with pytest.raises(LongstrideError, match=cause):
            while engine.busy:
                engine.step()
        wait_until(lambda: all(map(has_exited, workers)))
        with pytest.raises(LongstrideError, match=cause):
            engine.step()


@pytest.fixture
def without_shared_memory(tmp_path, monkeypatch):
    """Makes ranks on this host use gloo, as ranks on several hosts do."""
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.memfd_create")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def test_a_worker_that_dies_during_a_long_load_is_an_error_and_the_next_engine_starts(
    target, expected_tokens, without_shared_memory, monkeypatch
):
    spawn_worker = links.spawn_worker
    pack = CpuKernels.pack
    processes = []

    def recording_spawn_worker(*args):
        link = spawn_worker(*args)
        processes.append(link.process)
        return link

    def kill_first_worker_and_pack(*args):
        if processes[0].poll() is None:
            processes[0].kill()
            time.sleep(1.5)  # longer than the grace period
        pack(*args)

    monkeypatch.setattr("longstride.parallel.ranks.GRACE_SECONDS", 0.5)
    monkeypatch.setattr(links, "spawn_worker", recording_spawn_worker)
    monkeypatch.setattr(CpuKernels, "pack", kill_first_worker_and_pack)

    with pytest.raises(LongstrideError, match="rank 1 was ended by SIGKILL"):
        new_cpu_engine(target.folder)
    with new_cpu_engine(target.folder) as engine:
        assert engine.ranks.parallel.tp_group.shared_buffer is None
        assert generate_short_job(engine) == expected_tokens


def test_workers_outlive_a_forked_child_of_the_driver(target):
    with new_cpu_engine(target.folder) as engine:
        expected = completions(engine, JOBS[:1])

        child_pid = os.fork()
        if child_pid == 0:
            try:
                engine.ranks.close()  # as the interpreter does at exit
                engine.ranks.check()
            except LongstrideError:
                os._exit(0)
            finally:
                os._exit(1)
        _, status = os.waitpid(child_pid, 0)

        assert status == 0
        assert completions(engine, JOBS[:1]) == expected


def test_a_server_continues_after_a_pause_and_drains_when_every_process_gets_sigterm(target):
    command = [*LONGSTRIDE, "serve", target.folder, *TWO_RANKS_FLAGS, "--watchdog-timeout", "2"]
    with server_process(command) as (process, address, _), client_for(address) as client:
        driver = psutil.Process(process.pid)
        [worker] = driver.children()

        driver.suspend()
        worker.suspend()
        time.sleep(2.5)  # longer than the watchdog's timeout
        driver.resume()
        worker.resume()

        long_request = SHORT_REQUEST | {"max_tokens": 800}
        stream = client.completions.create(**long_request, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        worker.terminate()
        driver.terminate()

        *_, last_chunk = stream
        assert last_chunk.choices[0].finish_reason == "length"
        assert process.wait() == 0
        assert has_exited(worker)


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_an_idle_server_ends_all_its_processes_when_a_rank_dies(target, expected_tokens, killed_rank):
    with server_process([*LONGSTRIDE, "serve", target.folder, *TWO_RANKS_FLAGS]) as (process, address, log):
        assert "speculation: NEXTN" in log
        assert send_short_request(address) == expected_tokens
        driver = psutil.Process(process.pid)
        processes = [driver, *driver.children()]

        processes[killed_rank].kill()

        assert process.wait() != 0
        assert f"rank {killed_rank} " in process.stderr.read()
        wait_until(lambda: all(map(has_exited, processes)))


def test_ranks_that_torchrun_starts_on_two_hosts_use_gloo_and_drain_together(target, expected_tokens):
    """The environment and the store are those of torchrun, but on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    env = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "longstride", "serve", target.folder, *TWO_RANKS_FLAGS, "--threads", "1"]

    with subprocess.Popen(command, env=env | {"RANK": "1"}) as worker:
        try:
            with server_process(command, env=env | {"RANK": "0"}) as (driver, address, _):
                worker.terminate()  # which only the driver may act on
                assert send_short_request(address) == expected_tokens

                driver.terminate()
                assert driver.wait() == 0
                assert worker.wait(60) == 0
        finally:
            worker.kill()

"""Ranks as real processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest
import torch.distributed as dist

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels
from longstride.parallel import links
from tests.engines import answers, generate, logprob_errors, new_engine, random_prompt, submit
from tests.parallel.test_layouts import HYBRID
from tests.parallel.threads import threaded_engine
from tests.server.running import LONGSTRIDE, client_for, server_process, wait_until
from tests.speculation.drafters import steer, write_pair

WORK = [(random_prompt(n), SamplingParams(max_tokens=12, seed=n, logprobs=3)) for n in (1, 3, 150, 170)]
PROMPT = {"model": "m", "prompt": random_prompt(3), "max_tokens": 12, "seed": 3}
LAYOUT = ["--tp-size", "2", "--dcp-size", "2", "--device", "cpu"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model, _, options = write_pair(folder, "nextn", **HYBRID)
    return folder, model, options


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def processes_of(engine):
    return [psutil.Process(link.process.pid) for link in engine.ranks._links]


def served_tokens(address):
    with client_for(address) as client:
        return client.completions.create(**PROMPT, extra_body={"return_token_ids": True}).choices[0].token_ids


def expected_tokens(folder):
    with threaded_engine(folder, tp=2, dcp=2) as engine:
        return [update[0] for update in answers(engine, WORK[1:2])[0][1]]


@pytest.mark.parametrize(("tp", "dcp"), [(2, 1), (2, 2), (4, 2), (4, 4)])
def test_a_layout_matches_transformers_and_itself_with_every_feature_off(pair, tp, dcp):
    folder, model, drafter = pair
    with threaded_engine(folder, tp=tp, dcp=dcp, enforce_eager=True, disable_radix_cache=True) as plain:
        runs = generate(plain, WORK)
    assert max(logprob_errors(model, *run).max() for run in runs) < 2e-3

    allowed = os.sched_getaffinity(0)
    options = {"tp_size": tp, "dcp_size": dcp, "device": "cpu", "speculative_verify": "fixed"}
    with closing(new_engine(folder, threads=1, **options, **drafter)) as engine:
        masks, launch = [], engine.runner.launch
        engine.runner.launch = lambda batch: masks.append(os.sched_getaffinity(0)) or launch(batch)
        steer(engine, [request.tokens for request, _ in runs], accuracy=0.7)
        assert answers(engine, WORK) == [([], [update[1:] for update in updates]) for _, updates in runs]
        assert engine.stats().num_prefix_hit_tokens == 128 and sum(engine.stats().num_accepted_by_position) > 10
        others = processes_of(engine)
        assert os.sched_getaffinity(0) == allowed
        masks = [masks[-1], *(set(other.cpu_affinity()) for other in others)]
        assert set().union(*masks) == allowed and (sum(map(len, masks)) == len(allowed) or masks == [allowed] * tp)
    assert all(map(gone, others))


@pytest.mark.parametrize(
    ("harm", "cause"), [(signal.SIGKILL, "rank 2 was ended by SIGKILL"), (signal.SIGSTOP, "rank 2 has .* for 3 s")]
)
def test_a_rank_that_dies_or_hangs_in_a_step_is_named_and_all_stop(pair, harm, cause):
    with closing(new_engine(pair[0], threads=1, tp_size=3, device="cpu", watchdog_timeout=3)) as engine:
        submit(engine, random_prompt(5), SamplingParams())
        engine.step()
        others = processes_of(engine)
        others[1].send_signal(harm)
        with pytest.raises(LongstrideError, match=cause):
            while engine.busy:
                engine.step()
        wait_until(lambda: all(map(gone, others)))
        with pytest.raises(LongstrideError, match=cause):
            engine.step()


def test_a_rank_that_dies_during_a_long_load_is_an_error_and_the_next_engine_starts(pair, monkeypatch):
    """Both are over gloo, as between hosts."""
    (pair[0] / "sitecustomize.py").write_text("import os\ndel os.memfd_create")
    monkeypatch.syspath_prepend(pair[0])
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("longstride.parallel.ranks.GRACE_SECONDS", 0.5)
    spawn, started, pack = links.spawn, [], CpuKernels.pack
    monkeypatch.setattr(links, "spawn", lambda *arguments: started.append(spawn(*arguments)) or started[-1])

    def slow_pack(*arguments):
        if started[0].process.poll() is None:
            started[0].process.kill()
            time.sleep(1.5)
        pack(*arguments)

    monkeypatch.setattr(CpuKernels, "pack", slow_pack)
    with pytest.raises(LongstrideError, match="rank 1 was ended by SIGKILL"):
        new_engine(pair[0], threads=1, tp_size=2, dcp_size=2, device="cpu")
    with closing(new_engine(pair[0], threads=1, tp_size=2, dcp_size=2, device="cpu")) as engine:
        assert engine.ranks.parallel.tp_group.shared_buffer is None
        assert [update[0] for update in answers(engine, WORK[1:2])[0][1]] == expected_tokens(pair[0])


def test_ranks_outlive_a_forked_child(pair):
    options = {"tp_size": 2, "dcp_size": 2, "device": "cpu"}
    with closing(new_engine(pair[0], threads=1, **options)) as engine:
        expected = answers(engine, WORK[:1])
        if (child := os.fork()) == 0:
            try:
                engine._stop_ranks()  # as the interpreter does at exit
                engine.ranks.check()
            except LongstrideError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert answers(engine, WORK[:1]) == expected


def test_a_server_goes_on_after_a_pause_and_drains_when_every_process_gets_sigterm(pair):
    command = [*LONGSTRIDE, "serve", pair[0], *LAYOUT, "--watchdog-timeout", "2"]
    with server_process(command) as (process, address, _), client_for(address) as client:
        leader = psutil.Process(process.pid)
        [worker] = leader.children()
        for rank in (leader, worker):
            rank.suspend()
        time.sleep(2.5)
        for rank in (leader, worker):
            rank.resume()
        stream = client.completions.create(**PROMPT | {"max_tokens": 800}, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        for rank in (worker, leader):
            rank.terminate()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert process.wait() == 0 and gone(worker)


@pytest.mark.parametrize("victim", [0, 1])
def test_an_idle_server_ends_whole_when_a_rank_dies(pair, victim):
    with server_process([*LONGSTRIDE, "serve", pair[0], *LAYOUT]) as (process, address, log):
        assert "speculation: NEXTN" in log and served_tokens(address) == expected_tokens(pair[0])
        ranks = [leader := psutil.Process(process.pid), *leader.children()]
        ranks[victim].kill()
        assert process.wait() != 0 and f"rank {victim} " in process.stderr.read()
        wait_until(lambda: all(map(gone, ranks)))


def test_ranks_that_a_launcher_starts_on_two_hosts_use_gloo_and_drain_together(pair):
    """The environment and the store are torchrun's, but on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared = os.environ | launcher | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "longstride", "serve", pair[0], *LAYOUT, "--threads", "1"]
    with subprocess.Popen(command, env=shared | {"RANK": "1"}) as other:
        try:
            with server_process(command, env=shared | {"RANK": "0"}) as (process, address, _):
                other.terminate()
                assert served_tokens(address) == expected_tokens(pair[0])
                process.terminate()
                assert (process.wait(), other.wait(60)) == (0, 0)
        finally:
            other.kill()

"""How `longstride serve` starts and ends when its engine has a process of its own."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest
import torch.distributed as dist

from tests.server.running import AS_ON_A_GPU, TIMEOUT_SECONDS, client_for, longstride_after, server_process, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the OpenAI client's word for /v1/completions

FLAGS = ["--device", "cpu", "--threads", "1", "--max-num-seqs", "2", "--max-num-batched-tokens", "64"]
LONG = {"model": "any", "prompt": [5], "max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}

# An engine that never gets ready. It has a child, as it would have a TP worker, and prints that child's id.
STUCK_ENGINE = """
import subprocess, time
from longstride.engine_process import main

def start_for_ever(channel, cleanup):
    channel.receive(timeout=None)
    print(subprocess.Popen(["sleep", "120"]).pid, flush=True)
    time.sleep(120)

main._ORPHAN_GRACE_SECONDS = 0
main._start_engine = start_for_ever
main.main()
"""


def serve_command(folder, *flags, setup=""):
    return [*longstride_after(f"{AS_ON_A_GPU}\n{setup}"), "serve", folder, *FLAGS, *flags]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_front_end_has_no_torch_and_drains_when_every_process_gets_sigterm(folder):
    command = serve_command(folder, "--disable-access-log")
    with server_process(command) as (process, address, log), client_for(address) as client:
        front_end = psutil.Process(process.pid)
        (engine,) = front_end.children()
        assert log.count("compile and capture") == 1
        assert "libtorch" in Path(f"/proc/{engine.pid}/maps").read_text()
        assert "libtorch" not in Path(f"/proc/{front_end.pid}/maps").read_text()
        assert not engine.net_connections("inet")

        stream = client.completions.create(**LONG)
        next(stream)
        engine.terminate()
        front_end.terminate()

        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert (process.stderr.read(), process.wait()) == ("", 0)
        assert has_ended(engine)


def test_ctrl_c_ends_open_requests_and_both_processes_quietly(folder):
    command = serve_command(folder, "--disable-access-log")
    with server_process(command, process_group=0) as (process, address, _), client_for(address) as client:
        (engine,) = psutil.Process(process.pid).children()
        engine.suspend()  # so that the request cannot finish first
        stream = client.completions.create(**LONG)
        engine.send_signal(signal.SIGINT)
        os.killpg(process.pid, signal.SIGINT)
        try:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        finally:
            engine.resume()

        assert (process.stderr.read(), process.wait()) == ("", 0)
        assert has_ended(engine)


@pytest.mark.parametrize(
    ("victim", "last_line"),
    [
        (0, "error: the front end's process has died; the engine has stopped"),
        (1, "error: the engine failed (the engine's process was ended by SIGKILL); start the server again"),
        (2, "error: the engine failed (rank 1 was ended by SIGKILL; all ranks have stopped); start the server again"),
    ],
    ids=["front end", "engine", "TP worker"],
)
def test_when_one_process_is_killed_all_end_with_an_error(folder, tmp_path, victim, last_line):
    command = serve_command(folder, "--tp-size", "2")
    with server_process(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as (process, address, _):
        front_end = psutil.Process(process.pid)
        (engine,) = front_end.children()
        (worker,) = engine.children()
        processes = [front_end, engine, worker]
        with client_for(address) as client:
            assert list(client.completions.create(**LONG | {"max_tokens": 2}))

        processes[victim].kill()
        assert last_line in process.stderr.read().splitlines()
        assert process.wait() == (-signal.SIGKILL if victim == 0 else 1)
        wait_until(lambda: all(map(has_ended, processes)))
    assert not list(tmp_path.iterdir())


def test_under_torchrun_rank_0s_engine_joins_the_other_rank(folder):
    """The environment and the store are torchrun's, but on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    command = serve_command(folder, "--tp-size", "2")

    def environment(rank):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        return os.environ | launcher | place

    with subprocess.Popen(command, env=environment(1)) as worker:
        try:
            with server_process(command, env=environment(0)) as (process, address, _), client_for(address) as client:
                assert len(psutil.Process(process.pid).children(recursive=True)) == 1
                assert not psutil.Process(worker.pid).children()
                chunks = list(client.completions.create(**LONG | {"max_tokens": 5}))
                assert chunks[-1].choices[0].finish_reason == "length"

                process.terminate()
                assert (process.wait(), worker.wait(TIMEOUT_SECONDS)) == (0, 0)
        finally:
            worker.kill()


def test_an_error_while_loading_is_one_line_with_status_1(folder):
    command = serve_command(folder, "--port", "0", "--context-length", "100000")
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: --context-length 100000")
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("victim", "signum", "status", "log"),
    [
        ("front end", signal.SIGTERM, 0, ""),
        ("front end", signal.SIGINT, 130, ""),
        ("front end", signal.SIGKILL, -9, "error: the front end's process has died; the engine has stopped\n"),
        ("engine", signal.SIGKILL, 1, "error: the engine's process was ended by SIGKILL while it loaded the model\n"),
    ],
)
def test_a_signal_while_the_engine_loads_ends_both_processes(folder, tmp_path, victim, signum, status, log):
    (tmp_path / "stuck_engine.py").write_text(STUCK_ENGINE)
    setup = (
        f"import sys; sys.path.append({str(tmp_path)!r})\n"
        "from longstride.engine_process import process; process.MAIN_MODULE = 'stuck_engine'"
    )
    command = serve_command(folder, "--port", "0", setup=setup)

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        engine = worker.parent()
        if victim == "engine":
            worker.kill()  # a real one watches the engine, and ends by itself
            engine.send_signal(signum)
        else:
            process.send_signal(signum)

        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS / 2)  # the engine and its child hold these pipes too
        assert (process.returncode, stderr) == (status, log)

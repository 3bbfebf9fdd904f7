"""Runs each rank as a process that takes itself for a host of its own, as under torchrun, but on loopback.

NCCL refuses two ranks on one GPU unless their host ids differ, and then joins them by sockets. CPU ranks use gloo.
"""

import faulthandler
import multiprocessing
import os
import pickle
import socket
import time
from contextlib import closing
from functools import partial
from unittest import mock

import torch.distributed as dist

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.parallel import all_reduce
from longstride.startup import rank_setup
from longstride.startup.build import build_engine
from longstride.startup.tp_worker import run_if_tp_worker
from tests.parallel import shared_gpu

TIME_LIMIT_SECONDS = 200
_SECONDS_AFTER_FAILURE = 5
_TRACEBACK_SECONDS = 100  # a rank that is still running then logs where it is

# The ranks are forked from a server that has imported these. None of them may touch a GPU on import.
_PRELOADED = [__name__, "longstride.frontend.request_builder", "longstride.kernels.triton", "pytest"]


def run_on_hosts(folder, options, drive):
    """Serves a model on `options["tp_size"]` ranks. Rank 0 calls `drive(engine)`. Returns the ranks' exit codes."""
    return run_processes(folder, options["tp_size"], partial(_serve, folder, options, drive))


def run_with_the_launcher(folder, options, drive):
    """Is `run_on_hosts` for a rank 0 that starts its own workers, as without torchrun. Returns its exit code."""
    [exit_code] = run_processes(folder, 1, partial(_launch_and_serve, folder, options, drive))
    return exit_code


def run_processes(folder, num_processes, run_rank):
    """Calls `run_rank()` in processes that have torchrun's environment, and returns their exit codes.

    Their logs are printed. One that outlasts the time limit, or rank 0's failure, is killed and has the code None.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    processes = []
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    try:
        for rank in range(num_processes):
            environment = os.environ | _host_environment(rank, num_processes, store.port)
            process = context.Process(target=_run_process, args=(rank, environment, folder, run_rank))
            process.start()
            processes.append(process)
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            if processes[0].exitcode:
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
        exit_codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
        for log in sorted(folder.glob("rank*.log")):
            print(f"{log.name}:\n{log.read_text()}")
    return exit_codes


def read_result(folder):
    """Returns what `drive` returned."""
    return pickle.loads((folder / "result.pickle").read_bytes())


def read_pid(folder, rank):
    return int((folder / f"rank{rank}.pid").read_text())


def _host_environment(rank, world_size, port):
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_HOSTID": f"host{rank}",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
    }


def _run_process(rank, environment, folder, run_rank):
    os.environ.update(environment)
    (folder / f"rank{rank}.pid").write_text(str(os.getpid()))
    with (folder / f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(_TRACEBACK_SECONDS)
    all_reduce.MAX_EXTRA_ONE_SHOT_BYTES = 16 * 1024  # so that at TP 4 a tiny model's tiers take both algorithms
    run_rank()


def _launch_and_serve(folder, options, drive):
    del os.environ["RANK"]
    with shared_gpu.sharing_the_first_gpu(), mock.patch.object(rank_setup, "WORKER_MODULE", shared_gpu.__name__):
        _serve(folder, options, drive)


def _serve(folder, options, drive):
    engine_options = EngineOptions(**options)
    run_if_tp_worker(str(folder), engine_options)
    with closing(build_engine(ModelSource(folder), engine_options)) as engine:
        result = drive(engine)
    (folder / "result.pickle").write_bytes(pickle.dumps(result))

"""Engines whose ranks are threads, which start in milliseconds and can use any back end."""

import socket
import threading
from contextlib import closing, suppress
from unittest import mock

from longstride.parallel.launch import RankPlacement
from longstride.parallel.links import Channel, Link
from longstride.parallel.ranks import RankCoordinator
from longstride.parallel.state import ParallelState
from longstride.startup.build import build_engine
from longstride.startup.tp_worker import run_tp_worker
from tests import engines
from tests.backends import new_kernels
from tests.ranks import new_thread_communicators

# Sizes that give a Gated DeltaNet enough heads to split.
SHARDABLE_GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}

_launch_lock = threading.Lock()  # Triton's interpreter keeps its state in globals


class _ThreadRanks(RankCoordinator):
    """Is connected before start-up begins, and has no watchdog."""

    def add_link(self, peer_rank, connection):
        channel = Channel(connection)
        self._links.append(Link(peer_rank, channel, channel))

    def claim_device(self, platform):
        return 1

    def connect(self, device, worker_module, work):
        pass


def new_rank_kernels(backend, dtype, num_threads=1):
    """Returns kernels with one thread, however many are asked for."""
    kernels = new_kernels(backend, dtype, 1)
    if backend == "triton":
        launch = kernels.gpu.launch

        def locked_launch(*args, **kwargs):
            with _launch_lock:
                launch(*args, **kwargs)

        kernels.gpu.launch = locked_launch
    return kernels


def _connect_ranks(tp_size, dcp_size, dcp_comm_backend, ep_size, shared_buffer_bytes):
    tp_groups = new_thread_communicators(tp_size, shared_buffer_bytes)
    dcp_groups = []
    for _ in range(tp_size // dcp_size):
        dcp_groups += new_thread_communicators(dcp_size, shared_buffer_bytes)

    all_ranks = []
    for rank in range(tp_size):
        parallel = ParallelState(rank, tp_size, dcp_size, dcp_comm_backend, tp_groups[rank], dcp_groups[rank], ep_size)
        all_ranks.append(_ThreadRanks(parallel, RankPlacement(rank, rank, tp_size), timeout_seconds=60))

    for rank in range(1, tp_size):
        driver_end, worker_end = socket.socketpair()
        all_ranks[0].add_link(rank, driver_end)
        all_ranks[rank].add_link(0, worker_end)
    return all_ranks


def threaded_engine(folder, backend="cpu", *, tp, dcp=1, shared_buffer_bytes=2**18, **options):
    """Returns a context manager that gives the engine.

    Without a shared buffer, collectives take the path that they take between hosts.
    """
    dcp_comm_backend = options.get("dcp_comm_backend", "a2a")
    driver, *workers = _connect_ranks(tp, dcp, dcp_comm_backend, options.get("ep_size", 1), shared_buffer_bytes)

    def run_worker(source, engine_options, ranks):
        with closing(ranks), suppress(EOFError, ConnectionError):
            run_tp_worker(source, engine_options, ranks, lambda dtype: new_rank_kernels(backend, dtype))

    def build_with_workers(source, engine_options, **kwargs):
        for worker in workers:
            threading.Thread(target=run_worker, args=(source, engine_options, worker), daemon=True).start()
        return build_engine(source, engine_options, ranks=driver, **kwargs)

    with (
        mock.patch.object(engines, "build_engine", build_with_workers),
        mock.patch.object(engines, "new_kernels", new_rank_kernels),
    ):
        return closing(engines.new_engine(folder, backend, tp_size=tp, dcp_size=dcp, **options))

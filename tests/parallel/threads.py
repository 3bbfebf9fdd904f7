"""Engines whose ranks are threads, which start in milliseconds and can take any back end."""

import socket
import threading
from contextlib import closing, suppress
from unittest import mock

from longstride.parallel.launch import Place
from longstride.parallel.links import Channel, Link
from longstride.parallel.ranks import Ranks
from longstride.parallel.state import ParallelState
from longstride.startup.build import build_engine
from longstride.startup.tp_worker import run_tp_worker
from tests import engines
from tests.backends import new_kernels
from tests.ranks import new_group

_LAUNCHING = threading.Lock()  # Triton's interpreter keeps its state in globals


class _ThreadRanks(Ranks):
    def claim_device(self, gpus):
        return 1

    def connect(self, device, module, work):
        """They are joined when they are made."""


def _new_kernels(backend, dtype, threads):
    kernels = new_kernels(backend, dtype, 1)
    if backend == "triton":
        launch = kernels.gpu.launch

        def in_turn(*arguments, **options):
            with _LAUNCHING:
                launch(*arguments, **options)

        kernels.gpu.launch = in_turn
    return kernels


def threaded_engine(folder, backend="cpu", *, tp, dcp=1, mailbox=2**18, **options):
    """A context manager. Without a mailbox, exchanges take the way of ranks on several hosts."""
    every, contexts = new_group(tp, mailbox), [peers for _ in range(tp // dcp) for peers in new_group(dcp, mailbox)]
    merge = options.get("dcp_comm_backend", "a2a")
    leader, *followers = (
        _ThreadRanks(ParallelState(rank, tp, dcp, merge, every[rank], contexts[rank]), Place(rank, rank, tp), 60)
        for rank in range(tp)
    )
    for rank, follower in enumerate(followers, 1):
        ours, theirs = map(Channel, socket.socketpair())
        leader._links.append(Link(rank, ours, ours))
        follower._links.append(Link(0, theirs, theirs))

    def follow(source, options, ranks):
        with closing(ranks), suppress(EOFError, ConnectionError):
            run_tp_worker(source, options, ranks, lambda dtype: _new_kernels(backend, dtype, 1))

    def start(source, options, **keywords):
        for follower in followers:
            threading.Thread(target=follow, args=(source, options, follower), daemon=True).start()
        return build_engine(source, options, ranks=leader, **keywords)

    with (
        mock.patch.object(engines, "build_engine", start),
        mock.patch.object(engines, "new_kernels", _new_kernels),
    ):
        return closing(engines.new_engine(folder, backend, tp_size=tp, dcp_size=dcp, **options))

"""Lets the ranks that `--tp-size` starts share one GPU. Run as a module, it is such a TP worker."""

import os
import runpy
from contextlib import contextmanager
from unittest import mock

from longstride.parallel.launch import RankPlacement
from longstride.parallel.ranks import RankCoordinator
from longstride.startup.rank_setup import WORKER_MODULE


@contextmanager
def sharing_the_first_gpu():
    with (
        mock.patch.dict(os.environ, NCCL_HOSTID=f"host{os.getpid()}"),
        mock.patch.object(RankPlacement, "gpu_index", 0),
        mock.patch.object(RankCoordinator, "claim_device", return_value=1),
    ):
        yield


if __name__ == "__main__":
    with sharing_the_first_gpu():
        runpy.run_module(WORKER_MODULE, run_name="__main__")

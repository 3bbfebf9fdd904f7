"""A TP worker: a rank other than 0. It has no scheduler, and repeats on its device what rank 0 does on its own."""

import logging
from typing import NoReturn

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.parallel import links
from longstride.parallel.launch import RankPlacement, find_rank_placement
from longstride.parallel.ranks import RankCoordinator
from longstride.startup.adapter_files import open_model
from longstride.startup.model_files import ModelFiles
from longstride.startup.parallel_setup import new_ranks
from longstride.startup.rank_setup import Backend, start_rank


def run_if_tp_worker(model: str, options: EngineOptions) -> None:
    """Returns at once, unless torchrun started this process as a rank other than 0. Then it works until it exits."""
    place = find_rank_placement(options.tp_size)
    if place.rank == 0:
        return
    source, options, _ = open_model(model, options)
    ranks = new_ranks(options, place)
    with ranks.collective_work(is_step=False):
        run_tp_worker(source, options, ranks)


def run_tp_worker(
    source: ModelSource, options: EngineOptions, ranks: RankCoordinator, backend: Backend | None = None
) -> NoReturn:
    """Loads this rank's shard, and then runs rank 0's commands for as long as the process lives."""
    started = start_rank(source, ModelConfig.read(source), options, backend, ranks)
    started.residency.serve_updates(started.runner)
    started.runner.broadcast.run_commands(started.transfers.run_message if started.transfers else None)


def run_spawned_worker() -> None:
    """Takes its rank and its model from the rank 0 that has started this process."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR)  # rank 0 gives the same notices
    link = links.inherit_link()
    assignment = link.commands.receive_json()
    rank = assignment["rank"]
    work = assignment["work"]

    options = EngineOptions(**work["options"])
    place = RankPlacement(rank=rank, local_rank=rank, local_world_size=options.tp_size)
    ranks = new_ranks(options, place, link)
    with ranks.collective_work(is_step=False):
        source = ModelFiles(work["model"], options, work["commits"])
        run_tp_worker(source, options, ranks)

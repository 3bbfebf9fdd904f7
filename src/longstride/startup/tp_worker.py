"""The process of a rank that rank 0 starts on its own host."""

import logging

from longstride.checkpoint.config import ModelConfig
from longstride.config.options import EngineOptions
from longstride.parallel import links
from longstride.parallel.launch import Place
from longstride.startup.build import new_ranks, start
from longstride.startup.model_files import ModelFiles


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.ERROR)  # rank 0 gives the same notices
    link = links.inherit()
    order = link.orders.hear()
    rank = order["rank"]
    work = order["work"]
    options = EngineOptions(**work["options"])
    ranks = new_ranks(options, Place(rank, rank, options.tp_size), link)
    with ranks.working(stepping=False):
        source = ModelFiles(work["model"], options, work["commits"])
        start(source, ModelConfig.read(source), options, None, ranks)


if __name__ == "__main__":
    main()

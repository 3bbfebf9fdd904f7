"""Loads a model for a command. The slow imports wait until a command runs."""

import gc
import importlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.platform.processes import slow_imports

if TYPE_CHECKING:
    from longstride.engine_process.process import EngineProcess
    from longstride.frontend.front_end import FrontEnd


def divert_tp_worker(model: str, options: EngineOptions) -> None:
    """Runs the TP worker on torchrun's ranks other than 0, and never returns there. On rank 0 it imports no torch."""
    from longstride.parallel.launch import find_rank_placement

    if find_rank_placement(options.tp_size).rank == 0:
        return

    with slow_imports():
        from longstride.startup.tp_worker import run_if_tp_worker

    run_if_tp_worker(model, options)


def refuse_named_adapters(options: EngineOptions) -> None:
    """A terminal has no way to name an adapter, so it would get the base model unawares."""
    if options.lora_modules:
        raise LongstrideError("this command cannot choose among --lora-modules; give the adapter as MODEL")


@contextmanager
def load_front_end(
    model: str,
    options: EngineOptions,
    chat_template: str | None = None,
    engine_processes: "Sequence[EngineProcess]" = (),
) -> Iterator["FrontEnd"]:
    """Loads the model into each of `engine_processes`, or else into this process, and closes the engines afterwards."""
    with slow_imports():
        from longstride.engine_process.client import EngineProcessClient
        from longstride.engine_process.replicas import ReplicaClient
        from longstride.frontend.front_end import ConnectEngine, FrontEnd

        if not engine_processes:
            importlib.import_module("longstride.startup.build")

    divert_tp_worker(model, options)
    connect_engine: ConnectEngine | None = None
    if len(engine_processes) > 1:
        connect_engine = partial(ReplicaClient, engine_processes)
    elif engine_processes:
        connect_engine = partial(EngineProcessClient, engine_processes[0])
    front_end = FrontEnd(model, options, chat_template, connect_engine=connect_engine)

    # What exists now lives until exit. A full garbage collection that walked it all would stall every stream.
    gc.freeze()
    with closing(front_end.client):
        yield front_end

"""The entry point of the engine's process (vLLM's `EngineCoreProc`), which process.py starts.

It logs to the standard error that it shares with the front end.
"""

import gc
import logging
import os
import pickle
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache, partial

from longstride.engine.protocol import EngineClient
from longstride.engine_process import messages
from longstride.engine_process.busy_loop import BusyLoop
from longstride.engine_process.channel import Channel, ChannelClosedError
from longstride.errors import RequestError
from longstride.platform.logs import configure_logging
from longstride.platform.processes import kill_descendants, slow_imports, tune_for_worker_threads
from longstride.platform.replica import this_replica

log = logging.getLogger("longstride")

_ORPHANED = "error: the front end's process has died; the engine has stopped"
_ORPHAN_GRACE_SECONDS = 2  # for the busy loop to notice by itself, and close the engine
_LAST_MESSAGE_SECONDS = 10  # for the front end to read a failure


def main() -> int:
    """Returns the exit status."""
    configure_logging()
    threading.Thread(target=_exit_with_front_end, name="longstride-lifeline", daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)  # a child that held it would hide this process's death
    channel: Channel[messages.Command] = Channel(connection, messages.Command)

    with ExitStack() as cleanup:
        try:
            engine = _start_engine(channel, cleanup)
            BusyLoop(engine, channel).run()
        except ChannelClosedError:
            log.error(_ORPHANED)
            return 1
        except Exception as error:
            # It is sent before the engine is closed, which a broken GPU can hold up.
            channel.send(messages.Failed.from_exception(error))
            channel.close(_LAST_MESSAGE_SECONDS)
            return 1
    return 0


def _start_engine(channel: Channel[messages.Command], cleanup: ExitStack) -> EngineClient:
    # These take seconds, in which the front end opens the model's files. They may fail too, as under a memory limit.
    with slow_imports():
        from longstride.frontend.constraints import ConstraintBuilder
        from longstride.frontend.tokenization.tokenizer import Tokenizer
        from longstride.startup.build import start_in_process
        from longstride.startup.model_files import ModelFiles

    start = channel.receive(timeout=None)
    assert isinstance(start, messages.Start)
    arguments: messages.StartArguments = pickle.loads(start.pickled_arguments)
    log.setLevel(arguments.log_level)
    if this_replica().dp_size > 1:
        log.addFilter(_name_replica)

    source = ModelFiles(arguments.model, arguments.options, arguments.commits)
    get_constraint_builder = cache(partial(ConstraintBuilder, Tokenizer(source)))
    engine = start_in_process(source, arguments.options, get_constraint_builder)
    cleanup.callback(engine.close)
    channel.send(messages.Ready(engine.info, engine.stats()))

    # The front end warms up its own copy meanwhile. Later this would stall every step for a second.
    with suppress(RequestError):  # the model has no tokenizer
        get_constraint_builder(engine.info.vocab_size).matchers.warm_up()
    tune_for_worker_threads()
    gc.freeze()  # what exists now lives until exit, and a full collection that walked it would stall a step
    return engine


def _name_replica(record: logging.LogRecord) -> bool:
    record.msg = f"replica {this_replica().dp_rank}: {record.msg}"
    return True


def _exit_with_front_end() -> None:
    """Ends this process once the front end's has ended, even while it loads a model or is stuck in a step."""
    os.read(sys.stdin.fileno(), 1)
    time.sleep(_ORPHAN_GRACE_SECONDS)

    log.error(_ORPHANED)
    kill_descendants()
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())

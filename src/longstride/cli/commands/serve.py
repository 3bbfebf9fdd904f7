"""`longstride serve` runs the HTTP server."""

import logging
from contextlib import ExitStack, closing
from typing import Annotated, Literal

from typer import Option

from longstride.cli.flags.engine import ENGINE_FLAGS, ChatTemplate, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.cli.flags.server import SERVER_FLAGS, HttpOption, LoggingOption
from longstride.cli.loading import divert_tp_worker, load_front_end
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.parallel.launch import find_rank_placement
from longstride.platform.logs import use_json_logs
from longstride.platform.processes import slow_imports
from longstride.server.settings import ServerSettings

log = logging.getLogger("longstride")

_MAX_DP_SIZE = 64  # each replica is a process, which starts before any device is counted

Port = Annotated[
    int,
    HttpOption(min=0, max=65535, help="The port to listen on; 0 takes any free one."),
]
DpSize = Annotated[
    int,
    Option(
        "--dp-size",
        "--data-parallel-size",
        "--dp",
        min=1,
        max=_MAX_DP_SIZE,
        help="The data-parallel size: how many replicas serve the port, each on its own GPUs or cores.",
        rich_help_panel="Parallelism",
    ),
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    LoggingOption(case_sensitive=False, help="The lowest level that is logged."),
]
LogFormat = Annotated[
    Literal["text", "json"],
    LoggingOption(help="With json, each line of the log is one object."),
]


@with_flag_groups(settings=SERVER_FLAGS, options=ENGINE_FLAGS)
def serve(
    model: Model,
    *,
    port: Port = 30000,
    settings: ServerSettings,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
    options: EngineOptions,
    dp_size: DpSize = 1,
    chat_template: ChatTemplate = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs, with a chat page."""
    from longstride.engine_process.process import EngineProcess, start_replicas
    from longstride.platform.gpu_probe import expects_gpu
    from longstride.server.listener import listen

    log.setLevel(log_level.upper())
    if log_format == "json":
        use_json_logs()
    _check_combination(settings, options, dp_size)
    divert_tp_worker(model, options)  # only rank 0 opens the port

    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, port))

        # Engines' processes start before the slow imports, so that their own imports overlap them.
        engine_processes = []
        if dp_size > 1:
            computes_on_cpu = options.cpu_moe_layers > 0 or not expects_gpu(options.device)
            engine_processes = start_replicas(dp_size, stack, computes_on_cpu=computes_on_cpu)
        elif expects_gpu(options.device):
            engine_processes = [stack.enter_context(closing(EngineProcess()))]
        with slow_imports():
            from longstride.server.http_server import open_http_server

        # Probes are answered from here on, even while torch is imported.
        http_server = stack.enter_context(open_http_server(listener, settings))
        with slow_imports():
            from longstride.server import lifecycle

        front_end = stack.enter_context(load_front_end(model, options, chat_template, engine_processes))
        lifecycle.serve(front_end, http_server, settings)


def _check_combination(settings: ServerSettings, options: EngineOptions, dp_size: int) -> None:
    if dp_size > 1 and find_rank_placement(options.tp_size).is_under_torchrun:
        raise LongstrideError("--dp-size runs replicas on one host; leave out torchrun, or put a router before servers")
    if settings.api_keys and options.publishes_kv_events:
        raise LongstrideError(
            "KV events would show the prompts of API keys to readers who have no key; "
            "leave out --kv-events-config, or check keys at the router"
        )

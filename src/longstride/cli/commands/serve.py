"""`longstride serve` runs the HTTP server."""

import logging
from contextlib import ExitStack, closing
from typing import Annotated, Literal

from longstride.cli.flags.engine import ENGINE_FLAGS, ChatTemplate, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.cli.flags.server import SERVER_FLAGS, HttpOption, LoggingOption
from longstride.cli.loading import divert_tp_worker, load_front_end
from longstride.config.options import EngineOptions
from longstride.platform.logs import use_json_logs
from longstride.server.settings import ServerSettings

log = logging.getLogger("longstride")

Port = Annotated[
    int,
    HttpOption(min=0, max=65535, help="The port to listen on; 0 takes any free one."),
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
    chat_template: ChatTemplate = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs, with a chat page."""
    from longstride.engine_process.process import EngineProcess
    from longstride.platform.gpu_probe import expects_gpu
    from longstride.server.listener import listen

    log.setLevel(log_level.upper())
    if log_format == "json":
        use_json_logs()
    divert_tp_worker(model, options)  # only rank 0 opens the port

    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, port))

        # The engine's process starts before the slow imports, so that its own imports overlap them.
        engine_process = None
        if expects_gpu(options.device):
            engine_process = stack.enter_context(closing(EngineProcess()))
        from longstride.server.http_server import open_http_server

        # Probes are answered from here on, even while torch is imported.
        http_server = stack.enter_context(open_http_server(listener, settings))
        from longstride.server import lifecycle

        front_end = stack.enter_context(load_front_end(model, options, chat_template, engine_process))
        lifecycle.serve(front_end, http_server, settings)

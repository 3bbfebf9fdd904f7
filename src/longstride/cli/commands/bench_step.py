"""`longstride bench step` times the engine's decode and prefill steps."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Annotated

from typer import Option

from longstride.cli.flags.engine import ENGINE_FLAGS, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.cli.loading import divert_tp_worker
from longstride.config.options import EngineOptions

log = logging.getLogger("longstride")

_DEFAULT_BATCH_SIZES = [1, 4, 16]


@with_flag_groups(options=ENGINE_FLAGS)
def bench_step(
    model: Model,
    *,
    batch_sizes: Annotated[
        list[int] | None,
        Option(min=1, show_default="1 4 16", help="The batch sizes of the decode steps."),
    ] = None,
    context: Annotated[
        int,
        Option(min=1, help="The context length of each request in a decode step."),
    ] = 1024,
    prefill: Annotated[
        int,
        Option(min=1, help="The number of tokens in the timed prefill."),
    ] = 512,
    options: EngineOptions,
) -> None:
    """Time decode and prefill steps in this process, without speculative decoding."""
    import rich

    from longstride.bench.step import format_step_table, measure_steps
    from longstride.startup.build import build_engine
    from longstride.startup.model_files import ModelFiles

    plain_options = options.without_speculation()
    options_without_flags = replace(plain_options, speculative_algorithm="auto")
    if options not in (plain_options, options_without_flags):
        log.warning("the speculation flags are ignored: this times plain steps; `bench serve` measures speculation")

    divert_tp_worker(model, plain_options)
    files = ModelFiles(model, options)
    with closing(build_engine(files, plain_options)) as engine:
        timings = measure_steps(
            engine,
            batch_sizes=batch_sizes or _DEFAULT_BATCH_SIZES,
            context_length=context,
            prefill_length=prefill,
        )
    rich.print(format_step_table(timings))

"""The commands. Each imports what it needs when it runs, since torch alone takes seconds."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from longstride.cli.bench_serve import bench_serve
from longstride.cli.draft_train import draft_train
from longstride.cli.eval_gsm8k import eval_gsm8k
from longstride.cli.flags import with_engine_flags
from longstride.cli.launch_line import ModelCommand
from longstride.cli.server_flags import server_settings
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.parallel.launch import find_place
from longstride.server.settings import ServerSettings

if TYPE_CHECKING:
    from longstride.engine_process.process import EngineProcess
    from longstride.frontend.front_end import FrontEnd

log = logging.getLogger("longstride")

app = typer.Typer(
    help="A fast, bit-exact inference server for hybrid language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the boxed help cuts long flags short
    context_settings={"help_option_names": ["-h", "--help"]},
)
bench = typer.Typer(help="Measure speed.")
bench.command("serve")(bench_serve)
app.add_typer(bench, name="bench")
evaluate = typer.Typer(help="Measure accuracy.")
evaluate.command("gsm8k")(eval_gsm8k)
app.add_typer(evaluate, name="eval")
draft = typer.Typer(help="Make drafters for speculation.")
draft.command("train", cls=ModelCommand)(draft_train)
app.add_typer(draft, name="draft")

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A hub name, a folder, a GGUF file or owner/name:Q4_K_M. Also given as --model."
    ),
]
Template = Annotated[str | None, typer.Option(help="A Jinja file or text, in place of the model's chat template.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many tokens. Default: the model's.")]
TopP = Annotated[float | None, typer.Option(help="Sample within this much probability. Default: the model's.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("longstride"))
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command(cls=ModelCommand)
@partial(with_engine_flags, settings=server_settings)
def serve(
    model: Model,
    *,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 30000,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        typer.Option(case_sensitive=False, help="The least grave lines to log."),
    ] = "info",
    chat_template: Template = None,
    settings: ServerSettings,
    options: EngineOptions,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs, with a chat page."""
    from longstride.engine_process.process import EngineProcess
    from longstride.platform.gpu_probe import expects_gpu
    from longstride.server.listener import listen

    log.setLevel(log_level.upper())
    _run_if_tp_worker(model, options)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, port))

        # It starts before the slow imports, so that its own overlap them.
        engine_process = None
        if expects_gpu(options.device):
            engine_process = stack.enter_context(closing(EngineProcess()))
        from longstride.server import lifecycle

        front_end = stack.enter_context(_loaded(model, options, chat_template, engine_process))
        lifecycle.serve(front_end, listener, settings)


@app.command(cls=ModelCommand)
@with_engine_flags
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue; no chat template is applied.")],
    *,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    options: EngineOptions,
) -> None:
    """Continue a text in the terminal."""
    from longstride.cli.terminal import print_answer
    from longstride.config.sampling_params import SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    with _loaded(model, options) as pipeline:
        print_answer(pipeline, prompt, params)


@app.command(cls=ModelCommand)
@with_engine_flags
def chat(
    model: Model,
    *,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    chat_template: Template = None,
    options: EngineOptions,
) -> None:
    """Talk to a model in the terminal, one line a turn."""
    from longstride.cli.terminal import converse
    from longstride.config.sampling_params import SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    with _loaded(model, options, chat_template) as pipeline:
        converse(pipeline, system, params)


@app.command(cls=ModelCommand)
@with_engine_flags
def check(model: Model, *, options: EngineOptions) -> None:
    """Compare the engine with transformers, and with itself bit for bit, on a model's own weights."""
    from longstride.bench.check.findings import findings

    failed = []
    for name, status, detail in findings(model, options):
        print(f"{status:9}{name:21}{detail}", flush=True)
        failed += [name] * (status == "FAILED")
    if failed:
        raise LongstrideError(f"the check failed ({'; '.join(failed)}); please report it with this output")


@bench.command(cls=ModelCommand)
@with_engine_flags
def step(
    model: Model,
    *,
    batch_sizes: Annotated[
        list[int] | None, typer.Option(min=1, show_default="1 4 16", help="How many requests decode at once.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="The tokens behind each decoding request.")] = 1024,
    prefill: Annotated[int, typer.Option(min=1, help="The tokens in the timed prompt.")] = 512,
    options: EngineOptions,
) -> None:
    """Time the engine's plain steps in this process."""
    import rich

    from longstride.bench.step import measure_steps, step_table
    from longstride.startup.build import build_engine
    from longstride.startup.model_files import ModelFiles
    from longstride.startup.tp_worker import run_if_tp_worker

    plain = options.without_speculation()
    if options not in (plain, replace(plain, speculative_algorithm="auto")):
        log.warning("the speculation flags are ignored: this times plain steps; `bench serve` measures speculation")
    run_if_tp_worker(model, plain)
    with closing(build_engine(ModelFiles(model, options), plain)) as engine:
        steps = measure_steps(engine, batch_sizes=batch_sizes or [1, 4, 16], context=context, prefill=prefill)
    rich.print(step_table(steps))


def _run_if_tp_worker(model: str, options: EngineOptions) -> None:
    """Never returns on torchrun's ranks other than 0. On rank 0 it imports no torch."""
    if find_place(options.tp_size).rank:
        from longstride.startup.tp_worker import run_if_tp_worker

        run_if_tp_worker(model, options)


@contextmanager
def _loaded(
    model: str, options: EngineOptions, chat_template: str | None = None, engine_process: "EngineProcess | None" = None
) -> Iterator["FrontEnd"]:
    from longstride.engine_process.client import EngineProcessClient
    from longstride.frontend.front_end import FrontEnd

    _run_if_tp_worker(model, options)
    connect_engine = partial(EngineProcessClient, engine_process) if engine_process else None
    front_end = FrontEnd(model, options, chat_template, connect_engine=connect_engine)
    # What exists now lives until exit. A full collection that walked it all would stall every stream.
    gc.freeze()
    with closing(front_end.client):
        yield front_end

"""The tree of commands."""

from typing import Annotated

import typer

from longstride.cli.commands.bench_serve import bench_serve
from longstride.cli.commands.bench_step import bench_step
from longstride.cli.commands.chat import chat
from longstride.cli.commands.check import check
from longstride.cli.commands.draft_train import draft_train
from longstride.cli.commands.eval_gsm8k import eval_gsm8k
from longstride.cli.commands.generate import generate
from longstride.cli.commands.serve import serve
from longstride.cli.model_command import ModelCommand

app = typer.Typer(
    help="A fast, bit-exact inference server for hybrid language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the boxed help cuts long flags short
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("serve", cls=ModelCommand)(serve)
app.command("generate", cls=ModelCommand)(generate)
app.command("chat", cls=ModelCommand)(chat)
app.command("check", cls=ModelCommand)(check)

_bench = typer.Typer(help="Measure speed.")
_bench.command("serve")(bench_serve)
_bench.command("step", cls=ModelCommand)(bench_step)
app.add_typer(_bench, name="bench")

_eval = typer.Typer(help="Measure accuracy.")
_eval.command("gsm8k")(eval_gsm8k)
app.add_typer(_eval, name="eval")

_draft = typer.Typer(help="Make draft models for speculative decoding.")
_draft.command("train", cls=ModelCommand)(draft_train)
app.add_typer(_draft, name="draft")


def _print_version(is_requested: bool) -> None:
    if not is_requested:
        return
    from importlib.metadata import version

    print(version("longstride"))
    raise typer.Exit


@app.callback()
def _declare_top_level_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass

"""The flags of `longstride draft train`. Those that define a run default to None: a resumed one keeps its own."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from longstride.cli.flags import with_engine_flags
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.config.options import EngineOptions, flag
from longstride.errors import LongstrideError

_SIZED = "by the target"


@with_engine_flags
def draft_train(
    model: Annotated[str, Argument(metavar="MODEL", help="The target: a hub name, a folder or a GGUF file.")],
    *,
    prompts: Annotated[Path, Option(help="JSONL with a prompt, question or messages a line, or a question a line.")],
    output: Annotated[Path, Option(help="A new folder for the drafter, or that of a run to resume.")],
    minutes: Annotated[float | None, Option(help="The most that the whole run takes, resumed or not.")] = None,
    epochs: Annotated[float, Option(help="The most visits to each answer.")] = 10,
    weight_format: Annotated[
        Literal["bfloat16", "int8", "int4"], Option(help="How the drafter is stored. Other engines need bfloat16.")
    ] = "bfloat16",
    batch_size: Annotated[
        int | None, Option(min=1, show_default="2 on a CPU, 32 on a GPU", help="Answers in a step of one process.")
    ] = None,
    anchors: Annotated[int, Option(min=1, help="Blocks trained in one visit to an answer.")] = 64,
    learning_rate: Annotated[float | None, Option(show_default=_SIZED, help="At its peak.")] = None,
    loss_temperature: Annotated[
        float, Option(help="At which the loss compares probabilities. Below 1 it suits greedy answers.")
    ] = 1,
    algorithm: Annotated[
        Literal["dspark", "dflash"] | None, Option(case_sensitive=False, show_default="dspark", help="What to train.")
    ] = None,
    drafts: Annotated[
        int | None, Option(min=1, max=MAX_VERIFY_WIDTH - 1, show_default="7", help="Tokens guessed in a round.")
    ] = None,
    layers: Annotated[int | None, Option(min=1, show_default=_SIZED, help="The drafter's.")] = None,
    intermediate_size: Annotated[int | None, Option(min=32, show_default=_SIZED, help="Of its feed-forward.")] = None,
    markov_rank: Annotated[int | None, Option(min=0, show_default=_SIZED, help="Of DSpark's Markov head.")] = None,
    draft_vocab_size: Annotated[
        int | None, Option(min=2, show_default="all", help="Draft only this many of the answers' commonest tokens.")
    ] = None,
    prompt_style: Annotated[
        Literal["auto", "chat", "raw"] | None,
        Option(show_default="auto", help="Whether text is asked or continued; auto continues only a JSON prompt."),
    ] = None,
    max_prompt_tokens: Annotated[
        int | None, Option(min=1, show_default="1024", help="Longer prompts are left out.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=2, show_default="256", help="The most tokens in an answer.")] = None,
    answers: Annotated[int | None, Option(min=1, show_default="2", help="To each prompt. The first is greedy.")] = None,
    temperature: Annotated[float | None, Option(show_default="0.7", help="Of the other answers.")] = None,
    held_out: Annotated[
        int | None, Option(min=1, show_default="64", help="The most prompts kept for testing; one in 16 is.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**31, show_default="0", help="Of every random choice.")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja file or text, in place of the model's template.")] = None,
    options: EngineOptions,
) -> None:
    """Train a drafter on a model's own answers to your prompts."""
    numbers = {"minutes": minutes, "epochs": epochs, "learning_rate": learning_rate, "temperature": temperature}
    for name, number in (numbers | {"loss_temperature": loss_temperature}).items():
        if number is not None and not 0 < number < math.inf:
            raise LongstrideError(f"{flag(name)} must be a positive number, not {number:g}")
    if loss_temperature is not None and loss_temperature < 0.01:
        raise LongstrideError(f"--loss-temperature must be at least 0.01, not {loss_temperature:g}")
    for name, width in {"intermediate_size": intermediate_size, "markov_rank": markov_rank}.items():
        if width and width % 32:
            raise LongstrideError(f"{flag(name)} must be a multiple of 32, not {width}")

    from longstride.training.recipe import TrainingOptions
    from longstride.training.run import TrainingJob, train

    recipe = {
        "algorithm": algorithm,
        "drafts": drafts,
        "layers": layers,
        "intermediate_size": intermediate_size,
        "markov_rank": markov_rank,
        "draft_vocab_size": draft_vocab_size,
        "prompt_style": prompt_style,
        "max_prompt_tokens": max_prompt_tokens,
        "max_tokens": max_tokens,
        "answers": answers,
        "temperature": temperature,
        "held_out": held_out,
        "seed": seed,
    }
    given = {name: value for name, value in recipe.items() if value is not None}
    training = TrainingOptions(
        epochs, minutes, batch_size or 0, anchors, learning_rate, loss_temperature, weight_format
    )
    train(TrainingJob(model, prompts, output, chat_template, given, training, options))

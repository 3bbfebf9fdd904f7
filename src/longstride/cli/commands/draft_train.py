"""`longstride draft train` trains a draft model, or resumes its training."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from longstride.cli.flags.engine import ENGINE_FLAGS, ChatTemplate
from longstride.cli.flags.groups import FlagGroup, with_flag_groups
from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import to_flag
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.config.options import EngineOptions
from longstride.platform.processes import slow_imports

# Each declares a flag under one heading of --help.
_TrainingOption = partial(Option, rich_help_panel="Training (may change when a run is resumed)")
_RecipeOption = partial(Option, rich_help_panel="Draft model and data (fixed when a run starts)")

_SIZED_BY_TARGET = "by the target's size"
_MIN_LOSS_TEMPERATURE = 0.01
_WIDTH_MULTIPLE = 32


def _build_training_keywords(
    *,
    minutes: Annotated[
        float | None,
        _TrainingOption(help="The time limit of the whole run, including any time before a resume."),
    ] = None,
    epochs: Annotated[
        float,
        _TrainingOption(help="The most passes over the completions."),
    ] = 10,
    batch_size: Annotated[
        int | None,
        _TrainingOption(min=1, show_default="2 on a CPU, 32 on a GPU", help="The completions in one process's step."),
    ] = None,
    anchors: Annotated[
        int,
        _TrainingOption(min=1, help="The draft blocks that are trained in one pass over a completion."),
    ] = 64,
    learning_rate: Annotated[
        float | None,
        _TrainingOption(show_default=_SIZED_BY_TARGET, help="The peak learning rate."),
    ] = None,
    loss_temperature: Annotated[
        float,
        _TrainingOption(help="The temperature of the distributions in the loss. Below 1 it suits greedy decoding."),
    ] = 1,
    weight_format: Annotated[
        Literal["bfloat16", "int8", "int4"],
        _TrainingOption(help="The format in which the draft model is saved. Other engines need bfloat16."),
    ] = "bfloat16",
) -> dict[str, Any]:
    """Returns the keywords of `TrainingOptions`."""
    errors = ErrorCollector()
    _check_positive(errors, minutes=minutes, epochs=epochs, learning_rate=learning_rate)
    if not _MIN_LOSS_TEMPERATURE <= loss_temperature < math.inf:
        errors.add(f"--loss-temperature must be at least {_MIN_LOSS_TEMPERATURE} and finite, not {loss_temperature:g}")
    errors.raise_if_any()

    return {
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size or 0,
        "anchors": anchors,
        "learning_rate": learning_rate,
        "loss_temperature": loss_temperature,
        "weight_format": weight_format,
    }


def _build_recipe_overrides(
    *,
    algorithm: Annotated[
        Literal["dspark", "dflash"] | None,
        _RecipeOption(case_sensitive=False, show_default="dspark", help="The kind of draft model."),
    ] = None,
    drafts: Annotated[
        int | None,
        _RecipeOption(min=1, max=MAX_VERIFY_WIDTH - 1, show_default="7", help="The draft tokens in a block."),
    ] = None,
    layers: Annotated[
        int | None,
        _RecipeOption(min=1, show_default=_SIZED_BY_TARGET, help="The number of layers in the draft model."),
    ] = None,
    intermediate_size: Annotated[
        int | None,
        _RecipeOption(min=32, show_default=_SIZED_BY_TARGET, help="The intermediate size of its MLPs."),
    ] = None,
    markov_rank: Annotated[
        int | None,
        _RecipeOption(min=0, show_default=_SIZED_BY_TARGET, help="The rank of DSpark's Markov head."),
    ] = None,
    draft_vocab_size: Annotated[
        int | None,
        _RecipeOption(min=2, show_default="all", help="Draft only this many of the completions' commonest tokens."),
    ] = None,
    prompt_style: Annotated[
        Literal["auto", "chat", "raw"] | None,
        _RecipeOption(
            show_default="auto",
            help="Whether text goes through the chat template; auto continues only a JSON prompt as it is.",
        ),
    ] = None,
    max_prompt_tokens: Annotated[
        int | None,
        _RecipeOption(min=1, show_default="1024", help="Longer prompts are left out."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        _RecipeOption(min=2, show_default="256", help="The most tokens in a completion."),
    ] = None,
    answers: Annotated[
        int | None,
        _RecipeOption(min=1, show_default="2", help="The completions of each prompt. The first is greedy."),
    ] = None,
    temperature: Annotated[
        float | None,
        _RecipeOption(show_default="0.7", help="The sampling temperature of the other completions."),
    ] = None,
    held_out: Annotated[
        int | None,
        _RecipeOption(min=1, show_default="64", help="One prompt in 16 is kept for evaluation, up to this many."),
    ] = None,
    seed: Annotated[
        int | None,
        _RecipeOption(min=0, max=2**31, show_default="0", help="Seeds every random choice."),
    ] = None,
) -> dict[str, Any]:
    """Returns the fields of `Recipe` that the user set. All default to None, so that a resumed run keeps its own."""
    errors = ErrorCollector()
    _check_positive(errors, temperature=temperature)
    _check_widths(errors, intermediate_size=intermediate_size, markov_rank=markov_rank)
    errors.raise_if_any()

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
    return {name: value for name, value in recipe.items() if value is not None}


def _check_positive(errors: ErrorCollector, **numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            errors.add(f"{to_flag(name)} must be a positive number, not {number:g}")


def _check_widths(errors: ErrorCollector, **widths: int | None) -> None:
    for name, width in widths.items():
        if width is not None and width % _WIDTH_MULTIPLE != 0:
            errors.add(f"{to_flag(name)} must be a multiple of {_WIDTH_MULTIPLE}, not {width}")


@with_flag_groups(
    training_keywords=FlagGroup.from_function(_build_training_keywords),
    recipe_overrides=FlagGroup.from_function(_build_recipe_overrides),
    engine_options=ENGINE_FLAGS,
)
def draft_train(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="The target model: a hub name, a folder or a GGUF file."),
    ],
    *,
    prompts: Annotated[
        Path,
        Option(help="A JSONL file with a prompt, a question or messages on each line, or text with a question a line."),
    ],
    output: Annotated[
        Path,
        Option(help="A new folder for the draft model, or the folder of a run to resume."),
    ],
    training_keywords: dict[str, Any],
    recipe_overrides: dict[str, Any],
    engine_options: EngineOptions,
    chat_template: ChatTemplate = None,
) -> None:
    """Train a draft model on the target model's own completions of your prompts."""
    with slow_imports():
        from longstride.training.recipe import TrainingOptions
        from longstride.training.run import TrainingJob, train

    job = TrainingJob(
        model=model,
        prompts=prompts,
        output=output,
        chat_template=chat_template,
        recipe_overrides=recipe_overrides,
        options=TrainingOptions(**training_keywords),
        engine_options=engine_options,
    )
    train(job)

"""`longstride generate` continues one prompt in the terminal."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from longstride.cli.flags.engine import ENGINE_FLAGS, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.cli.flags.sampling import sampling_flags
from longstride.cli.loading import load_front_end, refuse_named_adapters
from longstride.config.options import EngineOptions

if TYPE_CHECKING:
    from longstride.config.sampling_params import SamplingParams

PromptText = Annotated[
    str,
    Argument(metavar="PROMPT", help="The text to continue; no chat template is applied."),
]


@with_flag_groups(options=ENGINE_FLAGS, params=sampling_flags(default_max_tokens=256))
def generate(model: Model, prompt: PromptText, *, params: "SamplingParams", options: EngineOptions) -> None:
    """Continue a text in the terminal."""
    from longstride.cli.terminal import stream_completion

    refuse_named_adapters(options)
    with load_front_end(model, options) as front_end:
        stream_completion(front_end, prompt, params)

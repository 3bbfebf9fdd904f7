"""`longstride chat` holds a conversation in the terminal."""

import logging
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longstride.cli.flags.engine import ENGINE_FLAGS, ChatTemplate, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.cli.flags.sampling import sampling_flags
from longstride.cli.loading import load_front_end
from longstride.config.options import EngineOptions
from longstride.errors import RequestError

if TYPE_CHECKING:
    from longstride.config.sampling_params import SamplingParams
    from longstride.frontend.front_end import FrontEnd

log = logging.getLogger("longstride")

Messages = list[dict[str, str]]


@with_flag_groups(options=ENGINE_FLAGS, params=sampling_flags(default_max_tokens=None))
def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    params: "SamplingParams",
    options: EngineOptions,
    chat_template: ChatTemplate = None,
) -> None:
    """Chat with a model in the terminal, one line a turn."""
    opening = []
    if system is not None:
        opening.append({"role": "system", "content": system})

    with load_front_end(model, options, chat_template) as front_end:
        front_end.tokenizer.require_vocabulary("chat")
        front_end.template.check_compiles()
        _run_conversation(front_end, opening, params)


def _run_conversation(front_end: "FrontEnd", opening: Messages, params: "SamplingParams") -> None:
    """Reads turns until the input ends. At a terminal, a refused or interrupted turn is forgotten."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        log.info("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.")

    history = opening
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
        except EOFError:
            return

        if line == "/clear":
            history = opening
        elif line:
            try:
                history = _take_turn(front_end, history, line, params)
            except (RequestError, KeyboardInterrupt) as error:
                if not is_interactive:
                    raise
                log.warning("[%s]", str(error) or "stopped")


def _take_turn(front_end: "FrontEnd", history: Messages, user_text: str, params: "SamplingParams") -> Messages:
    """Prints the model's reply, and returns a new history that ends with it."""
    from longstride.cli.terminal import stream_completion
    from longstride.frontend.chat.request import Chat

    messages = [*history, {"role": "user", "content": user_text}]
    completion = stream_completion(front_end, Chat(messages), params)

    # The reasoning stays apart, for the chat template to keep or drop.
    reply = {"role": "assistant", "content": completion.text}
    if completion.reasoning:
        reply["reasoning_content"] = completion.reasoning
    return [*messages, reply]

"""`longstride chat` holds a conversation in the terminal."""

import logging
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from longstride.cli.flags.engine import ENGINE_FLAGS, ChatTemplate, Model
from longstride.cli.flags.groups import with_flag_groups
from longstride.cli.flags.sampling import sampling_flags
from longstride.cli.loading import load_front_end, refuse_named_adapters
from longstride.config.options import EngineOptions
from longstride.errors import RequestError

if TYPE_CHECKING:
    from longstride.config.sampling_params import SamplingParams
    from longstride.frontend.front_end import FrontEnd

log = logging.getLogger("longstride")

Messages = list[dict[str, Any]]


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

    refuse_named_adapters(options)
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
        if front_end.image_processor:
            log.info("/image FILE adds a picture to your next message.")

    history = opening
    images: list[bytes] = []  # for the next message
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
        except EOFError:
            return

        command, _, argument = line.partition(" ")
        try:
            if line == "/clear":
                history = opening
                images = []
            elif command == "/image":
                images.append(_read_image(front_end, argument.strip()))
            elif line:
                content = [*({"type": "image", "image": image} for image in images), line]
                images = []
                history = _take_turn(front_end, history, content, params)
        except (RequestError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            log.warning("[%s]", str(error) or "stopped")


def _read_image(front_end: "FrontEnd", name: str) -> bytes:
    """Returns a file that the model can take. Its name may be quoted, as a terminal writes that of a dropped file."""
    from longstride.frontend.chat.content_parts import NO_IMAGES

    if front_end.image_processor is None:
        raise RequestError(f"/image is not supported: {NO_IMAGES}")

    from longstride.frontend.images.sources import read_image_file

    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        with suppress(ValueError):
            path = Path(os.path.expanduser(" ".join(shlex.split(name))))

    try:
        data = read_image_file(path)
        front_end.image_processor.prepare(data, front_end.image_processor.new_reader())
    except RequestError as error:
        raise RequestError(f"/image {name}: {error}") from None
    return data


def _take_turn(front_end: "FrontEnd", history: Messages, content: list[Any], params: "SamplingParams") -> Messages:
    """Prints the model's reply, and returns a new history that ends with it."""
    from longstride.cli.terminal import stream_completion
    from longstride.frontend.chat.request import Chat

    messages = [*history, {"role": "user", "content": content}]
    completion = stream_completion(front_end, Chat(messages), params)

    # The reasoning stays apart, for the chat template to keep or drop.
    reply = {"role": "assistant", "content": completion.text}
    if completion.reasoning:
        reply["reasoning_content"] = completion.reasoning
    return [*messages, reply]

"""Answers in the terminal. Standard output gets their text and nothing else."""

import logging
import sys
import time
from contextlib import suppress

import typer

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.chat.request import Chat
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.input_processor import Prompt
from longstride.frontend.output_state import OutputDelta

log = logging.getLogger("longstride")


def print_answer(pipeline: FrontEnd, prompt: Prompt | Chat, params: SamplingParams) -> dict[str, str]:
    """Returns the answer as a message. Its reasoning is apart, for the template to keep or drop."""
    answer = pipeline.inputs.prepare_one(prompt, params, stream=True)
    pieces: list[OutputDelta] = []
    times = [time.perf_counter()]

    def show(piece: OutputDelta) -> None:
        times.append(time.perf_counter())
        if piece.reasoning:
            typer.secho(piece.reasoning, nl=False, err=True, dim=True)
        if piece.text and piece.num_reasoning_tokens and not any(earlier.text for earlier in pieces):
            typer.echo("\n", err=True)
        pieces.append(piece)
        print(piece.text, end="", flush=True)

    try:
        pipeline.run([answer], show)
    finally:
        print(flush=True)
    summary = f"{answer.num_output_tokens} tokens, the first in {times[1] - times[0]:.2f} s"
    if len(pieces) > 1:
        summary += (
            f", then {(answer.num_output_tokens - len(pieces[0].token_ids)) / (times[-1] - times[1]):.1f} a second"
        )
    if pieces[-1].finish_reason == "length":
        summary += "; cut off by --max-tokens or the context's end"
    log.info("[%s]", summary)
    text, reasoning = "".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces)
    return {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def converse(pipeline: FrontEnd, system: str | None, params: SamplingParams) -> None:
    """Reads a turn a line until the input ends. At a terminal, a refused or interrupted turn is forgotten."""
    pipeline.tokenizer.require_vocabulary("chat")
    pipeline.template.require()
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        log.info("Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            history = opening
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                history = [*messages, print_answer(pipeline, Chat(messages), params)]
            except (RequestError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                log.warning("[%s]", str(error) or "stopped")

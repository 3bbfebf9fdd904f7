"""Streams a completion to the terminal. Standard output gets its text and nothing else."""

import logging
import time
from typing import NamedTuple

import typer

from longstride.config.sampling_params import SamplingParams
from longstride.frontend.chat.request import Chat
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.input_processor import Prompt
from longstride.frontend.output_state import OutputDelta

log = logging.getLogger("longstride")


class Completion(NamedTuple):
    """The whole of what was printed."""

    text: str
    reasoning: str


def stream_completion(front_end: FrontEnd, prompt: Prompt | Chat, params: SamplingParams) -> Completion:
    """Prints a completion as it is generated, and then logs its length and speed."""
    state = front_end.inputs.prepare_one(prompt, params, stream=True)
    printer = _DeltaPrinter()
    try:
        front_end.run([state], printer.print_delta)
    finally:
        print(flush=True)

    log.info("[%s]", printer.summarize(state.num_output_tokens))
    return Completion(
        text="".join(delta.text for delta in printer.deltas),
        reasoning="".join(delta.reasoning for delta in printer.deltas),
    )


class _DeltaPrinter:
    """Prints and times the deltas of one output. Reasoning goes to standard error, dimmed."""

    def __init__(self) -> None:
        self.deltas: list[OutputDelta] = []
        self._start_time = time.perf_counter()
        self._delta_times: list[float] = []
        self._has_printed_text = False

    def print_delta(self, delta: OutputDelta) -> None:
        self._delta_times.append(time.perf_counter())
        self.deltas.append(delta)

        if delta.reasoning:
            typer.secho(delta.reasoning, nl=False, err=True, dim=True)
        if not delta.text:
            return

        if delta.num_reasoning_tokens and not self._has_printed_text:
            typer.echo("\n", err=True)  # a blank line between the reasoning and the text
        self._has_printed_text = True
        print(delta.text, end="", flush=True)

    def summarize(self, num_tokens: int) -> str:
        time_to_first_token = self._delta_times[0] - self._start_time
        summary = f"{num_tokens} tokens, the first in {time_to_first_token:.2f} s"

        if len(self.deltas) > 1:
            num_decode_tokens = num_tokens - len(self.deltas[0].token_ids)
            decode_seconds = self._delta_times[-1] - self._delta_times[0]
            summary += f", then {num_decode_tokens / decode_seconds:.1f} a second"
        if self.deltas[-1].finish_reason == "length":
            summary += "; cut off by --max-tokens or the context length"
        return summary

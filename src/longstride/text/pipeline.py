"""The one path of every request, from the library, the terminal or the server: prompt, engine, answer."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longstride.checkpoint.source import Source
from longstride.engine.engine import Engine
from longstride.engine.options import EngineOptions
from longstride.engine.params import SamplingParams
from longstride.engine.request import Request
from longstride.text.answer import Answer, Piece
from longstride.text.chat_template import ChatTemplate
from longstride.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


class Pipeline:
    """`chat_prompt` and `prepare` may be called from any thread, and the rest from one thread at a time."""

    def __init__(self, model: str, options: EngineOptions, chat_template: str | Path | None = None) -> None:
        source = Source(model)
        source.require("config.json")  # a wrong name then costs one hub request, not one for each optional file
        self.tokenizer = Tokenizer(source)
        self.template = ChatTemplate(source, self.tokenizer.named_tokens, chat_template)
        self.engine = Engine(source, options, extra_stop_tokens=self.tokenizer.stop_tokens)
        self._open: dict[Request, Answer] = {}

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        self.tokenizer.require_vocabulary("chat")
        # A template writes its own BOS.
        return self.tokenizer.encode(self.template.render(messages, variables), add_special_tokens=False)

    def prepare(self, prompt: Prompt, params: SamplingParams, *, streamed: bool = False) -> Answer:
        """Checks a request and starts nothing, so a batch can be refused as a whole."""
        if params.stop_strings:
            self.tokenizer.require_vocabulary("a stop string")
        prompt_ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        return Answer(self.engine.new_request(prompt_ids, params), prompt_ids, self.tokenizer, streamed=streamed)

    def submit(self, answer: Answer) -> None:
        self._open[answer.request] = answer
        self.engine.submit(answer.request)

    def abort(self, answer: Answer) -> None:
        if self._open.pop(answer.request, None):
            self.engine.abort(answer.request)

    def step(self) -> list[Piece]:
        grown: dict[Answer, None] = {}
        for update in self.engine.step():
            # Tokens behind a stop string find their request closed.
            if answer := self._open.get(update.request):
                answer.add(update)
                grown[answer] = None
                if answer.finished:
                    self.abort(answer)
        return [answer.take() for answer in grown if answer.streamed or answer.finished]

    def run(self, answers: Sequence[Answer], receive: Callable[[Piece], object]) -> None:
        """Steps until these answers are finished. However it ends, none of them is left in the engine."""
        with _deferred_interrupt() as allow_interrupt:
            try:
                for answer in answers:
                    self.submit(answer)
                while self._open:
                    for piece in self.step():
                        receive(piece)
                    allow_interrupt()
            finally:
                for answer in answers:
                    self.abort(answer)


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C until the yielded function is called, so that it cannot leave a step half done."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return
    held: list[tuple[int, Any]] = []

    def allow() -> None:
        while held:
            handler(*held.pop())

    signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
    try:
        yield allow
    finally:
        signal.signal(signal.SIGINT, handler)
    allow()

"""The one path of every request, from the library, the terminal or the server: prompt, engine, answer."""

import hashlib
import json
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from longstride.engine.engine import Engine
from longstride.engine.model_files import ModelFiles
from longstride.engine.options import EngineOptions
from longstride.engine.params import SamplingParams
from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.text.answer import Answer, Piece
from longstride.text.chat import Chat, ChatPrompt
from longstride.text.chat_renderer import ChatRenderer
from longstride.text.chat_template import ChatTemplate
from longstride.text.grammars import Grammars
from longstride.text.guide import AnswerGuide
from longstride.text.markup import Markup
from longstride.text.parts import Thinking
from longstride.text.reader import Reader
from longstride.text.tokenizer import Tokenizer
from longstride.text.tools import Tools

Prompt = str | Sequence[int]
MAX_PROMPT_ENTRIES = 2**24


class Pipeline:
    """`submit`, `abort`, `step` and `run` are for one thread at a time, and the rest for any."""

    def __init__(self, model: str, options: EngineOptions, chat_template: str | Path | None = None) -> None:
        self.source = source = ModelFiles(model, options)
        source.require("config.json")  # a wrong name then costs one hub request, not one for each optional file
        self.tokenizer = Tokenizer(source)
        self.template = ChatTemplate(source, self.tokenizer.named_tokens, chat_template)
        self.markup = Markup.choose(self.template.text or "", options)
        self._renderer = ChatRenderer(self.tokenizer, self.template, self.markup, options)
        self.engine = Engine(source, options, extra_stop_tokens=self.tokenizer.stop_tokens)
        self.grammars = Grammars(self.tokenizer, self.engine.vocabulary_size, self.markup.form)
        self._open: dict[Request, Answer] = {}

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.render(Chat(messages, variables)).token_ids

    def render(self, chat: Chat, *, any_length: bool = False) -> ChatPrompt:
        """The answer to a rendered chat comes divided into reasoning, text and calls. Any other is all text."""
        return self._renderer.render(chat, None if any_length else self.engine.context_length)

    def prepare(
        self, prompt: Prompt | ChatPrompt, params: SamplingParams, *, streamed: bool = False, tenant: str = ""
    ) -> Answer:
        """As `choices`, for a caller that has room for only one."""
        if params.n != 1:
            raise RequestError("n must be 1 here; send a request for each answer")
        return self.choices(prompt, params, streamed=streamed, tenant=tenant)[0]

    def batch(
        self, jobs: Iterable[tuple[Prompt, SamplingParams]], *, streamed: bool = False, tenant: str = ""
    ) -> list[list[Answer]]:
        """The `choices` of prompts that share one request's limit."""
        made, room = [], MAX_PROMPT_ENTRIES
        for prompt, params in jobs:
            made.append(self.choices(prompt, params, streamed=streamed, tenant=tenant, room=room))
            room -= _entries(made[-1][0].prompt_ids, params)
        return made

    def choices(
        self,
        prompt: Prompt | ChatPrompt,
        params: SamplingParams,
        *,
        streamed: bool = False,
        tenant: str = "",
        room: int = MAX_PROMPT_ENTRIES,
    ) -> list[Answer]:
        """Checks a request and starts nothing, so a batch can be refused as a whole.

        Only requests with the same `tenant` and the same `cache_salt` share cached prefixes.
        """
        if tenant or params.cache_salt:
            params = replace(params, cache_salt=_joined_salt(tenant, params.cache_salt))
        if params.stop_strings:
            self.tokenizer.require_vocabulary("a stop string")
        if isinstance(prompt, ChatPrompt):
            ids, thinking, tools = prompt.token_ids, prompt.thinking, prompt.tools
            if prompt.continued and thinking is not Thinking.OPEN and _shape(params) is not None:
                raise RequestError("a schema or regex applies to a whole answer; do not also begin the assistant's")
        else:
            context = self.engine.context_length
            ids = self.tokenizer.encode(prompt, context=context) if isinstance(prompt, str) else list(prompt)
            thinking, tools = Thinking.CLOSED, Tools()
        if len(ids) < self.engine.context_length and _entries(ids, params) > room:
            raise RequestError(
                f"the choices hold over {MAX_PROMPT_ENTRIES:,} prompt tokens and log-probabilities; split the request"
            )
        reader = partial(Reader, thinking, tools, self.grammars.form)
        answers = [
            Answer(self.engine.new_request(ids, each), ids, self.tokenizer, reader(), streamed=streamed)
            for each in params.each_choice()
        ]
        self._guide(answers, params, thinking if isinstance(prompt, ChatPrompt) else self._thinking(ids, params), tools)
        return answers

    def _thinking(self, prompt_ids: list[int], params: SamplingParams) -> Thinking:
        """For a prompt that the caller has rendered. Its answer may open a thought only if no schema forbids that."""
        end = b"".join(self.tokenizer.token_bytes(int(token)) for token in prompt_ids[-32:])
        thinking = self.markup.thinking_after(end.decode(errors="replace"))
        return Thinking.CLOSED if thinking is Thinking.UNDECIDED and _shape(params) is not None else thinking

    def _guide(self, answers: list[Answer], params: SamplingParams, thinking: Thinking, tools: Tools) -> None:
        rules = self.grammars.rules(_shape(params), tools, thinking)
        budget, request = params.thinking_budget, answers[0].request
        if budget is not None and (thinking is Thinking.CLOSED or request.prompt_length + budget >= request.max_length):
            budget = None  # a guide that limits nothing would still keep steps from overlapping
        if any(rules) or budget is not None:
            for answer in answers:
                answer.request.guide = AnswerGuide(self.grammars, rules, thinking, budget, request.stop_tokens)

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
        now = time.monotonic()
        for answer in grown:
            answer.end_step(now)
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


def _joined_salt(tenant: str, cache_salt: str | None) -> str:
    """A digest of the pair, so that no tenant can choose a `cache_salt` that reaches another's prefixes."""
    return hashlib.sha256(json.dumps([tenant, cache_salt]).encode()).hexdigest()


def _shape(params: SamplingParams) -> Mapping[str, Any] | str | None:
    return params.regex or params.json_schema


def _entries(prompt_ids: list[int], params: SamplingParams) -> int:
    return len(prompt_ids) * params.n * (1 if params.prompt_logprobs is None else 2 + params.prompt_logprobs)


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

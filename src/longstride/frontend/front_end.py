"""The one path of every request, from the library, the terminal or the server: prompt, engine, answer."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from msgspec import structs

from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineRequest, ReasoningState
from longstride.errors import GenerationError, RequestError
from longstride.frontend.chat.renderer import ChatRenderer
from longstride.frontend.chat.request import Chat, ChatPrompt
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.constraints import ConstraintBuilder
from longstride.frontend.detokenizer import Detokenizer
from longstride.frontend.grammar.compiler import GrammarCompiler, has_structured_output
from longstride.frontend.output_state import OutputDelta, OutputState, take_deltas
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.tool_formats import TOOL_FORMATS
from longstride.frontend.request_builder import RequestBuilder
from longstride.frontend.signals import deferred_signals
from longstride.frontend.tokenizer import Tokenizer
from longstride.frontend.tools import Tools
from longstride.startup.build import start_in_process
from longstride.startup.model_files import ModelFiles

Prompt = str | Sequence[int]
MAX_PROMPT_ENTRIES = 2**24


class FrontEnd:
    """`submit`, `abort`, `abort_all`, `advance`, `step` and `run` are for one thread at a time; the rest for any."""

    def __init__(self, model: str, options: EngineOptions, chat_template: str | Path | None = None) -> None:
        self.source = source = ModelFiles(model, options)
        source.require("config.json")  # a wrong name then costs one hub request, not one for each optional file
        self.tokenizer = Tokenizer(source)
        self.template = ChatTemplate(source, self.tokenizer.named_tokens, chat_template)
        self.markup = OutputFormat.choose(self.template.text or "", options)
        self._renderer = ChatRenderer(self.tokenizer, self.template, self.markup, options)
        self.options = options
        # An engine in this process shares the builder, and with it every grammar that is compiled here.
        constraint_builder = cache(partial(ConstraintBuilder, self.tokenizer))
        self.client = start_in_process(source, options, constraint_builder)
        self.info = self.client.info
        self.constraint_builder = constraint_builder(self.info.vocab_size)
        self.matcher_factory = self.constraint_builder.matchers
        self.request_builder = RequestBuilder(self.info, self.tokenizer.stop_tokens, options.random_seed)
        self._tool_format = TOOL_FORMATS[self.markup.form]
        self._grammar_compiler = GrammarCompiler(self.matcher_factory.backend, self._tool_format)
        self._open: dict[int, OutputState] = {}

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.render(Chat(messages, variables)).token_ids

    def render(self, chat: Chat, *, any_length: bool = False) -> ChatPrompt:
        """The answer to a rendered chat comes divided into reasoning, text and calls. Any other is all text."""
        return self._renderer.render(chat, None if any_length else self.info.max_model_len)

    def prepare(
        self, prompt: Prompt | Chat | ChatPrompt, params: SamplingParams, *, streamed: bool = False, tenant: str = ""
    ) -> OutputState:
        """As `choices`, for a caller that has room for only one."""
        if params.n != 1:
            raise RequestError("n must be 1 here; send a request for each answer")
        return self.choices(prompt, params, streamed=streamed, tenant=tenant)[0]

    def batch(
        self, jobs: Iterable[tuple[Prompt, SamplingParams]], *, streamed: bool = False, tenant: str = ""
    ) -> list[list[OutputState]]:
        """The `choices` of prompts that share one request's limit."""
        made, room = [], MAX_PROMPT_ENTRIES
        for prompt, params in jobs:
            made.append(self.choices(prompt, params, streamed=streamed, tenant=tenant, room=room))
            room -= _entries(made[-1][0].prompt_ids, params)
        return made

    def choices(
        self,
        prompt: Prompt | Chat | ChatPrompt,
        params: SamplingParams,
        *,
        streamed: bool = False,
        tenant: str = "",
        room: int = MAX_PROMPT_ENTRIES,
    ) -> list[OutputState]:
        """Checks a request and starts nothing, so a batch can be refused as a whole.

        Only requests with the same `tenant` and the same `cache_salt` share cached prefixes.
        """
        if tenant or params.cache_salt:
            params = replace(params, cache_salt=_joined_salt(tenant, params.cache_salt))
        if params.stop_strings:
            self.tokenizer.require_vocabulary("a stop string")
        if isinstance(prompt, Chat):
            prompt = self.render(prompt, any_length=params.truncate_prompt_tokens is not None)
        ids = self.truncated(self._prompt_ids(prompt, params), params)
        if isinstance(prompt, ChatPrompt):
            thinking, tools = prompt.thinking, prompt.tools
            if prompt.continued and thinking is not ReasoningState.OPEN and has_structured_output(params):
                raise RequestError("a schema or regex applies to a whole answer; do not also begin the assistant's")
        else:
            thinking, tools = ReasoningState.CLOSED, Tools()
        if len(ids) < self.info.max_model_len and _entries(ids, params) > room:
            raise RequestError(
                f"the choices hold over {MAX_PROMPT_ENTRIES:,} prompt tokens, log-probabilities and token limits; "
                "split the request"
            )
        choice_params = params.each_choice()
        requests = [self.request_builder.build(ids, each) for each in choice_params]
        grammar_thinking = thinking if isinstance(prompt, ChatPrompt) else self._thinking(ids, params)
        requests = self._with_grammar(requests, params, grammar_thinking, tools)
        self.constraint_builder.check_first_token(requests[0])
        answers = []
        for request, each in zip(requests, choice_params, strict=True):
            reader = OutputParser(thinking, tools, self._tool_format)
            detokenizer = Detokenizer(
                self.tokenizer,
                markers=reader.seeks_markers,
                skip_special_tokens=params.skip_special_tokens is not False,
                starts_text=_starts_text(prompt, params),
            )
            answers.append(OutputState(request, each, detokenizer, reader, streamed=streamed))
        return answers

    def _prompt_ids(self, prompt: Prompt | ChatPrompt, params: SamplingParams) -> list[int]:
        if isinstance(prompt, ChatPrompt):
            ids = prompt.token_ids
            return self.tokenizer.with_special_tokens(ids) if params.add_special_tokens else ids
        if isinstance(prompt, str):
            context = self.info.max_model_len if params.truncate_prompt_tokens is None else None
            add_special_tokens = params.add_special_tokens is not False
            return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, context=context)
        return list(prompt)

    def truncated(self, prompt_ids: list[int], params: SamplingParams) -> list[int]:
        kept = params.truncate_prompt_tokens
        if kept is None:
            return prompt_ids
        if kept == -1:
            context = self.info.max_model_len
            output_tokens = params.max_tokens or 1
            kept = context - output_tokens if output_tokens < context else context - 1
        return prompt_ids[-kept:]

    def _thinking(self, prompt_ids: list[int], params: SamplingParams) -> ReasoningState:
        """For a prompt that the caller has rendered. Its answer may open a thought only if no schema forbids that."""
        end = b"".join(self.tokenizer.token_bytes(int(token)) for token in prompt_ids[-32:])
        thinking = self.markup.thinking_after(end.decode(errors="replace"))
        return (
            ReasoningState.CLOSED
            if thinking is ReasoningState.UNDECIDED and has_structured_output(params)
            else thinking
        )

    def _with_grammar(
        self, requests: list[EngineRequest], params: SamplingParams, thinking: ReasoningState, tools: Tools
    ) -> list[EngineRequest]:
        budget = params.thinking_budget
        if budget is not None and budget >= requests[0].max_tokens:
            budget = None  # a matcher that limits nothing would still keep steps from overlapping
        spec = self._grammar_compiler.compile(params, tools, thinking, None if budget is None else int(budget))
        return [structs.replace(request, grammar=spec) for request in requests]

    def submit(self, answer: OutputState) -> None:
        self._open[answer.request.request_id] = answer
        self.client.add(answer.request)

    def abort(self, answer: OutputState) -> None:
        if self._open.pop(answer.request.request_id, None):
            self.client.abort(answer.request.request_id)

    def abort_all(self) -> None:
        self._open.clear()
        self.client.abort_all()

    def advance(self) -> list[OutputState]:
        """Takes the engine's next outputs, and returns the states that they changed."""
        grown: dict[OutputState, None] = {}
        for output in self.client.outputs():
            answer = self._open.get(output.request_id)
            if answer is None:
                continue  # it was aborted, or ended at a stop string
            answer.add(output)
            grown[answer] = None
            if output.finish_reason:
                del self._open[output.request_id]
            elif answer.finished:
                self.abort(answer)
        now = time.monotonic()
        for answer in grown:
            answer.end_step(now)
        return list(grown)

    def step(self) -> list[OutputDelta]:
        return take_deltas(self.advance())

    def run(self, answers: Sequence[OutputState], receive: Callable[[OutputDelta], object]) -> None:
        """Steps until these answers are finished. They have the engine to themselves, and it is left empty."""
        with deferred_signals() as deliver_signals:
            try:
                self.abort_all()  # an exception may have cut the last run's clean-up short
                for answer in answers:
                    self.submit(answer)
                while self._open:
                    for piece in self.step():
                        if isinstance(piece.state.failure, GenerationError):
                            raise piece.state.failure
                        receive(piece)
                    deliver_signals()
            finally:
                self.abort_all()


def _joined_salt(tenant: str, cache_salt: str | None) -> str:
    """A digest of the pair, so that no tenant can choose a `cache_salt` that reaches another's prefixes."""
    return hashlib.sha256(json.dumps([tenant, cache_salt]).encode()).hexdigest()


def _starts_text(prompt: Prompt | ChatPrompt, params: SamplingParams) -> bool:
    """A chat's reply is a text of its own, but keeps a first space that a regex or grammar has matched."""
    return isinstance(prompt, ChatPrompt) and not prompt.continued and not (params.regex or params.grammar)


def _entries(prompt_ids: list[int], params: SamplingParams) -> int:
    """How much work it is to check and hold a prompt's choices."""
    per_token = 1 if params.prompt_logprobs is None else 2 + params.prompt_logprobs
    limits = len(params.allowed_token_ids or ()) + len(params.bad_words or ())
    return params.n * (len(prompt_ids) * per_token + limits)

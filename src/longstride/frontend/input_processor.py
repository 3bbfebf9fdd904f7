"""Input processing: renders, tokenizes and validates a prompt, and makes its requests for the engine."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from itertools import repeat
from typing import Any, Self

from msgspec import structs

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineRequest, ImageInput, LoraAdapter, ReasoningState
from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import NO_IMAGES
from longstride.frontend.chat.renderer import ChatRenderer
from longstride.frontend.chat.request import Chat, ChatPrompt
from longstride.frontend.constraints import ConstraintBuilder
from longstride.frontend.grammar.compiler import GrammarCompiler, has_structured_output
from longstride.frontend.images.prompt import EncodedPrompt, ImagePrompt, count_pixels, encode_with_images
from longstride.frontend.output_state import OutputState
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.request_builder import RequestBuilder
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.frontend.tool_calling.formats import TOOL_FORMATS
from longstride.frontend.tool_calling.tools import Tools

Prompt = str | Sequence[int]
AnyPrompt = Prompt | ImagePrompt | Chat | ChatPrompt

# The most prompt tokens, prompt logprobs and token limits that the choices of one API request may hold together.
MAX_PROMPT_ENTRIES = 2**24
_PIXELS_PER_ENTRY = 32  # their images count too, since each choice may have to send them to the engine

_NUM_TAIL_TOKENS = 32  # enough of a prompt's end to tell whether it leaves the reasoning open


class InputProcessor:
    """Turns prompts into output states that are ready to submit. Any thread may use it.

    It starts nothing, so a batch can be refused as a whole. Only requests with the same `tenant` and the same
    `cache_salt` share cached prefixes.
    """

    def __init__(
        self,
        *,
        tokenizer: Tokenizer,
        renderer: ChatRenderer,
        output_format: OutputFormat,
        request_builder: RequestBuilder,
        constraint_builder: ConstraintBuilder,
        max_model_len: int,
        adapter: LoraAdapter | None = None,
    ) -> None:
        self.adapter = adapter  # that every request gets
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._image_processor = renderer.image_processor
        self._output_format = output_format
        self._request_builder = request_builder
        self._constraint_builder = constraint_builder
        self._max_model_len = max_model_len
        self._tool_format = TOOL_FORMATS[output_format.tool_format_name]
        self._grammar_compiler = GrammarCompiler(
            constraint_builder.matchers.backend, self._tool_format, output_format.reasoning_format
        )

    def with_adapter(self, adapter: LoraAdapter | None) -> Self:
        """Returns a processor whose requests use this adapter. None leaves them the model's own, if it has one."""
        if adapter is None:
            return self
        adapted = copy(self)
        adapted.adapter = adapter
        return adapted

    def render_chat(self, chat: Chat, *, any_length: bool = False, cache_salt: str | None = None) -> ChatPrompt:
        """Applies the chat template. Only the output of a chat is split into reasoning, text and tool calls."""
        max_length = None if any_length else self._max_model_len
        return self._renderer.render(chat, max_length, cache_salt)

    def render_for_counting(self, chat: Chat, cache_salt: str | None, tenant: str) -> ChatPrompt:
        """Renders a chat of any length. Its images are cached where `prepare` will look for them."""
        return self.render_chat(chat, any_length=True, cache_salt=_join_salts(tenant, cache_salt))

    def finish_chat(self, prompt: ChatPrompt, *, add_special_tokens: bool) -> EncodedPrompt:
        """Returns a rendered chat as the engine takes it."""
        token_ids = prompt.token_ids
        if add_special_tokens:
            token_ids = self._tokenizer.with_special_tokens(token_ids)
        if self._image_processor is None:
            return EncodedPrompt(token_ids)
        return EncodedPrompt(token_ids, self._image_processor.locate(token_ids, prompt.images))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        any_length: bool = False,
    ) -> list[int]:
        """Returns the prompt tokens of a conversation without tools or images."""
        prompt = self.render_chat(Chat(messages, template_kwargs), any_length=any_length)
        if prompt.images:
            raise RequestError("the conversation holds an image, and only text can be used here")
        return prompt.token_ids

    def prepare(
        self, prompt: AnyPrompt, params: SamplingParams, *, stream: bool = False, tenant: str = ""
    ) -> list[OutputState]:
        """Returns the state of each of a prompt's `n` choices, or raises `RequestError`."""
        return self._prepare(prompt, params, stream=stream, tenant=tenant, max_entries=MAX_PROMPT_ENTRIES)

    def prepare_one(
        self, prompt: AnyPrompt, params: SamplingParams, *, stream: bool = False, tenant: str = ""
    ) -> OutputState:
        """Does what `prepare` does, for a caller that has room for only one choice."""
        if params.n != 1:
            raise RequestError("n must be 1 here; send a request for each output")
        (state,) = self.prepare(prompt, params, stream=stream, tenant=tenant)
        return state

    def prepare_batch(
        self,
        prompts_and_params: Iterable[tuple[Prompt | ImagePrompt, SamplingParams]],
        *,
        stream: bool = False,
        tenant: str = "",
        adapters: Sequence[LoraAdapter | None] = (),
    ) -> list[list[OutputState]]:
        """Returns the choices of each prompt of one API request. The prompts share `MAX_PROMPT_ENTRIES`.

        `adapters` may give each prompt its own.
        """
        batch = []
        num_entries_left = MAX_PROMPT_ENTRIES
        for (prompt, params), adapter in zip(prompts_and_params, adapters or repeat(None), strict=False):
            inputs = self.with_adapter(adapter)
            choices = inputs._prepare(prompt, params, stream=stream, tenant=tenant, max_entries=num_entries_left)
            batch.append(choices)
            first = choices[0].request
            num_entries_left -= _count_entries(first.prompt_token_ids, first.images, params)
        return batch

    def prepare_prefills(
        self, prompts: Iterable[Sequence[int]], params: SamplingParams, *, tenant: str = ""
    ) -> list[OutputState]:
        """Returns a state for each prompt, which ends with its embedding, or in other models with one token."""
        params = _with_tenant(dataclasses.replace(params, max_tokens=1), tenant)
        states = []
        num_entries_left = MAX_PROMPT_ENTRIES
        for token_ids in prompts:
            _check_entries(EncodedPrompt(list(token_ids)), params, num_entries_left)
            num_entries_left -= _count_entries(token_ids, (), params)
            request = self._request_builder.build(token_ids, params, may_embed=True)
            states.append(self._new_state(structs.replace(request, lora=self.adapter), params, None, stream=False))
        return states

    def truncate(self, prompt: EncodedPrompt, params: SamplingParams) -> EncodedPrompt:
        """Returns the end of a prompt that `truncate_prompt_tokens` keeps."""
        num_kept = params.truncate_prompt_tokens
        if num_kept is None:
            return prompt

        if num_kept == -1:
            num_output_tokens = params.max_tokens or 1
            if num_output_tokens >= self._max_model_len:
                num_output_tokens = 1
            num_kept = self._max_model_len - num_output_tokens
        return prompt.keep_last(num_kept)

    def _prepare(
        self, prompt: AnyPrompt, params: SamplingParams, *, stream: bool, tenant: str, max_entries: int
    ) -> list[OutputState]:
        params = _with_tenant(params, tenant)
        if params.stop_strings:
            self._tokenizer.require_vocabulary("a stop string")

        if isinstance(prompt, Chat):
            any_length = params.truncate_prompt_tokens is not None
            prompt = self.render_chat(prompt, any_length=any_length, cache_salt=params.cache_salt)
        encoded = self.truncate(self._encode(prompt, params), params)
        token_ids = encoded.token_ids

        chat = prompt if isinstance(prompt, ChatPrompt) else None
        if chat:
            _check_continuation(chat, params)
        if len(token_ids) < self._max_model_len:  # a longer prompt gets a better error from the request builder
            _check_entries(encoded, params, max_entries)

        choice_params = params.split_choices()
        requests = [self._request_builder.build(token_ids, each) for each in choice_params]
        if encoded.images or self.adapter:
            requests = [structs.replace(request, images=encoded.images, lora=self.adapter) for request in requests]
        requests = self._add_grammar(requests, params, chat)
        self._constraint_builder.check_first_token(requests[0])

        choices = zip(requests, choice_params, strict=True)
        return [self._new_state(request, each, chat, stream=stream) for request, each in choices]

    def _encode(self, prompt: Prompt | ImagePrompt | ChatPrompt, params: SamplingParams) -> EncodedPrompt:
        max_length = self._max_model_len if params.truncate_prompt_tokens is None else None
        if isinstance(prompt, ChatPrompt):
            return self.finish_chat(prompt, add_special_tokens=bool(params.add_special_tokens))

        if isinstance(prompt, ImagePrompt):
            if self._image_processor is None:
                raise RequestError(f"the prompt has an image, which is not supported: {NO_IMAGES}")
            token_ids = self._encode(prompt.prompt, params).token_ids
            return encode_with_images(self._image_processor, token_ids, prompt.images, max_length, params.cache_salt)

        if isinstance(prompt, str):
            add_special_tokens = params.add_special_tokens is not False
            token_ids = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, context_length=max_length)
            return EncodedPrompt(token_ids)
        return EncodedPrompt(list(prompt))

    def _add_grammar(
        self, requests: list[EngineRequest], params: SamplingParams, chat: ChatPrompt | None
    ) -> list[EngineRequest]:
        """Compiles the grammar that all the choices of a prompt share."""
        first = requests[0]
        if chat:
            reasoning_state = chat.reasoning_state
            tools = chat.tools
        else:
            reasoning_state = self._find_reasoning_state(first.prompt_token_ids, params)
            tools = Tools()

        # A budget that cannot be spent gets no matcher, which would still keep steps from overlapping.
        budget = None
        if params.thinking_budget is not None and params.thinking_budget < first.max_tokens:
            budget = int(params.thinking_budget)

        grammar = self._grammar_compiler.compile(params, tools, reasoning_state, budget)
        return [structs.replace(request, grammar=grammar) for request in requests]

    def _find_reasoning_state(self, token_ids: Sequence[int], params: SamplingParams) -> ReasoningState:
        """Reads the end of a prompt that the caller has rendered. Under a schema, the output cannot open reasoning."""
        tail = b"".join(map(self._tokenizer.token_bytes, token_ids[-_NUM_TAIL_TOKENS:]))
        state = self._output_format.reasoning_state_after(tail.decode(errors="replace"))
        if state is ReasoningState.UNDECIDED and has_structured_output(params):
            return ReasoningState.CLOSED
        return state

    def _new_state(
        self, request: EngineRequest, params: SamplingParams, chat: ChatPrompt | None, *, stream: bool
    ) -> OutputState:
        if chat:
            reasoning_format = self._output_format.reasoning_format
            if has_structured_output(params):  # all that its grammar accepts is content
                reasoning_format = dataclasses.replace(reasoning_format, special_tokens=())
            parser = OutputParser(chat.reasoning_state, chat.tools, self._tool_format, reasoning_format)
        else:
            parser = OutputParser(ReasoningState.CLOSED, Tools(), TOOL_FORMATS["generic"])

        detokenizer = Detokenizer(
            self._tokenizer,
            keep_markers=parser.needs_markers,
            skip_special_tokens=params.skip_special_tokens is not False,
            starts_text=_starts_text(chat, params),
        )
        return OutputState(request, params, detokenizer, parser, stream=stream)


def _with_tenant(params: SamplingParams, tenant: str) -> SamplingParams:
    if not (tenant or params.cache_salt):
        return params
    return dataclasses.replace(params, cache_salt=_join_salts(tenant, params.cache_salt))


def _join_salts(tenant: str, cache_salt: str | None) -> str | None:
    """Returns a digest of the pair, so that no tenant can choose a `cache_salt` that reaches another's prefixes."""
    if not (tenant or cache_salt):
        return None
    pair = json.dumps([tenant, cache_salt])
    return hashlib.sha256(pair.encode()).hexdigest()


def _starts_text(chat: ChatPrompt | None, params: SamplingParams) -> bool:
    """A chat's new message is a text of its own, but keeps a first space that a regex or grammar has matched."""
    if chat is None or chat.continue_final_message:
        return False
    return not (params.regex or params.grammar)


def _check_continuation(chat: ChatPrompt, params: SamplingParams) -> None:
    has_begun_content = chat.continue_final_message and chat.reasoning_state is not ReasoningState.OPEN
    if has_begun_content and has_structured_output(params):
        raise RequestError("a schema or regex applies to a whole message; do not also begin the assistant's")


def _check_entries(prompt: EncodedPrompt, params: SamplingParams, max_entries: int) -> None:
    if _count_entries(prompt.token_ids, prompt.images, params) > max_entries:
        pixels = f" ({_PIXELS_PER_ENTRY} pixels count as a token)" if prompt.images else ""
        raise RequestError(
            f"the choices hold over {MAX_PROMPT_ENTRIES:,} prompt tokens, log-probabilities and token limits{pixels}; "
            "split the request"
        )


def _count_entries(token_ids: Sequence[int], images: Sequence[ImageInput], params: SamplingParams) -> int:
    """Returns a measure of the work that it takes to check and hold a prompt's choices."""
    entries_per_token = 1
    if params.prompt_logprobs is not None:
        entries_per_token += 1 + params.prompt_logprobs

    num_limits = len(params.allowed_token_ids or ()) + len(params.bad_words or ())
    num_limits += len(params.forced_token_ids or ())
    num_pixel_entries = count_pixels(images) // _PIXELS_PER_ENTRY
    return params.n * (len(token_ids) * entries_per_token + num_limits + num_pixel_entries)

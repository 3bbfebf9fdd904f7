"""Scores a query and a document by the odds of a reranker's two answers, such as "yes" and "no"."""

import math
from functools import cached_property

from longstride.checkpoint.sentence_transformers import RerankerSpec
from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineInfo
from longstride.errors import RequestError
from longstride.frontend.chat.control_tokens import find_control_tokens
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.output_state import OutputDelta
from longstride.frontend.pooling.limits import check_length, max_input_tokens
from longstride.frontend.tokenization.escaping import Escaper
from longstride.frontend.tokenization.tokenizer import Tokenizer

_PROBE_QUERY = "the query speaks"
_PROBE_DOCUMENT = "the document speaks"


class Reranker:
    """Makes each pair's prompt, and reads its score from the logprobs of one token. Any thread may use it."""

    def __init__(self, spec: RerankerSpec, tokenizer: Tokenizer, template: ChatTemplate, info: EngineInfo) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._template = template
        self._max_tokens = max_input_tokens(spec, info)

        # The model's sampling defaults must not reach the logprobs, whatever --logprobs-mode is.
        self.params = SamplingParams(
            max_tokens=1,
            logprobs=2,
            allowed_token_ids=[spec.true_token_id, spec.false_token_id],
            temperature=1,
            top_k=0,
            top_p=1,
            min_p=0,
            repeat_last_n=0,
            seed=0,
        )

    def encode(self, query: str, document: str, instruction: str | None = None) -> list[int]:
        """Returns a pair's prompt, in which control tokens come from the template alone."""
        if not self._shows_pair:
            raise RequestError("the chat template leaves out the roles query and document; give --chat-template one")
        if instruction is None:
            instruction = self._spec.default_prompt

        escape = self._escaper.escape
        prompt = self._render(escape(query), escape(document), escape(instruction))
        prompt = self._escaper.keep_needed_escapes(prompt)
        token_ids = self._tokenizer.encode_escaped(prompt, self._max_tokens + 1)
        check_length(token_ids, self._max_tokens, "shorten the query or the document")
        return token_ids

    def score(self, delta: OutputDelta) -> float:
        """Returns the probability of the true token among the two, over which the logprobs are normalized."""
        logprobs = dict(delta.logprobs[0].top)
        return math.exp(logprobs.get(self._spec.true_token_id, -math.inf))

    def _render(self, query: str, document: str, instruction: str) -> str:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        if instruction:
            messages.insert(0, {"role": "system", "content": instruction})
        return self._template.render_as_given(messages, {"add_generation_prompt": self._spec.add_generation_prompt})

    @cached_property
    def _shows_pair(self) -> bool:
        prompt = self._render(_PROBE_QUERY, _PROBE_DOCUMENT, instruction="")
        return _PROBE_QUERY in prompt and _PROBE_DOCUMENT in prompt

    @cached_property
    def _escaper(self) -> Escaper:
        template = self._template
        return Escaper(find_control_tokens(self._tokenizer, template), template.literals(), template.separators())

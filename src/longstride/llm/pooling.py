"""What `LLM.embed` and `LLM.score` take and return. The results' attributes have vLLM's names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar

from longstride.errors import RequestError
from longstride.frontend.chat.request import Chat, ChatPrompt
from longstride.frontend.images.prompt import ImagePrompt
from longstride.frontend.input_processor import Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.llm.arguments import as_prompts

_Output = TypeVar("_Output")


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """vLLM's way to give `embed` its `dimensions`."""

    dimensions: int | None = None


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float  # from 0 to 1


@dataclass(frozen=True)
class PoolingResult(Generic[_Output]):
    """A prompt and its embedding or score."""

    request_id: str = field(compare=False)
    prompt_token_ids: list[int]
    outputs: _Output
    num_cached_tokens: int = field(compare=False)

    @classmethod
    def of(cls, state: OutputState, outputs: _Output) -> Self:
        return cls(str(state.request.request_id), list(state.prompt_token_ids), outputs, state.num_cached_tokens)


@dataclass(frozen=True)
class PoolingCall(Generic[_Output]):
    """The requests of one call, each of which ends with its prefill and has one delta."""

    states: list[OutputState]
    read_output: Callable[[OutputDelta], _Output]

    def results(self, deltas: Mapping[OutputState, OutputDelta]) -> list[PoolingResult[_Output]]:
        return [PoolingResult.of(state, self.read_output(deltas[state])) for state in self.states]


class Pair(NamedTuple):
    query: str
    document: str


def read_dimensions(dimensions: int | None, pooling_params: object) -> int | None:
    if pooling_params is None:
        return dimensions
    if not isinstance(pooling_params, PoolingParams) or dimensions is not None:
        raise RequestError("pooling_params must be one PoolingParams, which takes the place of dimensions")
    return pooling_params.dimensions


def as_embedding_inputs(prompts: object) -> list[Prompt]:
    """Returns a batch, whether one input or several were given."""
    inputs = []
    for prompt in as_prompts(prompts):
        if isinstance(prompt, ImagePrompt | Chat | ChatPrompt):
            raise RequestError("only texts and token ids can be embedded; leave out the images")
        inputs.append(prompt)
    return inputs


def as_pairs(queries: object, documents: object) -> list[Pair]:
    """Pairs one query with every document, or each query with its own."""
    all_queries = _as_texts(queries)
    all_documents = _as_texts(documents)
    if len(all_queries) == 1:
        return [Pair(all_queries[0], document) for document in all_documents]
    if len(all_queries) != len(all_documents):
        raise RequestError(f"give one query, or a list of {len(all_documents)}: one for each document")
    return list(map(Pair, all_queries, all_documents))


def _as_texts(value: object) -> Sequence[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, Sequence) and all(isinstance(each, str) for each in value):
        return value
    raise RequestError("queries and documents must each be a string or a list of strings")

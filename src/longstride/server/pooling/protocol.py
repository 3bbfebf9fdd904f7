"""The bodies of /v1/embeddings and /v1/rerank."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.pooling.embedder import EmbeddingParams
from longstride.server.common.request_model import JsonList, RequestModel, aliased


class PoolingRequest(RequestModel):
    """The fields that both routes take."""

    model: str | None = None
    lora_path: str | None = None
    cache_salt: str | None = None
    priority: int | None = None

    def with_scheduling(self, params: SamplingParams) -> SamplingParams:
        return replace(params, cache_salt=self.cache_salt, priority=self.priority)


class EmbeddingRequest(PoolingRequest):
    field_table_section: ClassVar[str] = "embeddings"

    input: str | JsonList[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True

    def list_inputs(self) -> Sequence[str | list[int]]:
        """Returns a batch, whether one input or several were given. The front end checks the token ids."""
        if not self.input:
            raise RequestError("input is empty; send at least one text")
        if isinstance(self.input, str) or isinstance(self.input[0], int):
            return [self.input]
        if not all(isinstance(each, str | list) and each for each in self.input):
            raise RequestError("input must be a text, a list of token ids, or a list of these, and none may be empty")
        return self.input

    def to_embedding_params(self) -> EmbeddingParams:
        return EmbeddingParams(
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
        )


class Document(RequestModel):
    text: str


class RerankRequest(PoolingRequest):
    field_table_section: ClassVar[str] = "rerank"

    query: str
    documents: Annotated[JsonList[str | Document], Field(min_length=1)]
    instruction: str | None = aliased("instruction", "instruct")
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all
    return_documents: bool = True

    def list_documents(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

"""Formats the responses of /v1/embeddings and /v1/rerank, which are never streamed."""

import base64
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from longstride.errors import RequestError
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import ResponseFormatter, new_id
from longstride.server.common.served_model import ServedModel
from longstride.server.pooling.protocol import EmbeddingRequest, RerankRequest


class _PoolingFormatter(ResponseFormatter):
    id_prefix: ClassVar[str]

    def __init__(self, states: Sequence[OutputState], model: ServedModel) -> None:
        super().__init__(states)
        self._model = model

    def format_delta(self, delta: OutputDelta) -> list[Json]:
        return []

    @abstractmethod
    def _format_results(self, deltas: list[OutputDelta]) -> Json: ...

    def format_response(self, deltas: list[OutputDelta]) -> Json:
        if any(delta.finish_reason == "abort" for delta in deltas):
            raise RequestError("the request was aborted before all its inputs were computed; send it again")

        num_tokens = sum(len(state.prompt_token_ids) for state in self.states)
        return {
            "id": f"{self.id_prefix}-{new_id()}",
            "model": self._model.name,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            **self._format_results(deltas),
        }


class EmbeddingFormatter(_PoolingFormatter):
    id_prefix = "embd"

    def __init__(self, request: EmbeddingRequest, states: Sequence[OutputState], model: ServedModel) -> None:
        super().__init__(states, model)
        self._request = request

    def _format_results(self, deltas: list[OutputDelta]) -> Json:
        data = []
        for index, state in enumerate(self.states):
            data.append({"object": "embedding", "index": index, "embedding": self._format_embedding(state)})
        return {"object": "list", "data": data}

    def _format_embedding(self, state: OutputState) -> object:
        embedder = self._model.pooling.require_embedder()
        vector = embedder.embedding(state, self._request.to_embedding_params())
        if self._request.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankFormatter(_PoolingFormatter):
    id_prefix = "rerank"

    def __init__(self, request: RerankRequest, states: Sequence[OutputState], model: ServedModel) -> None:
        super().__init__(states, model)
        self._request = request

    def _format_results(self, deltas: list[OutputDelta]) -> Json:
        """Lists the best document first. Those with equal scores keep their order."""
        request = self._request
        reranker = self._model.pooling.require_reranker()
        scores = {delta.state: reranker.score(delta) for delta in deltas}

        results = []
        for index, document in enumerate(request.list_documents()):
            result: Json = {"index": index, "relevance_score": scores[self.states[index]]}
            if request.return_documents:
                result["document"] = {"text": document}
            results.append(result)

        results.sort(key=lambda result: -result["relevance_score"])
        return {"results": results[: request.top_n or None]}

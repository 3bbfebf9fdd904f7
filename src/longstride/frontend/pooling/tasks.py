"""What a model does besides generating, as its sentence-transformers files say."""

from longstride.checkpoint.sentence_transformers import EmbeddingSpec, RerankerSpec, TaskSpec
from longstride.engine.protocol import EngineInfo
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.pooling.embedder import Embedder
from longstride.frontend.pooling.reranker import Reranker
from longstride.frontend.tokenization.tokenizer import Tokenizer


def check_runner(runner: str, spec: TaskSpec | None) -> None:
    """Raises if the model does not do what --runner asks for."""
    if runner == "pooling" and spec is None:
        raise LongstrideError("--runner pooling needs a model whose modules.json has a Pooling or LogitScore module")
    if runner == "generate" and isinstance(spec, EmbeddingSpec):
        raise LongstrideError("--runner generate does not suit this model, whose modules.json says that it embeds")


class PoolingTasks:
    """Holds a model's embedder or its reranker, if it has either."""

    def __init__(self, spec: TaskSpec | None, tokenizer: Tokenizer, template: ChatTemplate, info: EngineInfo) -> None:
        self._embedder = Embedder(spec, tokenizer, info) if isinstance(spec, EmbeddingSpec) else None
        self._reranker = Reranker(spec, tokenizer, template, info) if isinstance(spec, RerankerSpec) else None

    def require_embedder(self) -> Embedder:
        if self._embedder is None:
            raise RequestError("this model gives no embeddings; use one whose modules.json has a Pooling module")
        return self._embedder

    def require_reranker(self) -> Reranker:
        if self._reranker is None:
            raise RequestError("this model does not rerank; use one whose modules.json has a LogitScore module")
        return self._reranker

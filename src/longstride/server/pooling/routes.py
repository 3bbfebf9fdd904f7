"""The routes /v1/embeddings and /v1/rerank."""

from fastapi import FastAPI, Response

from longstride.config.sampling_params import SamplingParams
from longstride.server.common.generation import GenerationResponse
from longstride.server.common.served_model import ServedModel
from longstride.server.pooling.formatters import EmbeddingFormatter, RerankFormatter
from longstride.server.pooling.protocol import EmbeddingRequest, RerankRequest
from longstride.server.tenant import Tenant


def add_routes(app: FastAPI, model: ServedModel) -> None:
    @app.post("/v1/embeddings")
    def embeddings(request: EmbeddingRequest, tenant: Tenant) -> Response:
        """Embeds one input or several."""
        embedder = model.pooling.require_embedder()
        selected = model.select(request.model, request.lora_path)
        inputs = request.list_inputs()
        model.engine.admission.check_fits(len(inputs))

        params = request.to_embedding_params()
        prompts = (embedder.encode(each, params) for each in inputs)
        states = selected.inputs.prepare_prefills(prompts, request.with_scheduling(SamplingParams()), tenant=tenant)
        return GenerationResponse(model.engine, EmbeddingFormatter(request, states, selected), stream=False)

    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    def rerank(request: RerankRequest, tenant: Tenant) -> Response:
        """Orders documents by their relevance to a query."""
        reranker = model.pooling.require_reranker()
        selected = model.select(request.model, request.lora_path)
        documents = request.list_documents()
        model.engine.admission.check_fits(len(documents))

        prompts = (reranker.encode(request.query, document, request.instruction) for document in documents)
        states = selected.inputs.prepare_prefills(prompts, request.with_scheduling(reranker.params), tenant=tenant)
        return GenerationResponse(model.engine, RerankFormatter(request, states, selected), stream=False)

"""The routes /v1/responses and /v1/responses/input_tokens."""

from fastapi import FastAPI, Response

from longstride.server.common.encoding import json_response
from longstride.server.common.generation import GenerationResponse
from longstride.server.common.served_model import ServedModel
from longstride.server.responses.formatter import ResponsesFormatter
from longstride.server.responses.protocol import ResponsesRequest
from longstride.server.tenant import Tenant


def add_routes(app: FastAPI, model: ServedModel) -> None:
    @app.post("/v1/responses")
    def responses(request: ResponsesRequest, tenant: Tenant) -> Response:
        """Generates a response, which is not stored."""
        selected = model.select(request.model, request.lora_path)
        state = selected.inputs.prepare_one(
            request.to_chat(),
            request.to_sampling_params(),
            stream=request.stream,
            tenant=tenant,
        )
        formatter = ResponsesFormatter(request, state, selected)
        return GenerationResponse(model.engine, formatter, stream=request.stream)

    @app.post("/v1/responses/input_tokens")
    def input_tokens(request: ResponsesRequest, tenant: Tenant) -> Response:
        """Counts the tokens of a request's prompt, which may be longer than the context."""
        prompt = model.inputs.render_for_counting(request.to_chat(), request.joined_cache_salt, tenant)
        body = {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)}
        return json_response(body)

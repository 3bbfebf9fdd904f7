"""The routes /v1/messages and /v1/messages/count_tokens."""

from fastapi import FastAPI, Response

from longstride.server.anthropic.formatter import AnthropicMessagesFormatter
from longstride.server.anthropic.protocol import AnthropicMessagesRequest
from longstride.server.common.encoding import json_response
from longstride.server.common.generation import GenerationResponse
from longstride.server.common.served_model import ServedModel
from longstride.server.tenant import Tenant

PATH_PREFIX = "/v1/messages"


def add_routes(app: FastAPI, model: ServedModel) -> None:
    @app.post("/v1/messages")
    def messages(request: AnthropicMessagesRequest, tenant: Tenant) -> Response:
        """Generates the assistant's next message."""
        selected = model.select(request.model, request.lora_path)
        state = selected.inputs.prepare_one(
            request.to_chat(),
            request.to_sampling_params(),
            stream=request.stream,
            tenant=tenant,
        )
        formatter = AnthropicMessagesFormatter(request, state, selected)
        return GenerationResponse(model.engine, formatter, stream=request.stream)

    @app.post("/v1/messages/count_tokens")
    def count_tokens(request: AnthropicMessagesRequest, tenant: Tenant) -> Response:
        """Counts the tokens of a request's prompt, which may be longer than the context."""
        prompt = model.inputs.render_for_counting(request.to_chat(), request.joined_cache_salt, tenant)
        return json_response({"input_tokens": len(prompt.token_ids)})

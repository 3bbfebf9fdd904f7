"""The routes /v1/completions and /v1/chat/completions."""

from itertools import chain

from fastapi import FastAPI, Response

from longstride.server.common.generation import GenerationResponse
from longstride.server.common.served_model import ServedModel
from longstride.server.openai.chat_formatter import ChatCompletionFormatter
from longstride.server.openai.completion_formatter import CompletionFormatter
from longstride.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from longstride.server.tenant import Tenant


def add_routes(app: FastAPI, model: ServedModel) -> None:
    @app.post("/v1/completions")
    def completions(request: CompletionRequest, tenant: Tenant) -> Response:
        """Continues one prompt or several."""
        selected = model.select(request.model, request.lora_path)
        params = request.to_sampling_params()
        prompts = request.list_prompts()
        model.engine.admission.check_fits(len(prompts) * params.n)

        choices_by_prompt = selected.inputs.prepare_batch(
            [(prompt, params) for prompt in prompts],
            stream=request.stream,
            tenant=tenant,
        )
        states = list(chain.from_iterable(choices_by_prompt))

        formatter = CompletionFormatter(request, states, selected)
        return GenerationResponse(model.engine, formatter, stream=request.stream, request_ids=request.request_ids)

    @app.post("/v1/chat/completions")
    def chat_completions(request: ChatCompletionRequest, tenant: Tenant) -> Response:
        """Generates the assistant's next message."""
        selected = model.select(request.model, request.lora_path)
        states = selected.inputs.prepare(
            request.to_chat(),
            request.to_sampling_params(),
            stream=request.stream,
            tenant=tenant,
        )
        formatter = ChatCompletionFormatter(request, states, selected)
        return GenerationResponse(model.engine, formatter, stream=request.stream, request_ids=request.request_ids)

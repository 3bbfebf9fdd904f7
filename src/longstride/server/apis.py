"""The routes of the hosted APIs that the server stands in for."""

from contextlib import suppress

from fastapi import FastAPI, Response

from longstride.errors import RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.server.anthropic import formatter as anthropic
from longstride.server.anthropic.formatter import MessagesWording
from longstride.server.anthropic.protocol import MessagesBody
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.encoding import Json, json_response
from longstride.server.common.reply import Reply
from longstride.server.native import routes as native
from longstride.server.native import tokenization
from longstride.server.openai import formatter as openai
from longstride.server.openai.formatter import ChatWording, CompletionWording
from longstride.server.openai.protocol import ChatBody, CompletionBody
from longstride.server.responses.formatter import ResponsesWording
from longstride.server.responses.protocol import ResponsesBody
from longstride.server.tenant import Tenant


def add_routes(app: FastAPI, pipeline: FrontEnd, engine: AsyncEngine, model_name: str) -> None:
    with suppress(RequestError):  # the model has no tokenizer
        pipeline.constraint_builder.matchers.warm_up()  # now, since later it would stall every stream

    # FastAPI runs plain functions on its thread pool, which keeps templates, tokenising and grammars off the loop.
    @app.post("/v1/completions")
    def completions(body: CompletionBody, tenant: Tenant) -> Response:
        params, prompts = body.params(), body.prompts
        engine.admission.check_fits(len(prompts) * params.n)
        batch = pipeline.inputs.prepare_batch(
            ((prompt, params) for prompt in prompts), stream=body.stream, tenant=tenant
        )
        answers = [answer for choices in batch for answer in choices]
        wording = CompletionWording(body, answers, pipeline, model_name)
        return Reply(engine, wording, streamed=body.stream, names=body.names)

    @app.post("/v1/chat/completions")
    def chat_completions(body: ChatBody, tenant: Tenant) -> Response:
        answers = pipeline.inputs.prepare(body.chat(), body.sampling_params(), stream=body.stream, tenant=tenant)
        return Reply(engine, ChatWording(body, answers, pipeline, model_name), streamed=body.stream, names=body.names)

    @app.post("/v1/responses")
    def responses(body: ResponsesBody, tenant: Tenant) -> Response:
        answer = pipeline.inputs.prepare_one(body.chat(), body.sampling_params(), stream=body.stream, tenant=tenant)
        return Reply(engine, ResponsesWording(body, answer, pipeline.tokenizer, model_name), streamed=body.stream)

    @app.post("/v1/responses/input_tokens")
    def input_tokens(body: ResponsesBody) -> Response:
        count = len(pipeline.inputs.render_chat(body.chat(), any_length=True).token_ids)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    @app.post("/v1/messages")
    def messages(body: MessagesBody, tenant: Tenant) -> Response:
        answer = pipeline.inputs.prepare_one(body.chat(), body.sampling_params(), stream=body.stream, tenant=tenant)
        return Reply(engine, MessagesWording(body, answer, model_name), streamed=body.stream)

    @app.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesBody) -> Response:
        return json_response({"input_tokens": len(pipeline.inputs.render_chat(body.chat(), any_length=True).token_ids)})

    native.add_routes(app, pipeline, engine)
    tokenization.add_routes(app, pipeline)


def error_body_for(path: str, message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    """An error in the form of the API that the path belongs to."""
    if path.startswith("/v1/messages"):
        return anthropic.error_body(message, status)
    return openai.error_body(message, status, param, code)

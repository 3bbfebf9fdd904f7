"""The routes of the hosted APIs that the server stands in for."""

from fastapi import FastAPI, Response

from longstride.server.bodies import ChatBody, CompletionBody
from longstride.server.engine_thread import EngineThread
from longstride.server.openai import ChatWording, CompletionWording, error_body
from longstride.server.reply import Json, Reply
from longstride.text.pipeline import Pipeline


def add_routes(app: FastAPI, pipeline: Pipeline, engine: EngineThread, model_name: str) -> None:
    # FastAPI runs plain functions on its thread pool, which keeps templates and tokenising off the event loop.
    @app.post("/v1/completions")
    def completions(body: CompletionBody) -> Response:
        params = body.sampling_params(body.logprobs)
        answers = [pipeline.prepare(prompt, params, streamed=body.stream) for prompt in body.prompts]
        return Reply(engine, CompletionWording(body, answers, pipeline.tokenizer, model_name), streamed=body.stream)

    @app.post("/v1/chat/completions")
    def chat_completions(body: ChatBody) -> Response:
        params = body.sampling_params(body.top_logprobs if body.logprobs else None)
        prompt = pipeline.chat_prompt(body.messages, body.template_variables)
        answers = [pipeline.prepare(prompt, params, streamed=body.stream)]
        return Reply(engine, ChatWording(body, answers, pipeline.tokenizer, model_name), streamed=body.stream)


def error_body_for(path: str, message: str, status: int, param: str | None = None) -> Json:
    """An error in the form of the API that the path belongs to."""
    return error_body(message, status, param)

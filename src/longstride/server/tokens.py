"""/tokenize and /detokenize, with the keys that SGLang's clients read and those that vLLM's do."""

from fastapi import FastAPI, Response
from pydantic import Field

from longstride.errors import RequestError
from longstride.server.bodies import ChatBody, Items, Strict
from longstride.server.reply import Json, json_response
from longstride.text.pipeline import Pipeline


class TokenizeBody(ChatBody):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Items[Json] = Field(default_factory=list)


class DetokenizeBody(Strict):
    tokens: Items[int]
    skip_special_tokens: bool = False


def add_routes(app: FastAPI, pipeline: Pipeline) -> None:
    tokenizer, engine = pipeline.tokenizer, pipeline.engine

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        if body.prompt is not None and not body.messages:
            tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        elif body.prompt is None and body.messages:
            tokens = pipeline.render(body.chat(), any_length=True).token_ids
        else:
            raise RequestError("give either prompt or messages")
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": engine.context_length})

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        if not all(0 <= token < engine.vocabulary_size for token in body.tokens):
            raise RequestError(f"tokens must be token ids from 0 to {engine.vocabulary_size - 1}")
        kept = (token for token in body.tokens if not (body.skip_special_tokens and tokenizer.is_special(token)))
        text = b"".join(tokenizer.token_bytes(token) for token in kept).decode(errors="replace")
        return json_response({"text": text, "prompt": text})

"""/tokenize and /detokenize, with the keys that the clients of SGLang, vLLM and llama-server read."""

from typing import ClassVar

from fastapi import FastAPI, Response
from pydantic import Field

from longstride.errors import RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.tokenizer import Tokenizer
from longstride.server.common.encoding import Json, json_response
from longstride.server.json_object import Items, Strict, spelled
from longstride.server.openai.protocol import ChatBody


class TokenizeBody(ChatBody):
    section: ClassVar[str] = "tokenize"

    prompt: str | None = None
    content: str | None = None  # llama-server's name, to which it adds no special tokens unless asked
    messages: Items[Json] = Field(default_factory=list)
    add_special_tokens: bool | None = spelled("add_special_tokens", "add_special")
    return_token_strs: bool = False
    with_pieces: bool = False


class DetokenizeBody(Strict):
    section: ClassVar[str] = "detokenize"

    tokens: Items[int]
    skip_special_tokens: bool = False


def add_routes(app: FastAPI, pipeline: FrontEnd) -> None:
    tokenizer, info = pipeline.tokenizer, pipeline.info

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        tokens = _token_ids(body, pipeline)
        reply: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": info.max_model_len}
        if body.return_token_strs:
            reply["token_strs"] = [tokenizer.token_label(token) for token in tokens]
        if body.with_pieces:
            reply["tokens"] = [{"id": token, "piece": _piece(token, tokenizer)} for token in tokens]
        return json_response(reply)

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        if not all(0 <= token < info.vocab_size for token in body.tokens):
            raise RequestError(f"tokens must be token ids from 0 to {info.vocab_size - 1}")
        kept = (token for token in body.tokens if not (body.skip_special_tokens and tokenizer.is_special(token)))
        text = b"".join(tokenizer.token_bytes(token) for token in kept).decode(errors="replace")
        return json_response({"text": text, "prompt": text, "content": text})


def _token_ids(body: TokenizeBody, pipeline: FrontEnd) -> list[int]:
    if [body.prompt, body.content, body.messages or None].count(None) != 2:
        raise RequestError("give either prompt or messages")
    tokenizer = pipeline.tokenizer
    if body.prompt is not None:
        tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    elif body.content is not None:
        tokens = tokenizer.encode(body.content, add_special_tokens=body.add_special_tokens is True)
    else:
        tokens = pipeline.inputs.render_chat(body.chat(), any_length=True).token_ids
        if body.add_special_tokens:
            tokens = tokenizer.with_special_tokens(tokens)
    return tokens if body.truncate_prompt_tokens is None else pipeline.inputs.truncate(tokens, body.sampling_params())


def _piece(token: int, tokenizer: Tokenizer) -> str | list[int]:
    """A token's text, or its bytes where they are part of a character."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)

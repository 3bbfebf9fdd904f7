"""Serves /tokenize and /detokenize, with the keys that the clients of SGLang, vLLM and llama-server read."""

from longstride.errors import RequestError
from longstride.frontend.images.prompt import EncodedPrompt
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.server.common.encoding import Json
from longstride.server.common.served_model import ServedModel
from longstride.server.native.protocol import DetokenizeRequest, TokenizeRequest


def serve_tokenize(request: TokenizeRequest, model: ServedModel, tenant: str) -> Json:
    prompt = _encode(request, model, tenant)
    if request.truncate_prompt_tokens is not None:
        prompt = model.inputs.truncate(prompt, request.to_sampling_params())
    token_ids = prompt.token_ids

    tokenizer = model.tokenizer
    body: Json = {
        "tokens": token_ids,
        "count": len(token_ids),
        "max_model_len": model.info.max_model_len,
    }
    if request.return_token_strs:
        body["token_strs"] = [tokenizer.token_label(token) for token in token_ids]
    if request.with_pieces:
        body["tokens"] = [_format_piece(token, tokenizer) for token in token_ids]
    return body


def serve_detokenize(request: DetokenizeRequest, model: ServedModel) -> Json:
    token_ids = request.tokens
    vocab_size = model.info.vocab_size
    if not all(0 <= token < vocab_size for token in token_ids):
        raise RequestError(f"tokens must be token ids from 0 to {vocab_size - 1}")

    tokenizer = model.tokenizer
    if request.skip_special_tokens:
        token_ids = [token for token in token_ids if not tokenizer.is_special(token)]

    data = b"".join(map(tokenizer.token_bytes, token_ids))
    text = data.decode(errors="replace")
    return {
        "text": text,  # SGLang's key
        "prompt": text,  # vLLM's
        "content": text,  # llama-server's
    }


def _encode(request: TokenizeRequest, model: ServedModel, tenant: str) -> EncodedPrompt:
    sources = [request.prompt, request.content, request.messages or None]
    num_sources = sum(source is not None for source in sources)
    if num_sources != 1:
        raise RequestError("give either prompt or messages")

    # Only `prompt` gets special tokens by default.
    add_special_tokens = request.add_special_tokens
    if add_special_tokens is None:
        add_special_tokens = request.prompt is not None

    text = request.content if request.prompt is None else request.prompt
    if text is not None:
        return EncodedPrompt(model.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    prompt = model.inputs.render_for_counting(request.to_chat(), request.joined_cache_salt, tenant)
    return model.inputs.finish_chat(prompt, add_special_tokens=add_special_tokens)


def _format_piece(token: int, tokenizer: Tokenizer) -> Json:
    """Returns llama-server's form of a token: its id, and its text, or its bytes if they are part of a character."""
    data = tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}

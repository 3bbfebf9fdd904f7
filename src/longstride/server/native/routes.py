"""The routes /generate, /tokenize and /detokenize."""

from fastapi import FastAPI, Response

from longstride.server.common.encoding import encode_large_json, json_response
from longstride.server.common.generation import GenerationResponse
from longstride.server.common.served_model import ServedModel
from longstride.server.native.formatter import GenerateFormatter
from longstride.server.native.protocol import DetokenizeRequest, GenerateRequest, TokenizeRequest
from longstride.server.native.tokenization import serve_detokenize, serve_tokenize
from longstride.server.native.tokens import TokensFormatter, TokensRequest
from longstride.server.tenant import Tenant


def add_routes(app: FastAPI, model: ServedModel) -> None:
    @app.post("/generate")
    def generate(request: GenerateRequest, tenant: Tenant) -> Response:
        """Continues one prompt or a batch, as SGLang's route of this name does."""
        model.engine.admission.check_fits(len(request.list_prompts()))  # before any work is done for each prompt
        prompts = request.split()
        model.engine.admission.check_fits(sum(prompt.params.n for prompt in prompts))
        adapters = [model.find_adapter(request.model, prompt.lora_path) for prompt in prompts]

        states_by_prompt = model.inputs.prepare_batch(
            [(prompt.prompt, prompt.params) for prompt in prompts],
            stream=request.stream,
            tenant=tenant,
            adapters=[named.adapter if named else None for named in adapters],
        )
        formatter = GenerateFormatter(request, prompts, states_by_prompt, model)
        return GenerationResponse(model.engine, formatter, stream=request.stream, request_ids=formatter.request_ids)

    @app.post("/inference/v1/generate")
    def generate_tokens(request: TokensRequest, tenant: Tenant) -> Response:
        """Continues a list of token ids, as vLLM's route of this name does."""
        params = request.to_sampling_params()
        model.engine.admission.check_fits(params.n)
        inputs = model.select(request.model, request.lora_path or request.sampling_params.lora_path).inputs
        states = inputs.prepare(request.token_ids, params, stream=request.stream, tenant=tenant)
        formatter = TokensFormatter(request, states, model.tokenizer)
        return GenerationResponse(model.engine, formatter, stream=request.stream, request_ids=[formatter.request_id])

    @app.post("/tokenize")
    def tokenize(request: TokenizeRequest, tenant: Tenant) -> Response:
        """Returns the token ids of a text or a chat, which may be longer than the context."""
        return json_response(serve_tokenize(request, model, tenant), encode=encode_large_json)

    @app.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Response:
        """Returns the text of some token ids."""
        return json_response(serve_detokenize(request, model), encode=encode_large_json)

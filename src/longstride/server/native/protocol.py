"""The request models of /generate, /tokenize and /detokenize."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.images.prompt import ImagePrompt
from longstride.server.common.encoding import Json
from longstride.server.common.request_model import JsonList, RequestModel, aliased
from longstride.server.common.sampling_request import SamplingRequest, join_cache_salts
from longstride.server.openai.protocol import ChatCompletionRequest

_BASE64 = re.compile(r"[A-Za-z0-9+/\s]++={0,2}\s*")


class GenerateSamplingParams(SamplingRequest):
    """The `sampling_params` of a request to /generate."""

    max_tokens: int | None = 128
    forced_token_ids: JsonList[int] | None = None

    @property
    def is_prompt_only(self) -> bool:
        """Whether it asks for no output, so as only to score or to cache its prompt."""
        return self.max_completion_tokens == 0

    def _resolve_max_tokens(self) -> int | None:
        if self.is_prompt_only:
            return 1  # the engine always samples a token, which the response leaves out
        return super()._resolve_max_tokens()


@dataclass(frozen=True)
class GeneratePrompt:
    """One prompt of a request to /generate, with its own settings."""

    prompt: str | list[int] | ImagePrompt
    params: SamplingParams
    rid: str  # empty if the request gives none
    is_prompt_only: bool
    lora_path: str | None


class GenerateRequest(RequestModel):
    """SGLang's request to continue a prompt or a batch. In a batch, a setting may be a list of one for each prompt."""

    field_table_section: ClassVar[str] = "generate"

    text: str | JsonList[str] | None = None
    input_ids: JsonList[int] | JsonList[JsonList[int]] | None = None
    image_data: str | JsonList[str | JsonList[str] | None] | None = None

    sampling_params: GenerateSamplingParams | JsonList[GenerateSamplingParams] = GenerateSamplingParams()
    model: Any = None
    lora_path: str | JsonList[str | None] | None = None
    rid: str | JsonList[str] = ""
    cache_salt: str | JsonList[str | None] | None = None
    extra_key: str | JsonList[str | None] | None = None
    max_thinking_tokens: int | None = None
    priority: int | None = None

    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1  # the first prompt token to score; negative for none
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    return_routed_experts: bool = False

    @property
    def is_batch(self) -> bool:
        if isinstance(self.text, list):
            return True
        if not self.input_ids:
            return False
        return isinstance(self.input_ids[0], list)

    def list_prompts(self) -> list[Any]:
        has_both = self.text is not None and self.input_ids is not None
        given: Any = self.input_ids if self.text is None else self.text
        if has_both or given in (None, []):
            raise RequestError("give either text or input_ids")
        return given if self.is_batch else [given]

    def split(self) -> list[GeneratePrompt]:
        """Returns each prompt with its settings."""
        prompts = self.list_prompts()
        rids = _broadcast("rid", self.rid, len(prompts))
        lora_paths = _broadcast("lora_path", self.lora_path or None, len(prompts))
        samplings = _broadcast("sampling_params", self.sampling_params, len(prompts))
        cache_salts = _broadcast("cache_salt", self.cache_salt, len(prompts))
        extra_keys = _broadcast("extra_key", self.extra_key, len(prompts))
        images = _broadcast("image_data", self.image_data, len(prompts)) if self.is_batch else [self.image_data]

        batch = []
        for index, prompt in enumerate(prompts):
            sampling = samplings[index]
            params = self._build_params(sampling, cache_salts[index], extra_keys[index])
            entry = GeneratePrompt(
                prompt=_with_images(prompt, images[index]),
                params=params,
                rid=rids[index],
                is_prompt_only=sampling.is_prompt_only,
                lora_path=lora_paths[index] or sampling.lora_path,
            )
            batch.append(entry)
        return batch

    def _build_params(
        self, sampling: GenerateSamplingParams, cache_salt: str | None, extra_key: str | None
    ) -> SamplingParams:
        """Adds the settings that SGLang takes beside `sampling_params`."""
        update: Json = {"cache_salt": join_cache_salts(cache_salt, extra_key, sampling.cache_salt)}
        if self.priority is not None:
            update["priority"] = self.priority
        if self.max_thinking_tokens is not None:
            if sampling.thinking_budget not in (None, self.max_thinking_tokens):
                raise RequestError("max_thinking_tokens and sampling_params give different budgets; give one")
            update["thinking_budget"] = self.max_thinking_tokens

        params = sampling.model_copy(update=update).to_sampling_params()
        if self.return_routed_experts:
            params = dataclasses.replace(params, return_routed_experts=True)
        if not self.return_logprob:
            return params

        scores_prompt = self.logprob_start_len >= 0
        return dataclasses.replace(
            params,
            logprobs=self.top_logprobs_num,
            prompt_logprobs=self.top_logprobs_num if scores_prompt else None,
        )


def _with_images(prompt: str | list[int], image_data: Any) -> str | list[int] | ImagePrompt:
    """Adds a prompt's image or list of images. Each is a URL, a path, or a file in base64."""
    if not image_data:
        return prompt

    sources = []
    for source in image_data if isinstance(image_data, list) else [image_data]:
        if not isinstance(source, str):
            raise RequestError("a prompt's image_data must be a string or a list of strings")
        sources.append(f"data:;base64,{source}" if _BASE64.fullmatch(source) else source)
    return ImagePrompt(prompt, sources)


def _broadcast(field_name: str, value: Any, num_prompts: int) -> list[Any]:
    """Returns a setting's value for each prompt."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(
            f"{field_name} has {len(value)} entries; give one for each of the {num_prompts} prompts, or no list"
        )
    return value


class TokenizeRequest(ChatCompletionRequest):
    """A request for the token ids of a text, or of a chat completion's prompt."""

    field_table_section: ClassVar[str] = "tokenize"

    prompt: str | None = None
    content: str | None = None  # llama-server's name for it, which adds no special tokens unless asked
    messages: JsonList[Json] = Field(default_factory=list)
    add_special_tokens: bool | None = aliased("add_special_tokens", "add_special")
    return_token_strs: bool = False
    with_pieces: bool = False


class DetokenizeRequest(RequestModel):
    """A request for the text of some token ids."""

    field_table_section: ClassVar[str] = "detokenize"

    tokens: JsonList[int]
    skip_special_tokens: bool = False

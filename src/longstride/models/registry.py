"""Maps the architecture that config.json names to the function that builds it."""

from collections.abc import Callable
from functools import partial

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.errors import LongstrideError
from longstride.models import (
    glm4v,
    gpt_oss,
    granite_hybrid,
    granite_moe,
    idefics3,
    llama,
    mistral,
    nemotron_h,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
)
from longstride.models.decoder import Decoder
from longstride.models.deepseek import v4, v41
from longstride.models.gemma4.model import Gemma4
from longstride.models.qwen4 import model as qwen4

ModelFactory = Callable[[ModelConfig, Loader], Decoder]

FAMILIES: dict[str, ModelFactory] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": mistral.build,
    "MinistralForCausalLM": mistral.build,
    "Ministral3ForCausalLM": mistral.build,
    "Mistral3ForConditionalGeneration": mistral.build_text_model,
    "Qwen2ForCausalLM": qwen2.build,
    "Qwen3ForCausalLM": qwen3.build,
    "Qwen3MoeForCausalLM": qwen3.build_moe,
    "Qwen3NextForCausalLM": qwen3_next.build,
    "Qwen3_5ForCausalLM": qwen3_5.build,
    "Qwen3_5ForConditionalGeneration": qwen3_5.build,
    "Qwen3_5MoeForCausalLM": qwen3_5.build_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.build_moe,
    "Qwen4ForCausalLM": qwen4.build,
    "Qwen4ForConditionalGeneration": qwen4.build,
    "Qwen4MoeForCausalLM": qwen4.build_moe,
    "Qwen4MoeForConditionalGeneration": qwen4.build_moe,
    "Qwen4ExpForCausalLM": qwen4.build_moe,
    "Qwen4ExpForConditionalGeneration": qwen4.build_moe,
    "Qwen3_8FlashNextForConditionalGeneration": qwen4.build_moe,  # some quantized checkpoints have this name
    "GptOssForCausalLM": gpt_oss.build,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": Gemma4,
    "GraniteForCausalLM": granite_moe.build_dense,
    "GraniteMoeForCausalLM": granite_moe.build,
    "GraniteMoeHybridForCausalLM": granite_hybrid.build,
    "NemotronHForCausalLM": nemotron_h.build,
    "Glm4vForConditionalGeneration": glm4v.build,
    "Idefics3ForConditionalGeneration": idefics3.build,
    "DeepseekV4ForCausalLM": v4.build,
    "DeepseekV41ForCausalLM": v41.build,
}


def find_family(config: ModelConfig) -> ModelFactory:
    """Returns the function that builds the config's architecture, or raises an error that lists the supported ones."""
    architectures = config.values.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        problem = "config.json names no architecture"
    else:
        name = str(architectures[0])
        family = _find_embedding_family(name) if config.is_embedding_model else FAMILIES.get(name)
        if family:
            return family
        problem = f"the architecture {name} is not supported"
    raise LongstrideError(f"{problem}; use one of {', '.join(FAMILIES)}")


def _find_embedding_family(architecture: str) -> ModelFactory | None:
    """An embedding model is often saved as transformers' class without a head, such as Qwen3Model."""
    if architecture.endswith("Model"):
        architecture = architecture.removesuffix("Model").removesuffix("Text") + "ForCausalLM"
    return partial(_build_embedding_model, FAMILIES[architecture]) if architecture in FAMILIES else None


def _build_embedding_model(family: ModelFactory, config: ModelConfig, loader: Loader) -> Decoder:
    """The class without a head also leaves the prefix out of its tensors' names."""
    if loader.checkpoint.has("embed_tokens.weight"):
        loader.checkpoint.rename(lambda name: "model." + name.removeprefix("model."))
    return family(config, loader)

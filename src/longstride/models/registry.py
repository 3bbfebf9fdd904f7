"""Finds a checkpoint's family."""

from collections.abc import Callable

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.errors import LongstrideError
from longstride.models import glm4v, granite_moe, llama, qwen3, qwen3_5
from longstride.models.decoder import Decoder
from longstride.models.deepseek import v4, v41

Family = Callable[[ModelConfig, Loader], Decoder]

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama.build,
    "Qwen3ForCausalLM": qwen3.build,
    "Qwen3MoeForCausalLM": qwen3.build_moe,
    "Qwen3_5ForCausalLM": qwen3_5.build,
    "Qwen3_5ForConditionalGeneration": qwen3_5.build,
    "Qwen3_5MoeForCausalLM": qwen3_5.build_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.build_moe,
    "GraniteMoeForCausalLM": granite_moe.build,
    "Glm4vForConditionalGeneration": glm4v.build,
    "DeepseekV4ForCausalLM": v4.build,
    "DeepseekV41ForCausalLM": v41.build,
}


def find_family(config: ModelConfig) -> Family:
    names = config.values.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name not in FAMILIES:
        problem = f"the architecture {name} is not supported" if name else "config.json names no architecture"
        raise LongstrideError(f"{problem}; use one of {', '.join(FAMILIES)}")
    return FAMILIES[name]

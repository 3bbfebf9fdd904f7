"""Finds a checkpoint's family."""

from collections.abc import Callable

from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader
from longstride.errors import LongstrideError
from longstride.models import llama, qwen3, qwen3_5
from longstride.models.decoder import Decoder

Family = Callable[[Config, Loader], Decoder]

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama.build,
    "Qwen3ForCausalLM": qwen3.build,
    "Qwen3_5ForCausalLM": qwen3_5.build,
    "Qwen3_5ForConditionalGeneration": qwen3_5.build,
}


def find_family(config: Config) -> Family:
    names = config.values.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name not in FAMILIES:
        problem = f"the architecture {name} is not supported" if name else "config.json names no architecture"
        raise LongstrideError(f"{problem}; use one of {', '.join(FAMILIES)}")
    if "quantization_config" in config.values:
        raise LongstrideError(
            "config.json has a quantization_config, and quantised checkpoints are not supported; "
            "use the unquantised model with --quantization int8 or int4"
        )
    return FAMILIES[name]

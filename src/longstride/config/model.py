"""The options that choose a model's files and number formats."""

from dataclasses import dataclass
from typing import Literal

from longstride.config.fields import JsonObject, option


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Says which files are loaded, and in which formats the weights and the KV cache are kept."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto",
        "The data type of the weights and the KV cache; auto is the checkpoint's.",
    )
    quantization: Literal["int8", "int4", "fp8"] | None = option(
        None,
        "Quantize, while loading, the weights that the checkpoint stores unquantized.",
    )
    kv_cache_dtype: Literal["auto", "bf16", "fp8_e4m3"] = option(
        "auto",
        "The data type of the KV cache; auto is the checkpoint's KV scheme, or else --dtype.",
    )
    load_format: Literal["auto", "dummy"] = option(
        "auto",
        "How weights are loaded; dummy makes random weights from config.json alone.",
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto",
        "What the model must do: generate, or embed or rerank (pooling). Its own files decide what it does.",
    )
    revision: str | None = option(
        None,
        "A hub model's branch, tag or commit. Default: main.",
    )
    download_dir: str | None = option(
        None,
        "Where hub models are kept. Default: the Hugging Face cache.",
    )
    tokenizer_path: str | None = option(
        None,
        "Use the tokenizer and chat template of this other model.",
        aliases=("tokenizer",),
    )
    json_model_override_args: JsonObject | None = option(
        None,
        "Overrides for the model's config.json.",
        aliases=("hf_overrides",),
    )

"""The files with which sentence-transformers makes an embedding model or a reranker of a decoder."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from longstride.checkpoint.settings import Settings
from longstride.checkpoint.sources.base import FileSource
from longstride.errors import LongstrideError

MODULES_FILE = "modules.json"
_PACKAGE = "sentence_transformers"
_EMBEDDING_MODULES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_RERANKER_MODULES = ["Transformer", "LogitScore"]
_UNSUPPORTED_TRANSFORMER_KEYS = ("query_length", "document_length", "query_expansion")

# Older releases store a switch for each pooling mode.
_LAST_TOKEN_SWITCH = "pooling_mode_lasttoken"


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What embedding models and rerankers have in common."""

    prompts: dict[str, str]  # by name
    default_prompt: str
    max_tokens: int | None  # of one input


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(TaskSpec):
    """A text's embedding is the final hidden state of its last token."""

    normalize: bool


@dataclass(frozen=True, kw_only=True)
class RerankerSpec(TaskSpec):
    """A pair's score compares the logits of two tokens, after the prompt that the chat template makes of the pair."""

    true_token_id: int
    false_token_id: int
    add_generation_prompt: bool


class _Module(NamedTuple):
    name: str  # of its class; one that is not sentence-transformers' own keeps its package
    config_file: str


def read_task(source: FileSource) -> EmbeddingSpec | RerankerSpec | None:
    """Returns None for a model without modules.json. It refuses every module and setting that is not computed."""
    if source.find(MODULES_FILE) is None:
        return None

    modules = _read_modules(source)
    names = [module.name for module in modules]
    if names not in (*_EMBEDDING_MODULES, _RERANKER_MODULES):
        raise LongstrideError(
            f"{MODULES_FILE} lists {', '.join(names) or 'nothing'}, where Longstride needs a Transformer and then "
            "Pooling, Pooling and Normalize, or LogitScore; use another model"
        )

    transformer = _read_settings(source, "sentence_bert_config.json")
    transformer.expect("do_lower_case", False)
    for key in _UNSUPPORTED_TRANSFORMER_KEYS:
        transformer.expect(key)
    if names == _RERANKER_MODULES:
        return _read_reranker(source, transformer, modules[1])
    return _read_embedding(source, transformer, modules[1:])


def _read_embedding(source: FileSource, transformer: Settings, modules: list[_Module]) -> EmbeddingSpec:
    transformer.expect("transformer_task", "feature-extraction")
    transformer.expect("processing_kwargs", {})
    if "message" in transformer.get_dict("modality_config"):
        raise transformer.error_for("modality_config", "plain text with no chat template")

    # Such code often drops the causal mask, which nothing in the config would tell.
    config = _read_settings(source, "config.json")
    if "AutoModel" in config.get_dict("auto_map"):
        raise config.error_for("auto_map", "an embedding model with no code of its own")

    _check_last_token_pooling(_read_settings(source, modules[0].config_file))
    normalize = modules[-1].name == "Normalize"
    if normalize:
        _read_settings(source, modules[-1].config_file).expect("module_input_name", "sentence_embedding")

    prompts = _read_prompts(source)
    return EmbeddingSpec(
        prompts=prompts.by_name,
        default_prompt=prompts.default,
        max_tokens=_read_max_tokens(source, transformer),
        normalize=normalize,
    )


def _check_last_token_pooling(pooling: Settings) -> None:
    if "pooling_mode" in pooling.values:
        pooling.expect("pooling_mode", "lasttoken", ["lasttoken"])
        return

    for key in pooling.values:
        if key.startswith("pooling_mode_") and key != _LAST_TOKEN_SWITCH and pooling.get_bool(key):
            raise pooling.error_for(key, f"{_LAST_TOKEN_SWITCH} alone")
    if not pooling.get_bool(_LAST_TOKEN_SWITCH):
        raise pooling.error_for("pooling_mode", "'lasttoken'")


def _read_reranker(source: FileSource, transformer: Settings, logit_score: _Module) -> RerankerSpec:
    with_generation_prompt = {"chat_template": {"add_generation_prompt": True}}
    transformer.expect("processing_kwargs", {}, with_generation_prompt)

    score = _read_settings(source, logit_score.config_file)
    for key in ("true_token_id", "false_token_id"):
        if type(score.get(key)) is not int:
            raise score.error_for(key, "a token id")

    prompts = _read_prompts(source)
    return RerankerSpec(
        prompts=prompts.by_name,
        default_prompt=prompts.default,
        max_tokens=_read_max_tokens(source, transformer),
        true_token_id=score.get("true_token_id"),
        false_token_id=score.get("false_token_id"),
        add_generation_prompt=transformer.get("processing_kwargs") == with_generation_prompt,
    )


def _read_modules(source: FileSource) -> list[_Module]:
    try:
        return [_read_module(entry["type"], entry["path"]) for entry in json.loads(source.read(MODULES_FILE))]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LongstrideError(f"cannot read {MODULES_FILE} as a list of modules: {error!r}; fix it") from None


def _read_module(class_path: str, folder: str) -> _Module:
    config_file = PurePosixPath(folder, "config.json")
    if config_file.is_absolute() or ".." in config_file.parts:
        raise ValueError(f"{folder} is outside the model's folder")
    is_builtin = class_path.startswith(f"{_PACKAGE}.")
    name = class_path.rpartition(".")[2] if is_builtin else class_path
    return _Module(name, str(config_file))


class _Prompts(NamedTuple):
    by_name: dict[str, str]
    default: str


def _read_prompts(source: FileSource) -> _Prompts:
    settings = _read_settings(source, "config_sentence_transformers.json")
    settings.expect("truncate_dim")
    prompts = {name: str(text or "") for name, text in settings.get_dict("prompts").items()}
    settings.expect("default_prompt_name", *prompts)
    return _Prompts(prompts, prompts.get(settings.get("default_prompt_name"), ""))


def _read_max_tokens(source: FileSource, transformer: Settings) -> int | None:
    """Newer releases store the limit with the tokenizer."""
    if "max_seq_length" in transformer.values:
        return transformer.get_size("max_seq_length")
    limit = source.read_json("tokenizer_config.json").get("model_max_length")
    return limit if type(limit) is int else None


def _read_settings(source: FileSource, file: str) -> Settings:
    return Settings(source.read_json(file), file)

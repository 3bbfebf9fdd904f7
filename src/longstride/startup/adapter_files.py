"""Finds the adapters that a start-up names, and the base model of an adapter that is given as the model."""

from dataclasses import replace
from typing import NamedTuple

from longstride.checkpoint.peft import CONFIG_FILE, PeftConfig
from longstride.checkpoint.source import ModelSource
from longstride.config.lora import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.startup.model_files import ModelFiles


class OpenedModel(NamedTuple):
    """What an engine is started with."""

    files: ModelFiles
    options: EngineOptions
    default_adapter: PeftConfig | None = None  # the adapter that was given as the model


def open_model(name: str, options: EngineOptions) -> OpenedModel:
    """Opens a model, or the base model of a PEFT adapter, whose own tokenizer is used if it has one.

    A folder with a config.json is a whole model, whatever lies beside that.
    """
    files = ModelFiles(name, options)
    if files.find("config.json") or not files.find(CONFIG_FILE):
        return OpenedModel(files, options)

    adapter = PeftConfig(files)
    base_name = adapter.values.get("base_model_name_or_path")
    if not base_name or not isinstance(base_name, str):
        raise LongstrideError(f"the adapter {name} names no base model; serve that, with --lora-modules NAME={name}")

    has_tokenizer = files.find("tokenizer.json") is not None
    base_options = replace(
        options,
        revision=adapter.values.get("revision"),
        tokenizer_path=options.tokenizer_path or (name if has_tokenizer else None),
    )
    try:
        base_files = ModelFiles(base_name, base_options, files.commits)
        base_files.require("config.json")
    except LongstrideError as error:
        raise LongstrideError(f"the base model of the adapter {name} cannot be opened: {error}") from None
    return OpenedModel(base_files, base_options, adapter)


def open_adapter(path: str, options: EngineOptions) -> PeftConfig:
    """Opens a folder or a hub repository."""
    return PeftConfig(ModelSource(path, cache_dir=options.download_dir))


def with_room_for(adapters: list[PeftConfig], options: EngineOptions) -> EngineOptions:
    """Sizes the LoRA options that are unset for the adapters of a start-up."""
    if not adapters:
        return options

    max_rank = max(DEFAULT_MAX_LORA_RANK, *(adapter.max_rank for adapter in adapters))
    expects_others = options.enable_lora or options.allowed_lora_path
    max_loras = DEFAULT_MAX_LORAS if expects_others else min(len(adapters), DEFAULT_MAX_LORAS)
    return replace(
        options,
        enable_lora=True,
        max_loras=options.max_loras or max_loras,
        max_lora_rank=options.max_lora_rank or max_rank,
    )

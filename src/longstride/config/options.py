"""The engine's options, which every command takes as flags and `LLM` takes as keywords."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from longstride.config.compat.keywords import translate_keywords
from longstride.config.compat.values import translate_values
from longstride.config.device import DeviceOptions
from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import JsonObject, OptionInfo, PositiveInts, TokenCount, list_options, to_flag
from longstride.config.generation import ChatOptions, SamplingOptions
from longstride.config.images import Hosts, ImageOptions
from longstride.config.lora import LoraOptions, NamedPaths
from longstride.config.model import ModelOptions
from longstride.config.parallel import ParallelOptions
from longstride.config.prefix_cache import PrefixCacheOptions
from longstride.config.rollouts import RolloutOptions
from longstride.config.scheduler import SchedulerOptions
from longstride.config.speculative import SpeculativeOptions
from longstride.config.validation import FieldValidator
from longstride.errors import LongstrideError

# The topics, in the order and under the headings of --help.
TOPICS: dict[str, type[Any]] = {
    "Model": ModelOptions,
    "Device": DeviceOptions,
    "Memory and scheduling": SchedulerOptions,
    "Prefix cache": PrefixCacheOptions,
    "Parallelism": ParallelOptions,
    "Speculative decoding": SpeculativeOptions,
    "Sampling": SamplingOptions,
    "Chat": ChatOptions,
    "Images": ImageOptions,
    "LoRA adapters": LoraOptions,
    "RL rollouts": RolloutOptions,
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions(
    RolloutOptions,
    LoraOptions,
    ImageOptions,
    ChatOptions,
    SamplingOptions,
    SpeculativeOptions,
    ParallelOptions,
    PrefixCacheOptions,
    SchedulerOptions,
    DeviceOptions,
    ModelOptions,
):
    """Holds the options of every topic as flat attributes.

    Values may be spelled as other servers spell them. They are stored in our own spelling and as plain data (numbers,
    strings, lists and dicts), so that `EngineOptions(**asdict(options))` rebuilds them in another process.
    """

    def __post_init__(self) -> None:
        """Reports every wrong option at once. A wrong one takes its default, so that the rest can be checked."""
        errors = ErrorCollector()
        given = {name: value for name, value in vars(self).items() if value is not _DEFAULTS[name]}

        values = dict(_DEFAULTS)
        for name, value in translate_values(given, _OPTIONS, errors).items():
            with errors.collect():
                values[name] = _VALIDATOR.validate(name, value, label=to_flag(name))
        vars(self).update(values)  # the class is frozen

        checks = (
            self._check_eagle_topk,
            self._check_verify_width,
            self._check_dcp_size,
            self._check_max_images,
            self._check_lora_modules,
            self._check_cache_sizes,
            self._check_kv_events,
        )
        for check in checks:
            with errors.collect():
                check()
        errors.raise_if_any()

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Accepts every name of an option, and treats other servers' keywords as the command line treats flags."""
        errors = ErrorCollector()
        values = translate_keywords(keywords, _OPTIONS, errors)
        with errors.collect():
            options = cls(**values)
        errors.raise_if_any()
        return options

    def without_speculation(self) -> Self:
        """Returns a copy with speculative decoding off, and its other options at their defaults."""
        disabled = SpeculativeOptions(speculative_algorithm="NONE")
        return replace(self, **asdict(disabled))


def flag_type(option: OptionInfo) -> Any:
    """Returns the plain type to which a command line parses an option. `EngineOptions` checks the rest."""
    value_type = option.value_type
    if value_type is TokenCount or value_type is JsonObject or get_origin(value_type) is Literal:
        return str
    if value_type is PositiveInts:
        return list[int]
    if value_type is Hosts or value_type is NamedPaths:
        return list[str]
    return get_args(value_type)[0] if get_origin(value_type) is Annotated else value_type


_OPTIONS = {option.name: option for option in list_options(EngineOptions)}
_DEFAULTS = {name: option.default for name, option in _OPTIONS.items()}
_VALIDATOR = FieldValidator(EngineOptions, LongstrideError)

"""The interface of a quantization method, and helpers that read a quantization_config."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from longstride.checkpoint.quantization.scheme import WHOLE_DIM, QuantScheme, Span
from longstride.checkpoint.settings import Settings, without_nulls

_UNQUANTIZED_BITS = (16, 32)


class UnsupportedQuantization(Exception):
    """Reports a valid setting that Longstride does not implement. The message names it, as in "bits 3"."""


class QuantMethod(ABC):
    """Reads the quantization_config of one `quant_method`."""

    overrides_key: str | None = None  # the key of an object that changes the settings for some modules

    def normalize(self, config: Settings) -> Settings:
        """Returns the settings with the usual keys for what all methods share, such as `ignore`."""
        return config

    def module_configs(self, config: Settings) -> dict[str, Settings]:
        """Returns the settings of each quantized module, if the config names them all."""
        return {}

    def config_groups(self, config: Settings) -> Iterator[Settings]:
        """Yields each distinct set of settings that some quantized module has, beginning with the config's own."""
        yield config
        if self.overrides_key is None:
            return

        overrides = config.get_section(self.overrides_key)
        distinct = {repr(value): overrides.get_dict(module) for module, value in overrides.values.items() if value}
        for override in distinct.values():
            if override.get("bits") not in _UNQUANTIZED_BITS:
                yield Settings(config.values | without_nulls(override), config.file)

    @abstractmethod
    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        """Returns the schemes in which a module of one config group may be stored."""


def read_choice(config: Settings, key: str, *supported: object) -> object:
    """Returns a setting that must have one of the `supported` values, of which the first is the default."""
    value = config.get(key, supported[0])
    if isinstance(value, str):
        value = value.lower()
    if value not in supported:
        raise UnsupportedQuantization(f"{key} {value}")
    return value


def present_key(config: Settings, key: str, otherwise: str) -> str:
    """Chooses between two spellings of a key."""
    return key if key in config.values else otherwise


def read_bits(config: Settings, key: str) -> int:
    read_choice(config, key, 2, 4, 8)
    return config.get_size(key)


def read_group_size(config: Settings, key: str) -> int:
    if config.get(key) == -1:  # one scale for each output channel
        return WHOLE_DIM
    return config.get_size(key)


def read_block_size(config: Settings, key: str) -> Span:
    match config.get(key):
        case [int(num_outputs), int(num_inputs)] if num_outputs > 0 and num_inputs > 0:
            return Span(num_outputs, num_inputs)
    raise config.error_for(key, "two positive integers")

"""Reads the schemes that a quantization_config declares. A module's stored tensors then show which one it has, if any.

To support another `quant_method`, add a module with a `QuantMethod` and list it in `METHODS`.
"""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from longstride.checkpoint.quantization.auto_round import AutoRound
from longstride.checkpoint.quantization.awq import Awq
from longstride.checkpoint.quantization.compressed_tensors import CompressedTensors
from longstride.checkpoint.quantization.fp8 import Fp8
from longstride.checkpoint.quantization.gptq import Gptq
from longstride.checkpoint.quantization.method import QuantMethod, UnsupportedQuantization
from longstride.checkpoint.quantization.modelopt import ModelOpt
from longstride.checkpoint.quantization.mxfp4 import Mxfp4
from longstride.checkpoint.quantization.scheme import QuantScheme
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.sources.base import FileSource
from longstride.errors import LongstrideError

METHODS: dict[str, QuantMethod] = {
    "auto-round": AutoRound(),
    "awq": Awq(),
    "compressed-tensors": CompressedTensors(),
    "fp8": Fp8(),
    "gptq": Gptq(),
    "modelopt": ModelOpt(),
    "mxfp4": Mxfp4(),
}
SUPPORTED_ADVICE = (
    "use a GPTQ, AWQ, AutoRound, compressed-tensors, ModelOpt, FP8 or MXFP4 checkpoint that docs/models.md lists"
)

# Older checkpoints keep the settings in one of these files, and config.json may then hold a part of them.
_CONFIG_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
# If there is no quant_method, the first of these keys that is present gives it away.
_METHOD_BY_KEY = {"zero_point": "awq", "bits": "gptq", "producer": "modelopt", "quantization": "modelopt"}
_IGNORE_LIST_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore")


@dataclass(frozen=True)
class Quantization:
    """Holds a checkpoint's quantization_config. The default describes an unquantized checkpoint."""

    schemes: tuple[QuantScheme, ...] = ()
    unsupported: str | None = None  # describes a declared scheme that cannot be read
    settings: Settings = field(default_factory=lambda: Settings({}, "quantization_config"))
    method: QuantMethod | None = None

    def check_supported(self) -> None:
        if self.unsupported:
            raise LongstrideError(f"this checkpoint {self.describe_unsupported()}; {SUPPORTED_ADVICE}")

    def describe_unsupported(self) -> str:
        return f"is quantized by {self.unsupported}, which is not supported"

    def schemes_by_module(self) -> dict[str, QuantScheme]:
        """Returns the scheme of each quantized module, if the config names them all. Only dummy weights follow it."""
        if self.method is None or self.unsupported:
            return {}
        configs = self.method.module_configs(self.settings)
        return {module: self.method.read_schemes(config)[0] for module, config in configs.items()}

    def ignores(self, module: str) -> bool:
        """Tells whether the config lists a module as unquantized.

        Published lists are often wrong, so only dummy weights follow them.
        """
        ignored_names = []
        for key in _IGNORE_LIST_KEYS:
            ignored_names += self.settings.get(key, ())
        if any(fnmatchcase(f".{module}.", f"*.{name}.*") for name in ignored_names):
            return True

        # compressed-tensors, GPTQModel and AutoRound each have a notation of their own.
        patterns = [name.removeprefix("re:") for name in ignored_names if name.startswith("re:")]
        for rule in self.settings.get("dynamic", ()):
            if rule.startswith("-:"):
                patterns.append(rule.removeprefix("-:"))
        for name, override in self.settings.get("extra_config", {}).items():
            if override.get("bits") == 16:
                patterns.append(re.escape(name))
        return any(re.match(pattern, module) for pattern in patterns)


def read_quantization(source: FileSource, model_config: Settings) -> Quantization:
    """Reads a model's quantization settings. An unsupported scheme is recorded, so that errors can name a tensor."""
    key = "compression_config" if "compression_config" in model_config.values else "quantization_config"
    values = _read_config_file(source) | model_config.get_dict(key)
    if not values:
        return Quantization()

    inherited = {"expert_dtype": model_config.values.get("expert_dtype")}
    settings = Settings(inherited | values, f"the {key} of {model_config.file}")
    method_name = _normalize_method_name(settings.get("quant_method", _infer_method_name(values)))

    method = METHODS.get(method_name)
    if method is None:
        return Quantization(unsupported=f"quant_method {method_name}", settings=settings)
    settings = method.normalize(settings)

    schemes: list[QuantScheme] = []
    unsupported = None
    try:
        for group in method.config_groups(settings):
            try:
                schemes += method.read_schemes(group)
            except UnsupportedQuantization as error:  # the other groups still tell which tensors are not at fault
                unsupported = f"{method_name} with {error}"
    except UnsupportedQuantization as error:
        unsupported = str(error)

    # If two schemes fit the same tensors, reading the zero points is right for both, so those that do come first.
    schemes.sort(key=lambda scheme: not scheme.format.has_zeros)
    return Quantization(tuple(schemes), unsupported, settings, method)


def _read_config_file(source: FileSource) -> dict[str, Any]:
    for file in _CONFIG_FILES:
        if source.find(file):
            return source.read_json(file)
    return {}


def _infer_method_name(values: dict[str, Any]) -> str | None:
    for key, method_name in _METHOD_BY_KEY.items():
        if key in values:
            return method_name
    return None


def _normalize_method_name(name: object) -> str:
    normalized = str(name).lower().replace("_", "-").removeprefix("intel/")
    return "modelopt" if normalized.startswith("modelopt-") else normalized  # as in modelopt_fp4

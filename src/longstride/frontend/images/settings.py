"""The settings of a model's image processor: its family's, then those in its files, then those of the flags."""

import logging
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from PIL.Image import Resampling

from longstride.checkpoint.source import ModelSource
from longstride.config.images import ImageOptions
from longstride.engine.protocol import VisionInfo
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_Positive = Annotated[int, Meta(gt=0)]
_Deviation = Annotated[float, Meta(gt=0)]


class Size(Struct, frozen=True):
    """transformers' `size`. Despite their names, Qwen's and GLM's edges are areas in pixels."""

    longest_edge: _Positive | None = None
    shortest_edge: _Positive | None = None


class ProcessorSettings(Struct, frozen=True, kw_only=True):
    """The keys of preprocessor_config.json that decide an image's pixels."""

    size: Size
    resample: Resampling
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[_Deviation, _Deviation, _Deviation] = (0.5, 0.5, 0.5)
    min_pixels: _Positive | None = None
    max_pixels: _Positive | None = None
    do_image_splitting: bool = True


def read_settings(
    source: ModelSource, vision: VisionInfo, options: ImageOptions, defaults: ProcessorSettings
) -> ProcessorSettings:
    """`defaults` are those of the family's released models."""
    stored = source.read_json("processor_config.json").get("image_processor")
    stored = stored or source.read_json("preprocessor_config.json") or vision.preprocessor_config
    settings = _override(defaults, stored, f"the image processor's config of {source.name}")

    given = dict(options.mm_processor_kwargs or {})
    for nested_key in ("image", "images_kwargs"):  # SGLang's and transformers'
        if isinstance(given.get(nested_key), dict):
            given |= given.pop(nested_key)
    for key in sorted(given.keys() - ProcessorSettings.__struct_fields__):
        log.warning("%s in --mm-processor-kwargs is ignored: it is no setting of the image processor", key)
    return _override(settings, given, "--mm-processor-kwargs")


def _override(settings: ProcessorSettings, overrides: dict[str, Any], where: str) -> ProcessorSettings:
    values = msgspec.to_builtins(settings)
    for key, value in overrides.items():
        if key == "size" and isinstance(value, dict):
            values["size"] |= {edge: length for edge, length in value.items() if length is not None}
        elif value is not None:
            values[key] = value

    try:
        return msgspec.convert(values, ProcessorSettings)
    except msgspec.ValidationError as error:
        raise LongstrideError(f"{where} has a wrong value ({error})") from None

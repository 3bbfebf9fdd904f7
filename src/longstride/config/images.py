"""The options that say which images a request may hold, and how large they reach the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from longstride.config.fields import JsonObject, PositiveInt, option
from longstride.config.validation import Rule
from longstride.errors import LongstrideError

DEFAULT_MAX_IMAGES = 100

_Host = Annotated[str, Rule("a host's name", pattern=r"^([\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*)$")]
Hosts = Annotated[
    Sequence[str],
    Rule("a list of host names, with no scheme, port or wildcard", validate_as=list[_Host], strict=False),
]
_Seconds = Annotated[float, Rule("a positive number of seconds", gt=0, allow_inf_nan=False)]
_Gibibytes = Annotated[float, Rule("0 or a positive number", ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """Limits the images of a model that has a vision tower. A data URL needs no permission."""

    language_model_only: bool = option(
        False,
        "Do not load the vision tower, and refuse images.",
        aliases=("disable_multimodal", "no_mmproj"),
    )
    mmproj: str | None = option(
        None,
        "A GGUF model's vision tower: a path, or a file of its repository. Default: the one beside the model.",
    )
    limit_mm_per_prompt: JsonObject | None = option(
        None,
        f'The most images in a prompt, as {{"image": {DEFAULT_MAX_IMAGES}}}, the default. A chat drops its oldest.',
        aliases=("limit_mm_data_per_request",),
    )
    image_min_tokens: PositiveInt | None = option(
        None,
        "Scale a smaller image up to about this many tokens. Default: the model's limit.",
    )
    image_max_tokens: PositiveInt | None = option(
        None,
        "Scale a larger image down to about this many tokens. Default: the model's limit.",
    )
    mm_processor_kwargs: JsonObject | None = option(
        None,
        "Overrides for the model's preprocessor_config.json, such as max_pixels.",
        aliases=("mm_process_config",),
    )
    mm_processor_cache_gb: _Gibibytes = option(
        0.5,
        "The GiB of memory for resized images, which then need no decoding when they come again.",
    )
    allowed_media_domains: Hosts | None = option(
        None,
        "The hosts from which a request's images may be fetched. Default: none.",
    )
    media_url_timeout: _Seconds = option(
        10.0,
        "The seconds that the downloads of one prompt may take together.",
    )
    allowed_local_media_path: str | None = option(
        None,
        "The folder from which a request's images may be read. Default: none.",
        aliases=("media_path",),
    )

    @property
    def image_cache_bytes(self) -> int:
        return int(self.mm_processor_cache_gb * 2**30)

    @property
    def max_images(self) -> int:
        """The count of images in --limit-mm-per-prompt. Its other keys limit media that are refused anyway."""
        limit = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        if isinstance(limit, dict):  # vLLM's longer form
            limit = limit.get("count", DEFAULT_MAX_IMAGES)
        if type(limit) is not int or limit < 0:
            raise LongstrideError(f"image in --limit-mm-per-prompt must be 0 or a positive integer, not {limit!r}")
        return limit

    def _check_max_images(self) -> None:
        _ = self.max_images

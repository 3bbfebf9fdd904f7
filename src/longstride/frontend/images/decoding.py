"""Decodes an image file into the upright 8-bit RGB picture that a person would see."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from longstride.errors import RequestError

MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 2**26  # twice an 8K screen
MAX_SIDE = 2**16  # resampling takes memory in proportion to a side, however thin the picture is

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other readers never see a client's bytes
_WHITE = (255, 255, 255)
_TOO_LARGE = f"the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side; scale it down"

_TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_file_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise RequestError(f"the image file is larger than {MAX_FILE_BYTES // 2**20} MiB; scale it down")


def open_image(data: bytes) -> Image.Image:
    """Reads a file's header. No pixel is decoded yet."""
    check_file_size(len(data))
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise RequestError("the image is not a PNG, JPEG, WebP or GIF file, or is damaged") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"the image is too large: {_TOO_LARGE}") from None
    except Exception as error:  # Pillow's readers fail in many of Python's ways
        raise RequestError(f"the image is damaged ({error})") from None


def decode_image(image: Image.Image) -> Image.Image:
    """Returns it in RGB, turned as its EXIF data says and laid on white. An animation gives its first frame."""
    width, height = image.size
    if width * height == 0:
        raise RequestError("the image has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise RequestError(f"the image is {width} by {height} pixels, and {_TOO_LARGE}")

    try:
        image.load()
        return _to_rgb(_turn_upright(image))
    except Exception as error:
        raise RequestError(f"the image is damaged ({error})") from None


def _turn_upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on any that a camera has given a wrong type."""
    orientation = None
    with suppress(SyntaxError):  # viewers show a picture whose EXIF data cannot be read
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _to_8_bit_grey(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _WHITE)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bit_grey(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey. Pillow's own conversion clips it, which turns nearly every pixel white."""
    values = np.asarray(image)
    grey = (values >> 8).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)

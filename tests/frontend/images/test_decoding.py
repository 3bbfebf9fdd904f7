"""A file becomes the picture that a person would see, or gets an error that says what is wrong with it."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from longstride.errors import RequestError
from longstride.frontend.images.decoding import MAX_FILE_BYTES, decode_image, open_image
from tests.frontend.images.pictures import encode, noise

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
RED = (255, 0, 0)
WHITE = (255, 255, 255)


def decode(data):
    return decode_image(open_image(data))


def filled(mode, colour):
    return Image.new(mode, (8, 8), colour)


def palette_image():
    image = filled("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        *(pytest.param(encode(filled("RGB", RED), format), RED, id=format) for format in FORMATS),
        pytest.param(encode(filled("RGBA", (0, 0, 0, 0))), WHITE, id="transparent"),
        pytest.param(encode(filled("RGBA", (255, 0, 0, 128)), "WEBP"), (255, 127, 127), id="translucent"),
        pytest.param(encode(filled("LA", (0, 0))), WHITE, id="transparent grey"),
        pytest.param(encode(filled("RGB", RED), transparency=RED), WHITE, id="transparent colour"),
        pytest.param(encode(palette_image()), RED, id="palette"),
        pytest.param(encode(palette_image(), "GIF", transparency=1), WHITE, id="transparent palette"),
        pytest.param(encode(filled("1", 1)), WHITE, id="one bit"),
        pytest.param(encode(filled("L", 90), "JPEG"), (90, 90, 90), id="grey"),
        pytest.param(encode(filled("I;16", 90 * 257)), (90, 90, 90), id="16 bits"),
        pytest.param(encode(filled("I;16", 300), transparency=300), WHITE, id="transparent 16 bits"),
        pytest.param(encode(filled("CMYK", (0, 255, 255, 0)), "JPEG"), RED, id="CMYK"),
        pytest.param(encode(filled("RGB", RED), "GIF", append_images=[filled("RGB", WHITE)]), RED, id="animation"),
    ],
)
def test_every_kind_of_file_gives_its_colour(data, colour):
    image = decode(data)
    assert image.mode == "RGB"
    assert np.abs(np.asarray(image, dtype=int) - colour).max() <= 3  # JPEG and WebP are lossy


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_as_its_exif_data_says(format):
    stored = Image.new("RGB", (64, 32), "white")
    stored.paste("black", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the stored left side is the top

    image = decode(encode(stored, format, exif=exif))
    assert image.size == (32, 64)
    assert max(image.getpixel((16, 8))) < 8
    assert min(image.getpixel((16, 56))) > 247


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode(noise(3, 2), exif=exif)
    assert np.array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_a_fault_in_the_exif_data_does_not_spoil_a_photo():
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert decode(encode(noise(3, 2), "JPEG", exif=exif)).size == (2, 3)
    assert decode(encode(noise(3, 2), "WEBP", exif=b"not EXIF data")).size == (3, 2)


def png_that_claims(width, height):
    data = encode(filled("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8193, 8192), (10_000, 10_000), (60_000, 60_000), (70_000, 1)])
def test_a_picture_past_the_limits_is_refused_before_it_is_expanded(monkeypatch, size):
    data = png_that_claims(*size)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match="67,108,864 pixels and 65,536 a side"):
        decode(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"", "not a PNG, JPEG, WebP or GIF", id="empty"),
        pytest.param(encode(filled("RGB", RED), "TIFF"), "not a PNG, JPEG, WebP or GIF", id="TIFF"),
        *(pytest.param(encode(noise(64, 64), format)[:1500], "damaged", id=format) for format in FORMATS),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(data, cause):
    with pytest.raises(RequestError, match=cause):
        decode(data)


def test_a_file_past_the_limit_is_refused():
    with pytest.raises(RequestError, match="larger than 32 MiB"):
        decode(bytes(MAX_FILE_BYTES + 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_file_with_a_wrong_byte_is_decoded_or_refused(format):
    rng = random.Random(0)
    data = encode(noise(9, 7), format)
    num_refused = 0
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            assert decode(bytes(damaged)).mode == "RGB"
        except RequestError:
            num_refused += 1
    assert num_refused > 0

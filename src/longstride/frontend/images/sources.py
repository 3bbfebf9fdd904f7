"""Gets the bytes of an image from where a request says that it is: a data URL, an allowed host or an allowed folder."""

import base64
import os
import time
from pathlib import Path
from urllib.parse import unquote

from longstride.config.images import ImageOptions
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.images.decoding import MAX_FILE_BYTES, check_file_size
from longstride.frontend.images.fetching import fetch_image


class ImageReader:
    """Reads the images of one prompt. Its downloads share one time limit."""

    def __init__(self, options: ImageOptions) -> None:
        self._allowed_hosts = {host.lower() for host in options.allowed_media_domains or ()}
        self._allowed_folder = find_allowed_folder(options)
        self._seconds_left = options.media_url_timeout

    def read(self, source: object) -> bytes:
        """A string may come from a client, so the options limit it. Only this process can give bytes or a `Path`."""
        match source:
            case bytes():
                return source
            case Path():
                return read_image_file(source)
            case str() if source:
                return self._read_url(source)
        raise RequestError("the image must be a URL, such as data:image/png;base64,..., or in Python a Pillow image")

    def _read_url(self, url: str) -> bytes:
        scheme, _, rest = url.partition(":")
        match scheme.lower():
            case "data":
                return _decode_data_url(rest)
            case "http" | "https":
                return self._fetch(url)
            case "file":
                return self._read_allowed_file(unquote(rest.removeprefix("//localhost").removeprefix("//")))
        return self._read_allowed_file(url)

    def _fetch(self, url: str) -> bytes:
        start_time = time.monotonic()
        try:
            return fetch_image(url, self._allowed_hosts, self._seconds_left)
        finally:
            self._seconds_left -= time.monotonic() - start_time

    def _read_allowed_file(self, name: str) -> bytes:
        """A path outside the folder gets the same error whether or not it exists."""
        refusal = RequestError(
            "the image is neither a data URL, an HTTP URL nor a file under --allowed-local-media-path; "
            "send it as data:image/png;base64,..."
        )
        if self._allowed_folder is None:
            raise refusal

        try:
            path = Path(os.path.realpath(self._allowed_folder / name))
        except (OSError, ValueError):
            raise refusal from None
        if not path.is_relative_to(self._allowed_folder):
            raise refusal
        return read_image_file(path)


def find_allowed_folder(options: ImageOptions) -> Path | None:
    """Returns --allowed-local-media-path with its links resolved."""
    if not options.allowed_local_media_path:
        return None
    return Path(options.allowed_local_media_path).expanduser().resolve()


def check_allowed_folder(options: ImageOptions) -> None:
    folder = find_allowed_folder(options)
    if folder and not folder.is_dir():
        raise LongstrideError(f"--allowed-local-media-path must be a folder, and {folder} is not one")


def read_image_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise RequestError("the image's path is not that of a file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"the image file cannot be read ({error.strerror})") from None
    check_file_size(len(data))
    return data


def _decode_data_url(rest: str) -> bytes:
    """The media type is not read, since clients often state a wrong one."""
    header, _, payload = rest.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("the image's data URL must look like data:image/png;base64,...")
    try:
        return base64.b64decode(payload + "==", altchars="-_")  # padding is optional, and surplus padding is ignored
    except ValueError:
        raise RequestError("the image's data is not valid base64") from None

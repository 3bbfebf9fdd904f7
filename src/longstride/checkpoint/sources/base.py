"""The interfaces through which a model's files are found and read."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from longstride.errors import LongstrideError


class RemoteFile(NamedTuple):
    """A file that has not been downloaded, and whose bytes can be read in ranges."""

    path: Path  # how messages refer to it
    size: int
    read: Callable[[int, int], bytes]  # from a start offset to a stop offset


StoredFile = Path | RemoteFile


def path_of(file: StoredFile) -> Path:
    return file if isinstance(file, Path) else file.path


class FileSource(ABC):
    """Gives a model's files by their names in a Hugging Face checkpoint."""

    name: str  # as the user gave it

    @abstractmethod
    def find(self, file: str, download: bool = True) -> Path | None:
        """Returns the file's local path, or None if the model has no such file.

        Without `download`, it also returns None for a file that is not on this machine yet. Any other fault raises.
        """

    def locate(self, file: str) -> StoredFile | None:
        """Finds a file as `find` does, but leaves it on its server if it is not on this machine."""
        return self.find(file)

    @abstractmethod
    def missing_file_error(self, file: str) -> LongstrideError:
        """Builds the error for a file that is needed and was not found."""

    def require(self, file: str) -> Path:
        """Returns the local path of a file that must exist."""
        path = self.find(file)
        if path is None:
            raise self.missing_file_error(file)
        return path

    def read(self, file: str) -> bytes:
        return self.require(file).read_bytes()

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns the object in a JSON file, or an empty one if there is no such file."""
        path = self.find(file)
        if path is None:
            return {}

        try:
            content = json.loads(self.read(file))
        except (OSError, ValueError) as error:
            raise LongstrideError(f"cannot read {path} as JSON: {error}; fix it or download it again") from None
        if not isinstance(content, dict):
            raise LongstrideError(f"{path} does not hold a JSON object; fix it or download it again")
        return content


class Repository(FileSource):
    """A source whose files can be listed. It may hold several models, as one of GGUF files does."""

    @abstractmethod
    def list_local_files(self) -> list[str]:
        """Lists the files that are on this machine."""

    @abstractmethod
    def list_all_files(self) -> list[str] | None:
        """Lists all files, or returns None if the server gives no listing."""

    def list_download_sizes(self) -> dict[str, int]:
        """Returns the bytes of each file that could be downloaded, as far as a server lists them."""
        return {}

    def remember_choice(self, model: str, file: str) -> None:
        """Notes which file a model's name led to, so that a later start needs no listing from the server."""

    def recall_choice(self, model: str) -> str | None:
        return None

    def select_model(self, model: str, is_local: Callable[[], bool]) -> None:
        """Prepares to fetch one of several models. `is_local` tells whether `list_local_files` now includes it."""


def gguf_hint(missing_file: str) -> str:
    """Returns the end of the advice for a missing file. A repository of GGUF files has no config.json."""
    if missing_file == "config.json":
        return ", or for GGUF files add a type such as :Q4_K_M"
    return ""

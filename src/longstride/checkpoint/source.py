"""Resolves the name of a model to its files: a folder, a hub repository, or a GGUF file in either."""

import os
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from longstride.checkpoint.sources.base import FileSource, Repository, StoredFile
from longstride.checkpoint.sources.local import LocalFolder
from longstride.errors import LongstrideError

# The gguf and huggingface_hub packages are slow to import, so they are imported only for a model that needs them.
if TYPE_CHECKING:
    from longstride.checkpoint.formats.gguf.model import GgufModel

_GGUF_MAGIC = b"GGUF"


class Role(Enum):
    """What a source's files are wanted for, which decides among the files of a GGUF repository."""

    MODEL = "model"
    DRAFTER = "drafter"
    TOKENIZER = "tokenizer"


class _Location(NamedTuple):
    repository: str  # a folder, or a repository on the hub
    gguf_selector: str | None = None  # a file in it, or a quantization type such as Q4_K_M


class ModelSource(FileSource):
    """Gives a model's files by name. Those of a hub model come from one commit, and are downloaded unless cached.

    A GGUF model is named by its path, as `repository:selector`, or by a repository alone that has "GGUF" in its name.
    It has the JSON files that its header stands for, and `find` returns the GGUF file's path for each of them.

    `commits` holds the hub commits that this start-up has pinned so far.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        cache_dir: str | None = None,
        commits: dict[str, str] | None = None,
        role: Role = Role.MODEL,
    ) -> None:
        self.name = os.fspath(name)
        self.commits = {} if commits is None else commits
        self._revision = revision
        self._cache_dir = cache_dir
        self._role = role
        self._location = _parse_name(self.name)

    def open_companion(self, name: str, role: Role) -> "ModelSource":
        """Opens another model of the same start-up, such as a drafter, with the same cache and pinned commits."""
        return ModelSource(name, cache_dir=self._cache_dir, commits=self.commits, role=role)

    def find(self, file: str, download: bool = True) -> Path | None:
        return self._files.find(file, download)

    def locate(self, file: str) -> StoredFile | None:
        return self._files.locate(file)

    def read(self, file: str) -> bytes:
        return self._files.read(file)

    def missing_file_error(self, file: str) -> LongstrideError:
        return self._files.missing_file_error(file)

    def require_beside_weights(self, file: str) -> Path:
        """Returns the file that lies beside the weights, even if a subclass takes that file from another model."""
        return self._files.require(file)

    @cached_property
    def gguf(self) -> "GgufModel | None":
        """The GGUF model, if the name refers to one. First use finds its file and reads the header."""
        repository_name, selector = self._location
        has_gguf_name = "gguf" in Path(repository_name).name.lower() and self._role is not Role.TOKENIZER
        if selector is None and not has_gguf_name:
            return None
        from longstride.checkpoint.formats.gguf.files import select_file
        from longstride.checkpoint.formats.gguf.model import GgufModel

        file = select_file(self._repository, selector, is_drafter=self._role is Role.DRAFTER)
        return GgufModel(self.name, self._repository, file) if file else None

    @cached_property
    def _repository(self) -> Repository:
        name = self._location.repository
        if _is_folder(name):
            return LocalFolder(name)
        from longstride.checkpoint.sources.hub import HubRepository

        return HubRepository(name, self._revision, self._cache_dir, self.commits)

    @property
    def _files(self) -> FileSource:
        return self.gguf or self._repository


def _parse_name(name: str) -> _Location:
    """Refuses a name that can only be a wrong path, without asking the hub."""
    if _is_folder(name):
        return _Location(name)

    path = Path(name).expanduser()
    if path.is_file():
        if not _is_gguf_file(path):
            raise LongstrideError(
                f"{name} is not a GGUF file; give one, the folder that holds config.json, or a hub name"
            )
        return _Location(str(path.parent), path.name)

    repository, _, selector = name.rpartition(":")
    if repository and selector and not selector.startswith("/"):
        _check_repository_name(repository)
        return _Location(repository, selector)

    if name.endswith(".gguf"):
        raise LongstrideError(f"there is no file {name}; give its path, or owner/model:FILE.gguf on the hub")
    _check_repository_name(name)
    return _Location(name)


def _check_repository_name(name: str) -> None:
    could_be_on_hub = name and name.count("/") <= 1 and not name.startswith(("/", ".", "~"))
    if not (could_be_on_hub or _is_folder(name)):
        raise LongstrideError(f"there is no folder {name!r}; give a model's folder, or a hub name (owner/model)")


def _is_folder(name: str) -> bool:
    return bool(name) and Path(name).expanduser().is_dir()


def _is_gguf_file(path: Path) -> bool:
    if path.suffix == ".gguf":
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as stream:  # Ollama's files have no suffix
        return stream.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC

"""Where a model's files come from: a folder, the hub, or a GGUF file in either."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longstride.errors import LongstrideError

if TYPE_CHECKING:
    from longstride.checkpoint.gguf.model import GgufModel
    from longstride.checkpoint.hub import HubSnapshot


class ModelSource:
    """A model's files by name. Those of a hub model all come from one commit, and are downloaded only if not cached.

    A GGUF model, given as a path or as `place:choice`, has the JSON files that its settings stand for.
    `commits` holds the hub commits that this start has settled on so far.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        cache_dir: str | None = None,
        commits: dict[str, str] | None = None,
    ) -> None:
        self.name = os.fspath(name)
        self.commits = {} if commits is None else commits
        self._revision = revision
        self._cache_dir = cache_dir
        path = Path(self.name).expanduser()
        self._folder = path if self.name and path.is_dir() else None
        self._gguf: tuple[ModelSource, str] | None = None
        if self._folder is not None:
            return
        place, _, choice = self.name.rpartition(":")
        if path.is_file():
            if not _is_gguf(path):
                raise LongstrideError(
                    f"{self.name} is not a GGUF file; give one, the folder that holds config.json, or a hub name"
                )
            self._gguf = ModelSource(path.parent), path.name
        elif place and choice[:1] not in ("", "/"):
            self._gguf = ModelSource(place, revision, cache_dir, self.commits), choice
        elif self.name.endswith(".gguf"):
            raise LongstrideError(f"there is no file {self.name}; give its path, or owner/model:FILE.gguf on the hub")
        elif self.name.count("/") > 1 or self.name[:1] in ("", "/", ".", "~"):
            raise LongstrideError(
                f"there is no folder {self.name!r}; give a model's folder, or a hub name (owner/model)"
            )

    @cached_property
    def gguf(self) -> "GgufModel | None":
        if self._gguf is None:
            return None
        from longstride.checkpoint.gguf.model import GgufModel  # which is built on this module

        return GgufModel(*self._gguf)

    @cached_property
    def hub(self) -> "HubSnapshot | None":
        if self._folder is not None or self._gguf is not None:
            return None
        from longstride.checkpoint.hub import HubSnapshot  # slow to import, and a folder does not need it

        return HubSnapshot(self.name, self._revision, self._cache_dir, self.commits)

    def companion(self, name: str) -> "ModelSource":
        """Another model of the same start, such as a drafter, which is kept in the same cache."""
        return ModelSource(name, cache_dir=self._cache_dir, commits=self.commits)

    def find(self, file: str, download: bool = True) -> Path | None:
        """The file, or the GGUF file that stands for it. None only if there is none, or none at hand."""
        if self.gguf:
            return self.gguf.file if self.gguf.has(file) else None
        if self.hub:
            return self.hub.find(file, download)
        assert self._folder
        path = self._folder / file
        if path.is_symlink() and not path.exists():
            raise LongstrideError(
                f"{path} is a link to {path.readlink()}, which does not exist; copy or mount that file too"
            )
        return path if path.is_file() else None

    def files(self, download: bool) -> list[str] | None:
        """The names of those at hand, or with `download` of all. None if the hub does not say."""
        if self.hub:
            return self.hub.listed_files() if download else self.hub.cached_files()
        folder = self._folder
        assert folder
        return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*"))]

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise self.lacks(file)

    def require_own(self, file: str) -> Path:
        """A file that lies beside the weights, even where an option takes it from another model."""
        if path := ModelSource.find(self, file):
            return path
        raise self.lacks(file)

    def lacks(self, what: str) -> LongstrideError:
        if self.gguf:
            return LongstrideError(f"{self.name} holds nothing that stands for {what}; use another model")
        hint = ", or for GGUF files add a type such as :Q4_K_M" * (what == "config.json")
        if self._folder is not None:
            return LongstrideError(f"the folder {self.name} has no {what}; give the folder of a complete model{hint}")
        if self.hub and self.hub.outage:
            return LongstrideError(f"the cache has no {what} of {self.name}, and {self.hub.outage}")
        return LongstrideError(
            f"found no folder {self.name}, and no {what} for that name on the hub; check the name{hint}"
        )

    def read(self, file: str) -> bytes:
        path = self.require(file)
        return self.gguf.read(file) if self.gguf else path.read_bytes()

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(file)
        try:
            content = json.loads(self.read(file)) if path else {}
        except (OSError, ValueError) as error:
            raise LongstrideError(f"cannot read {path} as JSON: {error}; mend it or download it again") from None
        if not isinstance(content, dict):
            raise LongstrideError(f"{path} does not hold a JSON object; mend it or download it again")
        return content


def _is_gguf(file: Path) -> bool:
    """Ollama's have no suffix."""
    if file.suffix == ".gguf" or not os.access(file, os.R_OK):
        return file.suffix == ".gguf"
    with file.open("rb") as stream:
        return stream.read(4) == b"GGUF"

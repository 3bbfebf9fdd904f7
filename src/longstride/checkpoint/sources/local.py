"""A model's files in a local folder."""

from pathlib import Path

from longstride.checkpoint.sources.base import Repository, gguf_hint
from longstride.errors import LongstrideError


class LocalFolder(Repository):
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser()

    def find(self, file: str, download: bool = True) -> Path | None:
        path = self._folder / file
        if path.is_symlink() and not path.exists():
            raise LongstrideError(
                f"{path} is a link to {path.readlink()}, which does not exist; copy or mount that file too"
            )
        return path if path.is_file() else None

    def missing_file_error(self, file: str) -> LongstrideError:
        return LongstrideError(
            f"the folder {self.name} has no {file}; give the folder of a complete model{gguf_hint(file)}"
        )

    def list_local_files(self) -> list[str]:
        """Looks one level down as well, where the parts of a split GGUF file usually are."""
        paths = [*self._folder.glob("*"), *self._folder.glob("*/*")]
        return [path.relative_to(self._folder).as_posix() for path in paths]

    def list_all_files(self) -> list[str]:
        return self.list_local_files()

"""Where a model's files come from: a folder or the hub."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from longstride.errors import LongstrideError

log = logging.getLogger("longstride")


class Source:
    """A model's files by name. Those of a hub model are taken from its cache, and downloaded only if absent."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None, cache_dir: str | None = None) -> None:
        self.name = os.fspath(name)
        self._revision, self._cache_dir = revision, cache_dir and Path(cache_dir).expanduser()
        path = Path(self.name).expanduser()
        self._folder = path if self.name and path.is_dir() else None
        self._miss = ""  # why the last download failed
        if self._folder is None and path.is_file():
            raise LongstrideError(f"{self.name} is a file; give the folder that holds config.json, or a hub name")
        if self._folder is None and (self.name.count("/") > 1 or self.name[:1] in ("", "/", ".", "~")):
            raise LongstrideError(
                f"there is no folder {self.name!r}; give a model's folder, or a hub name (owner/model)"
            )

    def find(self, file: str, download: bool = True) -> Path | None:
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None

        import huggingface_hub as hub  # slow to import, and a folder does not need it
        from huggingface_hub import errors

        try:
            cached = hub.try_to_load_from_cache(self.name, file, self._cache_dir, self._revision)
            if isinstance(cached, str):
                return Path(cached)
            if cached is not None or not download:  # the cache also remembers that a file does not exist
                return None
            path = Path(hub.hf_hub_download(self.name, file, revision=self._revision, cache_dir=self._cache_dir))
            log.info("downloaded %s of %s", file, self.name)  # the progress bar shows only on a terminal
            return path
        except errors.LocalEntryNotFoundError:  # also how some mirrors say that a file does not exist
            self._miss = " (the hub could not be reached or did not serve it)"
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise LongstrideError(
                f"{self.name} has no revision {self._revision}; give a branch, a tag or a commit that it has"
            ) from None
        except errors.GatedRepoError:
            raise LongstrideError(f"{self.name} is gated; accept its terms on the hub and set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LongstrideError(
                f"{self.name} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN"
            ) from None
        except Exception as error:  # the disk, or whichever HTTP library the hub's client uses
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise LongstrideError(f"could not download {file} of {self.name}: {cause}; try again") from error

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise self.lacks(file)

    def lacks(self, what: str) -> LongstrideError:
        if self._folder is not None:
            return LongstrideError(f"the folder {self.name} has no {what}; give the folder of a complete model")
        return LongstrideError(
            f"found no folder {self.name}, and no {what} for that name on the hub{self._miss}; "
            "check the name and the network"
        )

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise LongstrideError(f"cannot read {path} as JSON: {error}; mend it or download it again") from None
        if not isinstance(content, dict):
            raise LongstrideError(f"{path} does not hold a JSON object; mend it or download it again")
        return content

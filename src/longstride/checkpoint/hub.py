"""One commit of a hub repository, and its files in the Hugging Face cache."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Nearly every model has these, so a cache without one is more likely to be incomplete.
_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


class HubSnapshot:
    """The files of the commit to which the cache maps a revision, or else of the hub's current one.

    Once the commit is known, every request names it, so no request moves the cache's branch. A file is absent if the
    hub answers 404 or lists the commit without it, and the cache remembers that. If the hub does not serve a cached
    commit at all, the cached files are taken for the whole of it, provided that none is evidently missing.

    `commits` is shared by all snapshots of one start, and holds the commit of each repository and revision.
    """

    def __init__(self, repo: str, revision: str | None, cache_dir: str | None, commits: dict[str, str]) -> None:
        self._repo = repo
        self._revision = revision or "main"
        self._cache_dir = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._folder = self._cache_dir / f"models--{repo.replace('/', '--')}"
        self._commits = commits
        self._ref = self._revision  # the name of the file in the cache that holds the commit
        self._was_cached = bool(self.cached_files())
        self.outage = ""  # why the hub does not serve the cached commit, once that has been found

    @property
    def commit(self) -> str | None:
        """None until the cache or the hub has named one."""
        key = f"{self._repo}@{self._ref}"
        if key not in self._commits:
            with suppress(OSError, ValueError):
                named = self._ref if _COMMIT.fullmatch(self._ref) else (self._folder / "refs" / self._ref).read_text()
                if _COMMIT.fullmatch(named.strip()):
                    self._commits[key] = named.strip()
        return self._commits.get(key)

    def find(self, file: str, download: bool) -> Path | None:
        """The file, or None if the commit has none. Without `download`, also None if it is not cached."""
        if self.commit:
            path = self._folder / "snapshots" / self.commit / file
            if path.is_file():
                return path
            if self._absence_marker(file).exists():
                return None
        if not download or (self._cached_listing is not None and file not in self._cached_listing):
            return None
        if self._serves_commit:
            return self._download(file)
        if self._cached_listing is not None or (file in _USUAL_FILES and not constants.HF_HUB_OFFLINE):
            raise LongstrideError(f"{file} of {self._repo} is not in the cache, and {self.outage}")
        return None

    def cached_files(self) -> list[str]:
        if self.commit is None:
            return []
        snapshot = self._folder / "snapshots" / self.commit
        return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())

    def listed_files(self) -> list[str] | None:
        """All files of the commit, or None if the hub does not list them."""
        try:
            return hub.HfApi().list_repo_files(self._repo, revision=self.commit or self._revision)
        except Exception:  # asking for a file then names the cause
            return None

    def use_own_commit(self, model: str, is_cached: Callable[[], bool]) -> None:
        """Gives one of several models in a repository a commit of its own, since the cached one may predate it.

        The cache's branch stays where it is, so the models that it holds still start offline.
        """
        if self.commit is None or _COMMIT.fullmatch(self._revision) or is_cached():
            return
        self._ref = f"{self._revision}+{model.replace('/', '--')}"
        self._was_cached = bool(self.cached_files())
        if is_cached():
            return
        try:
            info = hub.HfApi().model_info(self._repo, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            ref = self._folder / "refs" / self._ref
            ref.write_text(info.sha or "")
        except Exception:  # the branch's commit may have the model too, and asking for it names any fault
            self._ref = self._revision
        else:
            self._commits.pop(f"{self._repo}@{self._ref}", None)

    def _download(self, file: str) -> Path | None:
        revision = self.commit or self._revision
        try:
            path = hub.hf_hub_download(self._repo, file, revision=revision, cache_dir=self._cache_dir)
        except errors.RevisionNotFoundError:
            raise LongstrideError(
                f"{self._repo} has no revision {revision}; give --revision a branch, a tag or a commit that it has"
            ) from None
        except errors.GatedRepoError:
            raise LongstrideError(
                f"cannot download {file}, since {self._repo} is gated; accept its terms on the hub and set HF_TOKEN"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LongstrideError(
                f"{self._repo} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN"
            ) from None
        except Exception as error:  # the disk, or whichever HTTP library the hub's client uses
            if not self._is_absent(file, error):
                raise LongstrideError(
                    f"could not download {file} of {self._repo} ({_cause(error)}); "
                    "check the name, the network and the disk, and try again"
                ) from error
            self._remember_absence(file)
            return None
        log.info("downloaded %s of %s", file, self._repo)  # the progress bar shows only on a terminal
        commit = Path(path).parents[file.count("/")].name
        self._commits.setdefault(f"{self._repo}@{self._ref}", commit)
        return Path(path)

    def _is_absent(self, file: str, error: Exception) -> bool:
        """Some mirrors answer 403 for a file that does not exist, and only their listing tells the two apart."""
        status = _status(error)
        if status == 403:
            listed = self.listed_files()
            return bool(listed and file not in listed)
        return status == 404

    def _absence_marker(self, file: str) -> Path:
        return self._folder / ".no_exist" / str(self.commit) / file

    def _remember_absence(self, file: str) -> None:
        """Writes the marker that the hub's client writes too, but not for a mirror's plain 404."""
        if self.commit:
            marker = self._absence_marker(file)
            with suppress(OSError):  # the cache may be read-only
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    @cached_property
    def _cached_listing(self) -> list[str] | None:
        """The commit's files, if a tool such as `hf download` has left their list in the cache."""
        if self.commit is None:
            return None
        try:
            files = hub.get_cached_repo_tree(self._repo, revision=self.commit, cache_dir=self._cache_dir)
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            return None
        return [file.path for file in files]

    @cached_property
    def _serves_commit(self) -> bool:
        """Asks once for a cached file. A 404 for another says nothing if the whole commit is gone."""
        cached = self.cached_files()
        if not (self._was_cached and cached):
            return True
        try:
            url = hub.hf_hub_url(self._repo, cached[0], revision=self.commit)
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            if _status(error) == 404:
                remedy = f"delete {self._folder} to get its newest"
            elif constants.HF_HUB_OFFLINE:
                remedy = "start once without HF_HUB_OFFLINE"
            else:
                remedy = "check the network and HF_TOKEN, or set HF_HUB_OFFLINE=1 if the cache holds the whole model"
            self.outage = f"the hub does not serve the cached commit ({_cause(error)}); {remedy}"
            return False
        return True


def _origin(error: BaseException) -> BaseException:
    """The hub's client wraps whatever went wrong on the network in an error about its cache."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    origin = _origin(error)
    return origin.response.status_code if isinstance(origin, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    if status := _status(error):
        return f"the hub answered {status}"
    origin = _origin(error)
    if isinstance(origin, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return str(origin).strip().partition("\n")[0] or type(origin).__name__

"""One commit of a repository on the Hugging Face Hub, and its files in the local cache."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from longstride.checkpoint.sources.base import RemoteFile, Repository, StoredFile, gguf_hint
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
# Nearly every model has these files, so a cache that lacks one is probably incomplete.
_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")

_Result = TypeVar("_Result")


class HubRepository(Repository):
    """Serves the files of one commit: the one to which the cache maps the revision, or else the hub's current one.

    Once the commit is known, every request names it, so no request moves the cache's branch. A file is absent if the
    hub answers 404 or lists the commit without it, and the cache remembers that. If the hub does not serve a cached
    commit at all, the cached files are taken for the whole commit, provided that none is evidently missing.

    `commits` maps "repository@ref" to a commit hash. All repositories and ranks of one start-up share it.
    """

    def __init__(self, repo_id: str, revision: str | None, cache_dir: str | None, commits: dict[str, str]) -> None:
        self.name = repo_id
        self._revision = revision or "main"
        self._commits = commits
        self._cache_dir = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._repo_dir = self._cache_dir / f"models--{repo_id.replace('/', '--')}"
        self._ref = self._revision  # the name of the file under refs/ that holds the commit hash
        self._was_cached = bool(self.list_local_files())
        self._outage: str | None = None  # why the hub does not serve the cached commit, once that has been found

    def find(self, file: str, download: bool = True) -> Path | None:
        cached = self._find_cached(file)
        if cached or not download or not self._is_worth_requesting(file):
            return cached
        return self._request(file, self._download)

    def locate(self, file: str) -> StoredFile | None:
        cached = self._find_cached(file)
        if cached or not self._is_worth_requesting(file):
            return cached
        return self._request(file, self._open_remote)

    def _find_cached(self, file: str) -> Path | None:
        commit = self._resolve_commit()
        if commit is None:
            return None
        path = self._snapshot_dir(commit) / file
        return path if path.is_file() else None

    def _is_worth_requesting(self, file: str) -> bool:
        """Tells whether the hub may have a file that the cache lacks. It raises if the hub is needed and fails."""
        commit = self._resolve_commit()
        if commit and self._absence_marker(commit, file).exists():
            return False

        listing = self._cached_listing
        if listing is not None and file not in listing:
            return False
        if self._is_commit_served:
            return True

        probably_exists = file in _USUAL_FILES and not constants.HF_HUB_OFFLINE
        if listing is not None or probably_exists:
            raise LongstrideError(f"{file} of {self.name} is not in the cache, and {self._outage}")
        return False

    def missing_file_error(self, file: str) -> LongstrideError:
        if self._outage:
            return LongstrideError(f"the cache has no {file} of {self.name}, and {self._outage}")
        return LongstrideError(
            f"found no folder {self.name}, and no {file} for that name on the hub; check the name{gguf_hint(file)}"
        )

    def list_local_files(self) -> list[str]:
        commit = self._resolve_commit()
        if commit is None:
            return []
        snapshot_dir = self._snapshot_dir(commit)
        paths = [path for path in snapshot_dir.rglob("*") if path.is_file()]
        return sorted(path.relative_to(snapshot_dir).as_posix() for path in paths)

    def list_all_files(self) -> list[str] | None:
        return list(self.list_download_sizes()) or None

    def list_download_sizes(self) -> dict[str, int]:
        revision = self._resolve_commit() or self._revision
        try:
            entries = list(hub.HfApi().list_repo_tree(self.name, revision=revision, recursive=True))
        except Exception:  # the download that follows names the cause
            return {}
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

    def remember_choice(self, model: str, file: str) -> None:
        _write_note(self._choice_file(model), file)

    def recall_choice(self, model: str) -> str | None:
        try:
            return self._choice_file(model).read_text()
        except (OSError, ValueError):
            return None

    def select_model(self, model: str, is_local: Callable[[], bool]) -> None:
        """Gives the model a ref of its own in the cache, because the cached commit may be older than the model.

        The cache's branch stays where it is, so the models that it holds still start offline.
        """
        is_pinned = _COMMIT_HASH.fullmatch(self._revision)
        if self._resolve_commit() is None or is_pinned or is_local():
            return

        self._ref = f"{self._revision}+{model.replace('/', '--')}"
        self._was_cached = bool(self.list_local_files())
        if is_local():
            return

        try:
            info = hub.HfApi().model_info(self.name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self._ref_file.write_text(info.sha or "")
        except Exception:  # the branch's commit may have the model too, and downloading it names any fault
            self._ref = self._revision
        else:
            self._commits.pop(self._commit_key, None)

    # The cache.

    @property
    def _commit_key(self) -> str:
        return f"{self.name}@{self._ref}"

    @property
    def _ref_file(self) -> Path:
        return self._repo_dir / "refs" / self._ref

    def _snapshot_dir(self, commit: str) -> Path:
        return self._repo_dir / "snapshots" / commit

    def _absence_marker(self, commit: str, file: str) -> Path:
        return self._repo_dir / ".no_exist" / commit / file

    def _choice_file(self, model: str) -> Path:
        return self._repo_dir / ".choices" / f"{self._revision}+{model}".replace("/", "--")

    def _resolve_commit(self) -> str | None:
        """Returns the commit hash, and pins it for the rest of start-up. It is None until the cache or hub names it."""
        if self._commit_key not in self._commits:
            commit = self._read_ref()
            if commit:
                self._commits[self._commit_key] = commit
        return self._commits.get(self._commit_key)

    def _read_ref(self) -> str | None:
        if _COMMIT_HASH.fullmatch(self._ref):
            return self._ref
        try:
            commit = self._ref_file.read_text().strip()
        except (OSError, ValueError):
            return None
        return commit if _COMMIT_HASH.fullmatch(commit) else None

    def _remember_absence(self, file: str) -> None:
        """Writes the marker that huggingface_hub writes for the hub's own 404, but not for a mirror's."""
        commit = self._resolve_commit()
        if commit:
            _write_note(self._absence_marker(commit, file), "")

    @cached_property
    def _cached_listing(self) -> list[str] | None:
        """The commit's files, if a tool such as `hf download` has left their list in the cache."""
        commit = self._resolve_commit()
        if commit is None:
            return None
        try:
            files = hub.get_cached_repo_tree(self.name, revision=commit, cache_dir=self._cache_dir)
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            return None
        return [file.path for file in files]

    # The network.

    def _request(self, file: str, send: Callable[[str, str], _Result]) -> _Result | None:
        """Calls `send` with the file and the revision. Returns None for an absent file, and explains a fault."""
        revision = self._resolve_commit() or self._revision
        try:
            return send(file, revision)
        except errors.RevisionNotFoundError:
            raise LongstrideError(
                f"{self.name} has no revision {revision}; give --revision a branch, a tag or a commit that it has"
            ) from None
        except errors.GatedRepoError:
            raise LongstrideError(
                f"cannot download {file}, since {self.name} is gated; accept its terms on the hub and set HF_TOKEN"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LongstrideError(
                f"{self.name} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN"
            ) from None
        except Exception as error:  # from the disk, or from whichever HTTP library huggingface_hub uses
            if self._means_absent(error, file):
                self._remember_absence(file)
                return None
            raise LongstrideError(
                f"could not download {file} of {self.name} ({_describe(error)}); "
                "check the name, the network and the disk, and try again"
            ) from error

    def _download(self, file: str, revision: str) -> Path:
        path = Path(hub.hf_hub_download(self.name, file, revision=revision, cache_dir=self._cache_dir))
        log.info("downloaded %s of %s", file, self.name)  # the progress bar shows only on a terminal
        snapshot_dir = path.parents[file.count("/")]
        self._commits.setdefault(self._commit_key, snapshot_dir.name)
        return path

    def _open_remote(self, file: str, revision: str) -> RemoteFile:
        url = hub.hf_hub_url(self.name, file, revision=revision)
        metadata = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
        commit = metadata.commit_hash or ""
        if metadata.size is None or not _COMMIT_HASH.fullmatch(commit):
            raise OSError("the hub did not give its size and commit")

        if self._resolve_commit() is None:
            # The download will name the commit, so huggingface_hub will not write the ref that a later start needs.
            self._commits[self._commit_key] = commit
            _write_note(self._ref_file, commit)
        return RemoteFile(Path(self.name, file), metadata.size, partial(self._read_range, file))

    def _read_range(self, file: str, start: int, stop: int) -> bytes:
        data = self._request(file, partial(self._download_range, start=start, stop=stop))
        if data is None:
            raise self.missing_file_error(file)
        return data

    def _download_range(self, file: str, revision: str, start: int, stop: int) -> bytes:
        url = hub.hf_hub_url(self.name, file, revision=revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hub.hf_raise_for_status(response)

            # A mirror may ignore the range and send the whole file, so the response is read no further than needed.
            first_offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if first_offset + len(data) >= stop:
                    return bytes(data[start - first_offset : stop - first_offset])
        raise OSError("the hub sent too few bytes")

    def _means_absent(self, error: Exception, file: str) -> bool:
        """Tells whether a failed download shows that the file does not exist."""
        status = _http_status(error)
        if status == HTTPStatus.FORBIDDEN:
            # Some mirrors answer 403 for a missing file, and only their listing tells that from a real refusal.
            listing = self.list_all_files()
            return bool(listing and file not in listing)
        return status == HTTPStatus.NOT_FOUND

    @cached_property
    def _is_commit_served(self) -> bool:
        """Whether the hub serves the cached commit. If the whole commit is gone, a 404 for one file means nothing.

        It asks once, for a file that is in the cache.
        """
        cached_files = self.list_local_files()
        if not (self._was_cached and cached_files):
            return True

        try:
            url = hub.hf_hub_url(self.name, cached_files[0], revision=self._resolve_commit())
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            advice = self._outage_advice(error)
            self._outage = f"the hub does not serve the cached commit ({_describe(error)}); {advice}"
            return False
        return True

    def _outage_advice(self, error: Exception) -> str:
        if _http_status(error) == HTTPStatus.NOT_FOUND:
            return f"delete {self._repo_dir} to get its newest"
        if constants.HF_HUB_OFFLINE:
            return "start once without HF_HUB_OFFLINE"
        return "check the network and HF_TOKEN, or set HF_HUB_OFFLINE=1 if the cache holds the whole model"


def _write_note(path: Path, text: str) -> None:
    with suppress(OSError):  # the cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _unwrap(error: BaseException) -> BaseException:
    """Returns the network error that huggingface_hub has wrapped in an error about its cache."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _http_status(error: BaseException) -> int | None:
    cause = _unwrap(error)
    if isinstance(cause, errors.HfHubHTTPError):
        return cause.response.status_code
    return None


def _describe(error: BaseException) -> str:
    """Describes a failed request in one line."""
    status = _http_status(error)
    if status:
        return f"the hub answered {status}"

    cause = _unwrap(error)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    first_line, _, _ = str(cause).strip().partition("\n")
    return first_line or type(cause).__name__

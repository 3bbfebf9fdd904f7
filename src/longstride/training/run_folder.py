"""A run's output folder, whose format docs/training.md specifies. Each file appears whole or not at all."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from longstride.config.fields import to_flag
from longstride.errors import LongstrideError
from longstride.training.recipe import Recipe

log = logging.getLogger("longstride")

FORMAT_VERSION = 2  # version 1 did not encrypt the tokens

# The drafter.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
README_FILE = "README.md"

# What is needed only to resume.
RUN_FILE = "run/run.json"
CHECKPOINT_FILE = "run/checkpoint.safetensors"
LOG_FILE = "run/log.jsonl"
CARD_FILE = "run/card.md"  # the last model card that the run wrote
PARTIAL_NAME = ".partial"  # of the file under run/ that is being written

_USE_ANOTHER_FOLDER = "give another --output"

Tensors = dict[str, Tensor]
Origin = dict[str, str]  # digests of a run's "prompts", of their "tokens", and of the target's "weights"


class RunFolder:
    """Reads and writes a run's files. Nothing is created until `claim`."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._lock_fd: int | None = None

    def close(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)

    def stored_recipe(self, origin: Origin, overrides: dict[str, Any]) -> Recipe | None:
        """Returns the recipe of the run in the folder, if any. Refuses a run that differs from the arguments."""
        run = self._read_run_file()
        if run is None:
            return None
        try:
            recipe = Recipe(**run["recipe"])
            differences = [f"its {part} differ" for part, digest in origin.items() if run["origin"][part] != digest]
        except (KeyError, TypeError) as error:
            raise self._damaged_error(RUN_FILE, error) from None

        for name, value in overrides.items():
            stored_value = getattr(recipe, name)
            if stored_value != value:
                differences.append(f"its {to_flag(name)} is {stored_value}")
        if differences:
            raise LongstrideError(f"{self.path} holds another run ({', '.join(differences)}); {_USE_ANOTHER_FOLDER}")
        return recipe

    def claim(self, origin: Origin, recipe: Recipe) -> None:
        """Begins or resumes the run, and locks other processes out until `close`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock_fd = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LongstrideError(
                f"another process is training in {self.path}; wait for it, or {_USE_ANOTHER_FOLDER}"
            ) from None
        except OSError as error:
            raise self._unusable_error(error) from None

        self.stored_recipe(origin, asdict(recipe))  # another run may have begun here since the last look
        run = self._read_run_file()
        if run is None or run["format_version"] < FORMAT_VERSION:
            self.write_json(RUN_FILE, {"format_version": FORMAT_VERSION, "origin": origin, "recipe": asdict(recipe)})

    def glob(self, pattern: str) -> list[str]:
        """Returns the names of the matching files, sorted."""
        return sorted(str(file.relative_to(self.path)) for file in self.path.glob(pattern))

    def read_tensors(self, name: str) -> Tensors:
        with self._open_safetensors(name) as file:
            return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118

    def read_notes(self, name: str) -> dict[str, Any]:
        """Returns the JSON object that `write_tensors` put in a file's metadata."""
        with self._open_safetensors(name) as file:
            metadata = file.metadata() or {}
            return dict(json.loads(metadata["notes"]))

    def write_tensors(self, name: str, tensors: Tensors, notes: dict[str, Any] | None = None) -> None:
        metadata = {"format": "pt"} if notes is None else {"notes": json.dumps(notes)}
        host_tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        self._write_atomically(name, lambda file: save_file(host_tensors, file, metadata))

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write_text(name, json.dumps(values, indent=2) + "\n")

    def write_text(self, name: str, text: str) -> None:
        self._write_atomically(name, lambda file: file.write_text(text, encoding="utf-8"))

    def write_model_card(self, text: str) -> None:
        """Writes README.md, unless the user has edited it since the last model card."""
        readme = self._read_if_present(README_FILE)
        if readme is None or readme == self._read_if_present(CARD_FILE):
            self.write_text(README_FILE, text)
        else:
            log.warning("README.md was edited and is kept; the new model card is %s", self.path / CARD_FILE)
        self.write_text(CARD_FILE, text)

    def _read_if_present(self, name: str) -> bytes | None:
        file = self.path / name
        return file.read_bytes() if file.exists() else None

    @contextmanager
    def _open_safetensors(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self.path / name, "pt") as file:
                yield file
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise self._damaged_error(name, error) from None

    def _write_atomically(self, name: str, write: Callable[[Path], object]) -> None:
        partial = self.path / "run" / PARTIAL_NAME
        try:
            partial.parent.mkdir(exist_ok=True)
            write(partial)
            partial.chmod(self.path.stat().st_mode & 0o666)  # safetensors lets only the owner read
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        except (OSError, SafetensorError) as error:
            raise LongstrideError(f"cannot write {self.path / name} ({error}); mend that, and run again") from None

    def _read_run_file(self) -> dict[str, Any] | None:
        """Returns run.json, or None if the folder is new or empty."""
        try:
            contents = self._read_if_present(RUN_FILE)
            if contents is None:
                self._check_empty()
                return None
            run: dict[str, Any] = json.loads(contents)
            is_newer = run["format_version"] > FORMAT_VERSION
        except OSError as error:
            raise self._unusable_error(error) from None
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged_error(RUN_FILE, error) from None

        if is_newer:
            raise LongstrideError(
                f"{self.path / RUN_FILE} has format_version {run['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade Longstride"
            )
        return run

    def _check_empty(self) -> None:
        names = sorted(os.listdir(self.path)) if self.path.exists() else []
        if names == ["run"] and set(os.listdir(self.path / "run")) <= {PARTIAL_NAME}:
            return  # all that is left of a run that was killed in its first write
        if names:
            raise LongstrideError(f"{self.path} holds other files, such as {names[0]}; give an empty or new --output")

    def _damaged_error(self, name: str, error: Exception) -> LongstrideError:
        return LongstrideError(f"{self.path / name} is damaged ({error}); restore it, or {_USE_ANOTHER_FOLDER}")

    def _unusable_error(self, error: OSError) -> LongstrideError:
        return LongstrideError(f"cannot use {self.path} ({error.strerror}); {_USE_ANOTHER_FOLDER}")

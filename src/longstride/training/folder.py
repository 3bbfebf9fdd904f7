"""A run's files, whose format docs/training.md specifies. Each appears whole or not at all."""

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

from longstride.config.options import flag
from longstride.errors import LongstrideError
from longstride.training.recipe import Recipe

log = logging.getLogger("longstride")

VERSION = 1
RUN, CHECKPOINT, LOG = "run/run.json", "run/checkpoint.safetensors", "run/log.jsonl"
CARD = "run/card.md"
PARTIAL = ".partial"
ELSEWHERE = "give another --output"

Tensors = dict[str, Tensor]


class Folder:
    """Nothing is made until `claim`."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._lock: int | None = None

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def stored_recipe(self, origin: dict[str, str], given: dict[str, Any]) -> Recipe | None:
        """That of the run in the folder, if there is one. It must have this origin and what the user gave."""
        if (run := self._read_run()) is None:
            return None
        try:
            recipe = Recipe(**run["recipe"])
            others = [f"its {part} differ" for part, digest in origin.items() if run["origin"][part] != digest]
        except (KeyError, TypeError) as error:
            raise self._damaged(RUN, error) from None
        others += [f"its {flag(key)} is {was}" for key, now in given.items() if (was := getattr(recipe, key)) != now]
        if others:
            raise LongstrideError(f"{self.path} holds another run ({', '.join(others)}); {ELSEWHERE}")
        return recipe

    def claim(self, origin: dict[str, str], recipe: Recipe) -> None:
        """Begins or resumes the run, and keeps other processes out until `close`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LongstrideError(f"another process is training in {self.path}; wait for it, or {ELSEWHERE}") from None
        except OSError as error:
            raise LongstrideError(f"cannot use {self.path} ({error.strerror}); {ELSEWHERE}") from None
        if self.stored_recipe(origin, asdict(recipe)) is None:
            self.write_json(RUN, {"format_version": VERSION, "origin": origin, "recipe": asdict(recipe)})

    def names(self, pattern: str) -> list[str]:
        return sorted(str(file.relative_to(self.path)) for file in self.path.glob(pattern))

    def read_tensors(self, name: str) -> Tensors:
        with self._opened(name) as file:
            return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118

    def read_notes(self, name: str) -> dict[str, Any]:
        with self._opened(name) as file:
            return dict(json.loads((file.metadata() or {})["notes"]))

    def write_tensors(self, name: str, tensors: Tensors, notes: dict[str, Any] | None = None) -> None:
        metadata = {"format": "pt"} if notes is None else {"notes": json.dumps(notes)}
        on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        self._write(name, lambda file: save_file(on_host, file, metadata))

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write_text(name, json.dumps(values, indent=2) + "\n")

    def write_text(self, name: str, text: str) -> None:
        self._write(name, lambda file: file.write_text(text, encoding="utf-8"))

    def write_card(self, text: str) -> None:
        """A README.md that is not the last card is the user's."""
        shown, last = (
            file.read_bytes() if file.exists() else None for file in (self.path / "README.md", self.path / CARD)
        )
        if shown in (None, last):
            self.write_text("README.md", text)
        else:
            log.warning("README.md was edited and is kept; the new model card is %s", self.path / CARD)
        self.write_text(CARD, text)

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self.path / name, "pt") as file:
                yield file
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise self._damaged(name, error) from None

    def _damaged(self, name: str, error: Exception) -> LongstrideError:
        return LongstrideError(f"{self.path / name} is damaged ({error}); restore it, or {ELSEWHERE}")

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        partial = self.path / "run" / PARTIAL
        try:
            partial.parent.mkdir(exist_ok=True)
            write(partial)
            partial.chmod(self.path.stat().st_mode & 0o666)  # safetensors lets only the owner read
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        except (OSError, SafetensorError) as error:
            raise LongstrideError(f"cannot write {self.path / name} ({error}); mend that, and run again") from None

    def _read_run(self) -> dict[str, Any] | None:
        try:
            if not (self.path / RUN).exists():
                self._expect_empty()
                return None
            run: dict[str, Any] = json.loads((self.path / RUN).read_bytes())
            newer = run["format_version"] > VERSION
        except OSError as error:
            raise LongstrideError(f"cannot use {self.path} ({error.strerror}); {ELSEWHERE}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(RUN, error) from None
        if newer:
            raise LongstrideError(
                f"{self.path / RUN} has format_version {run['format_version']}, and this release reads up to "
                f"{VERSION}; upgrade Longstride"
            )
        return run

    def _expect_empty(self) -> None:
        """A run that was killed in its first write leaves only that."""
        names = sorted(os.listdir(self.path)) if self.path.exists() else []
        if names == ["run"] and set(os.listdir(self.path / "run")) <= {PARTIAL}:
            return
        if names:
            raise LongstrideError(f"{self.path} holds other files, such as {names[0]}; give an empty or new --output")

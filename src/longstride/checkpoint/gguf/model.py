"""A model in one GGUF file or several, and how they are found."""

import json
import logging
import re
from functools import cached_property
from typing import Any

from longstride.checkpoint.gguf.blocks import PACKINGS, TYPES_ADVICE
from longstride.checkpoint.gguf.checkpoint import GgufCheckpoint
from longstride.checkpoint.gguf.config import Architecture, architecture_name, read_config
from longstride.checkpoint.gguf.header import AGAIN, Header, read_header
from longstride.checkpoint.gguf.tensors import GgufTensors
from longstride.checkpoint.gguf.tokenizer import Vocabulary
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.tensors import FLOATS, Entry
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_TYPE = re.compile(r"(.*?)[-._]((?:UD-)?(?:[IT]?Q\d|B?F\d\d|MXFP4)\w*)\.gguf", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"(UD-)?(IQ(?!4_NL)\d|TQ\d|Q[12]_|NVFP4)\w*", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|(^|/)mtp-", re.IGNORECASE)  # a vision tower, or a draft layer on its own


class GgufModel:
    """`choice` is a file of `place`, or a type such as Q4_K_M."""

    def __init__(self, place: ModelSource, choice: str) -> None:
        if place.hub:
            place.hub.use_own_commit(choice, lambda: _is_at_hand(place, choice))
        name = choice if choice.lower().endswith(".gguf") or place.find(choice, False) else _choose(place, choice)
        self.file = place.require(_part(name, 1))
        self._place, self._name, self._first = place, name, read_header(self.file)

    def has(self, file: str) -> bool:
        if file in ("tokenizer.json", "tokenizer_config.json"):
            return "tokenizer.ggml.tokens" in self._first.settings
        return file in ("config.json", "generation_config.json")

    def read(self, file: str) -> bytes:
        """One of the files that it `has`, as it would be in the model's folder."""
        if file == "tokenizer.json":
            return json.dumps(self._vocabulary().tokenizer()).encode()
        return json.dumps(self._config[1] if file == "config.json" else self._small_files[file], default=repr).encode()

    def checkpoint(self, owner: str) -> GgufCheckpoint:
        for type in sorted({entry.dtype for entry in self._tensors} & PACKINGS.keys()):
            if (growth := PACKINGS[type].growth) > 1.5:
                log.warning("%s weights take %.1f times their size in the file; a Q4_K_M file takes less", type, growth)
        return GgufCheckpoint(GgufTensors(self._tensors, *self._config, owner))

    @cached_property
    def _tensors(self) -> list[Entry]:
        """Those of all parts. What one part shows to be unsupported is refused before the next is downloaded."""
        architecture_name(self._first, str(self.file))
        count, split = _count(self._first, "split.count", 1), _SPLIT.search(self._name)
        if count > 1 and (split is None or int(split[2]) != count):
            raise LongstrideError(
                f"{self.file} is one of {count} split files, but is not named so; "
                f"give them their names again, which end like -00001-of-{count:05}.gguf"
            )
        tensors = _supported(self._first)
        for number in range(2, count + 1):
            if (file := self._place.find(name := _part(self._name, number))) is None:
                raise LongstrideError(
                    f"{self._place.name} lacks {name}, which is part {number} of {count}; download all parts"
                )
            tensors += _supported(read_header(file))
        if (expected := _count(self._first, "split.tensors.count", len(tensors))) != len(tensors):
            raise LongstrideError(
                f"{self.file} and its parts have {len(tensors)} tensors, and should have {expected}; {AGAIN}"
            )
        return tensors

    @cached_property
    def _config(self) -> tuple[Architecture, dict[str, Any]]:
        return read_config(Header(self._first.settings, self._tensors), str(self.file))

    @cached_property
    def _small_files(self) -> dict[str, dict[str, Any]]:
        vocabulary = self._vocabulary()
        return {
            "generation_config.json": vocabulary.generation_config(),
            "tokenizer_config.json": vocabulary.tokenizer_config(),
        }

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._first.settings, str(self.file))


def _supported(header: Header) -> list[Entry]:
    for file, _, name, _, type in header.tensors:
        if type not in (*FLOATS, *PACKINGS):
            raise LongstrideError(
                f"tensor {name} of {file} has the type {type}, which is not supported; {TYPES_ADVICE}"
            )
    return list(header.tensors)


def _count(header: Header, key: str, default: int) -> int:
    value = header.settings.get(key)
    return value if type(value) is int and value > 0 else default


def _part(name: str, number: int) -> str:
    return _SPLIT.sub(rf"-{number:05}-of-\2.gguf", name)


def _models(files: list[str] | None) -> set[str]:
    """The first part of each model among these files."""
    return {_part(name, 1) for name in files or () if name.endswith(".gguf") and not _COMPANION.search(name)}


def _is_at_hand(place: ModelSource, choice: str) -> bool:
    files = place.files(download=False) or []
    return _part(choice, 1) in files or bool(_of_type(_models(files), choice))


def _choose(place: ModelSource, type: str) -> str:
    """Among the files at hand, then among those that the hub lists, and if it lists none by the usual names."""
    if _UNSUPPORTED.fullmatch(type):  # before gigabytes are downloaded
        raise LongstrideError(f"GGUF files of the type {type} are not supported; {TYPES_ADVICE}")
    for download in (False, True):
        listed = place.files(download)
        models = _models(listed)
        if found := _of_type(models, type):
            if len(found) > 1:
                raise LongstrideError(
                    f"{place.name} has several files of the type {type}: {', '.join(found)}; "
                    f"name one, as in {place.name}:{found[0]}"
                )
            return found[0]
    if listed is None:
        model = re.sub(r"[-_.]gguf$", "", place.name.rpartition("/")[2], flags=re.IGNORECASE)
        usual = [f"{model}-{type.upper()}.gguf", f"{model}.{type.upper()}.gguf", f"{model}-{type}.gguf".lower()]
        if name := next(filter(place.find, usual), None):
            return name
        raise LongstrideError(
            f"the hub could not be reached or did not list the files of {place.name}, and served none of "
            f"{', '.join(usual)}; check the name and the network, or give the file, as in {place.name}:FILE.gguf"
        )
    types = sorted({match[2] for name in models if (match := _TYPE.fullmatch(_SPLIT.sub(".gguf", name)))})
    remedy = f"use one of {', '.join(types or sorted(models))}" if models else "give a model that has GGUF files"
    raise LongstrideError(f"{place.name} has no GGUF file of the type {type}; {remedy}")


def _of_type(models: set[str], type: str) -> list[str]:
    """A plain file is preferred to the one that Unsloth publishes beside it."""
    ending = re.compile(rf"(^|[-._/])(UD-)?{re.escape(type)}\.gguf$", re.IGNORECASE)
    found = {name: match[2] for name in sorted(models) if (match := ending.search(_SPLIT.sub(".gguf", name)))}
    return [name for name, tuned in found.items() if not tuned] or list(found)

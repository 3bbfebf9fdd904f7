"""Chooses a model's GGUF file in a repository that has several, and names the parts of a split file."""

import logging
import re
from collections import Counter

from longstride.checkpoint.formats.gguf.quant_types import SUPPORTED_TYPES_ADVICE, UNSUPPORTED_FILE_TYPES
from longstride.checkpoint.sources.base import Repository
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # llama.cpp's order; failing these, it takes the first file
_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(?P<num_parts>\d{5})\.gguf$")
_NAME_WITH_TYPE = re.compile(r".*?[-._](?P<type>(?:UD-)?(?:[IT]?Q\d|B?F\d\d|MXFP4)\w*)\.gguf", re.IGNORECASE)
# Side files lie beside a model: a vision tower, an importance matrix, an MTP layer on its own, or a drafter.
_SIDE_FILE = re.compile(r"mmproj|imatrix\w*\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_DRAFTER_FILE = re.compile(r"(^|/)(dflash|dspark)-[^/]*$", re.IGNORECASE)


def part_name(file: str, part: int) -> str:
    """Returns the name of one part of a split file, counting from 1. The name of any other file is unchanged."""
    return _SPLIT_SUFFIX.sub(rf"-{part:05}-of-\g<num_parts>.gguf", file)


def num_parts_in_name(file: str) -> int | None:
    match = _SPLIT_SUFFIX.search(file)
    return int(match["num_parts"]) if match else None


def select_file(repository: Repository, selector: str | None, *, is_drafter: bool = False) -> str | None:
    """Returns the name of the model's first file. `selector` is a file's name, or a type such as Q4_K_M.

    Without a selector, it returns None unless the repository's weights are all in GGUF files.
    """
    if selector is None and _has_safetensors(repository.list_local_files()):
        return None
    if selector and (selector.lower().endswith(".gguf") or repository.find(selector, download=False)):
        file = part_name(selector, 1)
        repository.select_model(selector, is_local=lambda: file in repository.list_local_files())
        return file
    return _TypeSelector(repository, selector, is_drafter=is_drafter).select()


def list_model_sizes(repository: Repository) -> dict[str, int]:
    """Returns the bytes of each model that could be downloaded, by the name of its first part."""
    sizes: Counter[str] = Counter()
    for file, size in repository.list_download_sizes().items():
        sizes[part_name(file, 1)] += size
    return {model: sizes[model] for model in list_models(list(sizes))}


class _TypeSelector:
    """Looks among the local files, then among those that the hub lists, and if it lists none, under the usual names."""

    def __init__(self, repository: Repository, file_type: str | None, *, is_drafter: bool) -> None:
        self._repository = repository
        self._file_type = file_type
        self._first_choice = file_type or _DEFAULT_TYPES[0]
        self._is_drafter = is_drafter
        self._model_key = ("drafter-" if is_drafter else "") + (file_type or "default")

    def select(self) -> str | None:
        if UNSUPPORTED_FILE_TYPES.fullmatch(self._first_choice):
            raise LongstrideError(
                f"GGUF files of the type {self._file_type} are not supported; {SUPPORTED_TYPES_ADVICE}"
            )

        repository = self._repository
        repository.select_model(self._model_key, is_local=lambda: bool(self._find_local()))
        local_matches = self._find_local()
        if local_matches:
            return self._choose(local_matches)

        listing = repository.list_all_files()
        if listing is None:
            local_matches = self._filter(self._list_candidates(repository.list_local_files()))
            return self._choose(local_matches) if local_matches else _try_usual_names(repository, self._first_choice)

        candidates = self._list_candidates(listing)
        if self._file_type is None and (_has_safetensors(listing) or not candidates):
            return None
        matches = self._filter(candidates)
        if not matches:
            raise LongstrideError(
                f"{repository.name} has no GGUF file of the type {self._file_type}; {_suggest(candidates)}"
            )
        file = self._choose(matches)
        repository.remember_choice(self._model_key, file)
        return file

    def _find_local(self) -> list[str]:
        """Returns the local files that a listing would not improve on."""
        files = self._repository.list_local_files()
        chosen = self._repository.recall_choice(self._model_key)
        if chosen and chosen in files:
            return [chosen]
        candidates = _list_drafters(files) if self._is_drafter else list_models(files)
        return _filter_by_type(candidates, self._first_choice)

    def _list_candidates(self, files: list[str]) -> list[str]:
        """A drafter is a side file of its target's repository, or else the model of a repository of its own."""
        if self._is_drafter:
            return _list_drafters(files) or list_models(files)
        return list_models(files)

    def _filter(self, candidates: list[str]) -> list[str]:
        if self._file_type:
            return _filter_by_type(candidates, self._file_type)
        for file_type in _DEFAULT_TYPES:
            matches = _filter_by_type(candidates, file_type)
            if matches:
                return matches
        return candidates[:1]

    def _choose(self, matches: list[str]) -> str:
        name = self._repository.name
        if len(matches) > 1:
            raise LongstrideError(
                f"{name} has several files of the type {self._file_type or 'that is the default'}: "
                f"{', '.join(matches)}; name one, as in {name}:{matches[0]}"
            )
        log.info("using %s of %s", matches[0], name)
        return matches[0]


def _try_usual_names(repository: Repository, file_type: str) -> str:
    _, _, repository_name = repository.name.rpartition("/")
    model_name = re.sub(r"[-_.]gguf$", "", repository_name, flags=re.IGNORECASE)
    candidates = [
        f"{model_name}-{file_type.upper()}.gguf",
        f"{model_name}.{file_type.upper()}.gguf",
        f"{model_name}-{file_type}.gguf".lower(),
    ]
    for file in candidates:
        if repository.locate(file):
            return file
    raise LongstrideError(
        f"the hub could not be reached or did not list the files of {repository.name}, and served none of "
        f"{', '.join(candidates)}; check the name and the network, or give the file, as in {repository.name}:FILE.gguf"
    )


def list_models(files: list[str]) -> list[str]:
    """Returns the first part of each model among these files, sorted."""
    gguf_files = [file for file in files if file.endswith(".gguf") and not _SIDE_FILE.search(file)]
    return sorted({part_name(file, 1) for file in gguf_files})


def _list_drafters(files: list[str]) -> list[str]:
    return sorted({part_name(file, 1) for file in files if file.endswith(".gguf") and _DRAFTER_FILE.search(file)})


def _has_safetensors(files: list[str]) -> bool:
    return any(file.endswith(".safetensors") for file in files)


def _filter_by_type(models: list[str], file_type: str) -> list[str]:
    """Prefers a plain file to the "UD-" variant that Unsloth publishes beside it."""
    pattern = re.compile(rf"(^|[-._/])(?P<unsloth>UD-)?{re.escape(file_type)}\.gguf$", re.IGNORECASE)
    plain_files = []
    unsloth_files = []
    for file in models:
        match = pattern.search(_without_part_number(file))
        if match and match["unsloth"]:
            unsloth_files.append(file)
        elif match:
            plain_files.append(file)
    return plain_files or unsloth_files


def _suggest(models: list[str]) -> str:
    if not models:
        return "give a model that has GGUF files"
    matches = [_NAME_WITH_TYPE.fullmatch(_without_part_number(file)) for file in models]
    file_types = sorted({match["type"] for match in matches if match})
    return f"use one of {', '.join(file_types or models)}"


def _without_part_number(file: str) -> str:
    return _SPLIT_SUFFIX.sub(".gguf", file)

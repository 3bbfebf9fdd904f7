"""Chooses a model's GGUF file in a repository that has several, and names the parts of a split file."""

import re

from longstride.checkpoint.formats.gguf.quant_types import SUPPORTED_TYPES_ADVICE, UNSUPPORTED_FILE_TYPES
from longstride.checkpoint.sources.base import Repository
from longstride.errors import LongstrideError

_SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(?P<num_parts>\d{5})\.gguf$")
_NAME_WITH_TYPE = re.compile(r".*?[-._](?P<type>(?:UD-)?(?:[IT]?Q\d|B?F\d\d|MXFP4)\w*)\.gguf", re.IGNORECASE)
_NOT_A_WHOLE_MODEL = re.compile(r"mmproj|(^|/)mtp-", re.IGNORECASE)  # a vision tower, or an MTP layer on its own


def part_name(file: str, part: int) -> str:
    """Returns the name of one part of a split file, counting from 1. The name of any other file is unchanged."""
    return _SPLIT_SUFFIX.sub(rf"-{part:05}-of-\g<num_parts>.gguf", file)


def num_parts_in_name(file: str) -> int | None:
    match = _SPLIT_SUFFIX.search(file)
    return int(match["num_parts"]) if match else None


def select_file(repository: Repository, selector: str) -> str:
    """Returns the name of the model's first file. `selector` is a file's name, or a type such as Q4_K_M."""
    repository.select_model(selector, is_local=lambda: _is_local(repository, selector))
    is_file_name = selector.lower().endswith(".gguf") or repository.find(selector, download=False)
    file = selector if is_file_name else _select_by_type(repository, selector)
    return part_name(file, 1)


def _is_local(repository: Repository, selector: str) -> bool:
    files = repository.list_local_files()
    return part_name(selector, 1) in files or bool(_filter_by_type(_list_models(files), selector))


def _select_by_type(repository: Repository, file_type: str) -> str:
    """Looks among the local files, then among those that the hub lists, and if it lists none, under the usual names."""
    if UNSUPPORTED_FILE_TYPES.fullmatch(file_type):
        raise LongstrideError(f"GGUF files of the type {file_type} are not supported; {SUPPORTED_TYPES_ADVICE}")

    matches = _filter_by_type(_list_models(repository.list_local_files()), file_type)
    if not matches:
        listing = repository.list_all_files()
        if listing is None:
            return _try_usual_names(repository, file_type)
        models = _list_models(listing)
        matches = _filter_by_type(models, file_type)
        if not matches:
            raise LongstrideError(f"{repository.name} has no GGUF file of the type {file_type}; {_suggest(models)}")

    if len(matches) > 1:
        raise LongstrideError(
            f"{repository.name} has several files of the type {file_type}: {', '.join(matches)}; "
            f"name one, as in {repository.name}:{matches[0]}"
        )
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
        if repository.find(file):
            return file
    raise LongstrideError(
        f"the hub could not be reached or did not list the files of {repository.name}, and served none of "
        f"{', '.join(candidates)}; check the name and the network, or give the file, as in {repository.name}:FILE.gguf"
    )


def _list_models(files: list[str]) -> list[str]:
    """Returns the first part of each model among these files, sorted."""
    gguf_files = [file for file in files if file.endswith(".gguf") and not _NOT_A_WHOLE_MODEL.search(file)]
    return sorted({part_name(file, 1) for file in gguf_files})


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

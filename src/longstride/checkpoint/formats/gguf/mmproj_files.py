"""Finds the mmproj file that belongs to a GGUF model, by the files' names."""

import logging
import re
from pathlib import PurePosixPath

from longstride.checkpoint.formats.gguf.files import list_models
from longstride.checkpoint.sources.base import Repository

log = logging.getLogger("longstride")

_PREFERRED_TYPES = ("bf16", "f16", "f32")  # a quantized tower is expanded as it loads, so it saves no memory
_TYPE_AND_AFTER = re.compile(r"(^|[-._])(i1-|ud-)?([it]?q\d|b?fp?(16|32)|mxfp4|\d{5}-of-).*")
_NONE = ""  # is remembered for a model that has no mmproj file


def select_mmproj(repository: Repository, model_file: str) -> str | None:
    """Returns the name of the model's mmproj file. The hub is asked once, and its answer is remembered."""
    key = f"mmproj-{model_file}"
    remembered = repository.recall_choice(key)
    if remembered is not None:
        return remembered or None

    listing = repository.list_all_files()
    file = _choose(repository.list_local_files() if listing is None else listing, model_file)
    if listing is not None:
        repository.remember_choice(key, file or _NONE)
    return file


def _choose(files: list[str], model_file: str) -> str | None:
    """Another model's tower may have the right shape, and would give wrong answers. So the names must agree."""
    folders = PurePosixPath(model_file).parents
    beside = [file for file in files if _is_mmproj(file) and PurePosixPath(file).parent in folders]
    model_name = _model_name(model_file)

    named = [file for file in beside if _model_name(file) == model_name]
    if named:
        return min(named, key=_rank)

    # A file such as mmproj-F16.gguf names no model, and so is taken only if there is just one.
    unnamed = [file for file in beside if not _model_name(file)]
    for file in sorted(unnamed, key=_rank):
        folder = PurePosixPath(file).parent
        models = [model for model in list_models(files) if folder in PurePosixPath(model).parents]
        if all(_model_name(model) == model_name for model in models):
            return file

    if beside:
        log.warning("serving text only: %s may belong to another model; if it does not, give it as --mmproj", beside[0])
    return None


def _is_mmproj(file: str) -> bool:
    return file.endswith(".gguf") and "mmproj" in PurePosixPath(file).name.lower()


def _model_name(file: str) -> str:
    """Returns the letters and digits of a file's name, without its type and the words that any model's may have."""
    name = PurePosixPath(file).name.lower().removesuffix(".gguf")
    name = _TYPE_AND_AFTER.sub("", name)
    return re.sub(r"mmproj|model|[^a-z0-9]", "", name)


def _rank(file: str) -> tuple[int, str]:
    words = re.split(r"[-._/]", file.lower())
    ranks = [rank for rank, type_name in enumerate(_PREFERRED_TYPES) if type_name in words]
    return min(ranks, default=len(_PREFERRED_TYPES)), file

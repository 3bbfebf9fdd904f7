"""A model in one GGUF file or several, with the JSON files that its header stands for."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from longstride.checkpoint.formats.gguf.architectures import Architecture, find_architecture
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from longstride.checkpoint.formats.gguf.config import build_config
from longstride.checkpoint.formats.gguf.files import list_model_sizes, num_parts_in_name, part_name
from longstride.checkpoint.formats.gguf.header import REDOWNLOAD_ADVICE, Header, read_header, read_small_tensor
from longstride.checkpoint.formats.gguf.mmproj import Mmproj, find_projector
from longstride.checkpoint.formats.gguf.mmproj_files import select_mmproj
from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES, SUPPORTED_TYPES_ADVICE
from longstride.checkpoint.formats.gguf.tensors import GgufIndex
from longstride.checkpoint.formats.gguf.tokenizer import GgufTokenizer
from longstride.checkpoint.sources.base import FileSource, RemoteFile, Repository, StoredFile, path_of
from longstride.checkpoint.tensors import FLOAT_DTYPES, INDEX_DTYPES, TensorEntry
from longstride.errors import LongstrideError


class _Part(NamedTuple):
    name: str  # in the repository
    file: StoredFile
    header: Header


class SmallerModel(NamedTuple):
    """Another GGUF model of the same repository."""

    name: str  # as a user would give it
    size_ratio: float  # its bytes for each byte of the model that was asked for
    open: Callable[[], "GgufModel"]


class GgufModel(FileSource):
    """Opens the model that begins with a file of a repository. Only `open_checkpoint` downloads more than headers."""

    def __init__(self, name: str, repository: Repository, first_part_name: str) -> None:
        self.name = name
        self._repository = repository

        file = repository.locate(first_part_name)
        if file is None:
            raise repository.missing_file_error(first_part_name)
        self.file = path_of(file)
        self._header = read_header(file)  # only the first part has the metadata
        self._first_part = _Part(first_part_name, file, self._header)

    def find(self, file: str, download: bool = True) -> Path | None:
        """Returns the GGUF file's path, downloaded or not, if its header stands for that JSON file."""
        json_files = ["config.json", "generation_config.json"]
        if "tokenizer.ggml.tokens" in self._header.metadata:
            json_files += ["tokenizer.json", "tokenizer_config.json"]
        return self.file if file in json_files else None

    def missing_file_error(self, file: str) -> LongstrideError:
        return LongstrideError(f"{self.name} holds nothing that stands for {file}; use another model")

    def read(self, file: str) -> bytes:
        """Returns a JSON file as it would be in the model's folder."""
        self.require(file)
        if file == "config.json":
            content = self._config
        elif file == "tokenizer.json":
            content = self._open_tokenizer().build_tokenizer_json()
        else:
            content = self._token_configs[file]
        return json.dumps(content, default=repr).encode()  # a damaged header may put an array where a number belongs

    def preview_checkpoint(self, error_prefix: str = "") -> GgufCheckpoint | None:
        """Returns the checkpoint as the headers describe it, or None if all parts are on this machine."""
        if any(isinstance(part.file, RemoteFile) for part in self._parts):
            return self._new_checkpoint(error_prefix)
        return None

    def list_smaller_models(self) -> list[SmallerModel]:
        """Lists the smaller models that could be downloaded in this one's place, the largest first."""
        sizes = list_model_sizes(self._repository)
        own_size = sizes.get(self._first_part.name, 0)

        models = []
        for file in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if sizes[file] < own_size:
                name = f"{self._repository.name}:{file}"
                models.append(
                    SmallerModel(name, sizes[file] / own_size, partial(GgufModel, name, self._repository, file))
                )
        return models

    def open_checkpoint(self, error_prefix: str = "") -> GgufCheckpoint:
        self._parts = [self._download(part) for part in self._parts]
        return self._new_checkpoint(error_prefix)

    def open_mmproj(self, given: str | None) -> Mmproj | None:
        """Opens the model's vision tower, if it has one. `given` is a path, or a file of the model's repository."""
        projector = find_projector(self._header)
        if projector is None and given:
            raise LongstrideError(f"--mmproj needs Qwen3.5 or later, or SmolVLM, and {self.name} is not one")
        if projector is None:
            return None

        name = given or select_mmproj(self._repository, self._first_part.name)
        if name is None:
            return None
        is_path = given is not None and Path(given).expanduser().is_file()
        file = Path(name).expanduser() if is_path else self._repository.find(name)
        if file is None:
            raise LongstrideError(f"there is no file {name}, here or in {self._repository.name}; check --mmproj")

        header = read_header(file)
        _check_tensor_types(header)
        return Mmproj(file, header, projector, self._config["hidden_size"])

    def _new_checkpoint(self, error_prefix: str) -> GgufCheckpoint:
        files = [part.file for part in self._parts]
        return GgufCheckpoint(GgufIndex(files, self._tensors, self._find_architecture(), self._config, error_prefix))

    def _download(self, part: _Part) -> _Part:
        if isinstance(part.file, Path):
            return part
        path = self._repository.require(part.name)
        return _Part(part.name, path, read_header(path))

    def _find_architecture(self) -> Architecture:
        return find_architecture(self._header, str(self.file))

    @property
    def _tensors(self) -> list[TensorEntry]:
        return [entry for part in self._parts for entry in part.header.tensors]

    @cached_property
    def _parts(self) -> list[_Part]:
        self._find_architecture()
        num_parts = self._read_count("split.count", default=1)
        if num_parts > 1 and num_parts_in_name(self._first_part.name) != num_parts:
            raise LongstrideError(
                f"{self.file} is one of {num_parts} split files, but is not named so; "
                f"give them their names again, which end like -00001-of-{num_parts:05}.gguf"
            )

        _check_tensor_types(self._header)
        parts = [self._first_part]
        for number in range(2, num_parts + 1):
            part = self._open_part(number, num_parts)
            _check_tensor_types(part.header)
            parts.append(part)

        num_tensors = sum(len(part.header.tensors) for part in parts)
        num_expected = self._read_count("split.tensors.count", default=num_tensors)
        if num_tensors != num_expected:
            raise LongstrideError(
                f"{self.file} and its parts have {num_tensors} tensors, and should have {num_expected}; "
                f"{REDOWNLOAD_ADVICE}"
            )
        return parts

    def _open_part(self, number: int, num_parts: int) -> _Part:
        name = part_name(self._first_part.name, number)
        file = self._repository.locate(name)
        if file is None:
            raise LongstrideError(
                f"{self._repository.name} lacks {name}, which is part {number} of {num_parts}; download all parts"
            )
        return _Part(name, file, read_header(file))

    def _read_small_tensor(self, entry: TensorEntry) -> bytes:
        files = {path_of(part.file): part.file for part in self._parts}
        return read_small_tensor(files[entry.file], entry)

    def _read_count(self, key: str, default: int) -> int:
        value = self._header.metadata.get(key)
        return value if type(value) is int and value > 0 else default

    @cached_property
    def _config(self) -> dict[str, Any]:
        header = Header(self._header.metadata, self._tensors)
        return build_config(header, self._find_architecture(), str(self.file), self._read_small_tensor)

    @cached_property
    def _token_configs(self) -> dict[str, dict[str, Any]]:
        """The two small files that need the vocabulary. They are kept, and the large vocabulary is not."""
        tokenizer = self._open_tokenizer()
        return {
            "generation_config.json": tokenizer.build_generation_config(),
            "tokenizer_config.json": tokenizer.build_tokenizer_config(),
        }

    def _open_tokenizer(self) -> GgufTokenizer:
        return GgufTokenizer(self._header.metadata, str(self.file))


def _check_tensor_types(header: Header) -> None:
    for entry in header.tensors:
        if entry.dtype not in FLOAT_DTYPES + INDEX_DTYPES and entry.dtype not in QUANT_TYPES:
            raise LongstrideError(
                f"tensor {entry.name} of {entry.file} has the type {entry.dtype}, which is not supported; "
                f"{SUPPORTED_TYPES_ADVICE}"
            )

"""A model in one GGUF file or several, with the JSON files that its header stands for."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from longstride.checkpoint.formats.gguf.architectures import Architecture, find_architecture
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from longstride.checkpoint.formats.gguf.config import build_config
from longstride.checkpoint.formats.gguf.files import num_parts_in_name, part_name, select_file
from longstride.checkpoint.formats.gguf.header import REDOWNLOAD_ADVICE, Header, read_header
from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES, SUPPORTED_TYPES_ADVICE
from longstride.checkpoint.formats.gguf.tensors import GgufIndex
from longstride.checkpoint.formats.gguf.tokenizer import GgufTokenizer
from longstride.checkpoint.sources.base import FileSource, Repository
from longstride.checkpoint.tensors import FLOAT_DTYPES, TensorEntry
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_MAX_QUIET_SIZE_RATIO = 1.5  # a type that grows by more than this in memory gets a warning


class GgufModel(FileSource):
    """Opens the model that `selector` names in a repository. Further parts are downloaded when they are needed."""

    def __init__(self, name: str, repository: Repository, selector: str) -> None:
        self.name = name
        self._repository = repository
        self._first_part_name = select_file(repository, selector)
        self.file = repository.require(self._first_part_name)
        self._header = read_header(self.file)  # only the first part has the metadata

    def find(self, file: str, download: bool = True) -> Path | None:
        """Returns the GGUF file, if its header stands for that JSON file."""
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

    def open_checkpoint(self, error_prefix: str = "") -> GgufCheckpoint:
        type_names = {entry.dtype for entry in self._tensors}
        for name in sorted(type_names & QUANT_TYPES.keys()):
            ratio = QUANT_TYPES[name].size_ratio
            if ratio > _MAX_QUIET_SIZE_RATIO:
                log.warning("%s weights take %.1f times their size in the file; a Q4_K_M file takes less", name, ratio)
        return GgufCheckpoint(GgufIndex(self._tensors, self._find_architecture(), self._config, error_prefix))

    def _find_architecture(self) -> Architecture:
        return find_architecture(self._header, str(self.file))

    @cached_property
    def _tensors(self) -> list[TensorEntry]:
        """The tensors of all parts. What one part shows to be unsupported is refused before the next is downloaded."""
        self._find_architecture()
        num_parts = self._read_count("split.count", default=1)
        if num_parts > 1 and num_parts_in_name(self._first_part_name) != num_parts:
            raise LongstrideError(
                f"{self.file} is one of {num_parts} split files, but is not named so; "
                f"give them their names again, which end like -00001-of-{num_parts:05}.gguf"
            )

        _check_tensor_types(self._header)
        tensors = list(self._header.tensors)
        for part in range(2, num_parts + 1):
            header = read_header(self._require_part(part, num_parts))
            _check_tensor_types(header)
            tensors += header.tensors

        num_expected = self._read_count("split.tensors.count", default=len(tensors))
        if len(tensors) != num_expected:
            raise LongstrideError(
                f"{self.file} and its parts have {len(tensors)} tensors, and should have {num_expected}; "
                f"{REDOWNLOAD_ADVICE}"
            )
        return tensors

    def _require_part(self, part: int, num_parts: int) -> Path:
        name = part_name(self._first_part_name, part)
        path = self._repository.find(name)
        if path is None:
            raise LongstrideError(
                f"{self._repository.name} lacks {name}, which is part {part} of {num_parts}; download all parts"
            )
        return path

    def _read_count(self, key: str, default: int) -> int:
        value = self._header.metadata.get(key)
        return value if type(value) is int and value > 0 else default

    @cached_property
    def _config(self) -> dict[str, Any]:
        header = Header(self._header.metadata, self._tensors)
        return build_config(header, self._find_architecture(), str(self.file))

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
        if entry.dtype not in FLOAT_DTYPES and entry.dtype not in QUANT_TYPES:
            raise LongstrideError(
                f"tensor {entry.name} of {entry.file} has the type {entry.dtype}, which is not supported; "
                f"{SUPPORTED_TYPES_ADVICE}"
            )

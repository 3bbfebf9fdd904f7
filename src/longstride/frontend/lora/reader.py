"""Reads the tensors of a PEFT adapter, and checks each against the linear layers that an engine can adapt."""

import hashlib
import json
import re
from typing import NamedTuple, get_args

import numpy as np
import safetensors
from numpy.typing import NDArray

from longstride.checkpoint.peft import MERGE_ADVICE, WEIGHTS_FILE, PeftConfig
from longstride.engine.protocol import LoraAdapter, LoraInfo, LoraMatrix, LoraModule, LoraType, ModuleShape
from longstride.errors import LongstrideError

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# One layer has several names, by the class that transformers loaded the model as.
_DECODER_PREFIX = re.compile(r"^(?:(?:model|language_model|text_model|backbone)\.)+")
_TOWER_MODULE = re.compile(r"(?:^|\.)(?:visual|vision_model|vision_tower|embed_vision|audio_tower|embed_audio)\.")
_MAX_VALUE = float(np.finfo(np.float16).max)  # the narrowest type to which an engine rounds them
_RESAVE_ADVICE = "save the adapter again"


class _StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    matrix: LoraMatrix

    def to_numpy(self) -> NDArray[np.floating]:
        if self.matrix.dtype == "BF16":
            return (np.frombuffer(self.matrix.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(self.matrix.data, np.float32 if self.matrix.dtype == "F32" else np.float16)


def read_adapter(config: PeftConfig, info: LoraInfo) -> LoraAdapter:
    """Returns the whole adapter, or raises an error that names a tensor which the engine would not apply."""
    return _AdapterReader(config, info).read()


class _AdapterReader:
    def __init__(self, config: PeftConfig, info: LoraInfo) -> None:
        self._config = config
        self._info = info
        self._engine_names = {_DECODER_PREFIX.sub("", name): name for name in info.modules}

    def read(self) -> LoraAdapter:
        modules: dict[str, LoraModule] = {}
        for module, sides in self._read_tensors().items():
            if len(sides) == 1:
                [tensor] = sides.values()
                raise self._error(tensor.name, "lacks the other matrix of its pair", _RESAVE_ADVICE)
            a = sides["A"]
            b = sides["B"]
            if _TOWER_MODULE.search(module) and not b.to_numpy().any():
                continue  # training on text alone leaves it at zero, so it changes nothing

            name = self._engine_names.get(_DECODER_PREFIX.sub("", module))
            if name is None:
                problem = "adapts no attention, MLP or state-space projection of this model"
                raise self._error(a.name, problem, f"check the adapter's base model, or {MERGE_ADVICE}")
            if name in modules:
                raise self._error(a.name, "adapts a layer that another tensor adapts too", _RESAVE_ADVICE)
            modules[name] = self._check_module(module, a, b, self._info.modules[name])

        if not modules:
            raise LongstrideError(f"the adapter {self._config.source.name} adapts no layer; {_RESAVE_ADVICE}")
        return LoraAdapter(digest=_digest(modules), modules=modules)

    def _read_tensors(self) -> dict[str, dict[str, _StoredTensor]]:
        """Returns each module's tensors under "A" and "B". The file is read once, so a later write changes nothing."""
        source = self._config.source
        try:
            tensors = dict(safetensors.deserialize(source.read(WEIGHTS_FILE)))
        except (OSError, safetensors.SafetensorError) as error:
            raise LongstrideError(f"cannot read the {WEIGHTS_FILE} of {source.name}: {error}") from None

        sides_by_module: dict[str, dict[str, _StoredTensor]] = {}
        for name, stored in sorted(tensors.items()):
            match = _TENSOR_NAME.fullmatch(name)
            if match is None:
                raise self._error(name, "is not the lora_A or lora_B of a linear layer", MERGE_ADVICE)
            if stored["dtype"] not in get_args(LoraType):
                raise self._error(name, f"has the type {stored['dtype']}", "save it in float32, bfloat16 or float16")

            sides = sides_by_module.setdefault(match["module"], {})
            if match["side"] in sides:
                raise self._error(name, "is stored under two names", _RESAVE_ADVICE)
            matrix = LoraMatrix(stored["dtype"], stored["data"])
            sides[match["side"]] = _StoredTensor(name, tuple(stored["shape"]), matrix)
        return sides_by_module

    def _check_module(self, module: str, a: _StoredTensor, b: _StoredTensor, shape: ModuleShape) -> LoraModule:
        rank = self._config.rank_of(module)
        if rank > self._info.max_rank:
            raise self._error(a.name, f"has rank {rank}", f"raise --max-lora-rank from {self._info.max_rank}")

        self._check_tensor(a, (rank, shape.in_features))
        self._check_tensor(b, (shape.out_features, rank))
        return LoraModule(rank=rank, scale=self._config.scale_of(module), a=a.matrix, b=b.matrix)

    def _check_tensor(self, tensor: _StoredTensor, shape: tuple[int, int]) -> None:
        if tensor.shape != shape:
            problem = f"is {list(tensor.shape)}, not {list(shape)}"
            raise self._error(tensor.name, problem, "check the adapter's base model and its ranks")
        if not np.abs(tensor.to_numpy()).max() <= _MAX_VALUE:
            problem = f"holds NaN or a value above {_MAX_VALUE:.0f}"
            raise self._error(tensor.name, problem, "check that its training did not diverge")

    def _error(self, tensor_name: str, problem: str, advice: str) -> LongstrideError:
        adapter_name = self._config.source.name
        return LongstrideError(f"the tensor {tensor_name!r} of the adapter {adapter_name} {problem}; {advice}")


def _digest(modules: dict[str, LoraModule]) -> bytes:
    """Hashes all that decides what an adapter computes. Each module's description gives the length of its data."""
    digest = hashlib.sha256()
    for name in sorted(modules):
        module = modules[name]
        description = [name, module.rank, module.scale, module.a.dtype, module.b.dtype]
        digest.update(json.dumps(description).encode())
        digest.update(module.a.data)
        digest.update(module.b.data)
    return digest.digest()

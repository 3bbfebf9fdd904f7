"""Finds the quantization scheme of each matrix in a safetensors checkpoint, from the tensors that are stored for it."""

from itertools import groupby
from typing import NamedTuple

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.formats.safetensors.reader import (
    FloatMatrixReader,
    Nvfp4MatrixReader,
    QuantizedMatrixReader,
    TransposedMatrixReader,
)
from longstride.checkpoint.quantization import SUPPORTED_ADVICE
from longstride.checkpoint.quantization.scheme import QuantScheme, TensorLayout, tensor_name
from longstride.checkpoint.tensors import FLOAT_DTYPES, Shape
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.errors import LongstrideError
from longstride.parallel.state import ShardRange

# A tensor with one of these suffixes shows that its weight is quantized.
_QUANTIZED_SUFFIXES = (".qweight", "_packed", "_blocks", ".scales", "_scale", "_scale_inv")
# A quantized module may also store its shape, and how to round activations that Longstride keeps more precise.
_IGNORED_SUFFIXES = ("_shape", ".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale")


class _Storage(NamedTuple):
    """Says how a weight is stored. Weights with equal storage can share a reader."""

    scheme: QuantScheme | None
    dtypes: dict[str, str]  # by the last component of each tensor's name


class _Mismatch(NamedTuple):
    name: str
    problem: str


class SafetensorsCheckpoint(Checkpoint):
    def is_quantized(self, weight_name: str) -> bool:
        return self._find_quantized_tensor(weight_name) is not None

    def open_matrices(
        self, weight_names: list[str], out_shard: ShardRange, in_shard: ShardRange, experts: ShardRange | None = None
    ) -> list[MatrixReader]:
        shape: Shape = (out_shard.total, in_shard.total)
        if experts:
            shape = (experts.total, *shape)

        readers: list[MatrixReader] = []
        for storage, run in groupby(weight_names, key=lambda name: self._use_weight(name, shape)):
            names = list(run)
            if storage.scheme is None:
                float_class = TransposedMatrixReader if self.is_marked_transposed(names[0]) else FloatMatrixReader
                readers.append(float_class(self.tensors, names, experts, out_shard, in_shard))
            else:
                reader_class = Nvfp4MatrixReader if storage.scheme.sub_scales else QuantizedMatrixReader
                readers.append(reader_class(self.tensors, names, experts, out_shard, in_shard, storage.scheme))
        return readers

    def _may_go_unused(self, name: str) -> bool:
        return super()._may_go_unused(name) or self._is_zero_bias_of_qweight(name)

    def _is_zero_bias_of_qweight(self, name: str) -> bool:
        """Some GPTQ tools give every module a bias of zeros."""
        qweight_name = name.removesuffix("bias") + "qweight"
        if qweight_name not in self._used_names or self.tensors.entries[name].dtype not in FLOAT_DTYPES:
            return False
        return not self.tensors.view(name).any()

    def _find_quantized_tensor(self, weight_name: str) -> str | None:
        """Returns the name of a tensor that shows the weight to be quantized, if there is one."""
        if super().is_quantized(weight_name):
            return weight_name
        for suffix in _QUANTIZED_SUFFIXES:
            name = tensor_name(weight_name, suffix)
            if name in self.tensors.entries:
                return name
        return None

    def _use_weight(self, weight_name: str, shape: Shape) -> _Storage:
        """Checks a weight's tensors and marks them as used. It has the first declared scheme that they fit."""
        quantized_tensor = self._find_quantized_tensor(weight_name)
        if quantized_tensor is None:
            if weight_name not in self.tensors.entries:
                self.quantization.check_supported()  # an unknown scheme may store it under other names
            if self.is_marked_transposed(weight_name):
                shape = (*shape[:-2], shape[-1], shape[-2])
            self._use(weight_name, shape)
            return _Storage(None, {"weight": self.tensors.entries[weight_name].dtype})

        mismatches_by_scheme = []
        for scheme in self.quantization.schemes:
            layouts = self._expected_tensors(scheme, weight_name)
            mismatches = self._find_mismatches(layouts, shape)
            if mismatches:
                mismatches_by_scheme.append(mismatches)
                continue

            self._used_names.update(layouts)
            self._used_names.update(tensor_name(weight_name, suffix) for suffix in _IGNORED_SUFFIXES)
            dtypes = {name.rpartition(".")[2]: self.tensors.entries[name].dtype for name in layouts}
            return _Storage(scheme, dtypes)

        raise self._no_scheme_error(quantized_tensor, mismatches_by_scheme)

    def _expected_tensors(self, scheme: QuantScheme, weight_name: str) -> dict[str, TensorLayout]:
        """Returns, by name, the tensors that the scheme requires and the optional ones that are stored."""

        def is_stored(layout: TensorLayout) -> bool:
            return layout.name(weight_name) in self.tensors.entries

        layouts = [scheme.values, scheme.scales]
        if scheme.sub_scales:
            layouts.append(scheme.sub_scales)
        if scheme.zeros and (scheme.format.has_zeros or is_stored(scheme.zeros)):
            layouts.append(scheme.zeros)
        if scheme.g_idx and (scheme.requires_g_idx or is_stored(scheme.g_idx)):
            layouts.append(scheme.g_idx)
        return {layout.name(weight_name): layout for layout in layouts}

    def _find_mismatches(self, layouts: dict[str, TensorLayout], weight_shape: Shape) -> list[_Mismatch]:
        *experts_dim, out_features, in_features = weight_shape
        mismatches = []
        for name, layout in layouts.items():
            shape = (*experts_dim, *layout.stored_shape(out_features, in_features))
            problem = self.tensors.find_mismatch(name, shape, layout.dtypes)
            if problem:
                mismatches.append(_Mismatch(name, problem))
        return mismatches

    def _no_scheme_error(self, quantized_tensor: str, mismatches_by_scheme: list[list[_Mismatch]]) -> LongstrideError:
        if self.quantization.unsupported:
            return self.tensors.error_for(quantized_tensor, self.quantization.describe_unsupported(), SUPPORTED_ADVICE)
        if not mismatches_by_scheme:
            dtype = self.tensors.entries[quantized_tensor].dtype
            return self.tensors.error_for(quantized_tensor, f"is {dtype}, but no quantization_config describes it")

        nearest_scheme_mismatches = min(mismatches_by_scheme, key=self._distance)
        name, problem = nearest_scheme_mismatches[0]
        return self.tensors.error_for(name, f"{problem}, which contradicts the quantization_config")

    def _distance(self, mismatches: list[_Mismatch]) -> int:
        """Measures how far the tensors are from a scheme. A missing tensor counts twice as much as a wrong one."""
        num_missing = sum(mismatch.name not in self.tensors.entries for mismatch in mismatches)
        return len(mismatches) + num_missing

"""Dummy weights for `--load-format dummy`. They keep activations at a usual size, and are the same on every run."""

import re
import zlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.quantization.scheme import QuantScheme
from longstride.checkpoint.tensors import (
    BLOCK_NUMEL,
    FLOAT_DTYPES,
    MULTIMODAL_PREFIX,
    TEXT_ONLY_PREFIX,
    Shape,
    TensorIndex,
    split_rows,
)
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.kernels.affine import LOWEST_ZERO_POINT, ZERO_POINT_MASK, ZERO_POINT_STEP
from longstride.kernels.weights import E8M0_BIAS, FP4_VALUES, WeightFormat, dequantize
from longstride.parallel.state import ShardRange

# Quantization tools leave these modules alone, whether or not the config says so.
_NEVER_QUANTIZED = re.compile(
    r"embed_tokens(_per_layer)?$|\.embeddings$|^(embed|head)$"
    r"|\.(compressor|markov_head|confidence_head)\.|indexer\.w(eights_proj|k)$"
)
# A real hash table may be larger than memory, and a dummy one has no file to stay in.
_MAX_HASH_TABLE_SIZE = 2**12
_MAX_BIAS = 0.01
_SUB_SCALE = 0x11  # a valid byte in every format, with equal nibbles


class DummyCheckpoint(Checkpoint):
    """Makes up every tensor that is asked for, in the formats that the quantization_config declares."""

    is_dummy = True

    def __init__(self, quantization: Quantization) -> None:
        super().__init__(TensorIndex(), quantization)
        self._schemes_by_module = {
            module.replace(MULTIMODAL_PREFIX, TEXT_ONLY_PREFIX, 1): scheme
            for module, scheme in quantization.schemes_by_module().items()
        }

    def open_matrices(
        self, weight_names: list[str], out_shard: ShardRange, in_shard: ShardRange, experts: ShardRange | None = None
    ) -> list[MatrixReader]:
        num_matrices = experts.size if experts else len(weight_names)
        reader = DummyMatrixReader(weight_names, num_matrices, out_shard, in_shard)
        scheme = self._choose_scheme(weight_names[0].removesuffix(".weight"))
        if scheme:
            reader.stored_spec = scheme.pack_spec(in_shard)
        return [reader]

    def read_tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        generator = _seeded_generator(name, torch.device("cpu"))
        tensor = torch.empty(shape)
        if name.endswith("bias"):  # a large one would send most tokens to the same experts
            return tensor.uniform_(-_MAX_BIAS, _MAX_BIAS, generator=generator)
        if len(shape) == 1:
            return tensor.uniform_(0.5, 1.0, generator=generator)
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=generator)

    def read_index_table(self, name: str, shape: Shape, num_choices: int) -> Tensor:
        return torch.arange(torch.Size(shape).numel()).view(shape) % num_choices

    def derive_indices(self, length: int, num_choices: int, derive: Callable[[], Tensor]) -> Tensor:
        return torch.arange(length) % num_choices

    def hash_table_size(self, num_rows: int) -> int:
        return min(num_rows, _MAX_HASH_TABLE_SIZE)

    def map_table(self, name: str, shape: Shape, num_used_rows: int, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        return self.read_tensor(name, (num_used_rows, *shape[1:]))

    def _choose_scheme(self, module: str) -> QuantScheme | None:
        """Returns the module's own scheme, or else the first one, or the last for experts with their own dtype."""
        if self._schemes_by_module:
            all_experts = re.sub(r"(?<=\.experts)\..*", "", module)
            return self._schemes_by_module.get(module) or self._schemes_by_module.get(all_experts)

        schemes = self.quantization.schemes
        if self._stays_unquantized(module) or not schemes:
            return None
        has_fp4_experts = self.quantization.settings.get("expert_dtype") == "fp4"
        if has_fp4_experts and ".experts." in module:
            return schemes[-1]
        return schemes[0]

    def _stays_unquantized(self, module: str) -> bool:
        if _NEVER_QUANTIZED.search(module):
            return True
        if module == "lm_head" and not self.quantization.settings.get_bool("lm_head"):
            return True
        multimodal_name = module.replace(TEXT_ONLY_PREFIX, MULTIMODAL_PREFIX, 1)
        return self.quantization.ignores(module) or self.quantization.ignores(multimodal_name)


class DummyMatrixReader(MatrixReader):
    """Draws matrices on the device, directly in the format that is asked for."""

    def read_blocks(self, spec: PackSpec, device: torch.device, block_numel: int = BLOCK_NUMEL) -> Iterator[RowBlock]:
        generator = _seeded_generator(f"{self.names[0]} {self.out_shard.ranges} {self.in_shard.ranges}", device)
        std = self.in_shard.total**-0.5
        for rows in split_rows(self.num_rows, self.in_shard.size, block_numel):
            shape = (rows.stop - rows.start, self.in_shard.size)
            yield random_block(shape, spec, std, generator)


def random_block(shape: tuple[int, int], spec: PackSpec, std: float, generator: torch.Generator) -> RowBlock:
    """Draws weights with this standard deviation and a mean of zero.

    Any other mean would push all tokens in one direction, and so to the same experts.
    """
    format = spec.format
    device = generator.device
    if not format.quantized:
        return RowBlock(_uniform(shape, std, generator).to(format.dtype))

    num_rows, in_features = shape
    if format.codebook or format.has_mins or format.has_sub_scales:
        return _random_two_level_block(shape, spec, std, generator)

    scale: float
    if format is WeightFormat.MXFP4:
        values = torch.randint(len(FP4_VALUES), shape, generator=generator, dtype=torch.uint8, device=device)
        exponent = (std / torch.tensor(FP4_VALUES).std()).log2()
        scale = E8M0_BIAS + round(float(exponent))
    elif format.dtype == torch.int8:
        max_code = 2 ** (format.bits - 1) - 1
        values = torch.randint(-max_code, max_code + 1, shape, generator=generator, dtype=torch.int8, device=device)
        code_variance = max_code * (max_code + 1) / 3
        scale = std / code_variance**0.5
    else:
        values = _uniform(shape, 1, generator).to(format.dtype)
        scale = std

    scales_shape = (num_rows, in_features // spec.group_size)
    if format is WeightFormat.INT4_AFFINE:
        zero_point_of_0 = round(-LOWEST_ZERO_POINT / ZERO_POINT_STEP)
        words = torch.full(scales_shape, scale, dtype=torch.float16, device=device).view(torch.int16)
        return RowBlock(values, words & ~ZERO_POINT_MASK | zero_point_of_0)

    scales = torch.full(scales_shape, scale, dtype=format.scale_dtype, device=device)
    zeros = values.new_zeros(scales_shape) if format.has_zeros else None
    return RowBlock(values, scales, zeros)


def _random_two_level_block(shape: tuple[int, int], spec: PackSpec, std: float, generator: torch.Generator) -> RowBlock:
    """Draws a K-quant or a codebook format. Its scales have random signs, since its values' mean need not be zero."""
    format = spec.format
    device = generator.device
    values_shape, scales_shape, *other_shapes = format.shapes(*shape, spec.group_size)

    num_codes = 2**format.bits
    if format.has_grid:
        values = torch.randint(-(2**31), 2**31, values_shape, generator=generator, dtype=torch.int32, device=device)
    else:
        lowest = 0 if format.codebook or format.has_mins else -num_codes // 2
        values = torch.randint(num_codes, values_shape, generator=generator, dtype=torch.int8, device=device) + lowest

    sub_scales = None
    if other_shapes:
        sub_scales = torch.full(other_shapes[0], _SUB_SCALE, dtype=torch.int8, device=device)

    scales = torch.ones(scales_shape, device=device)
    if format.has_mins:
        scales[..., 1] = -(num_codes - 1) / 2
    sample = dequantize(values[:1], scales[:1], None if sub_scales is None else sub_scales[:1], format)
    scales *= std / sample.square().mean().sqrt()

    signs = 2 * torch.randint(2, scales_shape[:2], generator=generator, device=device) - 1
    scales *= signs[..., None] if format.has_mins else signs
    return RowBlock(values, scales.to(format.scale_dtype), sub_scales)


def _uniform(shape: Shape, std: float, generator: torch.Generator) -> Tensor:
    bound = 3**0.5 * std
    return torch.empty(shape, device=generator.device).uniform_(-bound, bound, generator=generator)


def _seeded_generator(name: str, device: torch.device) -> torch.Generator:
    seed = zlib.crc32(name.encode())
    return torch.Generator(device).manual_seed(seed)

"""Opens a checkpoint, and loads the weights that a model's constructor asks for."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.dummy import DummyCheckpoint
from longstride.checkpoint.formats.safetensors.checkpoint import SafetensorsCheckpoint
from longstride.checkpoint.formats.safetensors.files import SafetensorsIndex, find_weight_files
from longstride.checkpoint.kv_scales import KVScaleReader
from longstride.checkpoint.quantization import SUPPORTED_ADVICE, read_quantization
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.tensors import DAMAGE_ADVICE, E8M0_DTYPES, FLOAT_DTYPES, INDEX_DTYPES, Shape
from longstride.checkpoint.weights.packer import WeightPacker, WeightPlan
from longstride.checkpoint.weights.padded_shard import plan_padded_shard
from longstride.checkpoint.weights.reader import MatrixReader, RowSubsetReader
from longstride.checkpoint.weights.rounding import formats_for
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.weights import Weight, WeightFormat, join_halves
from longstride.parallel.state import ParallelState, ShardRange, Size

# Linear layers that read the same input, as {module name: out_features}.
Projections = Mapping[str, Size]

_TABLE_GROUP_SIZE = 32  # the number of elements of an FP8 host table that share a scale


def open_checkpoint(source: ModelSource, config: ModelConfig, load_format: str, error_prefix: str = "") -> Checkpoint:
    """Finds or downloads a model's weight files, and reads their headers. Errors begin with `error_prefix`."""
    quantization = read_quantization(source, config)
    if load_format == "dummy":
        return DummyCheckpoint(quantization)
    if source.gguf:
        return source.gguf.open_checkpoint(error_prefix)

    tensors = SafetensorsIndex(find_weight_files(source), error_prefix)
    return SafetensorsCheckpoint(tensors, quantization)


class Loader:
    """Loads this rank's shard of each weight, in the format of a back end.

    `quantization` is the format to which unquantized matrices are rounded. A dry run reads no matrix: it only checks
    the tensors and adds up the bytes that they will take.
    """

    def __init__(
        self,
        kernels: Kernels,
        checkpoint: Checkpoint,
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        parallel: ParallelState | None = None,
        is_dry_run: bool = False,
    ) -> None:
        self.kernels = kernels
        self.checkpoint = checkpoint.fresh_copy()
        self.parallel = parallel or ParallelState()
        self.nbytes = 0  # of everything that has been loaded so far
        self.bytes_by_format: Counter[WeightFormat] = Counter()  # the bytes of the matrices in each format

        self.requested_quantization = quantization
        self._kv_cache_dtype = kv_cache_dtype
        self._is_dry_run = is_dry_run
        self._packer = WeightPacker(kernels, is_dry_run=is_dry_run)
        self._kv_scales = KVScaleReader(self.checkpoint, kv_cache_dtype)

        # Naming the format that a checkpoint is already stored in only describes it, and asks for no change.
        stored_formats = {format.value.partition("-")[0] for format in checkpoint.stored_formats()}
        self.quantization = None if quantization in stored_formats else quantization
        self._format, self._lm_head_format = formats_for(self.quantization)

    def for_checkpoint(self, checkpoint: Checkpoint, quantization: str | None) -> "Loader":
        """Returns a loader for another checkpoint, such as a drafter's, whose other options are the same."""
        return Loader(
            self.kernels,
            checkpoint,
            quantization,
            self._kv_cache_dtype,
            self.parallel,
            is_dry_run=self._is_dry_run,
        )

    # Matrices.

    def linear(
        self,
        parts: Projections,
        in_features: Size,
        *,
        bias: bool = False,
        gated: bool = False,
        is_lm_head: bool = False,
        suffix: str = ".weight",
    ) -> Weight:
        """Loads linear layers as one weight, one below the other. An LM head may keep more bits than the rest."""
        readers = self._open_parts(parts, in_features, suffix)
        quantize_to = self._lm_head_format if is_lm_head else self._format
        halves = self._plan_dense_halves(readers) if gated else None
        if halves:
            weight = join_halves(*map(self._load, halves))
        else:
            reopen = partial(self._open_parts, parts, suffix=suffix)
            padded = plan_padded_shard(self._packer, readers, reopen, quantize_to, gated=gated)
            weight = self._load(padded or self._packer.plan(readers, quantize_to, gated=gated))
        if bias:
            weight.bias = self._load_bias(readers)
        return weight

    def gate_and_up(self, parts: Projections, in_features: Size) -> list[Weight]:
        """Loads a SwiGLU's first projections as one gated weight, or as two plain ones if that saves memory."""
        readers = self._open_parts(parts, in_features)
        if self._packer.is_worth_merging(*([reader] for reader in readers), quantize_to=self._format):
            return [self._load(self._packer.plan(readers, self._format, gated=True))]
        return [self._load(self._packer.plan([reader], self._format)) for reader in readers]

    def merged_linears(
        self, parts: Projections, in_features: int, *, bias: bool = False
    ) -> list[tuple[Weight, list[int]]]:
        """Loads linear layers as few weights as their formats allow, by merging neighbours that are stored alike.

        Returns each weight with the output sizes of the layers in it.
        """
        merged = []
        for _, run in groupby(self._open_parts(parts, in_features), key=self._merge_key):
            readers = list(run)
            weight = self._load(self._packer.plan(readers, self._format))
            if bias:
                weight.bias = self._load_bias(readers)
            output_sizes = [reader.out_shard.size for reader in readers]
            merged.append((weight, output_sizes))
        return merged

    def grouped_linear(self, name: str, out_features: Size, in_features: Size, num_groups: int) -> Weight:
        """Loads a weight whose rows make `num_groups` matrices, each of which multiplies its own slice of the input."""
        readers = self._open_parts({name: out_features}, in_features)
        weight = self._load(self._packer.plan(readers, self._format, num_experts=num_groups))
        self._refuse_permutation(weight, f"{name}.weight", "is grouped and has reordered columns")
        return weight

    def embedding(
        self, name: str, num_embeddings: Size, embedding_dim: int, *, is_lm_head: bool = False, suffix: str = ".weight"
    ) -> Weight:
        """Loads a matrix whose rows are looked up. With `is_lm_head`, it is also the tied LM head."""
        weight = self.linear({name: num_embeddings}, embedding_dim, is_lm_head=is_lm_head, suffix=suffix)
        self._refuse_permutation(weight, name + suffix, "is a table with reordered columns")
        return weight

    def lm_head_rows(
        self, checkpoint: Checkpoint, name: str, vocab_size: int, hidden_size: int, token_ids: Tensor
    ) -> Weight:
        """Loads the rows of some tokens from another checkpoint's LM head. `token_ids` ascend.

        Floats are quantized as an LM head would be beside the matrices that have been loaded so far.
        """
        full_head = checkpoint.open_matrix(f"{name}.weight", vocab_size, hidden_size)
        reader = RowSubsetReader(full_head, token_ids, self.parallel.split_vocab(len(token_ids)))

        quantize_to = self._lm_head_format
        main_format = max(self.bytes_by_format, key=self.bytes_by_format.__getitem__, default=None)
        if main_format in (WeightFormat.INT4, WeightFormat.INT4_AFFINE):
            quantize_to = WeightFormat.INT6
        elif main_format is WeightFormat.INT8:
            quantize_to = WeightFormat.INT8
        return self._load(self._packer.plan([reader], quantize_to))

    def quantized_copy(
        self, checkpoint: Checkpoint, name: str, out_features: Size, in_features: int, format: WeightFormat
    ) -> Weight | None:
        """Loads another checkpoint's matrix again, in this format. Returns None if it cannot be rounded to that."""
        plan = self._packer.plan([checkpoint.open_matrix(f"{name}.weight", out_features, in_features)], format)
        is_quantized_here = plan.readers[0].stored_spec is None and plan.spec.format is format
        return self._load(plan) if is_quantized_here else None

    def router(self, parts: Projections, hidden_size: int) -> Weight:
        """Loads an MoE router. It is never quantized, since a small error in a logit changes the choice of experts."""
        readers = self._open_parts(parts, hidden_size)
        return self._load(WeightPlan(readers, self._packer.float_spec))

    def experts(
        self, weight_names: list[str], experts: Size, out_features: Size, in_features: Size, *, gated: bool = False
    ) -> Weight:
        """Loads one projection of this rank's routed experts. `out_features` is that of one stored matrix.

        `weight_names` is either one tensor that holds all experts, or the same number of tensors for each expert.
        """
        out_shard = ShardRange.of(out_features)
        in_shard = ShardRange.of(in_features)
        expert_shard = ShardRange.of(experts)
        num_experts = expert_shard.size
        fused_experts = expert_shard if len(weight_names) == 1 else None
        if not fused_experts and num_experts < expert_shard.total:
            self.checkpoint.open_matrices(weight_names, out_shard, in_shard)  # checks those of other ranks too
            [held] = expert_shard.scaled(len(weight_names) // expert_shard.total).ranges
            weight_names = weight_names[held.start : held.stop]

        if gated and len(weight_names) == 2 * num_experts:
            gates = self.checkpoint.open_matrices(weight_names[0::2], out_shard, in_shard)
            ups = self.checkpoint.open_matrices(weight_names[1::2], out_shard, in_shard)
            halves = self._packer.plan_halves(gates, ups, self._format, num_experts)
            if halves:
                return join_halves(*map(self._load_experts, halves))

        open_readers = partial(self.checkpoint.open_matrices, weight_names, out_shard, experts=fused_experts)
        readers = open_readers(in_shard)
        padded = plan_padded_shard(
            self._packer, readers, open_readers, self._format, gated=gated, num_experts=num_experts
        )
        return self._load_experts(
            padded or self._packer.plan(readers, self._format, gated=gated, num_experts=num_experts)
        )

    # Other tensors.

    def float_tensor(self, name: str, num_rows: Size, *row_shape: int) -> Tensor:
        """Loads a tensor that is never packed or rounded onto the device, as float32."""
        shard = ShardRange.of(num_rows)
        self.nbytes += shard.size * math.prod(row_shape) * torch.float32.itemsize
        stored = self.checkpoint.read_tensor(name, (shard.total, *row_shape))
        if self._is_dry_run:
            return torch.zeros(shard.size, *row_shape)
        if stored.isnan().any():
            raise self.checkpoint.tensors.error_for(name, "holds NaN", DAMAGE_ADVICE)

        slices = [stored[rows.start : rows.stop : rows.step] for rows in shard.ranges]
        return torch.cat(slices).to(self.kernels.device, torch.float32)

    def indices(self, name: str, *shape: int) -> Tensor:
        """Reads a tensor of integers into host memory, as int64."""
        return self.checkpoint.read_tensor(name, shape, INDEX_DTYPES).to(torch.int64, copy=True)

    def index_table(self, name: str, shape: Shape, num_choices: int) -> Tensor:
        """Loads a table of indices below `num_choices` onto the device, as int32."""
        table = self.checkpoint.read_index_table(name, shape, num_choices).to(self.kernels.device, torch.int32)
        self.nbytes += table.nbytes
        return table

    def derived_indices(self, length: int, num_choices: int, derive: Callable[[], Tensor]) -> Tensor:
        """Returns indices that `derive` computes from the model's other files. Dummy weights need no such files."""
        return self.checkpoint.derive_indices(length, num_choices, derive)

    def hash_table_size(self, num_rows: int) -> int:
        """Returns the number of rows of a `host_table` over which to hash. Dummy weights have fewer than the config."""
        return self.checkpoint.hash_table_size(num_rows)

    def host_table(self, name: str, num_rows: int, width: int, num_used_rows: int) -> HostTable:
        """Maps an embedding table that stays in its file. Only its first `num_used_rows` rows may be looked up."""
        checkpoint = self.checkpoint
        values_name = f"{name}.weight"
        scales_name = f"{name}.scale"
        if scales_name not in checkpoint.tensors.entries:
            return HostTable(checkpoint.map_table(values_name, (num_rows, width), num_used_rows))

        if width % _TABLE_GROUP_SIZE:
            problem = f"scales rows of width {width}, which is not a multiple of {_TABLE_GROUP_SIZE}"
            raise checkpoint.tensors.error_for(scales_name, problem)
        values = checkpoint.map_table(values_name, (num_rows, width), num_used_rows, ("F8_E4M3",))
        scales = checkpoint.map_table(scales_name, (num_rows, width // _TABLE_GROUP_SIZE), num_used_rows, E8M0_DTYPES)
        return HostTable(values, scales)

    def sharded_host_table(self, name: str, num_rows: int, width: int) -> HostTable:
        """Maps a table that is stored whole, or as `shard_0` and so on. If it is FP8, the caller applies its scale."""
        checkpoint = self.checkpoint
        encoding = checkpoint.table_encoding(f"{name}.weight")
        if encoding:
            row_bytes = math.ceil(width / _TABLE_GROUP_SIZE) * encoding.block_bytes
            blocks = checkpoint.map_table(f"{name}.weight", (num_rows, row_bytes), num_rows, ("U8",))
            return HostTable(blocks, encoding=encoding._replace(levels=encoding.levels.to(self.kernels.device)))

        dtypes: tuple[str, ...] = (*FLOAT_DTYPES, "F8_E4M3")
        first_shard = checkpoint.tensors.entries.get(f"{name}.shard_0.weight")
        if first_shard is None:
            return HostTable(checkpoint.map_table(f"{name}.weight", (num_rows, width), num_rows, dtypes))

        rows_per_shard = max(1, math.prod(first_shard.shape) // width)
        if first_shard.dtype not in dtypes:
            advice = "use a checkpoint whose table is of floats or FP8"
            raise checkpoint.tensors.error_for(f"{name}.shard_0.weight", "is quantized to integers or 4 bits", advice)
        dtypes = (first_shard.dtype,)
        shards = []
        for index, start in enumerate(range(0, num_rows, rows_per_shard)):
            length = min(rows_per_shard, num_rows - start)
            shards.append(checkpoint.map_table(f"{name}.shard_{index}.weight", (length, width), length, dtypes))
        return HostTable(tuple(shards))

    def kv_scales(self, module: str) -> tuple[float, float] | None:
        """Returns the K and V scales of an attention module, or None if its KV cache is not FP8."""
        return self._kv_scales.read(module)

    def _open_parts(self, parts: Projections, in_features: Size, suffix: str = ".weight") -> list[MatrixReader]:
        return [
            self.checkpoint.open_matrix(module + suffix, out_features, in_features)
            for module, out_features in parts.items()
        ]

    def _plan_dense_halves(self, readers: list[MatrixReader]) -> tuple[WeightPlan, WeightPlan] | None:
        if len(readers) != 2:
            return None
        return self._packer.plan_halves(readers[:1], readers[1:], self._format, num_experts=1)

    def _merge_key(self, reader: MatrixReader) -> object:
        """Returns a value that is equal for matrices that can share a weight."""
        spec = self._packer.choose_spec([reader], self._format)
        permutations = reader.input_permutations
        return spec, None if permutations is None else permutations.tolist()

    def _load(self, plan: WeightPlan, packer: WeightPacker | None = None) -> Weight:
        packer = packer or self._packer
        num_bytes = packer.count_bytes(plan)
        self.bytes_by_format[plan.spec.format] += num_bytes
        self.nbytes += num_bytes
        if plan.input_permutation is not None:
            self.nbytes += plan.input_permutation.nbytes
        return packer.pack(plan, self.checkpoint.tensors)

    def _load_experts(self, plan: WeightPlan) -> Weight:
        """Loads routed experts. A subclass may put them on another device."""
        return self._load(plan)

    def _load_bias(self, readers: list[MatrixReader]) -> Tensor | None:
        biases = []
        for reader in readers:
            module = reader.names[0].removesuffix(".weight")
            biases.append(self.float_tensor(f"{module}.bias", reader.out_shard))

        # In a row-parallel layer, only the rank with the first inputs adds the bias.
        has_first_inputs = readers[0].in_shard.ranges[0].start == 0
        return torch.cat(biases) if has_first_inputs else None

    def _refuse_permutation(self, weight: Weight, name: str, problem: str) -> None:
        if weight.input_permutation is not None:
            raise self.checkpoint.tensors.error_for(name, problem, SUPPORTED_ADVICE)

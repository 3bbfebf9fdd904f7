"""Turns stored tensors into a back end's weights."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import groupby

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.dummy import DummyCheckpoint
from longstride.checkpoint.finite import first_non_finite_row
from longstride.checkpoint.kinds import Kind, Rows, common_kind, widen
from longstride.checkpoint.kv_scales import KVScales
from longstride.checkpoint.matrices import DAMAGED, Matrices
from longstride.checkpoint.picked import PickedRows
from longstride.checkpoint.quantization import SUPPORTED, read_quantization
from longstride.checkpoint.schemes import EXPONENTS
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.tensors import INDEX, INDICES, SINGLE, Tensors, find_files
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.hyper_connections import HostTable
from longstride.kernels.weights import GROUP, Weight, WeightFormat
from longstride.parallel.state import ParallelState, ShardRange, Size

log = logging.getLogger("longstride")

Parts = Mapping[str, Size]  # linear layers that read the same input, as {module name: outputs}


def open_checkpoint(source: ModelSource, config: ModelConfig, load_format: str, owner: str = "") -> Checkpoint:
    quantization = read_quantization(source, config)
    dummy = DummyCheckpoint(quantization)
    if load_format == "dummy":
        return dummy
    if source.gguf:
        return source.gguf.checkpoint(owner)
    if not any(source.find(file, download=False) for file in (SINGLE, INDEX)):
        dummy.check()  # refuses an unsupported scheme before gigabytes are downloaded
    return Checkpoint(Tensors(find_files(source), owner), quantization)


class Loader:
    """What a model asks for its weights. A `dry` one reads no matrix: it checks the tensors and adds up the bytes."""

    def __init__(
        self,
        kernels: Kernels,
        checkpoint: Checkpoint,
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        parallel: ParallelState | None = None,
        dry: bool = False,
    ) -> None:
        self.parallel = parallel or ParallelState()
        self.kernels = kernels
        self.checkpoint = checkpoint.unread()
        self.kv_scales = KVScales(self.checkpoint, kv_cache_dtype)
        self.nbytes = 0
        self.formats: Counter[WeightFormat] = Counter()  # the bytes of the matrices in each
        self._options = (quantization, kv_cache_dtype, self.parallel, dry)
        self._plain = Kind(WeightFormat(str(kernels.dtype).removeprefix("torch.")))
        # Naming the format that a checkpoint is stored in describes it, and asks for no change.
        stored = {format.value.partition("-")[0] for format in checkpoint.formats()}
        self.quantization = None if quantization in stored else quantization
        self._format = WeightFormat(self.quantization) if self.quantization else None
        self._head_format = WeightFormat.INT6 if self._format is WeightFormat.INT4 else self._format
        self._dry = dry

    def for_checkpoint(self, checkpoint: Checkpoint) -> "Loader":
        """A loader of another checkpoint into the same formats."""
        return Loader(self.kernels, checkpoint, *self._options)

    def indices(self, name: str, *shape: int) -> Tensor:
        """Integers, on the host."""
        return self.checkpoint.tensor(name, shape, INDICES).to(torch.int64, copy=True)

    def index_table(self, name: str, shape: tuple[int, ...], num_choices: int) -> Tensor:
        """Loads a table of indices below `num_choices` onto the device, as int32."""
        table = self.indices(name, *shape)
        if self.checkpoint.random:
            table = torch.arange(table.numel()).view_as(table) % num_choices
        if table.min() < 0 or table.max() >= num_choices:
            raise self.checkpoint.tensors.refuse(name, f"holds an index outside 0 to {num_choices - 1}")
        self.nbytes += 4 * table.numel()
        return table.to(self.kernels.device, torch.int32)

    def derived_indices(self, length: int, num_choices: int, derive: Callable[[], Tensor]) -> Tensor:
        """Returns indices that `derive` computes from the model's other files. Dummy weights need no such files."""
        return torch.arange(length) % num_choices if self.checkpoint.random else derive()

    def hash_table_size(self, num_rows: int) -> int:
        """Returns the number of rows that a hash into a `host_table` should spread over."""
        return min(num_rows, 2**12) if self.checkpoint.random else num_rows

    def host_table(self, name: str, num_rows: int, width: int, num_used_rows: int) -> HostTable:
        """Maps an embedding table that stays in its file. Only its first `num_used_rows` rows may be looked up."""
        checkpoint = self.checkpoint
        if f"{name}.scale" not in checkpoint.tensors.entries:
            return HostTable(
                checkpoint.mapped(f"{name}.weight", (num_used_rows if checkpoint.random else num_rows, width))
            )
        values = checkpoint.mapped(f"{name}.weight", (num_rows, width), ("F8_E4M3",))
        return HostTable(values, checkpoint.mapped(f"{name}.scale", (num_rows, width // 32), EXPONENTS))

    def float_tensor(self, name: str, rows: Size, *rest: int) -> Tensor:
        """A tensor that is never packed or rounded: float32, on the device."""
        share = ShardRange.of(rows)
        self.nbytes += 4 * share.size * math.prod(rest)
        stored = self.checkpoint.tensor(name, (share.total, *rest))
        if self._dry:
            return torch.zeros(share.size, *rest)
        if stored.isnan().any():
            raise self.checkpoint.tensors.refuse(name, "holds NaN", DAMAGED)
        return torch.cat([stored[r.start : r.stop : r.step] for r in share.ranges]).to(
            self.kernels.device, torch.float32
        )

    def linear(
        self,
        parts: Parts,
        inputs: Size,
        *,
        bias: bool = False,
        gated: bool = False,
        head: bool = False,
        suffix: str = ".weight",
    ) -> Weight:
        format = self._head_format if head else self._format
        return self._weight(self._find(parts, inputs, suffix), format, bias=bias, gated=gated)

    def head_rows(self, owner: Checkpoint, name: str, total: int, inputs: int, ids: Tensor) -> Weight:
        """This rank's share of the rows at these rising ids, from the head of another checkpoint.

        Floats are quantised as a head would be beside the matrices that are loaded so far.
        """
        [whole] = owner.matrices([f"{name}.weight"], total, inputs)
        [(usual, _)] = self.formats.most_common(1) or [(self._plain.format, 0)]
        format = {WeightFormat.INT4: WeightFormat.INT6, WeightFormat.INT8: WeightFormat.INT8}.get(
            usual, self._head_format
        )
        return self._weight([PickedRows(whole, ids, self.parallel.split_vocab(len(ids)))], format)

    def embedding(self, name: str, rows: Size, width: int, *, head: bool = False, suffix: str = ".weight") -> Weight:
        """A matrix whose rows are looked up."""
        weight = self.linear({name: rows}, width, head=head, suffix=suffix)
        if weight.input_permutation is not None:
            raise self.checkpoint.tensors.refuse(name + suffix, "is a table with reordered columns", SUPPORTED)
        return weight

    def grouped_linear(self, name: str, outputs: Size, inputs: Size, count: int) -> Weight:
        """Rows that make `count` matrices, each of which multiplies its own part of a wider input."""
        weight = self._weight(self._find({name: outputs}, inputs), self._format, experts=count)
        if weight.input_permutation is not None:
            raise self.checkpoint.tensors.refuse(f"{name}.weight", "is grouped and has reordered columns", SUPPORTED)
        return weight

    def merged_linears(self, parts: Parts, inputs: int, *, bias: bool = False) -> list[tuple[Weight, list[int]]]:
        """A weight for each run of parts that are stored alike, with the outputs of each of those."""

        def likeness(part: Matrices) -> object:
            kind = common_kind([self._kind(part, inputs, self._format)], inputs)
            return kind, None if part.orders is None else part.orders.tolist()

        runs = [list(run) for _, run in groupby(self._find(parts, inputs), likeness)]
        return [(self._weight(run, self._format, bias=bias), [part.outputs.size for part in run]) for run in runs]

    def router(self, parts: Parts, inputs: int) -> Weight:
        """Always floats, since a small error in a score changes the choice of experts."""
        return self._pack(self._find(parts, inputs), inputs, self._plain)

    def experts(self, weights: list[str], count: int, outputs: Size, inputs: Size, *, gated: bool = False) -> Weight:
        """From one tensor that holds all experts, or from the same number for each. `outputs` are of one matrix."""
        parts = self.checkpoint.matrices(weights, outputs, inputs, count * (len(weights) == 1))
        return self._weight(parts, self._format, gated=gated, experts=count)

    def _find(self, parts: Parts, inputs: Size, suffix: str = ".weight") -> list[Matrices]:
        return [
            part for name, rows in parts.items() for part in self.checkpoint.matrices([name + suffix], rows, inputs)
        ]

    def _kind(self, part: Matrices, inputs: int, format: WeightFormat | None) -> Kind:
        """What a part would be packed as on its own, where floats are quantised to `format`."""
        if part.kind is None:
            if format is None or inputs % GROUP:
                return self._plain
            return Kind(format, inputs if format is WeightFormat.FP8 else GROUP)
        if part.kind.format is WeightFormat.FP8_W8A8 and self._plain.format is WeightFormat.FLOAT32:
            return part.kind._replace(format=WeightFormat.FP8)
        return part.kind

    def _weight(
        self,
        parts: list[Matrices],
        format: WeightFormat | None,
        *,
        bias: bool = False,
        gated: bool = False,
        experts: int = 1,
    ) -> Weight:
        inputs = parts[0].inputs.size
        kind, order = common_kind({self._kind(part, inputs, format) for part in parts}, inputs), None
        if kind and any(part.orders is not None for part in parts):
            natural = torch.arange(inputs, dtype=torch.int32)
            orders = torch.cat([natural.expand(p.count, -1) if p.orders is None else p.orders for p in parts])
            order = orders.view(experts, -1, inputs)[:, 0]
            if not (orders.view(experts, -1, inputs) == order[:, None]).all():
                kind = order = None
        if kind is None and not self._dry:
            problem = "has groups that no kernel takes" if len(parts) == 1 else "has parts that share no packed format"
            log.warning(
                "the weight of %s %s, so it is held in %s", parts[0].names[0], problem, self._plain.format.value
            )

        weight = self._pack(parts, inputs, kind or self._plain, gated, experts)
        if order is not None:
            self.nbytes += order.nbytes
            weight.input_permutation = order if self._dry else order.contiguous().to(self.kernels.device)
        if bias:
            names = [(part.names[0].removesuffix(".weight") + ".bias", part.outputs) for part in parts]
            biases = torch.cat([self.float_tensor(*name) for name in names])
            weight.bias = biases if parts[0].inputs.ranges[0].start == 0 else None  # one rank adds it
        return weight

    def _pack(self, parts: list[Matrices], inputs: int, kind: Kind, gated: bool = False, experts: int = 1) -> Weight:
        kernels, rows = self.kernels, sum(part.count * part.outputs.size for part in parts)
        nbytes = experts * kernels.weight_bytes(rows // experts, inputs, *kind)
        self.nbytes += nbytes
        self.formats[kind.format] += nbytes
        if self._dry:
            return Weight(rows // experts, inputs, kind.format, gated, torch.empty(0))
        weight, start = kernels.new_weight(rows // experts, inputs, kind.format, gated, kind.group, experts), 0
        # Larger matrices come in larger blocks, which keeps both the overhead and the extra memory at a small share.
        least = 2**20 if kernels.device.type == "cpu" else 2**24  # a GPU spends a small block on launches
        for part in parts:
            part_start = start
            for block in part.blocks(kind, kernels.device, max(least, part.count * part.outputs.size * inputs // 64)):
                self._check_finite(part, block, start - part_start)
                kernels.pack(weight, start, *(self._round(block.values, kind) if block.scales is None else block))
                start += len(block.values)
        return weight

    def _check_finite(self, part: Matrices, block: Rows, first_row: int) -> None:
        row = first_non_finite_row(block.values)
        if row is not None:
            matrix = (first_row + row) // part.outputs.size
            name = part.names[matrix % len(part.names)]
            raise self.checkpoint.tensors.refuse(name, "holds a weight that is NaN or infinite", DAMAGED)

    def _round(self, floats: Tensor, kind: Kind) -> Rows:
        if not kind.format.quantized:
            return Rows(floats.to(kind.format.dtype))
        symmetric = WeightFormat(kind.format.value.removesuffix("-zeros"))
        return widen(*self.kernels.quantize(floats, symmetric), None, kind)

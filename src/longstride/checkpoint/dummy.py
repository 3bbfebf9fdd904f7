"""Random weights that keep activations at a usual size, the same on every run."""

import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.kinds import Kind, Rows, stored_kind
from longstride.checkpoint.matrices import Matrices
from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.tensors import FLOATS, MULTIMODAL, TEXT_ONLY, Shape, Tensors, slices
from longstride.kernels.weights import FP4_VALUES, WeightFormat
from longstride.parallel.state import ShardRange, Size

_PLAIN = re.compile(
    r"embed_tokens$|^(embed|head)$|\.(compressor|markov_head|confidence_head)\.|indexer\.w(eights_proj|k)$"
)


class DummyCheckpoint(Checkpoint):
    """Modules have the first declared scheme, unless the config excludes them or writers always do.

    Experts with a type of their own have the last.
    """

    random = True

    def __init__(self, quantization: Quantization) -> None:
        super().__init__(Tensors([]), quantization)

    def tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> Tensor:
        bound = (3 / shape[-1]) ** 0.5
        low, high = (0.5, 1.0) if len(shape) == 1 else (-bound, bound)
        return torch.empty(shape).uniform_(low, high, generator=_generator(name, torch.device("cpu")))

    def matrices(self, weights: list[str], outputs: Size, inputs: Size, experts: int = 0) -> list[Matrices]:
        outputs, inputs = ShardRange.of(outputs), ShardRange.of(inputs)
        module, quantization = weights[0].removesuffix(".weight"), self.quantization
        plain = _PLAIN.search(module) or (module == "lm_head" and not quantization.settings.flag("lm_head"))
        excluded = plain or any(map(quantization.excludes, (module, module.replace(TEXT_ONLY, MULTIMODAL, 1))))
        narrow = ".experts." in module and quantization.settings.values.get("expert_dtype") == "fp4"
        scheme = quantization.schemes[-1 if narrow else 0] if quantization.schemes and not excluded else None
        kind = stored_kind(scheme, inputs)
        return [_RandomMatrices(weights, experts or len(weights), outputs, inputs, kind)]


@dataclass
class _RandomMatrices:
    """Made on the device, already in the format that is asked for."""

    names: list[str]
    count: int
    outputs: ShardRange
    inputs: ShardRange
    kind: Kind | None
    orders: None = None

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        generator = _generator(f"{self.names[0]} {self.outputs.ranges} {self.inputs.ranges}", device)
        for start, stop in slices((self.count * self.outputs.size, self.inputs.size), elements):
            yield _random_rows((stop - start, self.inputs.size), kind, self.inputs.total**-0.5, generator)


def _random_rows(shape: tuple[int, int], kind: Kind, deviation: float, generator: torch.Generator) -> Rows:
    """Their mean is zero. Any other would push all tokens one way, and so to the same experts."""
    format, device = kind.format, generator.device
    groups = (shape[0], shape[1] // kind.group)
    if format is WeightFormat.MXFP4:
        exponent = 127 + round(float((deviation / torch.tensor(FP4_VALUES).std()).log2()))
        values = torch.randint(16, shape, generator=generator, dtype=torch.uint8, device=device)
        return Rows(values, values.new_full(groups, exponent))
    if format.dtype == torch.int8:
        peak = 2 ** (format.bits - 1) - 1
        values = torch.randint(-peak, peak + 1, shape, generator=generator, dtype=torch.int8, device=device)
        scale = deviation / (peak * (peak + 1) / 3) ** 0.5
    else:
        bound = 3**0.5 * (1 if format.quantized else deviation)
        values = torch.empty(shape, device=device).uniform_(-bound, bound, generator=generator).to(format.dtype)
        scale = deviation
    if not format.quantized:
        return Rows(values)
    scales = torch.full(groups, scale, dtype=format.scale_dtype, device=device)
    return Rows(values, scales, values.new_zeros(groups) if format.has_zeros else None)


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))

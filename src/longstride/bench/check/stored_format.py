"""Checks our decoding of quantized weights against the format's own package.

The comparison with transformers cannot find such a fault, because it is given the weights that we have decoded.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from longstride.bench.check.packages import with_auto_round, with_compressed_tensors, with_gguf
from longstride.bench.check.packages.sample import Sample
from longstride.bench.check.result import Finding
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from longstride.checkpoint.quantization.auto_round import AutoRound
from longstride.checkpoint.quantization.awq import Awq
from longstride.checkpoint.quantization.gptq import Gptq
from longstride.checkpoint.weights.pack_spec import PackSpec
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange

_NAME = "stored format"
_TOLERANCE_IN_EPS = 4  # of the dtype that the package gives, for multiplications in another order


class _Package(NamedTuple):
    name: str
    decode: Callable[[Checkpoint], Iterable[Sample]]


def check_stored_format(checkpoint: Checkpoint) -> Finding:
    """Compares one matrix of each kind and type."""
    if checkpoint.is_dummy or not checkpoint.stored_formats():
        return Finding(_NAME, "skipped", "no weight is stored quantized")

    package = _choose_package(checkpoint)
    if find_spec(package.name.replace("-", "_")) is None:
        return Finding(_NAME, "skipped", f"run `pip install {package.name}` to compare")
    try:
        samples = list(package.decode(checkpoint))
    except Exception as error:  # the package may raise anything, and that says nothing about the engine
        return Finding(_NAME, "warning", f"{package.name} could not read it ({type(error).__name__})")
    return _compare(checkpoint, samples, package.name)


def _choose_package(checkpoint: Checkpoint) -> _Package:
    if isinstance(checkpoint, GgufCheckpoint):
        return _Package("gguf", with_gguf.decode)
    if isinstance(checkpoint.quantization.method, Gptq | Awq | AutoRound):
        return _Package("auto-round", with_auto_round.decode)
    return _Package("compressed-tensors", with_compressed_tensors.decode)


def _compare(checkpoint: Checkpoint, samples: Iterable[Sample], package: str) -> Finding:
    """A matrix may have a sample for each scheme that the package can apply to it, of which one must agree."""
    agrees: dict[str, bool] = {}
    for sample in samples:
        agrees[sample.name] = agrees.get(sample.name) or _agrees(checkpoint, sample)
    if not agrees:
        return Finding(_NAME, "warning", f"{package} decodes none of its matrices")

    wrong_names = [name for name, is_right in agrees.items() if not is_right]
    if wrong_names:
        detail = f"{len(wrong_names)} of {len(agrees)} matrices are not decoded as by {package}: {wrong_names[0]}"
        return Finding(_NAME, "FAILED", detail)
    return Finding(_NAME, "ok", f"{len(agrees)} matrices are decoded as by {package}")


def _agrees(checkpoint: Checkpoint, sample: Sample) -> bool:
    *experts_dim, out_features, in_features = sample.shape
    first_rows = ShardRange(out_features, (range(len(sample.rows)),))
    reader = checkpoint.open_matrix(sample.name, first_rows, in_features, *experts_dim)
    blocks = reader.read_blocks(PackSpec(WeightFormat.FLOAT32), torch.device("cpu"))
    ours = torch.cat([block.values for block in blocks])[: len(sample.rows)]

    expected = sample.rows.float()
    tolerance = _TOLERANCE_IN_EPS * torch.finfo(sample.rows.dtype).eps * expected.abs().amax(1, keepdim=True)
    return bool(((ours - expected).abs() <= tolerance).all())

"""What an engine needs to know of a weight in order to apply LoRA adapters to it."""

from dataclasses import dataclass

from longstride.kernels.ops.lora import LoraWeights
from longstride.kernels.weights import Weight
from longstride.parallel.state import ShardRange


@dataclass
class LoraTarget:
    """A weight, and the rows and columns of a checkpoint's linear layers that this rank holds in it.

    These are transformers' rows and columns whatever the file format, and so they are an adapter's too.
    """

    weight: Weight
    out_shards: dict[str, ShardRange]  # by module name, in the order of the weight's rows
    in_shard: ShardRange
    lora: LoraWeights | None = None  # allocated before capture, if the engine serves adapters

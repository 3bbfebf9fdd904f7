"""Fits all the layers of a large MoE model on one GPU, by giving them one set of routed experts between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from longstride.bench.step import moe_layers
from longstride.checkpoint.loader import Loader
from longstride.engine.engine import Engine
from longstride.kernels.weights import Weight


@contextmanager
def sharing_experts() -> Iterator[None]:
    """Gives every layer the first one's routed experts. A layer reads far more than the L2 cache can keep."""
    load_experts = Loader.experts
    loaded: WeakKeyDictionary[Loader, list[Weight]] = WeakKeyDictionary()

    def load_once(loader: Loader, *args: Any, **kwargs: Any) -> Weight:
        projections = loaded.setdefault(loader, [])  # gate-up and down, which a layer asks for in turn
        weight = load_experts(loader, *args, **kwargs) if len(projections) < 2 else projections[-2]
        projections.append(weight)
        return weight

    with patch.object(Loader, "experts", load_once):
        yield


def saved_bytes(engine: Engine) -> int:
    """Returns how many more bytes the weights would take if no layers shared their experts."""
    weights = [weight for moe in moe_layers(engine.model) for weight in (moe.gate_up, moe.down)]
    stored = {weight.data.data_ptr(): weight.nbytes for weight in weights}
    return sum(weight.nbytes for weight in weights) - sum(stored.values())

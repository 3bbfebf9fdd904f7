"""The layers that model families share."""

from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear
from longstride.models.layers.mlp import MLP

__all__ = ["MLP", "ForwardContext", "Layer", "MergedLinear", "ModelBuilder"]

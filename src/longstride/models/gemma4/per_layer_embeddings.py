"""The per-layer embeddings (PLE) of Gemma 4 E2B and E4B: a small vector for each token and layer."""

import torch
from torch import Tensor

from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.weights import Activation, RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import Linear


class PerLayerEmbeddings:
    """Makes every layer's input: the scaled sum of a table's row and a normalized projection of the embedding."""

    def __init__(self, builder: ModelBuilder, width: int) -> None:
        config = builder.config
        loader = builder.loader
        vocab_size = config.get_size("vocab_size")
        config.expect("vocab_size_per_layer_input", vocab_size)
        self.parallel = builder.parallel
        self.width = width
        total_width = config.get_size("num_hidden_layers") * width

        self.table = loader.embedding(
            "model.embed_tokens_per_layer", self.parallel.split_vocab(vocab_size), total_width
        )
        self.table.output_scale = embedding_scale(builder, width)
        self.projection = Linear.load(builder, "model.per_layer_model_projection", total_width, builder.hidden_size)
        self.projection.weight.output_scale = builder.hidden_size**-0.5
        self.norm = builder.load_norm("model.per_layer_projection_norm", width)
        self.scale = self.norm.weight.new_full((1,), 2**-0.5)

    def __call__(self, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        """Returns float32 [tokens, layers, width]."""
        kernels = ctx.kernels
        num_tokens = ctx.num_tokens
        inputs = self.parallel.vocab_parallel_embed(kernels, self.table, ctx.layout.input_ids, num_tokens)
        projected = self.projection(_as_activations(embeddings, ctx), ctx, out_dtype=torch.float32)

        inputs = split_heads(inputs, self.width)
        for source, target in zip(split_heads(projected, self.width).unbind(1), inputs.unbind(1), strict=True):
            kernels.add_rms_norm(source, self.norm, num_tokens, target, self.scale)
        return inputs


class PerLayerGate(Layer):
    """Computes projection(gelu(gate(x)) * the layer's input). No norm precedes it, and every rank computes it whole."""

    def __init__(self, builder: ModelBuilder, prefix: str, layer_index: int, width: int) -> None:
        self.norm = builder.unweighted_norm(builder.hidden_size)  # `forward` ignores it
        self.layer_index = layer_index
        self.gate = Linear.load(builder, f"{prefix}.per_layer_input_gate", width, builder.hidden_size)
        self.gate.weight.activation = Activation.GELU_TANH
        self.projection = Linear.load(builder, f"{prefix}.per_layer_projection", builder.hidden_size, width)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        assert ctx.per_layer_inputs is not None
        ops = ctx.kernels.require(DraftingOps)
        layer_input = ctx.per_layer_inputs[:, self.layer_index]
        gate = self.gate(_as_activations(hidden_states, ctx), ctx)
        ops.elementwise(ElementwiseOp.PRODUCT, (gate, layer_input), ctx.num_tokens, out=gate)
        return self.projection(gate, ctx, residual=residual, out_dtype=torch.float32)


def embedding_scale(builder: ModelBuilder, width: int) -> float:
    """Returns the factor on an embedding, which Gemma rounds to the type of its weights."""
    return float(torch.tensor(width**0.5).to(builder.loader.kernels.dtype))


def _as_activations(x: Tensor, ctx: ForwardContext) -> Tensor:
    """Returns float32 rows in the type that a GEMM without a norm takes."""
    if x.dtype == ctx.kernels.activation_dtype:
        return x
    rounded = torch.empty_like(x, dtype=ctx.kernels.activation_dtype)
    ctx.kernels.require(DraftingOps).elementwise(ElementwiseOp.COPY, (x,), ctx.num_tokens, rounded)
    return rounded

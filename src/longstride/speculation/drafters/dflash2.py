"""DFlash2: DFlash with convolutions along the block, and a selector that rescores each position's top-k tokens."""

import numpy as np
import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.config.limits import MAX_TOP_LOGPROBS
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.sampling import greedy_sampling_record, sample_field
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder
from longstride.models.layers.base import ForwardContext, Layer
from longstride.speculation.drafters.base import DraftStep
from longstride.speculation.drafters.dflash import BlockSampler, DFlashDrafter


class DFlash2Drafter(DFlashDrafter):
    samples_by_position = True

    def __init__(self, target: Decoder, config: ModelConfig, loader: Loader, num_drafts: int | None) -> None:
        super().__init__(target, config, loader, num_drafts)
        config.expect("draft_vocab_size", self.vocab_size)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            conv_name = "mlp_conv" if index % 2 else "attention_conv"
            self.layers[index] = _ConvolvedLayer(self, layer, f"layers.{index // 2}.{conv_name}")

        self.top_k = config.get_size("selector_top_k")
        rank = config.get_size("selector_rank")
        if self.top_k > MAX_TOP_LOGPROBS:
            raise config.error_for("selector_top_k", f"at most {MAX_TOP_LOGPROBS}")
        self.hidden_projection = loader.linear({"candidate_selector.hidden_projection": rank}, self.builder.hidden_size)
        self.predecessor_codebook = self._load_codebook("candidate_selector.predecessor_codebook", rank)
        self.successor_codebook = self._load_codebook("candidate_selector.successor_codebook", rank)

    def allocate(self, kernels: Kernels, max_tokens: int) -> None:
        super().allocate(kernels, max_tokens)
        self.conv_buffers = torch.empty(
            2, max_tokens, self.builder.hidden_size, dtype=kernels.activation_dtype, device=kernels.device
        )

    def new_sampler(self, step: DraftStep) -> BlockSampler:
        """Samples one position after another, each from its top-k tokens as rescored for the token before it."""
        ops = self.ops
        block_layout = step.new_layout(self.num_drafts)
        token_layout = step.new_layout(1)
        rank = self.successor_codebook.in_features
        query = torch.empty(step.requests.max_rows, rank, dtype=ops.activation_dtype, device=ops.device)

        # The sampling op finds the top-k, when it is asked for that many log-probabilities.
        num_slots = len(step.sampling_records)
        top_k_records = torch.from_numpy(np.tile(greedy_sampling_record(self.top_k), (num_slots, 1))).to(ops.device)
        top_k_samples = torch.empty_like(step.samples)
        top_k_ids = sample_field(top_k_samples, "top_tokens")[:, : self.top_k]
        top_k_logprobs = sample_field(top_k_samples, "top_logprobs")[:, : self.top_k]

        def sample_block(hidden_states: Tensor, logits: Tensor, num_rows: Tensor) -> None:
            step.prepare_rows(block_layout, offset=0, row_len=self.num_drafts, num_outputs=self.num_drafts)
            ops.sample(logits, top_k_records, top_k_samples, block_layout)
            top_k_logits = ops.scatter_logits(top_k_logprobs, top_k_ids, num_rows, self.vocab_size)
            projected = ops.linear(hidden_states, self.hidden_projection, num_rows, norm=self.norm)

            for index, samples in enumerate(step.samples.chunk(self.num_drafts)):
                step.prepare_rows(token_layout, offset=index)
                num_requests = token_layout.num_tokens
                rows = slice(index, None, self.num_drafts)  # this position of every request
                predecessors = ops.embed(self.predecessor_codebook, token_layout.input_ids, num_requests)
                ops.elementwise(ElementwiseOp.PRODUCT, (predecessors, projected[rows]), num_requests, query)
                rescored = ops.linear(query, self.successor_codebook, num_requests, residual=top_k_logits[rows])
                ops.sample(rescored, step.sampling_records, samples, token_layout)

        return sample_block

    def _load_codebook(self, name: str, rank: int) -> Weight:
        """Loads a table that is stored either as a bare parameter or as a module's weight."""
        loader = self.builder.loader
        suffix = ".weight" if loader.checkpoint.has(f"{name}.weight") else ""
        return loader.embedding(name, self.vocab_size, rank, suffix=suffix)


class _ConvolvedLayer:
    """A layer between two convolutions. The dynamic weights of both are projected from its normalized input."""

    def __init__(self, drafter: DFlash2Drafter, layer: Layer, name: str) -> None:
        builder = drafter.builder
        kernel_size = builder.config.get_size("conv_kernel_size")
        group_size = builder.config.get_size("conv_group_size")
        hidden_size = builder.config.get_size("hidden_size", multiple_of=group_size)
        num_dynamic_weights = 2 * kernel_size * hidden_size // group_size

        self.drafter = drafter  # its layers share its buffers
        self.layer = layer
        self.base_weights = builder.loader.float_tensor(f"{name}.base_kernel", 2, kernel_size, hidden_size)
        self.kernel_projection = builder.loader.linear({f"{name}.kernel_projection": num_dynamic_weights}, hidden_size)

    def __call__(self, residual: Tensor, ctx: ForwardContext) -> None:
        ops = self.drafter.ops
        layout = ctx.layout
        normed, convolved = self.drafter.conv_buffers[:, : len(residual)]

        ops.rms_norm(residual, self.layer.norm, layout.num_tokens, normed)
        dynamic_weights = ops.linear(normed, self.kernel_projection, layout.num_tokens)
        input_weights, output_weights = dynamic_weights.chunk(2, dim=1)

        ops.dynamic_conv1d(normed, self.base_weights[0], input_weights, layout, convolved, accumulate=False)
        output = self.layer.forward(convolved, ctx, norm=None, residual=None)
        ops.dynamic_conv1d(output, self.base_weights[1], output_weights, layout, residual, accumulate=True)

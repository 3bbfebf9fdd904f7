"""DSpark: DFlash's block, followed by two small heads that see the token before each position.

The Markov head adds a low-rank correction to that position's logits. The confidence head rates the sampled token.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.sampling import sample_field
from longstride.models.decoder import Decoder
from longstride.speculation.drafters.base import DraftSamples, DraftStep
from longstride.speculation.drafters.dflash import BlockSampler, DFlashDrafter

MARKOV_HEAD_TYPES = ("vanilla", "gated", "rnn")

# Returns the [requests, markov_rank] vectors that the Markov head projects onto the vocabulary. It takes one position's
# features, that position's index in the block, and the number of requests.
MarkovEncoder = Callable[[Tensor, int, Tensor], Tensor]


class DSparkDrafter(DFlashDrafter):
    algorithm = "DSPARK"
    samples_by_position = True
    heads_prefix = ""  # of the heads' tensor names
    confidence_has_bias = True

    def __init__(self, target: Decoder, config: ModelConfig, loader: Loader, num_drafts: int | None) -> None:
        super().__init__(target, config, loader, num_drafts)
        self.markov_rank = 0
        self.markov_type = "none"
        if config.values.get("markov_rank"):
            self._load_markov_head(config, loader)

        self.confidence_head = None
        if config.get_bool("enable_confidence_head"):
            in_features = self.builder.hidden_size
            if config.get_bool("confidence_head_with_markov"):
                in_features += self.markov_rank
            name = f"{self.heads_prefix}confidence_head.proj"
            self.confidence_head = loader.linear({name: 1}, in_features, bias=self.confidence_has_bias)

    def read_log_odds(self, samples: DraftSamples) -> list[float]:
        if self.confidence_head is None:
            return super().read_log_odds(samples)
        log_odds: list[float] = samples["logprob"].tolist()  # `_write_confidence` put them in this field
        return log_odds

    def write_head_input(self, hidden_states: Tensor, num_rows: Tensor, out: Tensor) -> None:
        """Writes the block's final hidden states in the form that the heads read."""
        self.ops.rms_norm(hidden_states, self.norm, num_rows, out)

    def new_sampler(self, step: DraftStep) -> BlockSampler:
        """Samples one position after another, since the heads read the token before each."""
        ops = self.ops
        hidden_size = self.builder.hidden_size
        layout = step.new_layout(1)
        # Each position's hidden state, followed by the Markov embedding of the token before it.
        block_features = self._zeros(len(step.samples), hidden_size + self.markov_rank)
        encode = self._new_markov_encoder(layout.max_rows)

        def sample_block(hidden_states: Tensor, block_logits: Tensor, num_rows: Tensor) -> None:
            self.write_head_input(hidden_states, num_rows, block_features[:, :hidden_size])
            for index, samples in enumerate(step.samples.chunk(self.num_drafts)):
                step.prepare_rows(layout, offset=index)
                num_requests = layout.num_tokens
                features = block_features[index :: self.num_drafts]
                logits = block_logits[index :: self.num_drafts]

                if self.markov_rank:
                    previous = ops.embed(self.markov_w1, layout.input_ids, num_requests)
                    ops.elementwise(ElementwiseOp.COPY, (previous,), num_requests, features[:, hidden_size:])
                    latent = encode(features, index, num_requests)
                    ops.linear(latent, self.markov_w2, num_requests, residual=logits)
                self.sample(step, logits, samples, layout)
                self._write_confidence(features, num_requests, samples)

        return sample_block

    def _load_markov_head(self, config: ModelConfig, loader: Loader) -> None:
        hidden_size = self.builder.hidden_size
        rank = config.get_size("markov_rank")
        self.markov_rank = rank
        self.markov_type = str(config.values.get("markov_head_type", "vanilla")).lower()
        if self.markov_type not in MARKOV_HEAD_TYPES:
            raise config.error_for("markov_head_type", "vanilla, gated or rnn")

        name = f"{self.heads_prefix}markov_head"
        self.markov_w1 = loader.embedding(f"{name}.markov_w1", self.vocab_size, rank)
        self.markov_w2 = loader.linear({f"{name}.markov_w2": self.draft_vocab_size}, rank, is_lm_head=True)
        if self.markov_type == "gated":
            self.gate_proj = loader.linear({f"{name}.gate_proj": rank}, hidden_size + rank, bias=True)
        if self.markov_type == "rnn":
            self.joint_proj = loader.linear({f"{name}.joint_proj": 3 * rank}, 2 * rank + hidden_size, bias=True)

    def _write_confidence(self, features: Tensor, num_requests: Tensor, samples: Tensor) -> None:
        """Overwrites the samples' log-probabilities with the confidence head's log-odds, if there is such a head."""
        head = self.confidence_head
        if head is None:
            return
        log_odds = self.ops.linear(features[:, : head.in_features], head, num_requests, out_dtype=torch.float32)
        self.ops.elementwise(ElementwiseOp.COPY, (log_odds,), num_requests, sample_field(samples, "logprob"))

    def _new_markov_encoder(self, max_requests: int) -> MarkovEncoder:
        if self.markov_type == "gated":
            return self._new_gated_encoder(max_requests)
        if self.markov_type == "rnn":
            return self._new_rnn_encoder(max_requests)
        return self._encode_vanilla

    def _encode_vanilla(self, features: Tensor, index: int, num_requests: Tensor) -> Tensor:
        return features[:, self.builder.hidden_size :]

    def _new_gated_encoder(self, max_requests: int) -> MarkovEncoder:
        latent = self._zeros(max_requests, self.markov_rank)

        def encode(features: Tensor, index: int, num_requests: Tensor) -> Tensor:
            token_embedding = features[:, self.builder.hidden_size :]
            gate = self.ops.linear(features, self.gate_proj, num_requests)
            self.ops.elementwise(ElementwiseOp.GATE, (gate, token_embedding), num_requests, latent)
            return latent

        return encode

    def _new_rnn_encoder(self, max_requests: int) -> MarkovEncoder:
        ops = self.ops
        hidden_size = self.builder.hidden_size
        rank = self.markov_rank
        latent = self._zeros(max_requests, rank)
        # The cell's input at each position: its recurrent state, the token's embedding and the hidden state. The first
        # position's recurrent state is never written, and so stays zero.
        cell_inputs = [self._zeros(max_requests, 2 * rank + hidden_size) for _ in range(self.num_drafts + 1)]

        def encode(features: Tensor, index: int, num_requests: Tensor) -> Tensor:
            cell_input = cell_inputs[index]
            state = cell_input[:, :rank]
            next_state = cell_inputs[index + 1][:, :rank]
            ops.elementwise(
                ElementwiseOp.COPY, (features[:, hidden_size:],), num_requests, cell_input[:, rank : 2 * rank]
            )
            ops.elementwise(ElementwiseOp.COPY, (features[:, :hidden_size],), num_requests, cell_input[:, 2 * rank :])

            keep, candidate, output = ops.linear(cell_input, self.joint_proj, num_requests).chunk(3, dim=1)
            ops.elementwise(ElementwiseOp.BLEND, (keep, state, candidate), num_requests, next_state)
            ops.elementwise(ElementwiseOp.TANH, (output,), num_requests, latent)
            return latent

        return encode

    def _zeros(self, num_rows: int, width: int) -> Tensor:
        return torch.zeros(num_rows, width, dtype=self.ops.activation_dtype, device=self.ops.device)

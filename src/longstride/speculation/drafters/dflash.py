"""DFlash: a few Qwen3 layers turn a block of the anchor and mask tokens into all the draft tokens in one pass."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Protocol

import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.errors import LongstrideError
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.decoder import HF_DECODER_NAMES, Decoder
from longstride.models.layers.attention import Attention, ContextKV
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import MLP
from longstride.models.layers.rope import read_rope
from longstride.speculation.drafters.base import (
    NO_PROPOSAL,
    Drafter,
    DraftSamples,
    DraftStep,
    Proposal,
    Proposer,
    sampled_log_odds,
)
from longstride.speculation.drafters.block_config import check_fits_target, read_attention_masks, read_target_layer_ids
from longstride.speculation.drafters.extensions import Calibration, read_extensions

DEFAULT_BLOCK_SIZE = 16
EMBEDDING_NAME = "embed_tokens"

# Fills the draft step's samples from the block's final hidden states and logits, each [requests * num_drafts, ...],
# and the number of those rows that are in use.
BlockSampler = Callable[[Tensor, Tensor, Tensor], None]


class _ContextWriter(Protocol):
    def store(self, x: Tensor, norm: RMSNorm, ctx: ForwardContext, /) -> None: ...


class DFlashDrafter(Drafter):
    """Its layers attend to the block, and to a context whose keys and values come from the target's hidden states."""

    algorithm = "DFLASH"
    has_draft_model = True

    def __init__(self, target: Decoder, config: ModelConfig, loader: Loader, num_drafts: int | None) -> None:
        check_fits_target(config, target)
        self.ops = loader.kernels.require(DraftingOps)
        self.cache_spec = deepcopy(target.cache_spec)
        self.builder = ModelBuilder(config, loader, cache_spec=self.cache_spec)
        self.vocab_size = target.vocab_size
        self.mask_token_id: int = config.values["mask_token_id"]
        self.target_layer_ids = read_target_layer_ids(config, target)

        # Either each token of the block predicts the next, or each mask predicts itself and the anchor nothing.
        num_unused = 0 if config.get_bool("sample_from_anchor") else 1
        self.num_drafts = num_drafts or config.get_size("block_size", DEFAULT_BLOCK_SIZE) - num_unused
        if not 0 < self.num_drafts < MAX_VERIFY_WIDTH:
            raise config.error_for("block_size", f"from {1 + num_unused} to {MAX_VERIFY_WIDTH - 1 + num_unused}")
        self.block_size = self.num_drafts + num_unused

        self.load_layers(target)

        loader.checkpoint.skip("t2d", "d2t", "rotary_emb.", "verifier_")
        self.draft_vocab_size = config.get_size("draft_vocab_size", self.vocab_size)
        self.embedding = self._load_embedding(target)
        # With a reduced vocabulary: the target's id for each of the draft model's.
        self.target_ids = self._load_target_ids() if self.draft_vocab_size < self.vocab_size else None
        self._target_ids_ascend = self.target_ids is None or bool((self.target_ids.diff() > 0).all())

        extensions = read_extensions(config)
        if extensions.head_from_target and self.target_ids is not None:
            self.lm_head = self._slice_target_lm_head(target, self.target_ids)
        else:
            self.lm_head = self._load_lm_head(target)
        self._calibration = _fit_calibration(extensions.calibration, self.num_drafts)

    # What subclasses override

    def load_layers(self, target: Decoder) -> None:
        """Loads everything between the target's hidden states and the LM head."""
        builder = self.builder
        config = builder.config
        hidden_size = builder.hidden_size
        head_dim = builder.read_head_dim("head_dim", hidden_size // config.get_size("num_attention_heads"))

        self.fc = builder.loader.linear({"fc": hidden_size}, len(self.target_layer_ids) * hidden_size)
        self.context_norm = builder.load_norm("hidden_norm")
        self.norm = builder.load_norm("norm")
        self.rope = read_rope(config, head_dim).to(self.norm.weight.device)

        # Recycled pages need state snapshots, which would cost another target most of its prefix cache's hits.
        recycle_pages = target.cache_spec.needs_snapshots
        attentions = [
            Attention(builder, f"layers.{index}", head_dim, qk_norm=True, mask=mask, recycle_pages=recycle_pages)
            for index, mask in enumerate(read_attention_masks(config))
        ]
        self.context_kv: _ContextWriter = ContextKV(builder, attentions)
        self.layers: list[Callable[[Tensor, ForwardContext], None]] = []  # attention and MLP, alternating
        for index, attention in enumerate(attentions):
            self.layers.append(attention)
            self.layers.append(MLP(builder, f"layers.{index}"))

    def run_layers(self, residual: Tensor, ctx: ForwardContext) -> Tensor:
        for layer in self.layers:
            layer(residual, ctx)
        return residual

    def new_sampler(self, step: DraftStep) -> BlockSampler:
        """Returns the sampler for one tier. DFlash samples every position at once."""
        layout = step.new_layout(self.num_drafts)

        def sample_block(hidden_states: Tensor, logits: Tensor, num_rows: Tensor) -> None:
            step.prepare_rows(layout, offset=0, row_len=self.num_drafts, num_outputs=self.num_drafts)
            self.sample(step, logits, step.samples, layout)

        return sample_block

    def read_log_odds(self, samples: DraftSamples) -> list[float]:
        """Returns the confidence in each draft token, before calibration."""
        return sampled_log_odds(samples)

    # The Drafter interface

    def new_proposer(self) -> Proposer:
        return self._propose

    def allocate(self, kernels: Kernels, max_tokens: int) -> None:
        self.target_hidden_states = torch.empty(
            max_tokens, self.fc.in_features, dtype=kernels.activation_dtype, device=kernels.device
        )

    def on_hidden_state(self, layer: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
        buffer = self.target_hidden_states[: ctx.layout.max_tokens]
        outs = buffer.chunk(len(self.target_layer_ids), dim=1)
        for layer_id, out in zip(self.target_layer_ids, outs, strict=True):
            if layer_id == layer:
                self.ops.elementwise(ElementwiseOp.COPY, (get_hidden_states(),), ctx.layout.num_tokens, out)

    def write_kv_cache(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        """Rejected draft tokens get keys and values too, which the tokens that take their positions overwrite."""
        hidden_states = self.target_hidden_states[: layout.max_tokens]
        context = kernels.linear(hidden_states, self.fc, layout.num_tokens, out_dtype=torch.float32)
        self.context_kv.store(context, self.context_norm, self.rope.forward_context(kernels, layout, cache))

    def build_draft_step(self, step: DraftStep) -> Callable[[], None]:
        ops = self.ops
        parallel = self.builder.parallel
        block = step.new_layout(self.block_size)
        sample_block = self.new_sampler(step)

        def run() -> None:
            step.prepare_rows(
                block, offset=0, row_len=self.block_size, num_outputs=self.num_drafts, fill_token=self.mask_token_id
            )
            ctx = self.rope.forward_context(ops, block, step.cache)
            residual = parallel.vocab_parallel_embed(ops, self.embedding, block.input_ids, block.num_tokens)
            residual = self.run_layers(residual, ctx)

            num_rows = block.num_outputs
            hidden_states = ops.gather_rows(residual, block.logits_indices[: len(step.samples)], num_rows)
            logits = parallel.vocab_parallel_logits(
                ops, hidden_states, self.lm_head, num_rows, self.norm, self.draft_vocab_size
            )
            sample_block(hidden_states, logits, num_rows)

        return run

    def sample(self, step: DraftStep, logits: Tensor, samples: Tensor, layout: Layout) -> None:
        """Samples the target's token ids from logits over the draft vocabulary."""
        token_ids = self.target_ids
        if token_ids is not None and not self._target_ids_ascend:
            logits = self.ops.scatter_logits(logits, token_ids.expand_as(logits), layout.num_outputs, self.vocab_size)
            token_ids = None
        self.ops.sample_from_subset(logits, token_ids, self.vocab_size, step.sampling_records, samples, layout)

    def _propose(self, token_ids: Sequence[int], samples: DraftSamples | None) -> Proposal:
        if samples is None:
            return NO_PROPOSAL
        positions = zip(self.read_log_odds(samples), self._calibration, strict=True)
        log_odds = [scale * raw + shift for raw, (scale, shift) in positions]
        return Proposal(samples["token"].tolist(), log_odds)

    # The embedding and LM head, which are the target's unless the drafter stores different ones

    def _load_embedding(self, target: Decoder) -> Weight:
        loader = self.builder.loader
        if not self._differs_from_target(EMBEDDING_NAME, target, target.embedding_name):
            loader.checkpoint.skip(f"{EMBEDDING_NAME}.weight")
            return target.embedding
        rows = self.builder.parallel.split_vocab(self.vocab_size)
        return loader.embedding(EMBEDDING_NAME, rows, self.builder.hidden_size)

    def _load_lm_head(self, target: Decoder) -> Weight:
        loader = self.builder.loader
        has_full_vocab = self.draft_vocab_size == self.vocab_size
        if has_full_vocab and not self._differs_from_target(HF_DECODER_NAMES.head, target, target.lm_head_name):
            loader.checkpoint.skip(f"{HF_DECODER_NAMES.head}.weight")
            return target.lm_head
        rows = self.builder.parallel.split_vocab(self.draft_vocab_size)
        return loader.linear({HF_DECODER_NAMES.head: rows}, self.builder.hidden_size, is_lm_head=True)

    def _differs_from_target(self, name: str, target: Decoder, target_name: str) -> bool:
        checkpoint = self.builder.loader.checkpoint
        return checkpoint.differs(f"{name}.weight", target.builder.loader.checkpoint, f"{target_name}.weight")

    def _slice_target_lm_head(self, target: Decoder, target_ids: Tensor) -> Weight:
        if not self._target_ids_ascend:
            raise LongstrideError("the drafter's d2t does not pick rising ids, as head_from_target needs; mend it")
        lm_head = self.builder.loader.lm_head_rows(
            target.builder.loader.checkpoint,
            target.lm_head_name,
            self.vocab_size,
            self.builder.hidden_size,
            target_ids.cpu().long(),
        )
        lm_head.output_scale = target.lm_head.output_scale
        return lm_head

    def _load_target_ids(self) -> Tensor:
        offsets = self.builder.loader.indices("d2t", self.draft_vocab_size)
        target_ids = offsets + torch.arange(self.draft_vocab_size)
        in_range = target_ids.min() >= 0 and target_ids.max() < self.vocab_size
        if not in_range or len(torch.unique(target_ids)) < len(target_ids):
            raise LongstrideError(f"the drafter's d2t does not pick distinct ids below {self.vocab_size}; mend it")
        return target_ids.to(self.norm.weight.device, torch.int32)


def _fit_calibration(stored: Calibration, num_drafts: int) -> Calibration:
    """Returns a pair for each draft position. The last stored one serves all later positions."""
    pairs = stored or ((1, 0),)
    return tuple(pairs[min(index, len(pairs) - 1)] for index in range(num_drafts))

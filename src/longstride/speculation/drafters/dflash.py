"""DFlash: a few Qwen3 layers turn the anchor and a run of mask tokens into a whole chain in one pass."""

from collections.abc import Callable
from copy import deepcopy
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.errors import LongstrideError
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.attention import Attention, ContextKV
from longstride.models.decoder import USUAL, Decoder
from longstride.models.layers import MLP, ForwardContext, ModelBuilder
from longstride.models.rope import read_rope
from longstride.speculation.drafters.additions import read_additions
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, DraftStep, Proposal, Proposer, sampled_odds
from longstride.speculation.drafters.block_config import check_fit, read_masks, read_taps

# Turns the block's final states and logits, [requests * drafts, ...] with the count of live rows, into the samples.
Chooser = Callable[[Tensor, Tensor, Tensor], None]


class _Context(Protocol):
    def store(self, x: Tensor, norm: RMSNorm, step: ForwardContext) -> None: ...


class DFlash(Drafter):
    """Its layers attend to the block, and to keys and values made from the target's states at every earlier token."""

    algorithm = "DFLASH"
    has_draft_model = True

    def __init__(self, target: Decoder, config: ModelConfig, loader: Loader, drafts: int | None) -> None:
        check_fit(config, target)
        self.cache_spec = deepcopy(target.cache_spec)
        self.build = ModelBuilder(config, loader, cache=self.cache_spec)
        self.vocab_size = target.vocab_size
        self.mask_token: int = config.values["mask_token_id"]
        self.taps = read_taps(config, target)

        # Either each row predicts the next position, or each mask predicts its own and the anchor's row is unused.
        unused = 0 if config.flag("sample_from_anchor") else 1
        self.num_drafts = drafts or config.size("block_size", 16) - unused
        if not 0 < self.num_drafts < MAX_VERIFY_WIDTH:
            raise config.refuse("block_size", f"from {1 + unused} to {MAX_VERIFY_WIDTH - 1 + unused}")
        self.block = self.num_drafts + unused

        self.load_layers(target)

        loader.checkpoint.skip("t2d", "d2t", "rotary_emb.", "verifier_")
        self.draft_vocabulary = config.size("draft_vocab_size", self.vocab_size)
        self.embedding = self._own_or("embed_tokens", self.vocab_size, target, target.embedding_name, target.embedding)
        self.target_ids = self._read_target_ids() if self.draft_vocabulary < self.vocab_size else None
        self._rising = self.target_ids is None or bool((self.target_ids.diff() > 0).all())
        additions = read_additions(config)
        if additions.head_from_target and self.target_ids is not None:
            self.head = self._rows_of_head(target, self.target_ids.cpu().long())
        else:
            self.head = self._own_or(USUAL.head, self.draft_vocabulary, target, target.head_name, target.lm_head)
        pairs = additions.calibration or ((1, 0),)
        self._calibration = [pairs[min(place, len(pairs) - 1)] for place in range(self.num_drafts)]

    def load_layers(self, target: Decoder) -> None:
        """Everything between the taps and the head."""
        build, config = self.build, self.build.config
        size = build.head_size("head_dim", build.hidden_size // config.size("num_attention_heads"))
        self.fuse = build.loader.linear({"fc": build.hidden_size}, len(self.taps) * build.hidden_size)
        self.context_norm, self.norm = build.norm("hidden_norm"), build.norm("norm")
        self.rope = read_rope(config, size).to(self.norm.weight.device)
        masks = read_masks(config)
        attention = [Attention(build, f"layers.{i}", size, qk_norm=True, mask=mask) for i, mask in enumerate(masks)]
        self.context: _Context = ContextKV(build, attention)
        self.layers: list[Callable[[Tensor, ForwardContext], None]] = []
        for index, mixer in enumerate(attention):
            self.layers += [mixer, MLP(build, f"layers.{index}")]

    def run(self, stream: Tensor, step: ForwardContext) -> Tensor:
        for layer in self.layers:
            layer(stream, step)
        return stream

    def proposer(self) -> Proposer:
        def propose(tokens: list[int], records: NDArray[np.void] | None) -> Proposal:
            if records is None:
                return NO_PROPOSAL
            places = zip(self.odds(records), self._calibration, strict=True)
            return Proposal(records["token"].tolist(), [scale * odds + shift for odds, (scale, shift) in places])

        return propose

    def odds(self, records: NDArray[np.void]) -> list[float]:
        return sampled_odds(records)

    def allocate(self, kernels: Kernels, tokens: int) -> None:
        self.tapped = torch.empty(tokens, self.fuse.in_features, dtype=kernels.activation_dtype, device=kernels.device)

    def on_hidden_state(self, layer: int, stream: Callable[[], Tensor], step: ForwardContext) -> None:
        parts = self.tapped[: step.layout.max_tokens].chunk(len(self.taps), dim=1)
        for tap, out in zip(self.taps, parts, strict=True):
            if tap == layer:
                step.kernels.elementwise(ElementwiseOp.COPY, (stream(),), step.layout.num_tokens, out)

    def observe(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        """Rejected drafts get context too, which the tokens that take their positions overwrite."""
        context = kernels.linear(
            self.tapped[: layout.max_tokens], self.fuse, layout.num_tokens, out_dtype=torch.float32
        )
        self.context.store(context, self.context_norm, self.rope.begin(kernels, layout, cache))

    def plan_step(self, work: DraftStep) -> Callable[[], None]:
        kernels, block, choose = work.kernels, work.new_layout(self.block), self.plan_choice(work)
        shard = self.build.parallel

        def step() -> None:
            work.stage(block, 0, self.block, self.num_drafts, self.mask_token)
            at = self.rope.begin(kernels, block, work.cache)
            stream = self.run(
                shard.vocab_parallel_embed(kernels, self.embedding, block.input_ids, block.num_tokens), at
            )
            live = block.num_outputs
            states = kernels.gather_rows(stream, block.logits_indices[: len(work.samples)], live)
            choose(
                states,
                shard.vocab_parallel_logits(kernels, states, self.head, live, self.norm, self.draft_vocabulary),
                live,
            )

        return step

    def plan_choice(self, work: DraftStep) -> Chooser:
        """Here every position is sampled at once."""
        chains = work.new_layout(self.num_drafts)

        def choose(states: Tensor, logits: Tensor, live: Tensor) -> None:
            work.stage(chains, 0, self.num_drafts, self.num_drafts)
            self.sample(work, logits, work.samples, chains)

        return choose

    def sample(self, work: DraftStep, logits: Tensor, samples: Tensor, layout: Layout) -> None:
        kernels, ids = work.kernels, self.target_ids
        if ids is not None and not self._rising:
            logits = kernels.scatter_logits(logits, ids.expand_as(logits), layout.num_outputs, self.vocab_size)
            ids = None
        kernels.sample_from_subset(logits, ids, self.vocab_size, work.settings, samples, layout)

    def _own_or(self, name: str, rows: int, target: Decoder, target_name: str, borrowed: Weight) -> Weight:
        """The target's matrix, unless the drafter stores one that is not just a copy."""
        loader = self.build.loader
        copies = (f"{name}.weight", target.build.loader.checkpoint, f"{target_name}.weight")
        if rows != target.vocab_size or loader.checkpoint.differs(*copies):
            hidden, own = self.build.hidden_size, self.build.parallel.split_vocab(rows)
            return (
                loader.linear({name: own}, hidden, head=True)
                if name == USUAL.head
                else loader.embedding(name, own, hidden)
            )
        loader.checkpoint.skip(f"{name}.weight")
        return borrowed

    def _rows_of_head(self, target: Decoder, ids: Tensor) -> Weight:
        if not self._rising:
            raise LongstrideError("the drafter's d2t does not pick rising ids, as head_from_target needs; mend it")
        stored = (target.build.loader.checkpoint, target.head_name, self.vocab_size, self.build.hidden_size)
        head = self.build.loader.head_rows(*stored, ids)
        head.output_scale = target.lm_head.output_scale
        return head

    def _read_target_ids(self) -> Tensor:
        ids = self.build.loader.indices("d2t", self.draft_vocabulary) + torch.arange(self.draft_vocabulary)
        if ids.min() < 0 or ids.max() >= self.vocab_size or len(torch.unique(ids)) < len(ids):
            raise LongstrideError(f"the drafter's d2t does not pick distinct ids below {self.vocab_size}; mend it")
        return ids.to(self.norm.weight.device, torch.int32)

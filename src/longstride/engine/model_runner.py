"""Uploads a batch's inputs, and launches the captured step of the smallest tier that holds it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.mapped import WeightFile
from longstride.engine.batch import Admission, Batch
from longstride.engine.bias_and_bitmask import BiasAndBitmaskStager, build_suppression
from longstride.engine.capacity import Capacity
from longstride.engine.draft_stager import DraftStager, DraftTables
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.image_stager import ImageStager
from longstride.engine.input_broadcast import Handler, InputBroadcast, Operation, Table
from longstride.engine.lora_stager import LoraStager
from longstride.engine.pooler import Pooler
from longstride.engine.routed_experts import allocate_routing_logs
from longstride.engine.sampler import Sampler, needs_all_logits
from longstride.engine.sampling_record import draft_sampling_record, sampling_record
from longstride.engine.step_results import StepResults
from longstride.engine.window_stager import WindowStager
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps
from longstride.kernels.ops.lora import LoraOps
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLE_RECORD_WORDS, SAMPLING_RECORD_WORDS
from longstride.models.decoder import Decoder, no_hook
from longstride.parallel.ranks import RankCoordinator
from longstride.speculation.drafters.base import Drafter, DraftStep

Step = Callable[[], None]
PendingResults = Callable[[], StepResults]  # waits for the step; call it once

# How far after a target's forward pass each way of sampling lies among the launches.
_FROM_ALL_LOGITS = 1
_FROM_WINNERS = 2


class Tier(NamedTuple):
    """A step that is captured for up to some number of tokens."""

    layout: Layout
    step: Step  # it keeps alive the tensors of which a capture has only the addresses
    number: int  # its index among the launches; a target's tier has its sampling at the next indices
    rows_table: Table


class ModelRunner:
    """Owns the caches and the captured steps. Every rank has one, and those of TP workers repeat rank 0's launches."""

    def __init__(
        self,
        kernels: Kernels,
        model: Decoder,
        drafter: Drafter | None,
        capacity: Capacity,
        ranks: RankCoordinator,
        *,
        enforce_eager: bool,
        image_encoder: ImageEncoder | None = None,
        logs_routed_experts: bool = False,
        suppressed_token_ids: Sequence[int] = (),
    ) -> None:
        self.kernels = kernels
        self.capacity = capacity
        self.image_encoder = image_encoder
        self._draft_model = drafter if drafter and drafter.has_draft_model else None
        self._num_drafts = self._draft_model.num_drafts if self._draft_model else 0
        self._enforce_eager = enforce_eager
        self._launches: list[Step] = []
        if ranks.parallel.tp_size > 1:
            ranks.cleanup.callback(self._launches.clear)  # captures must die before the groups that they use

        # What outlives a step.
        self.cache = Cache(
            model.cache_spec,
            kernels,
            capacity.num_pages,
            capacity.num_slots,
            capacity.num_snapshots,
            num_windows=capacity.num_windows,
            max_model_len=capacity.max_model_len,
            max_batch_tokens=capacity.max_batch_tokens,
        )
        dcp_size = ranks.parallel.dcp_size
        dcp_rank = ranks.parallel.rank % dcp_size
        self.sequences = Sequences(
            capacity.num_slots,
            capacity.max_model_len,
            kernels.page_size,
            kernels.device,
            dcp_rank,
            dcp_size,
            max_rows=capacity.max_running_requests,
        )
        self.sampling_records = self._zeros(capacity.num_slots, SAMPLING_RECORD_WORDS)
        self.draft_sampling_records = self._zeros(capacity.num_slots, SAMPLING_RECORD_WORDS)

        # How the host writes it.
        self.broadcast = InputBroadcast(kernels, ranks, self._handlers(model))
        self.bias_and_bitmask = BiasAndBitmaskStager(kernels.device, self.broadcast, capacity, model.vocab_size)
        self._sampling_table = self.broadcast.register(self.sampling_records)
        self._draft_sampling_table = self.broadcast.register(self.draft_sampling_records)
        self._token_table = self.broadcast.register(self.sequences.tokens)
        self._page_table = self.broadcast.register(self.sequences.page_table)
        self._drafts: DraftStager | None = None
        if drafter:
            self._drafts = DraftStager(
                kernels.device, self.broadcast, capacity.max_running_requests, drafter.max_drafts
            )
        self.windows: WindowStager | None = None
        if self.cache.windows:
            self.windows = WindowStager(list(self.cache.windows.values()), self.broadcast, model.cache_spec.max_drafts)
        self._images: ImageStager | None = None
        if capacity.max_image_tokens:
            self._images = ImageStager(image_encoder, model, self.broadcast, self.sequences, capacity)
        self._loras: LoraStager | None = None
        if capacity.max_loras:
            self._loras = LoraStager(kernels.require(LoraOps), model.builder.lora_targets, self.broadcast, capacity)

        # The draft model's samples lie just before the target's, so that one copy fetches both.
        max_drafting = max(capacity.draft_tiers, default=0)
        self._first_target_sample = max_drafting * self._num_drafts
        self._samples = self._zeros(self._first_target_sample + capacity.max_batch_outputs, SAMPLE_RECORD_WORDS)
        self._narrow_samples = lru_cache(1024)(partial(self._samples.narrow, 0))  # making a view takes microseconds
        self._drafting_rows: list[Row] = []  # those of the latest draft step, which its layout still holds
        self._draft_samples: dict[int, range] = {}  # by slot, the indices of that step's records
        self._logits: list[Tensor] = []  # the latest forward pass's, for the sampler that follows it
        self.routed_experts: Tensor | None = None  # the latest forward pass's: [layers, tokens, top_k]
        if logs_routed_experts:
            self.routed_experts = allocate_routing_logs(model.routers, capacity.max_batch_tokens, kernels.device)

        suppression = None
        if suppressed_token_ids:
            max_outputs = capacity.max_batch_outputs
            suppression = build_suppression(suppressed_token_ids, max_outputs, model.vocab_size, kernels.device)
        self._sampler = Sampler(
            kernels=kernels,
            parallel=ranks.parallel,
            vocab_size=model.vocab_size,
            bias_and_bitmask=self.bias_and_bitmask.tables,
            sampling_records=self.sampling_records,
            suppression=suppression,
        )
        self._pooler = Pooler(kernels, model, capacity.max_batch_outputs) if model.is_embedding_model else None
        self._can_merge_winners = self._sampler.can_merge_winners and not self._pooler
        self._needs_all_logits = [True] * capacity.num_slots

        # Small tiers leave out the prefill kernels, if the back end gains by that.
        max_decode_only = min(kernels.max_decode_only_tokens, capacity.max_batch_tokens - 1)
        self._prefill_tiers = tuple(size for size in capacity.tiers if size > max_decode_only)

        # The largest tier is captured first, so that the others can share its scratch memory.
        if self._draft_model:
            max_draft_tokens = max_drafting * (self._num_drafts + 1)
            self._draft_model.allocate(kernels, max(capacity.max_batch_tokens, max_draft_tokens))
        self.lora_tiers: dict[int, Tier] = {}  # for steps with an adapter, so that the other steps pay nothing
        if self._loras:
            for size in reversed(capacity.tiers):
                self.lora_tiers[size] = self._capture_target(model, size, self._loras.indices[:size])
        self.tiers = {size: self._capture_target(model, size) for size in reversed(capacity.tiers)}
        self.draft_tiers = {size: self._capture_draft_model(size) for size in reversed(capacity.draft_tiers)}

        kernels.download(self._samples)()  # so that no request is the first to need a download

    def launch(self, batch: Batch) -> None:
        """Launches a batch's forward pass without waiting for it. If it has rows, `launch_sampling` must come next."""
        with self.kernels.trace_range("prepare_inputs"):
            self._prepare_inputs(batch)
        if batch.rows:
            self._launch_forward(list(batch.rows.values()))

    def launch_sampling(self, batch: Batch) -> PendingResults:
        """Launches the rest of a batch's step: the sampler, the draft model's step and the copies of states."""
        self.bias_and_bitmask.stage_outputs(batch)
        if self._drafts:
            self._drafts.stage_limits(batch)

        drafting_rows = [batch.rows[request] for request in batch.drafting]
        results = self._launch_sampling(list(batch.rows.values()), drafting_rows)
        for snapshot, slot in batch.snapshot_saves.items():
            self.broadcast.launch(Operation.SAVE_STATE, slot, snapshot)
            if self.windows:
                [row] = (row for row in batch.rows.values() if row.slot == slot)
                self.windows.save(row, snapshot)
        if self.routed_experts is not None and any(request.routed_experts for request in batch.rows):
            num_tokens = self._target_tier(list(batch.rows.values())).layout.max_tokens
            wait_for_experts = self.kernels.download(self.routed_experts[:, :num_tokens])
            return lambda: results()._replace(routed_experts=wait_for_experts())
        return results

    def run(self, rows: Sequence[Row]) -> PendingResults:
        """Launches the target's whole step, on the tables as they are."""
        self._launch_forward(rows)
        return self._launch_sampling(rows, drafting_rows=())

    def reset(self) -> None:
        """Forgets what the device's tables hold, so that the next launch uploads all that it needs."""
        self._drafting_rows = []
        self.bias_and_bitmask.reset()
        if self._loras:
            self._loras.reset()
        if self._drafts:
            self._drafts.reset()
        if self.windows:
            self.windows.reset()

    # Each step.

    def _prepare_inputs(self, batch: Batch) -> None:
        if self.windows:
            self.windows.resize(batch.page_tables)
        for admission in batch.admitted:
            self._admit(admission)
        if self._images:
            self._images.stage(batch.rows)
        if self._drafts:
            self._drafts.stage_sources(batch, self._draft_samples)
        for slot, pages in batch.page_tables.items():
            if pages:
                self.broadcast.upload_row(self._page_table, slot, np.array(pages, np.int32))

    def _admit(self, admission: Admission) -> None:
        slot = admission.slot
        token_ids = np.array(admission.token_ids, np.int32)
        forced_length = 0
        if admission.forced_tokens:
            token_ids = np.append(token_ids, np.array(admission.forced_tokens, np.int32))
            forced_length = len(token_ids)

        record = sampling_record(admission.sampling, forced_length)
        self.broadcast.upload_row(self._sampling_table, slot, record)
        self._needs_all_logits[slot] = needs_all_logits(admission.sampling) or forced_length > 0
        if self._draft_model:
            self.broadcast.upload_row(self._draft_sampling_table, slot, draft_sampling_record(record))

        self.broadcast.upload_row(self._token_table, slot, token_ids)
        if admission.sampling.logit_bias:
            self.bias_and_bitmask.stage_biases(slot, admission.sampling.logit_bias)
        if self._images:
            self._images.admit(slot, admission.images)
        if self.windows:
            self.windows.admit(slot, admission.position, admission.snapshot)
        if self._loras:
            self._loras.admit(slot, admission.lora_index, admission.lora)
        if admission.snapshot is not None:
            self.broadcast.launch(Operation.RESTORE_STATE, slot, admission.snapshot)

    def _target_tier(self, rows: Sequence[Row]) -> Tier:
        num_tokens = 0
        sizes = self.capacity.tiers
        for row in rows:
            num_tokens += row.length
            if row.position < row.prompt_length:
                sizes = self._prefill_tiers
        tiers = self.lora_tiers if self._loras and self._loras.has_adapters(rows) else self.tiers
        return tiers[_smallest_tier(sizes, num_tokens)]

    def _launch_forward(self, rows: Sequence[Row]) -> None:
        tier = self._target_tier(rows)
        if self.windows:
            self.windows.stage(rows)
        if self._loras and tier.layout.lora_indices is not None:
            self._loras.stage(rows, tier.layout.max_tokens)
        with self.kernels.trace_range("forward"):
            self.broadcast.upload(tier.rows_table, tier.layout.encode(rows))
            self.broadcast.launch(Operation.REPLAY, tier.number)

    def _launch_sampling(self, rows: Sequence[Row], drafting_rows: Sequence[Row]) -> PendingResults:
        with self.kernels.trace_range("sample"):
            self.broadcast.launch(Operation.REPLAY, self._target_tier(rows).number + self._choose_sampling(rows))

        draft_tier_size = 0
        if drafting_rows:
            draft_tier_size = _smallest_tier(self.capacity.draft_tiers, len(drafting_rows))
            with self.kernels.trace_range("draft"):
                self._launch_draft_step(draft_tier_size, drafting_rows)
        num_outputs = sum(row.num_outputs for row in rows)
        if self._pooler:
            return self._pooler.download(num_outputs)
        return self._download(num_outputs, drafting_rows, draft_tier_size)

    def _choose_sampling(self, rows: Sequence[Row]) -> int:
        if not self._can_merge_winners or any(row.num_outputs and self._needs_all_logits[row.slot] for row in rows):
            return _FROM_ALL_LOGITS
        return _FROM_WINNERS

    def _launch_draft_step(self, tier_size: int, target_rows: Sequence[Row]) -> None:
        # Only the device knows their positions, which depend on the draft tokens that it has just accepted.
        rows = [Row(row.slot, 0, 0, row.prompt_length, 0) for row in target_rows]
        tier = self.draft_tiers[tier_size]
        if rows != self._drafting_rows:  # they seldom change
            self.broadcast.upload(tier.rows_table, tier.layout.encode(rows))
            self._drafting_rows = rows
            self._draft_samples = {row.slot: self._sample_indices(index, tier_size) for index, row in enumerate(rows)}
        self.broadcast.launch(Operation.REPLAY, tier.number)

    def _sample_indices(self, index: int, tier_size: int) -> range:
        """Returns the records that a draft step of some tier fills for one of its requests."""
        assert self._draft_model
        end = self._first_target_sample
        start = end - tier_size * self._num_drafts
        if self._draft_model.samples_by_position:
            return range(start + index, end, tier_size)
        first = start + index * self._num_drafts
        return range(first, first + self._num_drafts)

    def _download(self, num_outputs: int, drafting_rows: Sequence[Row], draft_tier_size: int) -> PendingResults:
        """Starts to copy the samples to the host. The views of them are made now, while a GPU works."""
        num_draft_samples = draft_tier_size * self._num_drafts
        first = self._first_target_sample - num_draft_samples
        num_samples = num_draft_samples + max(1, num_outputs)
        wait = self.kernels.download(self._narrow_samples(first, num_samples))

        words = np.empty((num_samples, SAMPLE_RECORD_WORDS), np.int32)
        records = np.frombuffer(words, SAMPLE_RECORD)
        samples = records[num_draft_samples:]
        token_ids = samples["token"]
        non_finite = samples["non_finite"]

        draft_samples = []
        for row in drafting_rows:
            indices = self._draft_samples[row.slot]
            draft_samples.append(records[indices.start - first : indices.stop - first : indices.step])

        def results() -> StepResults:
            words[...] = wait()
            return StepResults(samples, token_ids.tolist(), non_finite.tolist(), draft_samples)

        return results

    # Start-up. Nothing that is kept refers back to the runner, so its memory is freed without the cycle collector.

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.kernels.device)

    def _handlers(self, model: Decoder) -> dict[Operation, Handler]:
        mapped_files = model.builder.loader.checkpoint.tensors.mapped_files()
        return {
            Operation.REPLAY: partial(_launch_step, self._launches, mapped_files),
            Operation.RESTORE_STATE: self.cache.restore,
            Operation.SAVE_STATE: self.cache.save,
            Operation.RESTORE_WINDOWS: self.cache.restore_windows,
            Operation.SAVE_WINDOWS: self.cache.save_windows,
        }

    def _capture_target(self, model: Decoder, max_tokens: int, lora_indices: Tensor | None = None) -> Tier:
        layout = Layout(max_tokens, self.capacity.max_batch_outputs, self.sequences)
        layout.is_decode_only = max_tokens not in self._prefill_tiers
        layout.lora_indices = lora_indices
        if self._images:
            layout.images = self._images.buffers.narrow(max_tokens)
        step = _TargetStep(
            kernels=self.kernels,
            model=model,
            draft_model=self._draft_model,
            layout=layout,
            cache=self.cache,
            drafts=self._drafts.tables if self._drafts else None,
            all_samples=self._samples,
            samples=self._samples.narrow(0, self._first_target_sample, layout.max_outputs),
            logits=self._logits,
        )
        tier = self._capture(layout, step.forward)
        head = self._pooler.pool if self._pooler else self._sampler.sample_from_all_logits
        self._add_launch(partial(step.sample, head))
        if self._can_merge_winners:
            self._add_launch(partial(step.sample, self._sampler.sample_from_winners))
        return tier

    def _capture_draft_model(self, max_requests: int) -> Tier:
        assert self._draft_model
        layout = Layout(max_requests, max_requests, self.sequences)
        num_samples = max_requests * self._num_drafts
        samples = self._samples.narrow(0, self._first_target_sample - num_samples, num_samples)
        buffers = DraftStep(self.kernels, self.cache, layout, self.draft_sampling_records, samples)
        return self._capture(layout, self._draft_model.build_draft_step(buffers))

    def _capture(self, layout: Layout, step: Step) -> Tier:
        self.kernels.upload(layout.rows, layout.encode([]))
        number = self._add_launch(step)
        return Tier(layout, step, number, self.broadcast.register(layout.rows))

    def _add_launch(self, step: Step) -> int:
        launch = step if self._enforce_eager else self.kernels.capture(step)
        launch()  # an empty step, so that no request is the first to compile or load a kernel
        self._launches.append(launch)
        return len(self._launches) - 1


@dataclass(frozen=True, kw_only=True)
class _TargetStep:
    """All that the device does in one step of the target model. The host may write bitmasks between its two parts."""

    kernels: Kernels
    model: Decoder
    draft_model: Drafter | None
    layout: Layout
    cache: Cache
    drafts: DraftTables | None  # None without a drafter
    all_samples: Tensor  # with the draft model's
    samples: Tensor
    logits: list[Tensor]  # all tiers share it, so that only one tier's scratch memory is held

    def forward(self) -> None:
        kernels = self.kernels
        layout = self.layout
        on_hidden_state = self.draft_model.on_hidden_state if self.draft_model else no_hook

        self.logits.clear()
        if self.drafts:
            kernels.require(DraftingOps).prepare_verify_rows(self.drafts.sources, self.all_samples, layout)
        kernels.prepare_metadata(layout)
        self.logits.append(self.model(kernels, layout, self.cache, on_hidden_state))

    def sample(self, write_samples: Callable[[Tensor, Tensor, Layout], None]) -> None:
        kernels = self.kernels
        layout = self.layout
        [logits] = self.logits

        write_samples(logits, self.samples, layout)
        if self.drafts:
            kernels.require(DraftingOps).accept_drafts(self.samples, self.drafts.max_accepted, layout)
        if self.draft_model:
            self.draft_model.write_kv_cache(kernels, layout, self.cache)


def _launch_step(launches: list[Step], mapped_files: list[WeightFile], number: int, _unused: int = 0) -> None:
    """The host has read the step's rows of the mapped tables by the time the launch returns, on a GPU too."""
    for file in mapped_files:
        file.check()  # so that a rank on another host stops before it adds to the step's sums
    launches[number]()
    for file in mapped_files:
        file.check()


def _smallest_tier(sizes: Sequence[int], needed: int) -> int:
    return sizes[bisect_left(sizes, needed)]

"""Stages a batch into its token tier and launches that tier's capture."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.mapped import WeightFile
from longstride.engine.batch import Batch
from longstride.engine.bias_and_bitmask import Steerer
from longstride.engine.capacity import Capacity
from longstride.engine.input_broadcast import InputBroadcast
from longstride.engine.sampling_record import sampling_record
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLE_RECORD_WORDS, SAMPLING_RECORD, SAMPLING_RECORD_WORDS
from longstride.models.decoder import Decoder, no_hook
from longstride.parallel.ranks import Ranks
from longstride.speculation.drafters.base import COOLING, Drafter, DraftStep

FEW_UPLOADS = 3  # more rows' drafts than this are quicker sent in one, and spread on the device


class Results(NamedTuple):
    """`sampling.SAMPLE` records."""

    samples: NDArray[np.void]  # one for each output
    tokens: list[int]  # those that they chose
    non_finite: list[int]  # and whether each is unusable
    drafts: list[NDArray[np.void]]  # a chain for each drafted request


class _Tier(NamedTuple):
    layout: Layout
    step: Callable[[], None]  # it holds the tensors of which a capture has only the addresses
    number: int  # of its launch
    rows: list[Row]  # those that the layout holds


class ModelRunner:
    def __init__(
        self, kernels: Kernels, model: Decoder, drafter: Drafter | None, capacity: Capacity, eager: bool, ranks: Ranks
    ) -> None:
        def table(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=kernels.device)

        self.kernels, self.capacity = kernels, capacity
        self.drafter = drafter if drafter and drafter.has_draft_model else None
        self.cache = Cache(model.cache_spec, kernels, capacity.num_pages, capacity.num_slots, capacity.num_snapshots)
        self._launches: list[Callable[[], None]] = []
        if ranks.parallel.tp_size > 1:  # captures must die before the groups that they use
            ranks.cleanup.callback(self._launches.clear)
        self._replay = partial(_replay, self._launches, model.build.loader.checkpoint.tensors.mapped_files())
        shard, shards = ranks.parallel.rank % ranks.parallel.dcp_size, ranks.parallel.dcp_size
        self.sequences = Sequences(
            capacity.num_slots, capacity.max_model_len, kernels.page_size, kernels.device, shard, shards
        )
        self._guesses = table(3 * capacity.max_batch_outputs)
        self._spread = partial(_spread, self._guesses, self.sequences.tokens)
        self.mirror = InputBroadcast(kernels, ranks, [self._replay, self._spread, self.cache.restore, self.cache.save])
        self.steerer = Steerer(kernels, self.mirror, capacity, model.vocab_size)
        self.settings, self.draft_settings = (
            table(capacity.num_slots, SAMPLING_RECORD_WORDS),
            table(capacity.num_slots, SAMPLING_RECORD_WORDS),
        )
        self.mirror.add(
            self.settings, self.draft_settings, self.sequences.tokens, self.sequences.page_table, self._guesses
        )
        # The draft step's records lie just before the target's, so that one copy fetches both.
        self._drafts = self.drafter.num_drafts if self.drafter else 0
        self._first_sample = self._drafts * max(capacity.draft_tiers, default=0)
        self._records = table(self._first_sample + capacity.max_batch_outputs, SAMPLE_RECORD_WORDS)
        self._eager = eager
        self._tokens, self._span = self.sequences.tokens.view(-1), lru_cache(1024)(partial(self._records.narrow, 0))

        if self.drafter:
            self.drafter.allocate(
                kernels, max(capacity.max_batch_tokens, capacity.draft_tiers[-1] * (self._drafts + 1))
            )
        self.tiers = {size: self._target_tier(model, size) for size in reversed(capacity.tiers)}
        self.draft_tiers = {size: self._draft_tier(size) for size in reversed(capacity.draft_tiers)}
        self._spread(3, 0)  # loads its kernel
        kernels.download(self._records)()

    def launch(self, batch: Batch) -> Callable[[], Results] | None:
        upload, sequences = self.mirror.upload, self.sequences
        for request in batch.admitted:
            upload(self.settings[request.slot], sampling_record(request.params))
            if self.drafter:
                settings = sampling_record(request.params)
                settings.view(SAMPLING_RECORD)["logprobs"] = 0  # a draft's probability is its confidence
                settings.view(SAMPLING_RECORD)["temperature"] *= COOLING
                upload(self.draft_settings[request.slot], settings)
        together = len(batch.guessed) > FEW_UPLOADS
        for slot, position, tokens in batch.written if together else batch.written + batch.guessed:
            start = slot * sequences.max_model_len + position
            upload(self._tokens[start : start + len(tokens)], np.array(tokens, np.int32))
        if together:
            words = [x for slot, at, tokens in batch.guessed for each in enumerate(tokens, at) for x in (slot, *each)]
            upload(self._guesses[: len(words)], np.array(words, np.int32))
            self.mirror.act(self._spread, len(words))
        for request in batch.grown:
            upload(sequences.page_table[request.slot, : len(request.pages)], np.array(request.pages, np.int32))
        for slot, checkpoint in batch.restored.items():
            self.mirror.act(self.cache.restore, slot, checkpoint)
        if not batch.rows:
            return None
        results = self.run(list(batch.rows.values()), [batch.rows[r] for r in batch.drafted])
        for checkpoint, slot in batch.saved.items():
            self.mirror.act(self.cache.save, slot, checkpoint)
        return results

    def run(self, rows: Sequence[Row], drafted: Sequence[Row] = ()) -> Callable[[], Results]:
        """Launches the step, and a draft step for some of its rows. The result waits, once, for both."""
        self._launch(self.tiers[_smallest(self.capacity.tiers, sum([row.length for row in rows]))], rows)
        size = _smallest(self.capacity.draft_tiers, len(drafted)) if drafted else 0
        if drafted:
            self._launch(self.draft_tiers[size], [Row(row.slot, 0, 0, row.prompt_length, 0) for row in drafted])
        count, outputs = size * self._drafts, sum([row.num_outputs for row in rows])
        wait = self.kernels.download(self._span(self._first_sample - count, count + max(1, outputs)))
        # The views are made now, while a GPU works.
        words = np.empty((count + max(1, outputs), SAMPLE_RECORD_WORDS), np.int32)
        records, tokens, drafts = np.frombuffer(words, SAMPLE_RECORD), words[count:, 0], self._drafts
        by_position = self.drafter and self.drafter.by_position
        chains = [records[i:count:size] if by_position else records[i * drafts :][:drafts] for i in range(len(drafted))]
        samples = records[count:]
        non_finite = samples["non_finite"]

        def results() -> Results:
            words[...] = wait()
            return Results(samples, tokens.tolist(), non_finite.tolist(), chains)

        return results

    def reset(self) -> None:
        """Forgets what the device's tables hold, so that the next launch uploads all that it needs."""
        for tier in (*self.tiers.values(), *self.draft_tiers.values()):
            tier.rows.clear()
        self.steerer.reset()

    def _launch(self, tier: _Tier, rows: Sequence[Row]) -> None:
        if rows != tier.rows:  # a draft step's seldom change
            self.mirror.upload(tier.layout.rows, tier.layout.encode(rows))
            tier.rows[:] = rows
        self.mirror.act(self._replay, tier.number)

    def _target_tier(self, model: Decoder, tokens: int) -> _Tier:
        layout = Layout(tokens, self.capacity.max_batch_outputs, self.sequences)
        samples = self._records[self._first_sample :][: layout.max_outputs]
        tables = (self.cache, self.steerer.tables, self.settings, samples)
        return self._capture(layout, partial(_step, self.kernels, model, self.drafter, layout, *tables))

    def _draft_tier(self, requests: int) -> _Tier:
        assert self.drafter
        layout = Layout(requests, requests, self.sequences)
        samples = self._records[self._first_sample - requests * self._drafts : self._first_sample]
        work = DraftStep(self.kernels, self.cache, layout, self.draft_settings, samples)
        return self._capture(layout, self.drafter.plan_step(work))

    def _capture(self, layout: Layout, step: Callable[[], None]) -> _Tier:
        self.kernels.upload(layout.rows, layout.encode([]))
        self._launches.append(step if self._eager else self.kernels.capture(step))
        self._launches[-1]()  # an empty step, so that no request is the first to compile or load a kernel
        self.mirror.add(layout.rows)
        return _Tier(layout, step, len(self._launches) - 1, [])


def _step(
    kernels: Kernels,
    model: Decoder,
    drafter: Drafter | None,
    layout: Layout,
    cache: Cache,
    steering: BiasAndBitmask,
    settings: Tensor,
    samples: Tensor,
) -> None:
    kernels.prepare_metadata(layout)
    logits = model(kernels, layout, cache, drafter.on_hidden_state if drafter else no_hook)
    kernels.apply_bias_and_bitmask(logits, steering, layout.num_outputs)
    kernels.sample(logits, settings, samples, layout)
    if drafter:
        kernels.accept_drafts(samples, layout)
        drafter.observe(kernels, layout, cache)


def _replay(launches: list[Callable[[], None]], mapped_files: list[WeightFile], index: int, _: int) -> None:
    """Launches a step. The host has read the step's table rows by the time the launch returns, on a GPU too."""
    for file in mapped_files:
        file.check()  # so that a rank on another host stops before it adds to the step's sums
    launches[index]()
    for file in mapped_files:
        file.check()


def _spread(guesses: Tensor, table: Tensor, words: int, _: int) -> None:
    slots, positions, tokens = guesses[:words].view(-1, 3).unbind(1)
    table.index_put_((slots, positions), tokens)


def _smallest(sizes: Sequence[int], needed: int) -> int:
    return sizes[bisect_left(sizes, needed)]

"""What the scheduler keeps between steps, and the moves of a request from one status to another."""

import secrets
from bisect import insort
from operator import attrgetter

from longstride.cache.keys import page_keys, root_key
from longstride.cache.pool import Pool
from longstride.config.scheduler import SchedulerOptions
from longstride.engine.batch import Admission, Batch, BatchPlan
from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.kv_cache_manager import KVCacheManager, PrefixHit
from longstride.engine.kv_events.recorder import PublishEvent
from longstride.engine.lora_pool import LoraPool
from longstride.engine.offloader import Load
from longstride.engine.protocol import Stats
from longstride.engine.request import NO_SLOT, Request, RequestStatus
from longstride.engine.scheduler.idle_prefill import IdlePrefillQueue
from longstride.engine.scheduler.policy import SchedulingPolicy
from longstride.engine.scheduler.waiting_queue import WaitingQueue
from longstride.engine.speculator import Speculator
from longstride.engine.transfers import Transfers


class SchedulerState:
    """The requests, each in the queue of its status, and the slots, pages and LoRA indices that they hold."""

    def __init__(
        self,
        capacity: Capacity,
        options: SchedulerOptions,
        speculator: Speculator | None = None,
        image_encoder: ImageEncoder | None = None,
        transfers: Transfers | None = None,
        publish_event: PublishEvent | None = None,
    ) -> None:
        self.capacity = capacity
        self.policy = SchedulingPolicy(capacity, options)
        self.speculator = speculator
        self.image_encoder = image_encoder
        self.transfers = transfers
        self._publish_event = publish_event
        max_drafts = speculator.drafter.max_drafts if speculator else 0
        self.stats = Stats(num_accepted_by_position=[0] * max_drafts)  # its totals; the engine adds the rest
        self.num_batches = 0
        self._weights_id = ""  # in every prefix key; it is random once the weights have been updated
        self.drafted: frozenset[Request] = frozenset()  # the draft model runs for these in the latest batch

        self.requests: dict[int, Request] = {}  # by id, all that are neither finished nor aborted
        self.waiting = WaitingQueue()
        self.loading: dict[Request, Load] = {}
        self.running: list[Request] = []  # most urgent first, and then in order of admission
        self.slots = Pool(capacity.num_slots)
        self.loras = LoraPool(capacity.max_loras)
        self.kv_cache = KVCacheManager(capacity, self.stats, transfers, publish_event)
        self.idle_prefill = IdlePrefillQueue(capacity)

    def reset(self) -> None:
        """Aborts every request and starts again with only the disk cache. It trusts none of the old bookkeeping."""
        for request in self.requests.values():
            request.status = RequestStatus.ABORTED
        self.requests = {}
        self.waiting = WaitingQueue()
        self.loading = {}
        self.running = []
        self.slots = Pool(self.capacity.num_slots)
        self.loras = LoraPool(self.capacity.max_loras)
        self.kv_cache = KVCacheManager(self.capacity, self.stats, self.transfers, self._publish_event)
        self.idle_prefill.clear()
        self.policy.reset()
        if self.speculator:
            self.speculator.reset()
        if self.image_encoder:
            self.image_encoder.clear()

    def replace_caches(self, transfers: Transfers | None) -> None:
        """Starts again on new, empty caches. No request may be running."""
        self.transfers = transfers
        self.kv_cache = KVCacheManager(self.capacity, self.stats, transfers, self._publish_event)
        self.idle_prefill.clear()
        if self.image_encoder:
            self.image_encoder.clear()

    def flush_cache(self) -> None:
        self.idle_prefill.clear()
        self.kv_cache.clear()
        if self.image_encoder:
            self.image_encoder.clear()

    def forget_old_weights(self) -> None:
        """Has every request computed again, under keys that no page from before an update has, even on disk."""
        self.requeue_all()
        self.idle_prefill.clear()
        self._weights_id = secrets.token_hex()
        for request in self.waiting:
            request.page_keys = []

    # From one status to another.

    def add(self, request: Request) -> None:
        request.priority = self.policy.priority_of(request.asked_priority)
        request.group_id = self.policy.group_of(request.group_id)
        self.requests[request.request_id] = request
        self.waiting.append(request)

    def start(self, request: Request, hit: PrefixHit, plan: BatchPlan) -> None:
        [request.slot] = self.slots.allocate(1)
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens = hit.num_tokens
        request.check_invariant()
        insort(self.running, request, key=attrgetter("priority"))
        self.policy.record_start(request)
        admission = Admission(
            slot=request.slot,
            sampling=request.sampling,
            token_ids=request.tokens,
            forced_tokens=request.forced_output[len(request.tokens) - request.prompt_length :],
            position=hit.num_tokens,
            snapshot=hit.snapshot,
            images=request.images,
            lora=request.lora,
            lora_index=self.loras.lock(request.lora),
        )
        plan.admitted.append(admission)

    def preempt(self, request: Request) -> None:
        self.requeue(request)
        self.stats.num_preemptions += 1

    def requeue(self, request: Request) -> None:
        """Makes a request the first to wait."""
        self.release(request, RequestStatus.WAITING)
        self.waiting.prepend(request)

    def requeue_all(self) -> None:
        """Takes every request's slot and pages. It keeps its tokens and its turn. No step may be in flight."""
        for request in reversed([*self.running, *self.loading]):
            self.requeue(request)

    def abort(self, request: Request) -> None:
        self.end(request, RequestStatus.ABORTED)

    def end(self, request: Request, status: RequestStatus) -> None:
        self.release(request, status)
        del self.requests[request.request_id]
        self.idle_prefill.add(request)
        if self.speculator:
            self.speculator.forget(request)

    def release(self, request: Request, status: RequestStatus) -> None:
        """Takes a request out of its queue, frees its slot and pages, and gives it a new status.

        A step in flight may still write to them, but it does so before any step of their next owner.
        """
        request.check_invariant()
        if request.status is RequestStatus.RUNNING:
            self.running.remove(request)
            self.policy.record_release(request)
            self.slots.free([request.slot])
            self.loras.unlock(request.lora)
            self.kv_cache.free(request)
        elif request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
        elif request.status is RequestStatus.LOADING:
            del self.loading[request]

        request.status = status
        request.slot = NO_SLOT
        request.num_computed_tokens = 0
        request.num_accepted = 0

    # A request's keys and draft tokens.

    def num_unhashed_pages(self, request: Request) -> int:
        """Counts the full pages that have no key yet. The page of a request's newest token never has one."""
        if not self.capacity.prefix_caching:
            return 0
        return request.num_full_pages(self.capacity.page_size) - len(request.page_keys)

    def hash_pages(self, request: Request, *, limit: int) -> int:
        """Gives keys to at most `limit` more pages, and returns their number."""
        num_pages = min(self.num_unhashed_pages(request), limit)
        if num_pages == 0:
            return 0

        page_size = self.capacity.page_size
        if request.page_keys:
            parent = request.page_keys[-1]
        else:
            parent = root_key(request.cache_salt, request.lora_digest, self._weights_id)
        start = len(request.page_keys) * page_size
        token_ids = request.tokens[start : start + num_pages * page_size]
        images = {image.start - start: image.digest for image in request.images}
        request.page_keys += page_keys(parent, token_ids, page_size, images)
        return num_pages

    def draft_ids(self, request: Request, batch: Batch) -> list[int]:
        """Returns the draft tokens that a request's launched row may accept."""
        source = batch.drafts.get(request)
        if source is None:
            return []
        assert self.speculator
        draft_ids = self.speculator.draft_ids(request, batch.rows[request], source)
        bitmasks = batch.bitmasks.get(request)
        return draft_ids[: len(bitmasks) - 1] if bitmasks else draft_ids

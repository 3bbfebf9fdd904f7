"""The scheduling policy: who gets the next slot, who gives one up, and whose prefill goes first.

A *group* is the requests of one API call: its `n` choices, or the prompts of its batch. A lower priority value is more
urgent. The policy changes no request, and no choice that it makes can change an output.
"""

from collections import Counter
from collections.abc import Sequence
from heapq import nsmallest
from operator import attrgetter
from typing import NamedTuple

from longstride.config.limits import MAX_PRIORITY
from longstride.config.scheduler import SchedulerOptions
from longstride.engine.capacity import Capacity
from longstride.engine.request import Request
from longstride.engine.scheduler.waiting_queue import WaitingQueue

NUM_SHARES = 8  # while others wait, a group is held to this fraction of the slots, or of the sliding windows
PASSING_FACTOR = 2  # a waiting prompt passes a running prefill that has at least this many times as much left
MAX_PASSED_STEPS = 3  # in a row, before the oldest prefill goes first in one
MAX_PASSED_ADMISSIONS = 64  # before a less urgent request is promoted


class Prefill(NamedTuple):
    """A request that has a prompt to compute, or a preempted output to recompute."""

    request: Request
    num_tokens_left: int


class SchedulingPolicy:
    """Orders requests by priority, and shares slots and steps among those of one priority. Nothing starves."""

    def __init__(self, capacity: Capacity, options: SchedulerOptions) -> None:
        self.max_prefill_row = capacity.max_batch_tokens
        if options.long_prefill_token_threshold:
            self.max_prefill_row = max(options.long_prefill_token_threshold, capacity.chunk_alignment)

        self._options = options
        self._is_fair = options.scheduling_policy != "fcfs"
        max_long_requests = min(capacity.max_running_requests, capacity.num_windows or capacity.num_slots)
        self._share = max(1, max_long_requests // NUM_SHARES)
        self._long_prefill_tokens = min(capacity.max_batch_tokens, self.max_prefill_row) // 2

        self._num_slots: Counter[int] = Counter()  # by group id, for the groups that hold any
        self._num_passed_steps = 0
        self._num_passed_admissions = 0

    # What the scheduler tells it.

    def record_start(self, request: Request) -> None:
        self._num_slots[request.group_id] += 1

    def record_release(self, request: Request) -> None:
        self._num_slots[request.group_id] -= 1
        if not self._num_slots[request.group_id]:
            del self._num_slots[request.group_id]

    def reset(self) -> None:
        self._num_slots.clear()

    # New requests.

    def priority_of(self, asked: int | None) -> int:
        """Returns a request's priority in our sign, which is vLLM's. SGLang's flag brings SGLang's sign and default."""
        options = self._options
        if asked is None:
            asked = options.default_priority_value
        if not options.enable_priority_scheduling:
            return (asked or 0) if self._is_fair else 0
        if asked is None:
            return MAX_PRIORITY + 1
        return asked if options.schedule_low_priority_values_first else -asked

    def group_of(self, asked: int) -> int:
        """Returns a request's group id. First come, first served is the order within one group."""
        return asked if self._is_fair else 0

    # Slots.

    def next_waiting(self, waiting: WaitingQueue) -> Request:
        """Returns the next request of the first group that is below its share, or else of the one with fewest slots."""
        for request in waiting.heads():
            if self._is_below_share(request):
                return request
        return min(waiting.heads(), key=lambda request: self._num_slots[request.group_id])

    def choose_victim(self, request: Request, running: Sequence[Request]) -> Request | None:
        """Returns a running request that should give way to a waiting one. `running` ends with its least urgent."""
        if self.outranks(request, running[-1]):
            return running[-1]

        most_slots = max(self._num_slots.values())
        if most_slots <= self._share or not self._is_below_share(request):
            return None
        for other in reversed(running):  # the youngest has the least to compute again
            if other.priority >= request.priority and self._num_slots[other.group_id] == most_slots:
                return other
        return None

    def outranks(self, request: Request, other: Request) -> bool:
        """Returns whether a request is so much more urgent that it preempts the other."""
        options = self._options
        is_much_more_urgent = other.priority - request.priority > options.priority_scheduling_preemption_threshold
        return is_much_more_urgent and not options.disable_priority_preemption

    def choose_paused(self, running: Sequence[Request], count: int) -> list[Request]:
        """Returns the running requests that sit out a step. Those of the largest group take turns."""
        return nsmallest(count, running, key=lambda request: (-self._num_slots[request.group_id], request.num_pauses))

    def choose_promotion(self, admitted: Request, waiting: WaitingQueue) -> Request | None:
        """Counts an admission. Returns a less urgent request, if one has been passed enough to get this priority."""
        if not waiting.has_less_urgent_than(admitted.priority):
            return None
        self._num_passed_admissions += 1
        if self._num_passed_admissions < MAX_PASSED_ADMISSIONS:
            return None

        self._num_passed_admissions = 0
        return min(waiting.firsts_less_urgent_than(admitted.priority), key=attrgetter("arrival_time"))

    # Steps.

    def is_long(self, prefill: Prefill) -> bool:
        """Returns whether a running prefill would keep a waiting request for long enough to be worth passing."""
        return prefill.num_tokens_left > self._long_prefill_tokens

    def may_pass(self, waiting: Prefill, running: Prefill) -> bool:
        """Returns whether a waiting request may start before a running prefill has ended."""
        if waiting.request.priority != running.request.priority:
            return waiting.request.priority < running.request.priority
        is_much_shorter = waiting.num_tokens_left * PASSING_FACTOR <= running.num_tokens_left
        return self._is_fair and is_much_shorter and self._is_below_share(waiting.request)

    def order_prefills(self, running: Sequence[Prefill], passing: Sequence[Prefill]) -> list[Prefill]:
        """Returns a step's prefills, most urgent and then shortest first, unless it is the turn of the oldest."""
        ordered = sorted([*running, *passing], key=self._urgency)
        oldest = min(running, key=lambda prefill: prefill.request.arrival_time)

        if ordered[0] is oldest or self._num_passed_steps == MAX_PASSED_STEPS:
            self._num_passed_steps = 0
            ordered.remove(oldest)
            return [oldest, *ordered]
        self._num_passed_steps += 1
        return ordered

    def _urgency(self, prefill: Prefill) -> tuple[int, int]:
        return prefill.request.priority, prefill.num_tokens_left if self._is_fair else 0

    def _is_below_share(self, request: Request) -> bool:
        return self._num_slots[request.group_id] < self._share

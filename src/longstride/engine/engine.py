"""The engine's entry points and its step loop (vLLM's `EngineCore`)."""

import logging
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, TypeVar

from msgspec import structs

from longstride.config.options import EngineOptions
from longstride.engine.batch import Batch
from longstride.engine.constraint_queue import ConstraintQueue
from longstride.engine.model_runner import ModelRunner, PendingResults
from longstride.engine.offloader import Offloader
from longstride.engine.protocol import (
    ConstraintFactory,
    Constraints,
    Control,
    EngineError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ErrorCode,
    Pause,
    Resume,
    Sleep,
    Stats,
    UpdateWeights,
    WakeUp,
)
from longstride.engine.request import Request
from longstride.engine.residency import Residency
from longstride.engine.scheduler.scheduler import Scheduler
from longstride.engine.speculator import Speculator
from longstride.engine.transfers import Transfers
from longstride.errors import LongstrideError, RequestError
from longstride.models.decoder import Decoder
from longstride.parallel.ranks import RankCoordinator

if TYPE_CHECKING:  # only an engine that publishes imports ZeroMQ
    from longstride.engine.kv_events.publisher import KVEventPublisher

log = logging.getLogger("longstride")

INTERRUPTED = EngineError(ErrorCode.INTERRUPTED, "an exception interrupted the engine; send the request again")
BUILD_FAILED = EngineError(ErrorCode.INTERNAL, "the request's constraints could not be built; the log has the cause")
CLOSING_WRITE_SECONDS = 10  # how long an engine that is closed goes on writing to the disk cache

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _resets_on_error(method: Callable[Concatenate["Engine", _P], _T]) -> Callable[Concatenate["Engine", _P], _T]:
    """Marks a method that changes the engine. If any exception leaves it, `Engine._reset` follows.

    A signal handler can raise between any two bytecodes, so nothing tries to undo half of the bookkeeping. The flag
    stays set until a reset has ended, so a reset that is itself interrupted is repeated by the next call.
    """

    @wraps(method)
    def guarded(engine: "Engine", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if engine._is_inconsistent:
            engine._reset()
        try:
            engine._is_inconsistent = True
            result = method(engine, *args, **kwargs)
            engine._is_inconsistent = False
            return result
        except BaseException:
            engine._is_inconsistent = True
            engine._reset()
            raise

    return guarded


class InFlightBatch(NamedTuple):
    """A batch that is launched, and whose results the host has not taken."""

    batch: Batch
    wait: PendingResults
    seconds: Callable[[], float] | None  # how long it took, if that can be told; call it after `wait`


class Engine:
    """Runs requests on one model. `startup.build_engine` makes it from its parts.

    One thread drives it, and only `stats` may be called from others. An exception that leaves a method fails every open
    request, as the next step reports, and empties the prefix cache. The outputs of an interrupted step are lost. The
    engine is then as new, unless it has several ranks and was in a step: those all stop.
    """

    def __init__(
        self,
        *,
        info: EngineInfo,
        options: EngineOptions,
        model: Decoder,
        weight_bytes: int,
        runner: ModelRunner,
        ranks: RankCoordinator,
        transfers: Transfers | None,
        speculator: Speculator | None,
        constraint_factory: ConstraintFactory | None,
        kv_events: "KVEventPublisher | None",
        residency: Residency,
    ) -> None:
        self.info = info
        self.options = options
        self.model = model
        self.weight_bytes = weight_bytes  # the target's, on this rank
        self.runner = runner
        self.ranks = ranks
        self.capacity = runner.capacity
        publish_event = kv_events.publish if kv_events else None
        self.scheduler = Scheduler(runner.capacity, options, speculator, runner.image_encoder, transfers, publish_event)

        self._stop_ranks = weakref.finalize(self, ranks.close)
        self._stop_kv_events = weakref.finalize(self, kv_events.close) if kv_events else None
        self._constraint_queue = ConstraintQueue(constraint_factory)
        self._in_flight: InFlightBatch | None = None
        self._is_stalled = False  # the latest batch had no row
        self._open_ids: set[int] = set()  # of the requests that the caller has neither aborted nor seen the end of
        self._unreported_errors: dict[int, EngineError] = {}  # by request id, those that no step has caused
        self._unreported_outputs: list[EngineOutput] = []  # of the step that was in flight when a control came
        self._residency = residency
        self._is_paused = False
        self._is_asleep = False  # it then has no runner
        self._is_flush_due = False  # one came while it slept, when the disk cache was closed
        self._control_error: str | None = None
        self._is_inconsistent = False

    @property
    def speculator(self) -> Speculator | None:
        return self.scheduler.speculator

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to report."""
        if not self._may_step:
            return bool(self._unreported_outputs or self._unreported_errors)
        return bool(self._open_ids or self._in_flight or (self._offloader and self._offloader.is_loading))

    @property
    def _may_step(self) -> bool:
        return not (self._is_paused or self._is_asleep)

    @property
    def _offloader(self) -> Offloader | None:
        return self.scheduler.kv_cache.offloader

    @_resets_on_error
    def add(self, message: EngineRequest, constraints: Constraints | None = None) -> None:
        """Queues a request. A caller in this process may bring its constraints, if it has built them already."""
        self._open_ids.add(message.request_id)
        arrival_time = time.monotonic()
        if constraints is None and (message.grammar or message.token_limits):
            self._constraint_queue.add(message, arrival_time)
        else:
            self.scheduler.add(Request.from_message(message, constraints or Constraints(), arrival_time))

    @_resets_on_error
    def abort(self, request_id: int) -> None:
        """Ends a request with no last output, and frees its slot and pages at once."""
        self._abort(request_id)

    @_resets_on_error
    def abort_all(self) -> None:
        for request_id in sorted(self._open_ids):
            self._abort(request_id)

    @_resets_on_error
    def step(self) -> list[EngineOutput]:
        """Takes one turn of the step loop. With a GPU, the outputs are those of an earlier launch, or none."""
        outputs = self._unreported_outputs
        self._unreported_outputs = []
        if self._may_step:
            outputs += self._take_step()

        while self._unreported_errors:
            request_id, error = self._unreported_errors.popitem()
            outputs.append(EngineOutput(request_id, [], finish_reason="error", error=error))
        for output in outputs:
            if output.finish_reason:
                self._open_ids.remove(output.request_id)
        return outputs

    def _take_step(self) -> list[EngineOutput]:
        if self._constraint_queue:
            self._add_built_requests()
        with self.ranks.collective_work():
            outputs = self._overlap_step()
            offloader = self._offloader
            if offloader:
                offloader.start_transfers()
                if self._is_stalled and not self._in_flight and not outputs:
                    offloader.wait()
        return outputs

    @_resets_on_error
    def run_idle_step(self) -> bool:
        """Spends one short step on bringing finished outputs into the prefix cache. Returns False if none is due."""
        batch = None if self.busy or not self._may_step else self.scheduler.schedule_idle_prefill()
        with self.ranks.collective_work():
            offloader = self._offloader
            if offloader:
                offloader.poll()
            if batch:
                self.runner.launch(batch)
                self.runner.launch_sampling(batch)()
            if offloader:
                offloader.start_transfers()
        return batch is not None

    @_resets_on_error
    def flush_cache(self) -> None:
        """Forgets every cached prefix, on the host and on disk too. Running requests are not disturbed."""
        self._flush_cache()

    def _flush_cache(self) -> None:
        self._is_flush_due = self._is_asleep
        self.scheduler.flush_cache()
        if self._offloader:
            with self.ranks.collective_work():
                self._offloader.prepare_launch()

    @_resets_on_error
    def control(self, command: Control) -> None:
        """Runs a command once the step in flight has ended. A refusal changes nothing, and `stats` reports it."""
        if self._in_flight:
            with self.ranks.collective_work():
                self._unreported_outputs += self._process(self._in_flight)
            self._in_flight = None

        self._control_error = None
        try:
            self._run_control(command)
        except LongstrideError as error:
            self.ranks.check()
            self._control_error = str(error)

    def _run_control(self, command: Control) -> None:
        match command:
            case Pause() | Resume():
                self._is_paused = isinstance(command, Pause)
            case UpdateWeights():
                self._residency.update_weights(command, None if self._is_asleep else self.runner)
                self.scheduler.forget_old_weights()
                self._flush_cache()
            case Sleep():
                self._sleep()
            case WakeUp(weights_only):
                self._wake_up(weights_only=weights_only)

    def _sleep(self) -> None:
        self._residency.check_can_sleep()
        if not self._is_asleep:
            self.scheduler.requeue_all()
            self._close_offload()
            self.scheduler.replace_caches(None)
            self._is_asleep = True
            del self.runner
        self._residency.offload_weights()

    def _wake_up(self, *, weights_only: bool) -> None:
        self._residency.restore_weights()
        if self._is_asleep and not weights_only:
            self.runner, transfers = self._residency.start_runner()
            self.scheduler.replace_caches(transfers)
            self._is_asleep = False
            if self._is_flush_due:
                self._flush_cache()

    def stats(self) -> Stats:
        scheduler = self.scheduler
        speculator = self.speculator
        offloader = self._offloader
        tree = scheduler.kv_cache.tree
        page_size = self.capacity.page_size
        return structs.replace(
            scheduler.stats,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + len(scheduler.loading) + len(self._constraint_queue),
            num_waiting_tokens=scheduler.waiting.num_prompt_tokens,
            num_free_slots=max(0, scheduler.slots.available - self.capacity.num_spare_slots),
            num_used_tokens=(tree.size - tree.available) * page_size,
            num_evictable_tokens=len(tree.evictable) * page_size,
            window_usage=scheduler.kv_cache.window_usage(),
            num_snapshots=len(tree.with_snapshot),
            host_cache_bytes=offloader.host_bytes if offloader else 0,
            disk_cache_bytes=offloader.disk_bytes if offloader else 0,
            control_error=self._control_error,
            num_accepted_by_position=scheduler.stats.num_accepted_by_position.copy(),
            num_spec_rounds=speculator.num_rounds if speculator else 0,
            num_spec_tokens=speculator.num_tokens if speculator else 0,
        )

    def close(self) -> None:
        """Stops the ranks, and frees the weights and caches. It may be called again."""
        if self._in_flight and not self.ranks.failure:
            self._in_flight.wait()
        self._in_flight = None
        self._constraint_queue.clear()
        self._close_offload()
        self._stop_ranks()
        if self._stop_kv_events:
            self._stop_kv_events()
        if self.speculator:
            self.speculator.policy.costs.save()

        self.scheduler.speculator = None
        self.scheduler.image_encoder = None
        vars(self).pop("model", None)
        vars(self).pop("runner", None)
        vars(self).pop("_residency", None)

    def _close_offload(self) -> None:
        offloader = self._offloader
        transfers = self.scheduler.transfers
        if offloader is None or transfers is None:
            return
        self.scheduler.kv_cache.offloader = None
        self.scheduler.transfers = None

        if not self._is_inconsistent:
            with suppress(LongstrideError), self.ranks.collective_work(is_step=False):  # the ranks may have stopped
                offloader.finish_writes(CLOSING_WRITE_SECONDS)
        transfers.worker.close()

    def _overlap_step(self) -> list[EngineOutput]:
        """Keeps a GPU one step ahead of the host. A CPU ends a step within its launch, so it is processed at once.

        A forward pass needs no token from the host, but a grammar's bitmask does. So the previous step's results are
        taken, and the bitmasks made, while the device runs the forward pass. Only then is the sampler launched.
        """
        start_time = time.perf_counter()
        offloader = self._offloader
        with self.runner.kernels.trace_range("schedule"):
            if offloader:
                offloader.poll()
            batch = self.scheduler.schedule()
            if offloader:
                offloader.prepare_launch()
        self._is_stalled = not batch.rows
        self.runner.launch(batch)

        previous = self._in_flight
        self._in_flight = None
        outputs = self._process(previous) if previous else []
        if batch.rows:
            batch = self.scheduler.add_late_bitmasks(batch)
            wait = self.runner.launch_sampling(batch)
            if self.runner.kernels.max_batches_in_flight == 1:
                outputs = self._process(InFlightBatch(batch, wait, lambda: time.perf_counter() - start_time))
            else:
                # Behind another step, its time is that from the other's end to its own, on the device's clock.
                lap = self.runner.kernels.lap() if self.speculator else None
                self._in_flight = InFlightBatch(batch, wait, lap if previous else None)

        if self.speculator:
            self.speculator.policy.update()
        return outputs

    def _process(self, step: InFlightBatch) -> list[EngineOutput]:
        """Waits for a step, and takes its results. Its time counts unless the vision tower ran beside it."""
        results = step.wait()
        with self.runner.kernels.trace_range("process_outputs"):
            outputs = self.scheduler.process_results(step.batch, results)

        image_encoder = self.runner.image_encoder
        has_encoded = image_encoder and image_encoder.has_worked
        if self.speculator and step.seconds and outputs and not has_encoded:
            self.speculator.record_step(step.batch, step.seconds())
        return outputs

    def _add_built_requests(self) -> None:
        """Hands the scheduler the requests whose constraints are ready. It waits only if no step could run."""
        if not self.scheduler.requests and not self._in_flight:
            self._constraint_queue.wait()

        for message, arrival_time, constraints in self._constraint_queue.pop_done():
            error = constraints.exception()
            if error is None:
                self.scheduler.add(Request.from_message(message, constraints.result(), arrival_time))
            elif isinstance(error, RequestError):
                self._unreported_errors[message.request_id] = EngineError(ErrorCode.CONSTRAINT, str(error))
            else:
                log.error("A request's constraints could not be built", exc_info=error)
                self._unreported_errors[message.request_id] = BUILD_FAILED

    def _abort(self, request_id: int) -> None:
        request = self.scheduler.requests.get(request_id)
        if request:
            self.scheduler.abort(request)
        self._constraint_queue.remove(request_id)
        self._unreported_errors.pop(request_id, None)
        self._unreported_outputs = [output for output in self._unreported_outputs if output.request_id != request_id]
        self._open_ids.discard(request_id)

    def _reset(self) -> None:
        """Drops all that an interrupted call may have left half done, such as cached pages that no step has written."""
        self._unreported_errors = dict.fromkeys(self._open_ids, INTERRUPTED)
        self._constraint_queue.clear()
        self._in_flight = None  # the device ends that step before any later one
        self.scheduler.reset()
        self._unreported_outputs = []
        if not self._is_asleep:
            self.runner.reset()
        self._is_inconsistent = False

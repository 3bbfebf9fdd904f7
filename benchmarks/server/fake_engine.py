"""An engine process that computes nothing. Every `STEP_SECONDS` it gives each open request one token."""

import os
import random
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from longstride.engine.protocol import EngineClient, EngineInfo, EngineOutput, EngineRequest, PrefillReport, Stats
from longstride.engine_process import main, messages
from longstride.engine_process.channel import Channel
from longstride.startup.sampling_defaults import NEUTRAL_SAMPLING

# Real text keeps to a few thousand tokens. Lower ids are single bytes.
_TOKEN_IDS = range(256, 8192)


class FakeEngine:
    """Implements `EngineClient`."""

    def __init__(self, vocab_size: int, step_seconds: float) -> None:
        self.info = EngineInfo(
            vocab_size=vocab_size,
            max_model_len=2**16,
            sampling_defaults=NEUTRAL_SAMPLING,
            eos_token_ids=frozenset(),
            max_running_requests=4096,
            max_batch_tokens=8192,
            kv_cache_tokens=2**24,
            page_size=16,
            has_recurrent_state=False,
            device_type="cuda",
            num_cpu_threads=0,
            speculative_algorithm=None,
            max_drafts=0,
        )
        self._step_seconds = step_seconds
        self._rng = random.Random(0)
        self._num_tokens_left: dict[int, int] = {}  # by request id
        self._new_ids: set[int] = set()
        self._last_step_time = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._num_tokens_left)

    def add(self, request: EngineRequest) -> None:
        self._num_tokens_left[request.request_id] = request.max_tokens
        self._new_ids.add(request.request_id)

    def abort(self, request_id: int) -> None:
        self._num_tokens_left.pop(request_id, None)

    def abort_all(self) -> None:
        self._num_tokens_left.clear()

    def outputs(self) -> list[EngineOutput]:
        now = time.monotonic()
        self._last_step_time = max(now, self._last_step_time + self._step_seconds)
        time.sleep(self._last_step_time - now)

        outputs = [self._next_output(request_id) for request_id in list(self._num_tokens_left)]
        self._new_ids.clear()
        return outputs

    def run_idle_step(self) -> bool:
        return False

    def stats(self) -> Stats:
        return Stats(num_running=len(self._num_tokens_left))

    def flush_cache(self) -> None:
        pass

    def check_health(self) -> None:
        pass

    def on_failure(self, callback: Callable[[], object]) -> None:
        pass

    def close(self) -> None:
        pass

    def _next_output(self, request_id: int) -> EngineOutput:
        output = EngineOutput(request_id, [self._rng.choice(_TOKEN_IDS)])
        if request_id in self._new_ids:
            output.prefill = PrefillReport(num_cached_tokens=0, queue_seconds=0, prompt_logprobs=[])

        self._num_tokens_left[request_id] -= 1
        if not self._num_tokens_left[request_id]:
            del self._num_tokens_left[request_id]
            output.finish_reason = "length"
        return output


def start_fake_engine(channel: Channel[messages.Command], cleanup: ExitStack) -> EngineClient:
    channel.receive(timeout=None)
    engine = FakeEngine(int(os.environ["VOCAB_SIZE"]), float(os.environ["STEP_SECONDS"]))
    channel.send(messages.Ready(engine.info, engine.stats()))
    return engine


if __name__ == "__main__":
    main._start_engine = start_fake_engine
    sys.exit(main.main())

"""The client of an engine in this process."""

import weakref
from collections.abc import Callable

from longstride.engine.engine import Engine
from longstride.engine.protocol import Control, EngineClient, EngineInfo, EngineOutput, EngineRequest, Stats


class InProcessClient:
    """Implements `EngineClient`. The engine has no thread of its own: each call of `outputs` runs one step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._save_costs = None
        if engine.speculator:
            # It runs if this is collected, or the interpreter exits, without `close`. It holds nothing large.
            self._save_costs = weakref.finalize(self, engine.speculator.policy.costs.save)

    @property
    def info(self) -> EngineInfo:
        return self.engine.info

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def add(self, request: EngineRequest) -> None:
        self.engine.add(request)

    def abort(self, request_id: int) -> None:
        self.engine.abort(request_id)

    def abort_all(self) -> None:
        self.engine.abort_all()

    def outputs(self) -> list[EngineOutput]:
        return self.engine.step()

    def run_idle_step(self) -> bool:
        return self.engine.run_idle_step()

    def stats(self) -> Stats:
        return self.engine.stats()

    def flush_cache(self) -> None:
        self.engine.flush_cache()

    def control(self, command: Control) -> None:
        self.engine.control(command)

    def check_health(self) -> None:
        self.engine.ranks.check()

    def on_failure(self, callback: Callable[[], object]) -> None:
        self.engine.ranks.on_failure = callback

    def close(self) -> None:
        self.engine.close()
        if self._save_costs:
            self._save_costs.detach()


def engine_of(client: EngineClient) -> Engine:
    """Returns the engine behind a client in this process, for tools that need its model or its kernels."""
    assert isinstance(client, InProcessClient)
    return client.engine

"""Output processing: follows the requests that the engine holds, and gives each its tokens."""

import time
from collections.abc import Iterable

from msgspec import structs

from longstride.engine.protocol import EngineClient, EngineOutput
from longstride.frontend.output_state import OutputState


class OutputProcessor:
    """Submits and aborts requests, and routes the engine's outputs to their states. One thread at a time uses it."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._open_states: dict[int, OutputState] = {}  # by request id
        self._held: dict[OutputState, OutputState | None] | None = None  # each with the first of its group

    @property
    def has_open_requests(self) -> bool:
        return bool(self._open_states)

    def submit(self, state: OutputState, first_of_group: OutputState | None = None) -> None:
        """Adds a request. The outputs of one API call all name its first, and are scheduled as one group."""
        if self._held is not None:
            self._held[state] = first_of_group
            return
        group_id = (first_of_group or state).request.request_id
        self._open_states[state.request.request_id] = state
        self._client.add(structs.replace(state.request, group_id=group_id))

    def abort(self, state: OutputState) -> None:
        """Ends a request in the engine, unless it has ended."""
        if self._held:
            self._held.pop(state, None)
        request_id = state.request.request_id
        if request_id in self._open_states:
            del self._open_states[request_id]
            self._client.abort(request_id)

    def abort_with_outputs(self, states: Iterable[OutputState] | None = None) -> list[OutputState]:
        """Finishes these requests, or all that the engine has, with their outputs so far. Returns those it changed."""
        candidates = self._open_states.values() if states is None else states
        unfinished = [state for state in candidates if self._is_known(state)]
        for state in unfinished:
            self.abort(state)
            state.abort()
        return unfinished

    def _is_known(self, state: OutputState) -> bool:
        return state.request.request_id in self._open_states or state in (self._held or ())

    def hold_new_requests(self) -> None:
        """Keeps requests that are submitted from now on from the engine, so that the open ones can run out."""
        self._held = self._held or {}

    def release_new_requests(self) -> None:
        held = self._held or {}
        self._held = None
        for state, first_of_group in held.items():
            self.submit(state, first_of_group)

    def abort_all(self) -> None:
        self._open_states.clear()
        self._client.abort_all()

    def process(self, outputs: Iterable[EngineOutput]) -> list[OutputState]:
        """Takes the outputs of one step or of several. Returns the states that they changed, each once."""
        now = time.monotonic()
        changed_states: dict[int, OutputState] = {}
        for output in outputs:
            state = self._open_states.get(output.request_id)
            if state is None:
                continue  # it was aborted, or ended at a stop string

            state.add(output, now)
            changed_states[output.request_id] = state
            if output.finish_reason:
                del self._open_states[output.request_id]
            elif state.is_finished:
                self.abort(state)
        return list(changed_states.values())

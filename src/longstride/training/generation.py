"""Has the target complete the prompts."""

import time
from collections import deque
from dataclasses import dataclass
from itertools import chain

import numpy as np

from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.frontend.request_builder import RequestBuilder
from longstride.training.completions import Completion, Dataset, TokenIds
from longstride.training.distributed import World
from longstride.training.progress import RunClock, progress_bar
from longstride.training.recipe import Recipe
from longstride.training.run_folder import RunFolder

HOLD_OUT_EVERY = 16  # held-out prompts lie among the others, so that a run that is cut short has both
SYNC_SECONDS = 1  # how long a process generates before all exchange what they have finished
SAVE_SECONDS = 20


@dataclass
class _Running:
    completion_id: int
    token_ids: list[int]  # the prompt's, and those generated so far


class CompletionGenerator:
    """Keeps the engine full of this process's share of the missing completions."""

    def __init__(
        self, engine: Engine, request_builder: RequestBuilder, prompts: list[TokenIds], recipe: Recipe, world: World
    ) -> None:
        self._engine = engine
        self._request_builder = request_builder
        self._prompts = prompts
        self._recipe = recipe
        self._world = world
        self._waiting: deque[int] = deque()  # completion ids
        self._running: dict[int, _Running] = {}  # by request id

    def fill(self, dataset: Dataset, folder: RunFolder, clock: RunClock, deadline: float) -> None:
        """Adds to `dataset` until it is complete. At the deadline, unfinished completions are kept as they are."""
        world = self._world
        missing_ids = self._missing_ids(dataset)
        self._waiting = deque(missing_ids[world.rank :: world.size])
        num_wanted = len(dataset.completions) + len(missing_ids)
        started_at = clock.now()
        num_tokens = 0

        is_done = not missing_ids
        with progress_bar("generating", visible=world.is_leader) as show_progress:
            while not is_done:
                new_completions = self._truncate_if_late(dataset, clock, deadline)
                is_truncated = new_completions is not None
                if new_completions is None:
                    new_completions = self._gather(self._generate_for_a_while())
                dataset.completions += new_completions
                is_done = is_truncated or len(dataset.completions) == num_wanted

                num_tokens += sum(completion.num_generated for completion in new_completions)
                fraction_done = max(len(dataset.completions) / num_wanted, clock.now() / deadline)
                note = f"{len(dataset.completions):,} completions"
                if num_tokens:
                    note += f", {num_tokens / (clock.now() - started_at):,.0f} tokens/s"
                show_progress(fraction_done, note)

                may_save = world.is_leader and dataset.has_unsaved
                if may_save and (is_done or clock.now() > dataset.saved_at + SAVE_SECONDS):
                    dataset.save(folder, clock.now())

    def _missing_ids(self, dataset: Dataset) -> list[int]:
        """Returns the completions yet to be generated. A held-out prompt gets only its greedy one."""
        present = {completion.id for completion in dataset.completions}
        missing = []
        for completion_id in range(self._recipe.answers * len(self._prompts)):
            is_wanted = self._is_greedy(completion_id) or not self._is_held_out(completion_id)
            if is_wanted and completion_id not in present:
                missing.append(completion_id)
        return missing

    def _truncate_if_late(self, dataset: Dataset, clock: RunClock, deadline: float) -> list[Completion] | None:
        """Returns every process's unfinished completions, if time is up and there is then enough to train on."""
        if not self._world.run_on_leader(lambda: clock.now() >= deadline):
            return None
        unfinished = self._gather([self._as_completion(running) for running in self._running.values()])
        unfinished = [completion for completion in unfinished if completion.anchors]
        return unfinished if Dataset(dataset.key, dataset.completions + unfinished).is_trainable else None

    def _generate_for_a_while(self) -> list[Completion]:
        """Steps the engine for SYNC_SECONDS, and returns the completions that finished."""
        finished = []
        end = time.monotonic() + SYNC_SECONDS
        while time.monotonic() < end:
            while self._waiting and len(self._running) < self._engine.capacity.max_running_requests:
                self._add_request(self._waiting.popleft())
            if not self._running:
                break

            for output in self._engine.step():
                if output.error:
                    raise output.error.to_exception()
                self._running[output.request_id].token_ids += output.token_ids
                if output.finish_reason:
                    running = self._running.pop(output.request_id)
                    finished.append(self._as_completion(running))
        return finished

    def _add_request(self, completion_id: int) -> None:
        recipe = self._recipe
        params = SamplingParams(
            max_tokens=recipe.max_tokens,
            temperature=0 if self._is_greedy(completion_id) else recipe.temperature,
            seed=recipe.seed * 2**32 + completion_id,
        )
        request = self._request_builder.build(self._prompt(completion_id).tolist(), params)
        self._running[request.request_id] = _Running(completion_id, list(request.prompt_token_ids))
        self._engine.add(request)

    def _gather(self, completions: list[Completion]) -> list[Completion]:
        return list(chain(*self._world.all_gather(completions)))

    def _as_completion(self, running: _Running) -> Completion:
        return Completion(
            id=running.completion_id,
            is_held_out=self._is_held_out(running.completion_id),
            prompt_len=len(self._prompt(running.completion_id)),
            token_ids=np.array(running.token_ids, np.int32),
        )

    def _prompt(self, completion_id: int) -> TokenIds:
        return self._prompts[completion_id % len(self._prompts)]

    def _is_greedy(self, completion_id: int) -> bool:
        return completion_id < len(self._prompts)

    def _is_held_out(self, completion_id: int) -> bool:
        prompt_index = completion_id % len(self._prompts)
        return prompt_index % HOLD_OUT_EVERY == 0 and prompt_index // HOLD_OUT_EVERY < self._recipe.held_out

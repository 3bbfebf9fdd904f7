"""Counts how long a short request waits behind a large job, and what letting it pass costs in steps and tokens.

    python -m benchmarks.engine.fair_scheduling

The real scheduler runs with no model, since its choices depend on none. The sizes are a CPU's and a GPU's defaults for
a hybrid model. Each job runs under both policies, with the short request arriving at several points of the job.
Then twenty of them arrive, evenly spread over it.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from benchmarks.common.arguments import new_parser
from benchmarks.common.tables import print_header, print_row
from longstride.config.scheduler import SchedulerOptions, SchedulingPolicyName
from longstride.engine.batch import Batch
from longstride.engine.capacity import Capacity
from longstride.engine.protocol import Constraints, EngineRequest, SamplingSpec, pack_token_ids
from longstride.engine.request import Request
from longstride.engine.scheduler.scheduler import Scheduler
from longstride.engine.step_results import StepResults
from longstride.kernels.sampling import SAMPLE_RECORD
from longstride.startup.capacity_plan import SLOTS_PER_SPARE

SHORT_PROMPT_LENGTH = 50
ARRIVAL_POINTS = (0.05, 0.3, 0.5, 0.7, 0.9)  # as fractions of the steps that the job takes alone
NUM_REPEATED_ARRIVALS = 20

_VOCABULARY = range(1000)


def new_capacity(
    *, page_size: int, max_batch_tokens: int, chunk_alignment: int, num_slots: int = 64, num_tokens: int = 2**18
) -> Capacity:
    """An alignment above 1 stands for a hybrid model."""
    is_hybrid = chunk_alignment > 1
    return Capacity(
        max_model_len=32_768,
        num_slots=num_slots + num_slots // SLOTS_PER_SPARE,
        num_spare_slots=num_slots // SLOTS_PER_SPARE,
        num_pages=num_tokens // page_size,
        page_size=page_size,
        max_batch_tokens=max_batch_tokens,
        max_batch_outputs=num_slots + max(32, chunk_alignment),
        chunk_alignment=chunk_alignment,
        tiers=(max_batch_tokens,),
        draft_tiers=(),
        prefix_caching=True,
        max_cached_pages=num_tokens // page_size,
        num_snapshots=256 if is_hybrid else 0,
        decode_kv_reusable=False,
    )


CPU = new_capacity(page_size=32, max_batch_tokens=256, chunk_alignment=16)
GPU = new_capacity(page_size=64, max_batch_tokens=2048, chunk_alignment=64)


@dataclass
class Simulation:
    """Drives a scheduler, and answers each of its batches at once with zeros."""

    capacity: Capacity
    options: SchedulerOptions = field(default_factory=SchedulerOptions)

    def __post_init__(self) -> None:
        self.scheduler = Scheduler(self.capacity, self.options)
        self.step_sizes: list[int] = []  # in tokens
        self._ids = count()
        self._random = random.Random(0)

    def random_prompt(self, length: int) -> list[int]:
        return self._random.choices(_VOCABULARY, k=length)

    def add(self, prompts: list[list[int]], max_tokens: int, priority: int | None = None) -> list[Request]:
        """Adds the requests of one API call."""
        request_ids = [next(self._ids) for _ in prompts]
        requests = []
        for request_id, prompt in zip(request_ids, prompts, strict=True):
            message = EngineRequest(
                request_id=request_id,
                packed_prompt=pack_token_ids(prompt),
                max_tokens=max_tokens,
                sampling=SamplingSpec(seed=0),
                priority=priority,
                group_id=request_ids[0],
            )
            request = Request.from_message(message, Constraints(), arrival_time=request_id)
            self.scheduler.add(request)
            requests.append(request)
        return requests

    def add_one(self, prompt_length: int, max_tokens: int = 1, priority: int | None = None) -> Request:
        [request] = self.add([self.random_prompt(prompt_length)], max_tokens, priority)
        return request

    def step(self) -> Batch:
        batch = self.scheduler.schedule()
        num_outputs = sum(row.num_outputs for row in batch.rows.values())
        results = StepResults(np.zeros(0, SAMPLE_RECORD), [0] * num_outputs, [0] * num_outputs, [])
        self.scheduler.process_results(batch, results)
        if batch.rows:
            self.step_sizes.append(sum(row.length for row in batch.rows.values()))
        return batch

    def step_until_output(self, request: Request) -> int:
        """Returns the number of steps that it took."""
        num_steps_before = len(self.step_sizes)
        while len(request.tokens) == request.prompt_length:
            self.step()
        return len(self.step_sizes) - num_steps_before

    def step_until_done(self) -> None:
        while self.scheduler.requests:
            self.step()


Job = Callable[[Simulation], object]


def long_prompt(simulation: Simulation) -> None:
    simulation.add_one(30_000, max_tokens=64)


def many_choices(simulation: Simulation) -> None:
    simulation.add([simulation.random_prompt(500)] * 64, max_tokens=128)


def large_batch(simulation: Simulation) -> None:
    simulation.add([simulation.random_prompt(100) for _ in range(640)], max_tokens=32)


JOBS: dict[str, Job] = {"30,000 tokens": long_prompt, "n=64": many_choices, "640 prompts": large_batch}


class Counts(NamedTuple):
    """What a job and its short requests took."""

    steps_to_first_token: int  # of the short request that waited longest
    num_steps: int
    num_tokens: int


def run(capacity: Capacity, policy: SchedulingPolicyName, job: Job, arrival_steps: Sequence[int]) -> Counts:
    simulation = Simulation(capacity, SchedulerOptions(scheduling_policy=policy))
    job(simulation)

    waits: dict[Request, int] = {}
    step = 0
    while simulation.scheduler.requests or step <= max(arrival_steps):
        if step in arrival_steps:
            waits[simulation.add_one(SHORT_PROMPT_LENGTH)] = 0
        for short in waits:
            waits[short] += len(short.tokens) == short.prompt_length
        simulation.step()
        step += 1
    return Counts(max(waits.values()), len(simulation.step_sizes), sum(simulation.step_sizes))


def main() -> None:
    new_parser(__doc__).parse_args()
    print_header("Sizes", "Job", "Arrives at step", "Steps to wait, fcfs", "fair", "All steps", "Computed tokens")
    for device, capacity in {"CPU": CPU, "GPU": GPU}.items():
        for name, job in JOBS.items():
            num_steps = run(capacity, "fcfs", job, arrival_steps=[0]).num_steps
            arrivals = {
                f"{int(point * num_steps)} of {num_steps}": [int(point * num_steps)] for point in ARRIVAL_POINTS
            }
            spread = [num_steps * (index + 1) // (NUM_REPEATED_ARRIVALS + 1) for index in range(NUM_REPEATED_ARRIVALS)]
            arrivals[f"{NUM_REPEATED_ARRIVALS} times"] = spread

            for label, arrival_steps in arrivals.items():
                fcfs = run(capacity, "fcfs", job, arrival_steps)
                fair = run(capacity, "fair", job, arrival_steps)
                print_row(
                    device,
                    name,
                    label,
                    fcfs.steps_to_first_token,
                    fair.steps_to_first_token,
                    f"{fair.num_steps / fcfs.num_steps - 1:+.1%}",
                    f"{fair.num_tokens / fcfs.num_tokens - 1:+.1%}",
                )


if __name__ == "__main__":
    main()

"""The training loop and its checkpoint."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.training.batches import BLOCKS_PER_GROUP, Batch, batched, collate, training_examples
from longstride.training.completions import Dataset
from longstride.training.distributed import World
from longstride.training.evaluation import Evaluation, evaluate
from longstride.training.loss import DraftLoss
from longstride.training.model import DraftModel
from longstride.training.optimizer import Optimizer
from longstride.training.progress import PeriodicTask, RunClock, progress_bar
from longstride.training.recipe import TrainingOptions
from longstride.training.run_folder import CHECKPOINT_FILE, LOG_FILE, RunFolder, Tensors
from longstride.training.target import FrozenTarget

# The learning rate warms up, stays level, and decays linearly. The level part lets a finished run be extended.
WARMUP_STEPS = 24
DECAY_FRACTION = 0.4  # of the run
MIN_RATE_FACTOR = 0.01

SAVE_SECONDS = 60
PROGRESS_SECONDS = 1  # between updates of the progress bar, since reading the loss waits for the device
LOSS_SMOOTHING = 0.9


@dataclass
class TrainerState:
    """A run's progress. It is the checkpoint's notes, so the fields' names cannot change."""

    began: float  # when training began, on the run's clock
    seconds: float = 0  # when it was last saved
    steps: int = 0
    visits: int = 0  # to completions
    tokens: int = 0  # the anchors trained on, each of which is one generated token
    finished: list[float | None] | None = None  # once it has finished: the epochs and the minutes that it was given
    log: list[dict[str, Any]] = field(default_factory=list)  # an entry for each evaluation


class _Schedule(NamedTuple):
    """What the leader decides, by its clock, before each step."""

    fraction_done: float
    should_evaluate: bool
    should_save: bool


class Trainer:
    def __init__(
        self,
        model: DraftModel,
        target: FrozenTarget,
        dataset: Dataset,
        options: TrainingOptions,
        world: World,
        state: TrainerState,
    ) -> None:
        self.model = model
        self.state = state
        self._target = target
        self._options = options
        self._world = world
        self._train_split = dataset.train_split()
        self._held_out_split = dataset.held_out_split()

        self._loss = DraftLoss(model, target, options.loss_temperature)
        self._loss_sums = torch.zeros(2, device=target.device)  # moving sums of the loss and of its weights
        self._gradients = _allocate_flat_gradients(model, target.device)
        self._peak_rate = options.learning_rate or _default_learning_rate(model.hidden_size)
        tokens_per_step = world.size * options.batch_size * options.anchors * model.recipe.block_size
        self.optimizer = Optimizer(model, tokens_per_step, target.dtype)

    def train(self, folder: RunFolder, clock: RunClock) -> None:
        """Trains until the epochs or the minutes are spent, and for at least one step."""
        if self._is_finished():
            return
        state = self.state
        state.finished = None
        evaluation = PeriodicTask(clock)
        saving = PeriodicTask(clock)
        tokens_at_start = state.tokens
        started_at = clock.now()
        shown_at = 0.0

        is_done = False
        with progress_bar("training", visible=self._world.is_leader) as show_progress:
            while not is_done:
                schedule = self._world.run_on_leader(lambda: self._schedule(clock.now(), evaluation, saving))
                is_done = schedule.fraction_done >= 1 and state.steps > 0
                if is_done:
                    state.finished = [self._options.epochs, self._options.minutes]
                else:
                    self._step(self._learning_rate(schedule.fraction_done))

                seconds_trained = clock.now() - state.began
                if schedule.should_evaluate or is_done:
                    with evaluation.running(min_interval=seconds_trained / 10):
                        self._evaluate_and_log(clock.now())
                if schedule.should_save or is_done:
                    with saving.running(min_interval=min(seconds_trained, SAVE_SECONDS)):
                        self._world.run_on_leader(lambda: self._save(folder, clock.now()))

                if is_done or clock.now() > shown_at + PROGRESS_SECONDS:
                    shown_at = clock.now()
                    tokens_per_second = (state.tokens - tokens_at_start) / (shown_at - started_at)
                    show_progress(schedule.fraction_done, self._progress_note(tokens_per_second))

    def evaluate(self) -> Evaluation:
        """Evaluates on the held-out completions, which the processes share out."""
        world = self._world
        own_completions = self._held_out_split[world.rank :: world.size]
        own_part = evaluate(self._loss, self._target, own_completions, self.model.recipe, self._options)
        return Evaluation.concatenate(world.all_gather(own_part))

    def calibration_batches(self) -> Iterator[Batch]:
        """Returns GPTQ's samples, the same in every process: some 16 rows for each input of the widest matrix."""
        recipe = self.model.recipe
        num_examples = min(len(self._train_split), math.ceil(recipe.intermediate_size / recipe.block_size))
        max_anchors = min(BLOCKS_PER_GROUP, self._options.anchors)
        examples = training_examples(self._train_split, range(num_examples), max_anchors, recipe.seed)
        return batched(examples, self._options.batch_size, self._target, recipe)

    def _is_finished(self) -> bool:
        """Whether the run has finished, and is given no more epochs or minutes than it was then."""
        if not self.state.finished:
            return False
        epochs, minutes = (limit or math.inf for limit in self.state.finished)
        return self._options.epochs <= epochs and (self._options.minutes or 0) <= minutes

    def _schedule(self, now: float, evaluation: PeriodicTask, saving: PeriodicTask) -> _Schedule:
        state = self.state
        options = self._options
        fraction_done = state.visits / (options.epochs * len(self._train_split))
        if options.minutes:
            final_seconds = 2 * (evaluation.duration + saving.duration)  # the end takes two evaluations and two saves
            training_seconds = 60 * options.minutes - final_seconds - state.began
            fraction_of_time = (now - state.began) / training_seconds if training_seconds > 0 else 1
            fraction_done = max(fraction_done, fraction_of_time)
        return _Schedule(fraction_done, should_evaluate=now >= evaluation.due_at, should_save=now >= saving.due_at)

    def _learning_rate(self, fraction_done: float) -> float:
        warmup_factor = (self.state.steps + 1) / WARMUP_STEPS
        decay_factor = max(MIN_RATE_FACTOR, (1 - fraction_done) / DECAY_FRACTION)
        return min(1, warmup_factor, decay_factor) * self._peak_rate

    def _step(self, learning_rate: float) -> None:
        state = self.state
        world = self._world
        recipe = self.model.recipe
        visits = range(state.visits, state.visits + self._options.batch_size * world.size)
        examples = training_examples(self._train_split, visits, self._options.anchors, recipe.seed)
        num_anchors = sum(len(example.anchors) for example in examples)
        batch = collate(examples[world.rank :: world.size], self._target, recipe)

        self._gradients.zero_()
        loss_sums = self._loss.backward(batch, scale=1 / num_anchors)
        world.all_reduce(self._gradients)
        self._gradients /= torch.linalg.vector_norm(self._gradients).clamp_min(1)  # clips the norm to 1
        self.optimizer.step(learning_rate)

        self._loss_sums = LOSS_SMOOTHING * self._loss_sums + loss_sums
        state.steps += 1
        state.visits = visits.stop
        state.tokens += num_anchors

    def _smoothed_loss(self) -> float | None:
        total, weight = self._loss_sums.tolist()
        return round(total / weight, 4) if weight else None

    def _progress_note(self, tokens_per_second: float) -> str:
        loss = self._smoothed_loss() or math.nan
        accept_length = self.state.log[-1]["accept_length"]
        return f"loss {loss:.3f}, accept length {accept_length:.2f}, {tokens_per_second:,.0f} tokens/s"

    def _evaluate_and_log(self, now: float) -> None:
        state = self.state
        evaluation = self.evaluate()
        if state.log and state.log[-1]["step"] >= state.steps:
            return
        entry = {
            "step": state.steps,
            "tokens": state.tokens,
            "seconds": round(now, 1),
            "loss": self._smoothed_loss(),
            "first_hit_rate": round(evaluation.first_hit_rate, 4),
            "accept_length": round(evaluation.accept_length, 4),
        }
        state.log.append(entry)

    def _save(self, folder: RunFolder, now: float) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise LongstrideError(
                "training diverged; lower --learning-rate, and run again to resume from the last save"
            )
        self.state.seconds = now
        tensors = checkpoint_tensors(self.model) | self.optimizer.moments()
        folder.write_tensors(CHECKPOINT_FILE, tensors, notes=asdict(self.state))
        folder.write_text(LOG_FILE, "".join(json.dumps(entry) + "\n" for entry in self.state.log))


def checkpoint_tensors(model: DraftModel) -> Tensors:
    """Returns the model's weights and buffers, under their names in a run's checkpoint."""
    return {f"model.{name}": tensor for name, tensor in model.state_dict().items()}


def load_checkpoint_tensors(model: DraftModel, tensors: Tensors) -> None:
    model.load_state_dict({name: tensors[f"model.{name}"] for name in model.state_dict()})


def _default_learning_rate(hidden_size: int) -> float:
    return min(5e-3, max(6e-4, 0.7 / hidden_size))


def _allocate_flat_gradients(model: DraftModel, device: torch.device) -> Tensor:
    """Makes every parameter's gradient a view of one tensor, which a single all-reduce sums."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    gradients = torch.zeros(sum(sizes), device=device)
    for parameter, part in zip(parameters, gradients.split_with_sizes(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return gradients

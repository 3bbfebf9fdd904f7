"""A whole run: check, generate, train, calibrate and export. Run again, it resumes from what its folder holds."""

import gc
import hashlib
import json
import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from longstride.checkpoint.config import ModelConfig
from longstride.config.options import EngineOptions
from longstride.engine.engine import Engine
from longstride.engine.in_process_client import engine_of
from longstride.errors import LongstrideError, format_bytes
from longstride.frontend.datasets.prompt_files import FlagNames, read_prompts
from longstride.frontend.front_end import FrontEnd
from longstride.kernels.ops.core import Kernels
from longstride.models.decoder import Decoder
from longstride.startup.model_files import ModelFiles
from longstride.training.completions import Dataset, TokenIds, encrypt_plain_files
from longstride.training.distributed import World
from longstride.training.encryption import derive_key
from longstride.training.export import Exporter
from longstride.training.generation import CompletionGenerator
from longstride.training.initialization import initialize
from longstride.training.model import DraftModel
from longstride.training.model_card import render_model_card
from longstride.training.progress import RunClock
from longstride.training.prompts import encode_prompts
from longstride.training.recipe import Recipe, TrainingOptions, choose_recipe
from longstride.training.resources import DEFAULT_MEM_FRACTION, check_disk, plan_hidden_state_cache
from longstride.training.run_folder import CHECKPOINT_FILE, CONFIG_FILE, WEIGHTS_FILE, RunFolder, Tensors
from longstride.training.target import FrozenTarget
from longstride.training.trainer import Trainer, TrainerState, checkpoint_tensors, load_checkpoint_tensors

log = logging.getLogger("longstride")

GENERATION_SHARE = 0.4  # of --minutes
DEFAULT_CPU_BATCH_SIZE = 2
DEFAULT_GPU_BATCH_SIZE = 32
IS_CHAT_BY_PROMPT_STYLE = {"auto": None, "chat": True, "raw": False}


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of `longstride draft train`."""

    model: str
    prompts: Path
    output: Path
    chat_template: str | None
    recipe_overrides: dict[str, Any]  # the fields of `Recipe` that the user set
    options: TrainingOptions
    engine_options: EngineOptions


class _Generated(NamedTuple):
    """What training takes over once the engine is closed."""

    kernels: Kernels
    target_model: Decoder
    dataset: Dataset
    saved_state: TrainerState | None  # if an earlier run began to train
    cache_bytes: int  # for the target's hidden states


def train(job: TrainingJob) -> None:
    if job.engine_options.tp_size > 1:
        raise LongstrideError("training needs the whole target in each process; leave out --tp-size, and use torchrun")

    with closing(World(job.engine_options.device)) as world, closing(RunFolder(job.output)) as folder:
        num_threads = job.engine_options.threads or world.num_cores
        batch_size = job.options.batch_size or (DEFAULT_GPU_BATCH_SIZE if world.gpus else DEFAULT_CPU_BATCH_SIZE)
        job = replace(
            job,
            options=replace(job.options, batch_size=batch_size),
            engine_options=replace(job.engine_options.without_speculation(), threads=num_threads),
        )
        try:
            with _process_settings(num_threads, is_quiet=not world.is_leader):
                _Run(job, world, folder).run()
        except torch.OutOfMemoryError:
            raise LongstrideError(
                "ran out of memory; lower --mem-fraction-static or --batch-size, and run again to resume"
            ) from None


@contextmanager
def _process_settings(num_threads: int, is_quiet: bool) -> Iterator[None]:
    """Sets torch's threads and the log level, which belong to the whole process, for the run alone."""
    callers_threads = torch.get_num_threads()
    callers_level = log.level
    torch.set_num_threads(num_threads)
    if is_quiet:
        log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        torch.set_num_threads(callers_threads)
        log.setLevel(callers_level)


class _Run:
    def __init__(self, job: TrainingJob, world: World, folder: RunFolder) -> None:
        """Reads the prompts, and checks what can be checked without the target's weights."""
        self._job = job
        self._world = world
        self._folder = folder
        self._clock = RunClock()

        stored_recipe = world.run_on_leader(lambda: folder.stored_recipe({}, job.recipe_overrides))
        default_style = stored_recipe.prompt_style if stored_recipe else Recipe.prompt_style
        is_chat = IS_CHAT_BY_PROMPT_STYLE[job.recipe_overrides.get("prompt_style", default_style)]
        self._prompts = read_prompts(job.prompts, chat=is_chat, flags=FlagNames("--prompts", "--prompt-style"))
        self._prompts_digest = _digest(json.dumps(self._prompts, sort_keys=True).encode())
        world.run_on_leader(lambda: folder.stored_recipe({"prompts": self._prompts_digest}, {}))
        self._recipe = stored_recipe or self._new_recipe()

    def run(self) -> None:
        generated = self._generate()
        dataset = generated.dataset
        if not dataset.is_trainable:
            raise LongstrideError(
                "too few completions have a second token to train and test on; "
                "give more prompts or another --prompt-style, and a new --output"
            )
        self._world.shrink_to_trainers()
        if not self._world.is_trainer:
            return

        gc.collect()  # frees the engine's caches
        seq_lens = [len(completion.token_ids) for completion in dataset.completions]
        target = FrozenTarget(
            generated.kernels,
            generated.target_model,
            self._recipe.taps,
            self._job.options.batch_size,
            max(seq_lens),
            generated.cache_bytes,
        )
        trainer = self._new_trainer(target, dataset, generated.saved_state)
        trainer.train(self._folder, self._clock)
        self._export(trainer, target, dataset, seq_lens)

    def _new_recipe(self) -> Recipe:
        target_config = ModelConfig.read(ModelFiles(self._job.model, self._job.engine_options))
        if target_config.is_embedding_model:
            raise LongstrideError(f"{self._job.model} is an embedding model, which cannot generate; choose another")
        return choose_recipe(target_config, self._job.recipe_overrides)

    def _generate(self) -> _Generated:
        """Starts the engine, claims the folder, and generates the completions that it lacks."""
        job = self._job
        world = self._world
        free_bytes = world.free_memory()
        mem_fraction = job.engine_options.mem_fraction_static or DEFAULT_MEM_FRACTION
        engine_options = job.engine_options
        if world.max_processes_per_device > 1:
            engine_options = replace(engine_options, mem_fraction_static=mem_fraction / world.max_processes_per_device)

        front_end = FrontEnd(job.model, engine_options, job.chat_template)
        with closing(engine_of(front_end.client)) as engine:
            prompts = encode_prompts(front_end, self._prompts, self._recipe, world)
            cache_bytes = 0
            if world.is_trainer:
                cache_bytes = plan_hidden_state_cache(
                    engine, self._recipe, job.options, prompts, free_bytes, mem_fraction
                )
            world.run_on_leader(lambda: self._claim_folder(engine, prompts))

            dataset, saved_state = world.run_on_leader(lambda: self._read_progress(prompts))
            self._clock.seconds_before_resume = saved_state.seconds if saved_state else dataset.saved_at
            if saved_state is None:  # once training has begun, the dataset is final
                deadline = 60 * GENERATION_SHARE * (job.options.minutes or math.inf)
                generator = CompletionGenerator(engine, front_end.request_builder, prompts, self._recipe, world)
                generator.fill(dataset, self._folder, self._clock, deadline)
            return _Generated(engine.runner.kernels, engine.model, dataset, saved_state, cache_bytes)

    def _claim_folder(self, engine: Engine, prompts: list[TokenIds]) -> None:
        check_disk(engine, self._recipe, prompts, self._folder.path)
        origin = {
            "prompts": self._prompts_digest,
            "weights": _weights_digest(engine.model),
            "tokens": _digest(b"\xff".join(prompt.tobytes() for prompt in prompts)),
        }
        self._folder.claim(origin, self._recipe)

    def _read_progress(self, prompts: list[TokenIds]) -> tuple[Dataset, TrainerState | None]:
        folder = self._folder
        key = derive_key(prompts)
        encrypt_plain_files(folder, key)
        dataset = Dataset.read(folder, key)
        state = TrainerState(**folder.read_notes(CHECKPOINT_FILE)) if folder.glob(CHECKPOINT_FILE) else None
        if dataset.completions:
            log.info("resuming with %d completions, at step %d", len(dataset.completions), state.steps if state else 0)
        return dataset, state

    def _new_trainer(self, target: FrozenTarget, dataset: Dataset, saved_state: TrainerState | None) -> Trainer:
        """Gives every process the leader's weights, whether they are new or from the checkpoint."""
        model = DraftModel(self._recipe, target.model.builder.hidden_size, target.model.vocab_size).to(target.device)

        def read_or_initialize() -> Tensors:
            if saved_state:
                return self._folder.read_tensors(CHECKPOINT_FILE)
            initialize(model, target, dataset.train_split())
            return {name: tensor.cpu() for name, tensor in checkpoint_tensors(model).items()}

        tensors = self._world.run_on_leader(read_or_initialize)
        load_checkpoint_tensors(model, tensors)
        state = saved_state or TrainerState(began=self._clock.now())
        trainer = Trainer(model, target, dataset, self._job.options, self._world, state)
        if saved_state:
            trainer.optimizer.load_moments(tensors, saved_state.steps)
        return trainer

    def _export(self, trainer: Trainer, target: FrozenTarget, dataset: Dataset, seq_lens: list[int]) -> None:
        """Rounds the weights, evaluates and calibrates them as rounded, and writes the drafter."""
        folder = self._folder
        weight_format = self._job.options.weight_format
        exporter = Exporter(trainer.model, target, weight_format)
        tensors = exporter.round_weights(trainer.calibration_batches())
        evaluation = trainer.evaluate()
        if not self._world.is_leader:
            return

        card = render_model_card(self._job.model, self._recipe, weight_format, dataset, trainer.state, evaluation)
        folder.write_tensors(WEIGHTS_FILE, tensors)
        folder.write_json(CONFIG_FILE, exporter.config(seq_lens, evaluation.calibration()))
        folder.write_model_card(card)

        file_size = format_bytes((folder.path / WEIGHTS_FILE).stat().st_size)
        print(
            f"wrote {folder.path} ({file_size}): on held-out prompts, accept length {evaluation.accept_length:.2f} "
            f"and first draft right {evaluation.first_hit_rate:.1%} of the time"
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _weights_digest(model: Decoder) -> str:
    """Digests the first values of up to 1,024 stored tensors: enough to tell a fine-tune from its base model."""
    tensors = model.builder.loader.checkpoint.tensors
    names = sorted(tensors.entries)
    data = b""
    for name in names[:: len(names) // 1024 + 1]:
        first_values = tensors.view(name).flatten()[:64]
        data += first_values.view(torch.uint8).numpy().tobytes()
    return _digest(data)

"""A whole run: check, answer, train, calibrate, export. Run again, it takes up where its folder left off."""

import gc
import hashlib
import json
import logging
import math
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.safetensors.files import WEIGHTS_FILE
from longstride.config.options import EngineOptions
from longstride.engine.in_process_client import engine_of
from longstride.errors import LongstrideError, format_bytes
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.prompt_files import Flags, read_prompts
from longstride.models.decoder import Decoder
from longstride.startup.model_files import ModelFiles
from longstride.training.answers import Answerer, Answers, encode_prompts
from longstride.training.beginning import initialize
from longstride.training.card import model_card
from longstride.training.export import Export
from longstride.training.folder import CHECKPOINT, Folder, Tensors
from longstride.training.footprint import USUAL_SHARE, check_disk, room_for_states
from longstride.training.model import DraftModel
from longstride.training.progress import Clock
from longstride.training.recipe import Effort, Recipe, choose_recipe
from longstride.training.target import Target
from longstride.training.team import Team
from longstride.training.trainer import History, Trainer

log = logging.getLogger("longstride")

ANSWERING_SHARE = 0.4  # of --minutes
CHAT = {"auto": None, "chat": True, "raw": False}


@dataclass(frozen=True)
class Job:
    model: str
    prompts: Path
    output: Path
    chat_template: str | None
    given: dict[str, Any]  # the fields of `Recipe` that the user set
    effort: Effort
    options: EngineOptions


def train(job: Job) -> None:
    if job.options.tp_size > 1:
        raise LongstrideError("training needs the whole target in each process; leave out --tp-size, and use torchrun")
    threads, level = torch.get_num_threads(), log.level
    with closing(Team(job.options.device)) as team, closing(Folder(job.output)) as folder:
        options = replace(job.options.without_speculation(), threads=job.options.threads or team.cores)
        effort = replace(job.effort, batch_size=job.effort.batch_size or (32 if team.gpus else 2))
        torch.set_num_threads(options.threads or threads)
        log.setLevel(level if team.leads else logging.ERROR)
        try:
            _Run(replace(job, options=options, effort=effort), team, folder).complete()
        except torch.OutOfMemoryError:
            raise LongstrideError(
                "ran out of memory; lower --mem-fraction-static or --batch-size, and run again to resume"
            ) from None
        finally:
            torch.set_num_threads(threads)
            log.setLevel(level)


class _Run:
    """Making one checks what can be checked without the target's weights."""

    def __init__(self, job: Job, team: Team, folder: Folder) -> None:
        self._job, self._team, self._folder, self._clock = job, team, folder, Clock()
        stored = team.decide(lambda: folder.stored_recipe({}, job.given))
        style = job.given.get("prompt_style", (stored or Recipe).prompt_style)
        self._prompts = read_prompts(job.prompts, chat=CHAT[style], flags=Flags("--prompts", "--prompt-style"))
        self._origin = {"prompts": _digest(json.dumps(self._prompts, sort_keys=True).encode())}
        team.decide(lambda: folder.stored_recipe(self._origin, {}))
        self._recipe = stored or choose_recipe(ModelConfig.read(ModelFiles(job.model, job.options)), job.given)

    def complete(self) -> None:
        job, team, folder, clock, recipe = self._job, self._team, self._folder, self._clock, self._recipe
        free, share = team.free_memory(), job.options.mem_fraction_static or USUAL_SHARE
        options = job.options if team.sharers == 1 else replace(job.options, mem_fraction_static=share / team.sharers)
        pipeline = FrontEnd(job.model, options, job.chat_template)
        with closing(engine := engine_of(pipeline.client)):
            kernels, decoder = engine.runner.kernels, engine.model
            prompts = encode_prompts(pipeline, self._prompts, recipe, team)
            encoded = {"weights": _fingerprint(decoder), "tokens": _digest(b"\xff".join(map(bytes, prompts)))}
            room = room_for_states(engine, recipe, job.effort, prompts, free, share) if team.trains else 0
            team.decide(lambda: check_disk(engine, recipe, prompts, folder.path))
            team.decide(lambda: folder.claim(self._origin | encoded, recipe))
            answers, history = team.decide(self._read_progress)
            clock.earlier = history.seconds if history else answers.seconds
            if history is None:  # once training has begun, the answers are final
                deadline = 60 * ANSWERING_SHARE * (job.effort.minutes or math.inf)
                Answerer(engine, pipeline.request_builder, prompts, recipe, team).complete(
                    answers, folder, clock, deadline
                )
        if not answers.enough:
            raise LongstrideError(
                "too few answers have a second token to train and test on; "
                "give more prompts or another --prompt-style, and a new --output"
            )
        if not team.keep_trainers():
            return
        gc.collect()  # the engine's caches
        longest = max(len(each.tokens) for each in answers.every)
        target = Target(kernels, decoder, recipe.taps, job.effort.batch_size, longest, room)
        trainer = self._new_trainer(decoder, target, answers, history)
        trainer.train(folder, clock)
        self._export(trainer, decoder, target, answers)

    def _read_progress(self) -> tuple[Answers, History | None]:
        answers, folder = Answers.read(self._folder), self._folder
        history = History(**folder.read_notes(CHECKPOINT)) if folder.names(CHECKPOINT) else None
        if answers.every:
            log.info("resuming with %d answers, at step %d", len(answers.every), history.steps if history else 0)
        return answers, history

    def _new_trainer(self, decoder: Decoder, target: Target, answers: Answers, history: History | None) -> Trainer:
        team, effort = self._team, self._job.effort
        model = DraftModel(self._recipe, decoder.build.hidden_size, decoder.vocab_size).to(target.device)

        def begin() -> Tensors:
            initialize(model, target, answers.usable(False))
            return {f"model.{name}": tensor.cpu() for name, tensor in model.state_dict().items()}

        tensors = team.decide((lambda: self._folder.read_tensors(CHECKPOINT)) if history else begin)
        model.load_state_dict({name: tensors[f"model.{name}"] for name in model.state_dict()})
        trainer = Trainer(model, target, answers, effort, team, history or History(began=self._clock()))
        if history:
            trainer.optimizer.restore(tensors, history.steps)
        return trainer

    def _export(self, trainer: Trainer, decoder: Decoder, target: Target, answers: Answers) -> None:
        job, folder = self._job, self._folder
        export = Export(trainer.model, target, job.effort.weight_format, trainer.samples())
        scores = trainer.score()
        if not self._team.leads:
            return
        folder.write_tensors(WEIGHTS_FILE, export.tensors)
        lengths = [len(each.tokens) for each in answers.every]
        config = export.config(decoder.num_layers, decoder.max_model_len, lengths, scores.calibration())
        folder.write_json("config.json", config)
        folder.write_card(model_card(job.model, self._recipe, job.effort, answers, trainer.history, scores))
        print(
            f"wrote {folder.path} ({format_bytes((folder.path / WEIGHTS_FILE).stat().st_size)}): on held-out prompts, "
            f"accept length {scores.accept_length:.2f} and first draft right {scores.first_hit_rate:.1%} of the time"
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _fingerprint(target: Decoder) -> str:
    """Of the first bytes of some stored tensors: enough to tell a fine-tune from its base, wherever it lies."""
    tensors = target.build.loader.checkpoint.tensors
    names = sorted(tensors.entries)
    starts = (tensors.view(name).flatten()[:64].view(torch.uint8) for name in names[:: len(names) // 1024 + 1])
    return _digest(b"".join(start.numpy().tobytes() for start in starts))

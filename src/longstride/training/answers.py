"""The target answers the prompts. Only tokens are stored."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.request import Chat
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.prompt_files import Prompt
from longstride.frontend.request_builder import RequestBuilder
from longstride.training.folder import Folder
from longstride.training.progress import Clock, bar
from longstride.training.recipe import Recipe
from longstride.training.team import Team

log = logging.getLogger("longstride")

HOLD_EVERY = 16  # held-out prompts lie among the others, so that a run that is cut short has both
TURN_SECONDS, SAVE_SECONDS = 1, 20

Tokens = NDArray[np.int32]


class Answer(NamedTuple):
    job: int  # the number of the answer to its prompt, times the prompts, plus the prompt's place
    held_out: bool
    prompt_length: int
    tokens: Tokens  # the prompt's too

    @property
    def anchors(self) -> range:
        """The positions of the generated tokens that another follows."""
        return range(self.prompt_length, len(self.tokens) - 1)


@dataclass
class Answers:
    every: list[Answer] = field(default_factory=list)
    seconds: float = 0  # of the run, when the last were saved
    files: int = 0

    def usable(self, held_out: bool) -> list[Answer]:
        return sorted(each for each in self.every if each.anchors and each.held_out == held_out)

    @property
    def enough(self) -> bool:
        return bool(self.usable(True) and self.usable(False))

    @classmethod
    def read(cls, folder: Folder) -> "Answers":
        answers = cls()
        for name in folder.names("run/answers-*.safetensors"):
            tensors, notes = folder.read_tensors(name), folder.read_notes(name)
            index = tensors["index"].numpy()
            pieces = np.split(tensors["tokens"].numpy(), index[:-1, 3].cumsum())
            for (job, held_out, prompt_length, _), tokens in zip(index.tolist(), pieces, strict=True):
                answers.every.append(Answer(job, bool(held_out), prompt_length, tokens))
            answers.seconds, answers.files = notes["seconds"], int(name.split("-")[1].split(".")[0])
        return answers

    def save(self, folder: Folder, first: int) -> None:
        """Those from the `first` on."""
        new = self.every[first:]
        index = torch.tensor([(each.job, each.held_out, each.prompt_length, len(each.tokens)) for each in new])
        tensors = {"index": index, "tokens": torch.from_numpy(np.concatenate([each.tokens for each in new]))}
        self.files += 1
        folder.write_tensors(f"run/answers-{self.files:06}.safetensors", tensors, {"seconds": self.seconds})


def encode_prompts(pipeline: FrontEnd, prompts: list[Prompt], recipe: Recipe, team: Team) -> list[Tokens]:
    """The distinct ones that are short enough, shuffled. A repeated one could be both held out and trained on."""
    limit = min(recipe.max_prompt_tokens, pipeline.info.max_model_len - 2)
    share = slice(len(prompts) * team.rank // team.size, len(prompts) * (team.rank + 1) // team.size)
    parts = team.gather([_encode(pipeline, prompt, limit) for prompt in prompts[share]])
    encoded, long = {}, 0
    for number, tokens in enumerate(chain(*parts), 1):
        if isinstance(tokens, str):
            raise LongstrideError(f"prompt {number} of --prompts: {tokens}")
        if tokens is None:
            long += 1
        else:
            encoded[tokens.tobytes()] = tokens
    if long:
        log.warning("left out %d prompts of more than %d tokens; see --max-prompt-tokens", long, limit)
    if len(encoded) < 2:
        raise LongstrideError(f"--prompts has {len(encoded)} distinct prompts that fit; give at least 2, or thousands")
    distinct = list(encoded.values())
    return [distinct[index] for index in np.random.RandomState(recipe.seed).permutation(len(distinct))]


def _encode(pipeline: FrontEnd, prompt: Prompt, limit: int) -> Tokens | str | None:
    """Its tokens, or what is wrong with it, or None if it is too long."""
    try:
        if "messages" in prompt:
            tokens = pipeline.render(Chat(prompt["messages"]), any_length=True).token_ids
        else:
            tokens = pipeline.tokenizer.encode(text) if isinstance(text := prompt["prompt"], str) else text
        if len(tokens) > limit:
            return None
        pipeline.request_builder.build(tokens, SamplingParams(seed=0))
    except RequestError as error:
        untemplated = "messages" in prompt and not pipeline.template.text
        return str(error) + "; with --prompt-style raw, text needs no chat template" * untemplated
    return np.array(tokens, np.int32)


class Answerer:
    """Keeps the engine full of one process's share of the jobs that are not done."""

    def __init__(
        self, engine: Engine, builder: RequestBuilder, prompts: list[Tokens], recipe: Recipe, team: Team
    ) -> None:
        self._engine, self._prompts, self._recipe, self._team = engine, prompts, recipe, team
        self._builder = builder
        self._running: dict[int, tuple[int, list[int]]] = {}  # by request id: its job and its tokens so far

    def complete(self, answers: Answers, folder: Folder, clock: Clock, deadline: float) -> None:
        """Adds to `answers` until all are there. At the deadline, unfinished ones are kept as far as they got."""
        team, done = self._team, {each.job for each in answers.every}
        every = range(self._recipe.answers * len(self._prompts))
        left = [job for job in every if job not in done and (job < len(self._prompts) or not self._held_out(job))]
        jobs, total = iter(left[team.rank :: team.size]), len(done) + len(left)
        saved, began, tokens = len(done), clock(), 0
        with bar("answering", team.leads) as show:
            while len(answers.every) < total:
                late = team.decide(lambda: clock() >= deadline)
                unfinished = [self._answer(*pair) for pair in self._running.values()] if late else []
                unfinished = [each for part in team.gather(unfinished) for each in part if each.anchors]
                ended = late and Answers(answers.every + unfinished).enough
                new = unfinished if ended else [each for part in team.gather(self._turn(jobs)) for each in part]
                answers.every += new
                tokens += sum(len(each.tokens) - each.prompt_length for each in new)
                share = max(len(answers.every) / total, clock() / deadline)
                speed = f", {tokens / (clock() - began):,.0f} tokens/s" if tokens else ""
                show(share, f"{len(answers.every):,} answers{speed}")
                ended |= len(answers.every) == total
                if team.leads and len(answers.every) > saved and (ended or clock() > answers.seconds + SAVE_SECONDS):
                    answers.seconds = clock()
                    answers.save(folder, saved)
                    saved = len(answers.every)
                if ended:
                    break

    def _turn(self, jobs: Iterator[int]) -> list[Answer]:
        engine, finished, until = self._engine, [], time.monotonic() + TURN_SECONDS
        while time.monotonic() < until:
            while len(self._running) < engine.capacity.num_slots and (job := next(jobs, None)) is not None:
                request = self._builder.build(self._prompts[job % len(self._prompts)].tolist(), self._params(job))
                self._running[request.request_id] = (job, list(request.prompt_token_ids))
                engine.add(request)
            if not self._running:
                break
            for output in engine.step():
                if output.error:
                    raise output.error.to_exception()
                _, tokens = self._running[output.request_id]
                tokens += output.token_ids
                if output.finish_reason:
                    finished.append(self._answer(*self._running.pop(output.request_id)))
        return finished

    def _params(self, job: int) -> SamplingParams:
        recipe = self._recipe
        temperature = recipe.temperature if job >= len(self._prompts) else 0
        return SamplingParams(max_tokens=recipe.max_tokens, temperature=temperature, seed=recipe.seed * 2**32 + job)

    def _held_out(self, job: int) -> bool:
        turn, place = divmod(job % len(self._prompts), HOLD_EVERY)
        return place == 0 and turn < self._recipe.held_out

    def _answer(self, job: int, tokens: list[int]) -> Answer:
        prompt_length = len(self._prompts[job % len(self._prompts)])
        return Answer(job, self._held_out(job), prompt_length, np.array(tokens, np.int32))

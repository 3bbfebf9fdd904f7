"""GSM8K's grade-school word problems: where they come from, how they are asked and how an answer is read."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from longstride.bench.download import cached
from longstride.errors import LongstrideError
from longstride.frontend.datasets.records import read_records
from longstride.frontend.prompt_files import Prompt

log = logging.getLogger("longstride")

PUBLIC_URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl"
PUBLIC_SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
STOP = "Question"  # a continued text goes on to make up the next one

# A dash after a digit or a bracket is a subtraction, and a comma belongs to a number only before three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    number: Decimal


def public_set() -> Path:
    return cached(PUBLIC_URL, PUBLIC_SHA256, "gsm8k-test.jsonl")


def read_problems(file: Path) -> list[Problem]:
    example = '{"question": "What is 2 + 3?", "answer": "2 + 3 = 5\\n#### 5"}'
    return read_records(file, _problem, example, "--dataset-path")


def split(problems: Sequence[Problem], shots: int, count: int | None) -> tuple[Sequence[Problem], Sequence[Problem]]:
    """The first problems are the worked examples. Neither they nor their repeats are scored."""
    shown = {_words(problem) for problem in problems[:shots]}
    scored = [problem for problem in problems[shots:] if _words(problem) not in shown]
    if not scored:
        raise LongstrideError(f"the dataset has no question besides its {shots} shots; add some or lower --num-shots")
    if count and count > len(scored):
        log.warning("the dataset has only %d questions besides its shots", len(scored))
    return problems[:shots], scored[:count]


def prompt(shots: Sequence[Problem], problem: Problem, *, chat: bool) -> Prompt:
    if chat:
        turns = [turn for shot in shots for turn in (("user", shot.question), ("assistant", shot.solution))]
        return {"messages": [{"role": role, "content": text} for role, text in [*turns, ("user", problem.question)]]}
    worked = "".join(f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in shots)
    return {"prompt": f"{worked}Question: {problem.question}\nAnswer:", "stop": [STOP]}


def final_number(answer: str) -> Decimal | None:
    """The number that a line of `####` or a last \\boxed{} gives, and failing those the last one."""
    text = answer.rpartition("</think>")[2].replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$")
    # Markdown's headings start with #### too.
    marked = re.findall(r"####\W*?(-?\$?[\d.,]*\d)(?![\d.,]*[.):] +\S)", text)[:1] or text.split("\\boxed")[1:][-1:]
    numbers = _NUMBER.findall("".join(marked))[:1] or _NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def _problem(values: dict[str, Any]) -> Problem:
    question, answer = values.get("question"), values.get("answer")
    if not isinstance(question, str) or not question.strip() or answer is None:
        raise ValueError(f"needs a question and an answer, not empty; its keys are {list(values)}")
    solution = "\n".join(str(answer).strip().splitlines())
    last = solution.rpartition("####")[2].strip()
    # Stricter than for a model's answer: "1.234,5" or "3 or 4" would be scored against the wrong number.
    if not _NUMBER.fullmatch(last.removeprefix("$")) or (number := final_number(last)) is None:
        raise ValueError(
            f"has an answer that ends in {json.dumps(last[-30:])}; give a number such as -1234.5, alone or after ####"
        )
    return Problem("\n".join(question.strip().splitlines()), solution, number)


def _words(problem: Problem) -> tuple[str, ...]:
    return tuple(problem.question.casefold().split())

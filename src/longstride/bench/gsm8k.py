"""Reads GSM8K's grade-school word problems, makes few-shot prompts of them, and finds the number in a completion."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from longstride.bench.download import download_dataset
from longstride.errors import LongstrideError
from longstride.frontend.datasets.prompt_files import PromptBody
from longstride.frontend.datasets.records import read_records

log = logging.getLogger("longstride")

PUBLIC_URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl"
PUBLIC_SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
STOP_STRING = "Question"  # a completion would otherwise go on to make up the next question

_EXAMPLE_RECORD = '{"question": "What is 2 + 3?", "answer": "2 + 3 = 5\\n#### 5"}'
_UNICODE_MINUS = "\u2212"

_NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - \$? )?                      # a sign; after a digit or a bracket, a dash is a subtraction
    (?: \d+ (?: ,\d{3}(?!\d) )* (?: \.\d+ )?     # a comma belongs to a number only before three digits
      | (?<![\w.]) \.\d+ )
    """,
    re.ASCII | re.VERBOSE,
)
_MARKED_NUMBER = re.compile(
    r"""
    [#]{4} \W*? ( -? \$? [\d.,]* \d )
    (?! [\d.,]* [.):] [ ]+ \S )                  # but not a numbered heading in Markdown
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    number: Decimal  # the solution's result


class FewShotSplit(NamedTuple):
    shots: Sequence[Problem]  # shown with their solutions
    scored: Sequence[Problem]


def fetch_public_test_set() -> Path:
    """Returns the file of the public test set, which is downloaded the first time."""
    return download_dataset(PUBLIC_URL, PUBLIC_SHA256, "gsm8k-test.jsonl")


def read_problems(file: Path) -> list[Problem]:
    return read_records(file, _parse_problem, _EXAMPLE_RECORD, "--dataset-path")


def split_few_shot(problems: Sequence[Problem], num_shots: int, num_questions: int | None) -> FewShotSplit:
    """Takes the first problems as the shots. Neither they nor their repeats are scored."""
    shots = problems[:num_shots]
    shown_questions = {_normalized_question(shot) for shot in shots}
    scored = [problem for problem in problems[num_shots:] if _normalized_question(problem) not in shown_questions]

    if not scored:
        raise LongstrideError(
            f"the dataset has no question besides its {num_shots} shots; add some or lower --num-shots"
        )
    if num_questions and num_questions > len(scored):
        log.warning("the dataset has only %d questions besides its shots", len(scored))
    return FewShotSplit(shots, scored[:num_questions])


def few_shot_prompt(shots: Sequence[Problem], problem: Problem, *, chat: bool) -> PromptBody:
    """Returns the fields of a request that shows the shots and then asks the problem's question."""
    if chat:
        messages = []
        for shot in shots:
            messages.append({"role": "user", "content": shot.question})
            messages.append({"role": "assistant", "content": shot.solution})
        messages.append({"role": "user", "content": problem.question})
        return {"messages": messages}

    text = ""
    for shot in shots:
        text += f"Question: {shot.question}\nAnswer: {shot.solution}\n\n"
    text += f"Question: {problem.question}\nAnswer:"
    return {"prompt": text, "stop": [STOP_STRING]}


def final_number(completion: str) -> Decimal | None:
    """Returns the number after `####` or in the last \\boxed{}, or else the last number. Reasoning is ignored."""
    _, _, text = completion.rpartition("</think>")
    text = text.replace(_UNICODE_MINUS, "-")
    text = text.replace("{,}", ",").replace("\\$", "$")  # LaTeX

    marked_numbers = _NUMBER.findall(_marked_text(text))
    if marked_numbers:
        return _to_decimal(marked_numbers[0])

    numbers = _NUMBER.findall(text)
    if numbers:
        return _to_decimal(numbers[-1])
    return None


def _marked_text(text: str) -> str:
    """Returns the part of a text that is marked as its result, or nothing."""
    match = _MARKED_NUMBER.search(text)
    if match:
        return match[1]

    _, marker, boxed_text = text.rpartition("\\boxed")
    return boxed_text if marker else ""


def _to_decimal(number: str) -> Decimal:
    return Decimal(number.replace("$", "").replace(",", ""))


def _parse_problem(record: dict[str, Any]) -> Problem:
    question = record.get("question")
    answer = record.get("answer")
    if not isinstance(question, str) or not question.strip() or answer is None:
        raise ValueError(f"needs a question and an answer, not empty; its keys are {list(record)}")

    solution = _normalize_newlines(str(answer))
    _, _, result = solution.rpartition("####")
    result = result.strip()

    # This is stricter than for a completion, since "1.234,5" or "3 or 4" would be scored against the wrong number.
    is_one_number = _NUMBER.fullmatch(result.removeprefix("$"))
    number = final_number(result)
    if not is_one_number or number is None:
        ending = json.dumps(result[-30:])
        raise ValueError(f"has an answer that ends in {ending}; give a number such as -1234.5, alone or after ####")
    return Problem(_normalize_newlines(question), solution, number)


def _normalize_newlines(text: str) -> str:
    return "\n".join(text.strip().splitlines())


def _normalized_question(problem: Problem) -> str:
    return " ".join(problem.question.casefold().split())

"""Training a drafter for a GGUF file."""

import pytest

from longstride.cli import main
from longstride.config.sampling_params import SamplingParams
from longstride.training.card import _names
from tests.checkpoint.gguf.files import convert
from tests.engines import answers, new_engine
from tests.training.runs import line, with_drafter, write_target


def test_a_drafter_is_trained_and_served_with_the_file(tmp_path):
    write_target(tmp_path, prompts=20)
    file, output = convert(tmp_path, tmp_path / "Tiny-Q4_0.gguf", "qwen3_5", "Q4_0"), tmp_path / "drafter"
    assert main([str(file) if word == str(tmp_path) else word for word in line(tmp_path, output)]) == 0
    card, jobs = (output / "README.md").read_text(), [([1, 2], SamplingParams(max_tokens=9, seed=0))]
    assert "serve Tiny-Q4_0.gguf " in card and tmp_path.name not in card
    assert answers(with_drafter(file, output), jobs) == answers(new_engine(file, threads=1), jobs)


@pytest.mark.parametrize("choice", ["", ":Q4_K_M", ":BF16/x.gguf"])
def test_a_card_names_the_repository_and_no_path(tmp_path, choice):
    assert _names(f"{tmp_path}{choice}") == (tmp_path.name + choice, None)
    assert _names(f"owner/name{choice}") == (f"owner/name{choice}", "owner/name")

"""Training a drafter for a GGUF file."""

import pytest

from longstride.cli import main
from longstride.config.sampling_params import SamplingParams
from longstride.training.model_card import name_target
from tests.checkpoint.formats.gguf.converter import convert
from tests.engines import completions, new_engine
from tests.training.runs import new_drafting_engine, train_arguments, write_target


def test_a_drafter_is_trained_and_served_with_the_file(tmp_path):
    write_target(tmp_path, prompts=20)
    file = convert(tmp_path, tmp_path / "Tiny-Q4_0.gguf", "qwen3_5", "Q4_0")
    drafter_folder = tmp_path / "drafter"
    argv = [str(file) if arg == str(tmp_path) else arg for arg in train_arguments(tmp_path, drafter_folder)]

    assert main(argv) == 0

    model_card = (drafter_folder / "README.md").read_text()
    assert "serve Tiny-Q4_0.gguf " in model_card
    assert tmp_path.name not in model_card
    jobs = [([1, 2], SamplingParams(max_tokens=9, seed=0))]
    assert completions(new_drafting_engine(file, drafter_folder), jobs) == completions(
        new_engine(file, threads=1), jobs
    )


@pytest.mark.parametrize("selector", ["", ":Q4_K_M", ":BF16/x.gguf"])
def test_a_model_card_names_the_repository_and_no_local_path(tmp_path, selector):
    assert name_target(f"{tmp_path}{selector}") == (tmp_path.name + selector, None)
    assert name_target(f"owner/name{selector}") == (f"owner/name{selector}", "owner/name")

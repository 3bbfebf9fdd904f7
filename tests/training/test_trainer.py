"""Training makes a drafter better, and a run reports what the engine then achieves."""

import pytest
from safetensors.torch import load_file

from longstride.config.sampling_params import SamplingParams
from tests.engines import generate, random_prompt
from tests.speculation.drafters import accept_length, add_tensors
from tests.training.runs import (
    MAX_TOKENS,
    NUM_DRAFTS,
    new_drafting_engine,
    read_config,
    read_dataset,
    read_log,
    train,
    write_target,
)


def write_learnable_target(folder):
    """Weakens the layers. At full strength, a random model's completions are too chaotic to be learnt in seconds."""
    write_target(folder, prompts=300)
    tensors = load_file(folder / "model.safetensors")
    output_projections = [name for name in tensors if name.endswith(("o_proj.weight", "out_proj.weight"))]
    add_tensors(folder, {name: tensors[name] / 20 for name in output_projections})


def measure_accept_length(target, drafter, prompts):
    engine = new_drafting_engine(target, drafter)
    generate(engine, [(prompt, SamplingParams(max_tokens=MAX_TOKENS, temperature=0)) for prompt in prompts])
    return accept_length(engine)


def test_the_accept_length_rises_on_a_hybrid_target_and_is_reported_truly(tmp_path, capsys):
    write_learnable_target(tmp_path)
    output = tmp_path / "drafter"
    unseen_prompts = [random_prompt(7, seed) for seed in range(1000, 1030)]
    train(tmp_path, output, epochs=0.01)
    assert measure_accept_length(tmp_path, output, unseen_prompts) < 1.1
    train(tmp_path, output, epochs=3, learning_rate=0.01)
    assert measure_accept_length(tmp_path, output, unseen_prompts) > 1.3

    log = read_log(output)
    assert log[-1]["first_hit_rate"] > log[0]["first_hit_rate"] + 0.2
    assert log[-1]["loss"] < log[0]["loss"]
    token_counts = [entry["tokens"] for entry in log]
    assert token_counts == sorted(set(token_counts))

    held_out = read_dataset(tmp_path, output).held_out_split()
    held_out_prompts = [completion.token_ids[: completion.prompt_len] for completion in held_out]
    measured = measure_accept_length(tmp_path, output, held_out_prompts)
    printed = capsys.readouterr().out.rpartition("accept length ")[2][:4]
    assert len(held_out) == 19
    assert log[-1]["accept_length"] == pytest.approx(measured, abs=0.02)
    assert float(printed) == pytest.approx(measured, abs=0.02)
    assert printed in (output / "README.md").read_text()
    assert len(read_config(output)["longstride"]["calibration"]) == NUM_DRAFTS

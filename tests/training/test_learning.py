import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.training import objective
from longstride.training.answers import Answer, Answers
from longstride.training.batches import collate, training_items
from longstride.training.folder import Folder
from longstride.training.model import DraftModel
from longstride.training.optimizer import Optimizer
from longstride.training.recipe import Recipe, choose_recipe
from longstride.training.scores import Scores
from longstride.training.target import Target
from tests.engines import new_engine, random_prompt
from tests.speculation.drafters import add_tensors
from tests.training.runs import accept_length, read_log, train, with_drafter, write_target


def test_the_accept_length_rises_on_a_hybrid_target(tmp_path, capsys):
    write_target(tmp_path, prompts=300)
    # With layers at full strength, a random model's answers are too chaotic to be learnt in seconds.
    stored = load_file(tmp_path / "model.safetensors")
    add_tensors(
        tmp_path, {name: x / 20 for name, x in stored.items() if name.endswith(("o_proj.weight", "out_proj.weight"))}
    )
    output, unseen = tmp_path / "drafter", [random_prompt(7, seed) for seed in range(1000, 1030)]
    train(tmp_path, output, epochs=0.01)
    before = accept_length(with_drafter(tmp_path, output), unseen)
    train(tmp_path, output, epochs=3, learning_rate=0.01)
    after = accept_length(with_drafter(tmp_path, output), unseen)
    assert before < 1.1 and after > 1.3

    # What the run says of its held-out prompts is what the engine then does with them.
    held_out = Answers.read(Folder(output)).usable(True)
    measured = accept_length(with_drafter(tmp_path, output), [each.tokens[: each.prompt_length] for each in held_out])
    first, *_, last = log = read_log(output)
    assert len(held_out) == 19 and last["accept_length"] == pytest.approx(measured, abs=0.02)
    assert last["first_hit_rate"] > first["first_hit_rate"] + 0.2 and last["loss"] < first["loss"]
    assert [entry["tokens"] for entry in log] == sorted({entry["tokens"] for entry in log})
    stated = capsys.readouterr().out.rpartition("accept length ")[2][:4]
    assert float(stated) == pytest.approx(measured, abs=0.02) and stated in (output / "README.md").read_text()
    assert len(json.loads((output / "config.json").read_text())["longstride"]["calibration"]) == 4


def test_calibration_finds_each_places_true_odds_among_chains_that_reach_it():
    chance, truth = np.random.default_rng(0), np.array([(0.5, 1.0), (2.0, -1.5)])
    odds = chance.normal(size=(20_000, 2)) * 2
    hits = chance.random(odds.shape) < 1 / (1 + np.exp(-odds * truth[:, 0] - truth[:, 1]))
    hits[~hits[:, 0], 1] = True
    np.testing.assert_allclose(Scores([len(odds)], hits, odds).calibration(), truth, atol=0.1)
    assert Scores([9], np.zeros((9, 2), bool), odds[:9]).calibration()[1] == (1, 0)


@pytest.mark.parametrize(("dtype", "temperature"), [(torch.float32, 0.5), (torch.bfloat16, 1)])
def test_the_loss_in_chunks_has_the_gradients_of_its_formula(tmp_path, monkeypatch, dtype, temperature):
    """In bfloat16 too, as on a GPU."""
    write_target(tmp_path)
    monkeypatch.setattr(objective, "chunk_logits", lambda _: 1)
    engine, recipe = new_engine(tmp_path), choose_recipe(ModelConfig.read(ModelSource(tmp_path)), {})
    model, target = DraftModel(recipe, 64, 203), Target(engine.runner.kernels, engine.model, recipe.taps, 2, 60, 0)
    answers = [Answer(n, False, 3, np.array(random_prompt(n, n), np.int32)) for n in (60, 9)]
    batch = collate(training_items(answers, range(2), 40, seed=0), target, recipe.drafts, recipe.block)

    features = model(batch, target.embedding)
    logits = model.logits(features, target.head) / temperature
    finals = batch.states[batch.sources, -64:].float() / temperature
    distance = torch.linalg.vector_norm(logits.softmax(1) - (finals @ target.head.T).softmax(1), 1, dim=1)
    losses = 0.1 * F.cross_entropy(logits, batch.labels, reduction="none") + 0.9 * distance
    losses += F.binary_cross_entropy(model.odds(features).sigmoid(), 1 - distance.detach() / 2, reduction="none")
    loss = losses @ (-batch.places / 4).exp()
    expected = torch.autograd.grad(loss, list(model.parameters()))

    target.dtype, target.head, target.embedding = dtype, target.head.to(dtype), target.embedding.to(dtype)
    total = objective.Objective(model, target, temperature).backward(batch, 1)[0]
    tolerance = 10 * torch.finfo(dtype).eps + 1e-5
    assert len(features) > 256 and total.item() == pytest.approx(loss.item(), rel=tolerance)
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert (parameter.grad - gradient).norm() < tolerance * gradient.norm()


@pytest.mark.parametrize("rows", [8, 8000])
def test_the_optimiser_steps_as_torchs_muon_and_adamw_do(rows):
    """Muon takes the backbone's matrices, and only in large steps."""
    torch.manual_seed(0)
    ours = DraftModel(Recipe("dspark", 4, 2, 96, 2, 1, 16, 32, [0, 1], 50), 32, 50)
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    backbone = [each for each in (theirs.fc.weight, *theirs.layers.parameters()) if each.dim() == 2 and rows > 8]
    others = [each for each in theirs.parameters() if all(each is not matrix for matrix in backbone)]
    references = [torch.optim.AdamW(others, 0.01, (0.9, 0.95), weight_decay=0)]
    references += [torch.optim.Muon(backbone, 0.01, adjust_lr_fn="match_rms_adamw")] if backbone else []
    optimizer = Optimizer(ours, rows, torch.float32)
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        optimizer.step(0.01)
        for reference in references:
            reference.step()
    for first, mine, other in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        assert (mine - other).norm() < 0.05 * (other - first).norm()  # torch orthogonalises in bfloat16

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.training import loss
from longstride.training.batches import collate, training_examples
from longstride.training.completions import Completion
from longstride.training.model import DraftModel
from longstride.training.recipe import choose_recipe
from longstride.training.target import FrozenTarget
from tests.engines import new_engine, random_prompt
from tests.speculation.drafters import HIDDEN_SIZE, VOCAB_SIZE
from tests.training.runs import write_target


def loss_by_formula(model, target, batch, temperature):
    features = model(batch, target.embedding)
    logits = model.logits(features, target.lm_head) / temperature
    final_states = batch.hidden_states[batch.context_indices, -HIDDEN_SIZE:].float() / temperature
    target_probs = (final_states @ target.lm_head.T).softmax(1)

    l1_distance = torch.linalg.vector_norm(logits.softmax(1) - target_probs, 1, dim=1)
    losses = 0.1 * F.cross_entropy(logits, batch.labels, reduction="none") + 0.9 * l1_distance
    accept_rate = 1 - l1_distance.detach() / 2
    losses += F.binary_cross_entropy(model.confidence(features).sigmoid(), accept_rate, reduction="none")
    return losses @ (-batch.draft_positions / 4).exp()


@pytest.mark.parametrize(("dtype", "temperature"), [(torch.float32, 0.5), (torch.bfloat16, 1)])
def test_the_chunked_loss_has_the_gradients_of_its_formula(tmp_path, monkeypatch, dtype, temperature):
    """A GPU computes in bfloat16."""
    write_target(tmp_path)
    monkeypatch.setattr(loss, "logits_per_chunk", lambda device: 1)
    engine = new_engine(tmp_path)
    recipe = choose_recipe(ModelConfig.read(ModelSource(tmp_path)), {})
    model = DraftModel(recipe, HIDDEN_SIZE, VOCAB_SIZE)
    target = FrozenTarget(engine.runner.kernels, engine.model, recipe.taps, batch_size=2, max_seq_len=60, cache_bytes=0)
    completions = [
        Completion(length, is_held_out=False, prompt_len=3, token_ids=np.array(random_prompt(length, length), np.int32))
        for length in (60, 9)
    ]
    batch = collate(training_examples(completions, range(2), max_anchors=40, seed=0), target, recipe)
    assert len(batch.labels) > 2 * loss.MIN_CHUNK_ROWS

    expected_loss = loss_by_formula(model, target, batch, temperature)
    expected_gradients = torch.autograd.grad(expected_loss, list(model.parameters()))

    target.dtype = dtype
    target.lm_head = target.lm_head.to(dtype)
    target.embedding = target.embedding.to(dtype)
    total_loss, _ = loss.DraftLoss(model, target, temperature).backward(batch, scale=1)
    tolerance = 10 * torch.finfo(dtype).eps + 1e-5
    assert total_loss.item() == pytest.approx(expected_loss.item(), rel=tolerance)
    for parameter, gradient in zip(model.parameters(), expected_gradients, strict=True):
        assert (parameter.grad - gradient).norm() < tolerance * gradient.norm()

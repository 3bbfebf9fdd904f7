import copy

import pytest
import torch

from longstride.training.model import DraftModel
from longstride.training.optimizer import Optimizer
from longstride.training.recipe import Recipe

LEARNING_RATE = 0.01
RECIPE = Recipe(
    algorithm="dspark",
    drafts=4,
    layers=2,
    intermediate_size=96,
    heads=2,
    kv_heads=1,
    head_size=16,
    markov_rank=32,
    taps=[0, 1],
    draft_vocab_size=50,
)


def torch_optimizers(model, use_muon):
    muon_weights = []
    adam_weights = []
    for name, weight in model.named_parameters():
        is_backbone_matrix = name.startswith(("fc.", "layers.")) and weight.dim() == 2
        if use_muon and is_backbone_matrix:
            muon_weights.append(weight)
        else:
            adam_weights.append(weight)

    optimizers = [torch.optim.AdamW(adam_weights, LEARNING_RATE, (0.9, 0.95), weight_decay=0)]
    if use_muon:
        optimizers.append(torch.optim.Muon(muon_weights, LEARNING_RATE, adjust_lr_fn="match_rms_adamw"))
    return optimizers


@pytest.mark.parametrize(("tokens_per_step", "use_muon"), [(8, False), (8000, True)])
def test_the_optimizer_steps_as_torchs_adamw_and_muon_do(tokens_per_step, use_muon):
    torch.manual_seed(0)
    initial = DraftModel(RECIPE, hidden_size=32, vocab_size=50)
    model = copy.deepcopy(initial)
    reference = copy.deepcopy(initial)
    optimizer = Optimizer(model, tokens_per_step, torch.float32)
    reference_optimizers = torch_optimizers(reference, use_muon)

    for _ in range(3):
        for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            expected.grad = weight.grad.clone()
        optimizer.step(LEARNING_RATE)
        for reference_optimizer in reference_optimizers:
            reference_optimizer.step()

    for start, weight, expected in zip(initial.parameters(), model.parameters(), reference.parameters(), strict=True):
        assert (weight - expected).norm() < 0.05 * (expected - start).norm()  # torch orthogonalizes in bfloat16

"""The sampling rule, by sorting."""

import numpy as np
import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLING_RECORD, gumbel_noise


def sample(logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
    for output, token in enumerate(layout.logits_indices[: int(layout.num_outputs)].tolist()):
        row = Row(*layout.rows[:, layout.token_row[token]].tolist())
        position = int(layout.positions[token]) + 1
        tokens = layout.sequences.tokens[row.slot]
        setting = settings.numpy().view(SAMPLING_RECORD)[row.slot, 0]
        if position < row.prompt_length:
            choice = int(tokens[position])
        else:
            choice = _choose(
                _penalize(logits[output], setting, tokens[:position], row.prompt_length), setting, position
            )
            if position == row.position + row.length:
                tokens[position] = choice

        record = samples.numpy().view(SAMPLE_RECORD)[output, 0]
        logprobs = logits[output].log_softmax(0)
        likeliest = logits[output].argsort(descending=True, stable=True)[: max(0, int(setting["logprobs"]))]
        record["token"], record["logprob"] = choice, float(logprobs[choice])
        record["non_finite"] = not (logits[output].max().isfinite() and logits[output, choice].isfinite())
        record["top_tokens"][: len(likeliest)] = likeliest.numpy()
        record["top_logprobs"][: len(likeliest)] = logprobs[likeliest].numpy()


def _penalize(scores: Tensor, setting: np.void, tokens: Tensor, prompt_length: int) -> Tensor:
    window = int(setting["penalty_window"])
    if window:
        tokens = tokens[-window:]
        prompt_length = 0
    seen, answered = (part.bincount(minlength=len(scores)) for part in (tokens, tokens[prompt_length:]))
    repetition = float(setting["repetition_penalty"])
    scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    return scores - (
        answered * float(setting["frequency_penalty"]) + (answered > 0) * float(setting["presence_penalty"])
    )


def _choose(scores: Tensor, setting: np.void, position: int) -> int:
    if setting["temperature"] == 0:
        return int(scores.argmax())
    scores = scores.nan_to_num() / float(setting["temperature"])
    ranked = scores.sort(descending=True).values
    if setting["top_k"]:
        ranked = ranked[ranked >= ranked[int(setting["top_k"]) - 1]]
    probabilities = ranked.double().softmax(0)
    kept = probabilities >= probabilities[0] * float(setting["min_p"])
    if setting["top_p"] < 1:
        kept &= probabilities.cumsum(0) - probabilities < float(setting["top_p"])
    kept[0] = True
    noise = gumbel_noise(int(setting["seed_low"]), int(setting["seed_high"]), position, len(scores))
    return int(torch.where(scores >= ranked[kept][-1], scores + torch.from_numpy(noise), -torch.inf).argmax())

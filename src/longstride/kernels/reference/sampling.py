"""The sampling rule, by sorting."""

import numpy as np
import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLING_RECORD, gumbel_noise


def apply_bias_and_bitmask(logits: Tensor, bias_and_bitmask: BiasAndBitmask) -> None:
    vocab = torch.arange(logits.shape[1])
    for output, row in enumerate(logits):
        bitmask_index, bias_index = bias_and_bitmask.indices[:, output].tolist()

        if bias_index >= 0:
            token_ids = bias_and_bitmask.bias_token_ids[bias_index]
            biases = bias_and_bitmask.biases[bias_index]
            is_listed = token_ids >= 0
            row[token_ids[is_listed]] += biases[is_listed]

        if bitmask_index >= 0:
            words = bias_and_bitmask.bitmasks[bitmask_index, vocab // 32]
            bits = (words >> vocab % 32) & 1
            row[bits == 0] = -torch.inf


def sample(logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
    params_by_slot = sampling_records.numpy().view(SAMPLING_RECORD)[:, 0]
    records = samples.numpy().view(SAMPLE_RECORD)[:, 0]

    for output in range(int(layout.num_outputs)):
        row, next_position = locate_output(layout, output)
        params = params_by_slot[row.slot]
        token_ids = layout.sequences.tokens[row.slot]

        scores = logits[output]
        reported = scores
        if next_position >= row.prompt_length:
            scores = apply_penalties(scores, params, token_ids[:next_position], row.prompt_length)
            if params["processed_logprobs"]:
                reported = _processed_scores(scores, params)

        if next_position < max(row.prompt_length, int(params["forced_length"])):
            choice = int(token_ids[next_position])
        else:
            choice = _choose(scores, params, next_position)
            if next_position == row.position + row.length:
                token_ids[next_position] = choice

        _write_record(records[output], logits[output], reported, choice, num_logprobs=int(params["logprobs"]))


def locate_output(layout: Layout, output: int) -> tuple[Row, int]:
    """Returns an output's row, and the position that is sampled for it."""
    token = int(layout.logits_indices[output])
    row = Row(*layout.rows[:, layout.token_row[token]].tolist())
    return row, int(layout.positions[token]) + 1


def apply_penalties(scores: Tensor, params: np.void, token_ids: Tensor, prompt_length: int) -> Tensor:
    window = int(params["penalty_window"])
    if window:
        token_ids = token_ids[-window:]
        prompt_length = 0
    counts = token_ids.bincount(minlength=len(scores))
    output_counts = token_ids[prompt_length:].bincount(minlength=len(scores))

    repetition_penalty = float(params["repetition_penalty"])
    penalized = torch.where(scores > 0, scores / repetition_penalty, scores * repetition_penalty)
    scores = torch.where(counts > 0, penalized, scores)

    frequency_penalty = output_counts * float(params["frequency_penalty"])
    presence_penalty = (output_counts > 0) * float(params["presence_penalty"])
    return scores - (frequency_penalty + presence_penalty)


def _choose(scores: Tensor, params: np.void, position: int) -> int:
    temperature = float(params["temperature"])
    if temperature == 0:
        return int(scores.argmax())

    scores = scores.nan_to_num() / temperature
    noise = gumbel_noise(int(params["seed_low"]), int(params["seed_high"]), position, len(scores))
    noisy_scores = scores + torch.from_numpy(noise)
    is_kept = scores >= _lowest_kept_score(scores, params)
    return int(noisy_scores.where(is_kept, -torch.inf).argmax())


def _processed_scores(scores: Tensor, params: np.void) -> Tensor:
    temperature = float(params["temperature"])
    if temperature == 0:
        return scores
    scores = scores / temperature
    return scores.where(scores >= _lowest_kept_score(scores, params), -torch.inf)


def _lowest_kept_score(scores: Tensor, params: np.void) -> Tensor:
    """Returns the threshold that top-k, top-p and min-p set together."""
    ranked = scores.sort(descending=True).values
    top_k = int(params["top_k"])
    if top_k:
        ranked = ranked[ranked >= ranked[top_k - 1]]

    probs = ranked.double().softmax(0)
    is_kept = probs >= probs[0] * float(params["min_p"])
    top_p = float(params["top_p"])
    if top_p < 1:
        probs_before = probs.cumsum(0) - probs
        is_kept &= probs_before < top_p
    is_kept[0] = True
    return ranked[is_kept][-1]


def _write_record(record: np.void, logits: Tensor, reported: Tensor, choice: int, num_logprobs: int) -> None:
    logprobs = reported.log_softmax(0)
    record["token"] = choice
    record["logprob"] = float(logprobs[choice])
    record["non_finite"] = not (logits.max().isfinite() and logits[choice].isfinite())

    ranked = reported.argsort(descending=True, stable=True)
    top_tokens = ranked[: max(0, num_logprobs)]
    record["top_tokens"][: len(top_tokens)] = top_tokens.numpy()
    record["top_logprobs"][: len(top_tokens)] = logprobs[top_tokens].numpy()

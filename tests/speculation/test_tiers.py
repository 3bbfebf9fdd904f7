"""One capture a tier serves every split of its tokens into verify rows."""

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.engine.sampling_record import sampling_record
from longstride.kernels.layout import Row
from tests.backends import ISAS, TRITON_ON_GPU
from tests.deepseek import VERSIONS, write_deepseek
from tests.engines import new_engine, new_request, random_prompt
from tests.speculation.drafters import write_pair

pytestmark = pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])


@pytest.fixture(scope="module", params=["qwen3_5", *VERSIONS])
def folder(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("model")
    if request.param in VERSIONS:  # their window and their top-k are passed within a few tokens
        write_deepseek(folder, request.param, sliding_window=4, index_topk=1, candidate_block_size=2)
    else:
        write_pair(folder, "ngram")
    return folder


def new_runner(folder, backend, tiers, width=6, **options):
    """A runner with 24 slots that have all their pages, and whose rows a test stages itself."""
    options |= {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": width, "max_running_requests": 24}
    engine = new_engine(folder, backend, cudagraph_capture_sizes=tiers, context_length=64, **options)
    runner, pages = engine.runner, engine.runner.sequences.page_table
    pages.copy_(torch.randperm(pages.numel()).view_as(pages))
    for slot in range(24):
        runner.kernels.upload(
            runner.settings[slot],
            sampling_record(new_request(engine, [1], SamplingParams(seed=slot, logprobs=3)).sampling),
        )
    return runner


def verify(runner, lengths, prompt_ends=()):
    """Runs a row of each {slot: length} after a prompt of its own. Gives each slot's tokens and log-probabilities.

    The rows of `prompt_ends` are the last piece of their prompt instead.
    """
    rows = []
    for slot, length in lengths.items():
        known, ending = 3 + slot, slot in prompt_ends
        runner.kernels.upload(runner.sequences.tokens[slot], np.array(random_prompt(64, slot), np.int32))
        runner.run([Row(slot, 0, known, known + length * ending, 0)])()
        rows.append(Row(slot, known, length, known + length * ending, length, 0 if ending else length - 1))
    parts = np.split(runner.run(rows)().samples, np.cumsum(list(lengths.values()))[:-1])
    return {
        slot: (x["token"].tolist(), x["top_logprobs"][:, :3].tolist()) for slot, x in zip(lengths, parts, strict=True)
    }


def alone(runner, lengths, prompt_ends=()):
    return {slot: verify(runner, {slot: length}, prompt_ends)[slot] for slot, length in lengths.items()}


def test_one_request_padded_into_each_tier_finds_its_capture(folder, backend):
    expected = verify(new_runner(folder, backend, [6], enforce_eager=True), {5: 6})
    tiers = [6, 12, 24, 36]
    for index, tier in enumerate(tiers):
        runner = new_runner(folder, backend, tiers[index:])
        runner.kernels.prepare_metadata = None  # nothing can run but a capture
        assert verify(runner, {5: 6}) == expected
        assert runner.tiers[tier].layout.positions.tolist() == [*range(8, 14)] + [0] * (tier - 6)


def test_rows_of_3_and_4_in_a_tier_captured_with_full_rows(folder, backend):
    runner = new_runner(folder, backend, [6, 12, 24, 36])
    verify(runner, {2: 6, 7: 6})
    tier = runner.tiers[12]
    runner._launches[tier.number] = runner.kernels.capture(tier.step)  # with those rows still staged

    together = verify(runner, {7: 3, 0: 4})
    assert tier.layout.query_start_loc[:2].tolist() == [0, 3]
    assert tier.layout.token_row.tolist() == [0, 0, 0, 1, 1, 1, 1] + [-1] * 5
    assert together == alone(new_runner(folder, backend, [4], enforce_eager=True), {7: 3, 0: 4})


def test_one_24_token_capture_takes_any_split(folder, backend):
    captured, eager = (new_runner(folder, backend, [24], 16, enforce_eager=mode) for mode in (False, True))
    for split in ([6] * 4, [1] * 24, [16, 5, 2, 1], [2, 16, 3]):
        lengths = dict(zip(reversed(range(len(split))), split, strict=True))
        assert verify(captured, lengths) == verify(eager, lengths) == alone(eager, lengths)


@pytest.mark.parametrize("prompt_ends", [(), (4,)], ids=["decode", "end-of-prompt"])
def test_a_one_token_row_before_and_after_a_verify_row(folder, backend, prompt_ends):
    runner = new_runner(folder, backend, [6, 12])
    expected = alone(runner, {4: 1, 9: 6}, prompt_ends)
    assert verify(runner, {4: 1, 9: 6}, prompt_ends) == expected == verify(runner, {9: 6, 4: 1}, prompt_ends)

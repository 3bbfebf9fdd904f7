"""A tier's one captured graph serves every split of its tokens into verify rows."""

from functools import partial

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.engine.sampling_record import sampling_record
from longstride.kernels.layout import Row
from tests.backends import ISAS, TRITON_ON_GPU
from tests.deepseek import VERSIONS, write_deepseek
from tests.engines import new_engine, new_request, random_prompt
from tests.speculation.drafters import write_target_and_drafter

pytestmark = pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])

NUM_SLOTS = 24
MAX_MODEL_LEN = 64


@pytest.fixture(scope="module", params=["qwen3_5", *VERSIONS])
def folder(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("model")
    if request.param in VERSIONS:  # their window and their top-k are passed within a few tokens
        write_deepseek(folder, request.param, sliding_window=4, index_topk=1, candidate_block_size=2)
    else:
        write_target_and_drafter(folder, "ngram")
    return folder


def new_runner(folder, backend, tiers, verify_width=6, **options):
    """Returns a runner whose slots have all their pages, for a test that makes its own rows."""
    engine = new_engine(
        folder,
        backend,
        speculative_algorithm="NGRAM",
        speculative_num_draft_tokens=verify_width,
        max_running_requests=NUM_SLOTS,
        cudagraph_capture_sizes=tiers,
        context_length=MAX_MODEL_LEN,
        **options,
    )
    runner = engine.runner
    page_table = runner.sequences.page_table
    page_table.copy_(torch.randperm(page_table.numel()).view_as(page_table))
    for slot in range(NUM_SLOTS):
        request = new_request(engine, [1], SamplingParams(seed=slot, logprobs=3))
        runner.kernels.upload(runner.sampling_records[slot], sampling_record(request.sampling))
    return runner


def verify(runner, row_lens, prefill_slots=()):
    """Runs one step with a verify row for each {slot: length}. Returns each slot's tokens and log-probabilities.

    Each slot is prefilled first. The rows of `prefill_slots` are the last chunk of their prompt instead.
    """
    rows = []
    for slot, row_len in row_lens.items():
        is_prefill = slot in prefill_slots
        num_computed = 3 + slot
        prompt_len = num_computed + row_len if is_prefill else num_computed
        num_drafts = 0 if is_prefill else row_len - 1
        runner.kernels.upload(runner.sequences.tokens[slot], np.array(random_prompt(MAX_MODEL_LEN, slot), np.int32))
        runner.run([Row(slot, 0, num_computed, prompt_len, 0)])()
        rows.append(Row(slot, num_computed, row_len, prompt_len, row_len, num_drafts))

    samples = runner.run(rows)().samples
    results = {}
    for slot, row_len in row_lens.items():
        results[slot] = (samples["token"][:row_len].tolist(), samples["top_logprobs"][:row_len, :3].tolist())
        samples = samples[row_len:]
    return results


def verify_one_by_one(runner, row_lens, prefill_slots=()):
    results = {}
    for slot, row_len in row_lens.items():
        results |= verify(runner, {slot: row_len}, prefill_slots)
    return results


def test_one_request_padded_into_each_tier_finds_its_capture(folder, backend):
    expected = verify(new_runner(folder, backend, [6], enforce_eager=True), {5: 6})
    tiers = [6, 12, 24, 36]
    for index, tier in enumerate(tiers):
        runner = new_runner(folder, backend, tiers[index:])
        runner.kernels.prepare_metadata = None  # nothing can run but a capture
        assert verify(runner, {5: 6}) == expected
        assert runner.tiers[tier].layout.positions.tolist() == [*range(8, 14)] + [0] * (tier - 6)


def test_a_tier_captured_with_full_rows_runs_shorter_ones(folder, backend):
    runner = new_runner(folder, backend, [6, 12, 24, 36])
    verify(runner, {2: 6, 7: 6})
    tier = runner.tiers[12]
    sample = partial(tier.step.__self__.sample, runner._sampler.sample_from_all_logits)
    for number, part in enumerate((tier.step, sample), tier.number):
        runner._launches[number] = runner.kernels.capture(part)  # with those rows still in its layout

    together = verify(runner, {7: 3, 0: 4})
    assert tier.layout.query_start_loc[:2].tolist() == [0, 3]
    assert tier.layout.token_row.tolist() == [0, 0, 0, 1, 1, 1, 1] + [-1] * 5
    assert together == verify_one_by_one(new_runner(folder, backend, [4], enforce_eager=True), {7: 3, 0: 4})


def test_one_24_token_capture_takes_any_split(folder, backend):
    captured = new_runner(folder, backend, [24], verify_width=16)
    eager = new_runner(folder, backend, [24], verify_width=16, enforce_eager=True)
    for split in ([6] * 4, [1] * 24, [16, 5, 2, 1], [2, 16, 3]):
        row_lens = dict(zip(reversed(range(len(split))), split, strict=True))
        assert verify(captured, row_lens) == verify(eager, row_lens) == verify_one_by_one(eager, row_lens)


@pytest.mark.parametrize("prefill_slots", [(), (4,)], ids=["decode", "prefill"])
def test_a_one_token_row_is_the_same_before_and_after_a_verify_row(folder, backend, prefill_slots):
    runner = new_runner(folder, backend, [6, 12])
    expected = verify_one_by_one(runner, {4: 1, 9: 6}, prefill_slots)
    assert verify(runner, {4: 1, 9: 6}, prefill_slots) == expected
    assert verify(runner, {9: 6, 4: 1}, prefill_slots) == expected

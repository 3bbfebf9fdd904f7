"""What ranks leave unsent: the low bits of partial results, and the logits of tokens that cannot win."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.engine.sampler import Sampler
from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.all_reduce import NextNorm
from longstride.kernels.reference import ReferenceKernels
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLE_RECORD_WORDS, SAMPLING_RECORD
from longstride.kernels.weights import RMSNorm
from longstride.parallel.state import ParallelState
from tests.backends import TRITON, shared_kernels
from tests.checkpoints import write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engines import completions, random_prompt
from tests.kernels.harness import OpHarness, device_count
from tests.parallel.threads import new_rank_kernels, threaded_engine
from tests.ranks import ThreadCommunicator, map_on_threads, new_thread_communicators

NUM_RANKS = 4


@pytest.fixture
def sent(monkeypatch):
    """A list of the messages that rank 0 sends."""
    messages = []
    send_and_receive = ThreadCommunicator.send_and_receive

    def record(group, x):
        if group.rank == 0:
            messages.append(x)
        return send_and_receive(group, x)

    monkeypatch.setattr(ThreadCommunicator, "send_and_receive", record)
    return messages


def run_with_bfloat16_parts(collective, **settings):
    """Returns each rank's result of `collective(parallel, kernels)`."""
    kernels = ReferenceKernels(torch.bfloat16)
    kernels.partial_dtype = torch.bfloat16

    def run_rank(group):
        parallel = ParallelState(group.rank, NUM_RANKS, NUM_RANKS, tp_group=group, dcp_group=group, **settings)
        return collective(parallel, kernels)

    return map_on_threads(run_rank, new_thread_communicators(NUM_RANKS))


@pytest.mark.parametrize("max_tokens", [3, 701])
def test_both_all_reduce_algorithms_send_bfloat16_and_round_alike(sent, max_tokens):
    partials = torch.randn(NUM_RANKS, max_tokens, 128)
    before = torch.randn(max_tokens, 128)

    def all_reduce(parallel, kernels):
        return parallel.all_reduce(kernels, partials[parallel.rank], device_count(kernels, max_tokens), before.clone())

    expected = before + sum(partials.bfloat16().float()).bfloat16()
    assert all(torch.equal(result, expected) for result in run_with_bfloat16_parts(all_reduce))
    assert [message.dtype for message in sent] == [torch.bfloat16] * (1 if max_tokens == 3 else 2)


@pytest.mark.parametrize("num_tokens", [300, 1100])
def test_a_large_step_sends_a_chunk_before_it_computes_the_next(sent, num_tokens):
    x = torch.randn(NUM_RANKS, 1201, 64)
    before = torch.randn(1201, 64)
    norm = RMSNorm(torch.randn(64), 1e-6)
    num_sent_before_chunk = []

    def all_reduce(parallel, kernels):
        def project(rows, num_rows):
            if parallel.rank == 0:
                num_sent_before_chunk.append(len(sent))
            return 3 * rows

        count = device_count(kernels, num_tokens)
        next_norm = NextNorm(norm, kernels.new_matrix(1201, 64))
        residual = parallel.project_and_all_reduce(kernels, project, x[parallel.rank], count, before.clone(), next_norm)
        return residual, next_norm.out[:num_tokens]

    expected = before.clone()
    expected[:num_tokens] += sum((3 * x[:, :num_tokens]).bfloat16().float()).bfloat16()
    for residual, normalized in run_with_bfloat16_parts(all_reduce):
        assert torch.equal(residual, expected)
        torch.testing.assert_close(normalized, torch.rms_norm(expected[:num_tokens], [64], norm.weight, norm.eps))
    assert num_sent_before_chunk == [0, 1]


@pytest.mark.parametrize("dcp_comm_backend", ["a2a", "ag_rs"])
def test_dcp_sends_bfloat16_attention_beside_a_float32_lse(sent, dcp_comm_backend):
    partials = torch.randn(NUM_RANKS, 5, 3 * NUM_RANKS, 16)
    lse = torch.randn(NUM_RANKS, 5, 3 * NUM_RANKS)

    def merge(parallel, kernels):
        rank = parallel.rank
        return parallel.merge_dcp_attention(kernels, partials[rank], lse[rank], device_count(kernels, 5))

    merged = run_with_bfloat16_parts(merge, dcp_comm_backend=dcp_comm_backend)

    expected = (partials.bfloat16() * lse.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(torch.cat(merged, 1), expected.flatten(1))
    assert [message.nbytes for message in sent] == [partials[0].nbytes // 2 + lse[0].nbytes]


@pytest.mark.parametrize("backend", ["reference", TRITON])
def test_the_best_of_the_shards_winners_is_the_sample_from_all_logits(backend):
    vocab_size = 300
    shard_size = 112  # the third shard is partly padding, and the fourth wholly
    kernels = shared_kernels(backend)
    stage = OpHarness(kernels, 4, max_model_len=64, vocab_size=vocab_size)
    layout = stage.layout([Row(slot, 40, 3, 10, 3) for slot in range(4)])

    params = np.zeros(stage.sequences.num_slots, SAMPLING_RECORD)
    params[["top_p", "repetition_penalty", "logprobs"]] = (1, 1, -1)
    params["temperature"][:4] = [0, 0, 0.7, 5]
    params["seed_low"][:4] = range(4)
    params[["repetition_penalty", "frequency_penalty"]][3] = (0.2, -9)
    sampling_records = torch.from_numpy(params.view(np.int32)).view(len(params), -1).to(kernels.device)

    logits = torch.randn(layout.max_outputs, NUM_RANKS * shard_size)
    logits[:, vocab_size:] = 99
    logits[0, [250, 120, 130]] = 9  # a tie
    logits[1, 200] = torch.nan
    logits[2] = -torch.inf
    logits[[3, 6], :shard_size] = -torch.inf
    logits = logits.to(kernels.device)
    tokens_before = stage.sequences.tokens.clone()

    def run(write_samples):
        stage.sequences.tokens.copy_(tokens_before)
        samples = torch.zeros(layout.max_outputs, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=kernels.device)
        write_samples(samples)
        records = kernels.download(samples)().view(SAMPLE_RECORD)[:12, 0]
        return records["token"].tolist(), records["non_finite"].tolist(), stage.sequences.tokens.tolist()

    winners = []
    for rank, shard in enumerate(logits.split(shard_size, 1)):
        padded = kernels.pad_logits(shard, rank * shard_size, vocab_size, layout.num_outputs)
        winners.append(kernels.find_winners(padded, sampling_records, layout))
    merged = run(lambda samples: kernels.merge_winners(torch.stack(winners).transpose(0, 1), samples, layout))

    assert merged == run(lambda samples: kernels.sample(logits[:, :vocab_size], sampling_records, samples, layout))
    token_ids, non_finite, _ = merged
    assert token_ids[0] == 120
    assert non_finite == [0, 1, 1] + [0] * 9


@pytest.mark.parametrize(("backend", "num_ranks"), [("reference", 4), pytest.param("triton", 3, marks=TRITON.marks)])
def test_ranks_that_each_sample_some_outputs_end_as_one_rank_would(backend, num_ranks, sent):
    vocab_size = 300
    shard_size = 112
    kernels = new_rank_kernels(backend, torch.float32)
    logits = torch.randn(7, num_ranks * shard_size).to(kernels.device)
    logits[3, 200] = torch.nan

    def run(parallel, shard):
        stage = OpHarness(kernels, 2, max_model_len=64, vocab_size=vocab_size)
        stage.sequences.tokens.fill_(7)
        layout = Layout(8, 7, stage.sequences)
        kernels.upload(layout.rows, layout.encode([Row(0, 3, 2, 30, 2), Row(1, 40, 3, 10, 3)]))
        kernels.prepare_metadata(layout)

        params = np.zeros(stage.sequences.num_slots, SAMPLING_RECORD)
        params[["temperature", "top_k", "top_p", "repetition_penalty", "logprobs"]] = (2, 9, 0.9, 1.5, 2)
        records = torch.from_numpy(params.view(np.int32)).view(len(params), -1).to(kernels.device)
        samples = torch.zeros(7, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=kernels.device)
        sampler = Sampler(
            kernels=kernels, parallel=parallel, vocab_size=vocab_size, bias_and_bitmask=None, sampling_records=records
        )
        sampler.sample_from_all_logits(shard.contiguous(), samples, layout)

        written = kernels.download(samples)().view(SAMPLE_RECORD)[:5, 0]
        finite = written[[0, 1, 2, 4]]
        fields = [written["non_finite"], written["token"], finite["logprob"], finite["top_logprobs"][:, :2]]
        return [field.tolist() for field in fields], stage.sequences.tokens.tolist()

    def run_rank(group):
        return run(ParallelState(group.rank, num_ranks, tp_group=group), logits.split(shard_size, 1)[group.rank])

    with mock.patch.object(kernels, "apply_bias_and_bitmask"):
        expected = run(ParallelState(), logits[:, :vocab_size])
        assert map_on_threads(run_rank, new_thread_communicators(num_ranks)) == [expected] * num_ranks
    assert sent[0].shape == (num_ranks, math.ceil(7 / num_ranks), shard_size)


def test_logits_are_sent_only_for_a_step_that_needs_them_all(tmp_path, sent):
    write_checkpoint(tmp_path, "gemma4_moe")  # it has a soft cap
    common = {"max_tokens": 4, "seed": 1}
    jobs = [
        (random_prompt(3), SamplingParams(temperature=0, top_k=5, logit_bias={150: 2}, **common)),
        (random_prompt(4), SamplingParams(temperature=2, frequency_penalty=1, **common), ResidueGrammar),
    ]

    def count_gathers():
        count = sum(message.shape[-1] == 112 for message in sent)  # a rank's part of the vocabulary
        sent.clear()
        return count

    with threaded_engine(tmp_path, "reference", tp=2, shared_buffer_bytes=0) as engine:
        sent.clear()
        from_winners = completions(engine, jobs)
        assert count_gathers() == 0

        for setting in ({"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}, {"logprobs": 0}):
            neighbour = (random_prompt(2), SamplingParams(**setting, **common))
            assert completions(engine, [*jobs, neighbour])[:-1] == from_winners
            assert count_gathers() == 4

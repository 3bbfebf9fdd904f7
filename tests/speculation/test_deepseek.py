"""DeepSeek's built-in drafter, and that no cached state is changed by draft tokens, other requests or cache hits."""

import itertools
import logging

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.speculation.drafters.base import Proposal
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import edit_json
from tests.deepseek import VERSIONS, in_transformers, write_deepseek
from tests.engine.test_exactness import CONTEXT, deployments
from tests.engine.test_exactness import jobs as random_jobs
from tests.engine.test_prefix_cache import CachedAndCold
from tests.engines import completions, generate, new_engine, random_prompt, record_batches, without_ids
from tests.models.deepseek_oracle import DeepseekOracle
from tests.parallel.threads import threaded_engine
from tests.speculation.draft_checks import assert_sampled_from, collect_draft_steps, previous_token_ids
from tests.speculation.drafters import VOCAB_SIZE, replace_proposals, true_sequences, write_drafter

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
versions = pytest.mark.parametrize("version", VERSIONS)

NUM_DRAFTS = 5
DSPARK = {"speculative_algorithm": "DSPARK", "speculative_verify": "fixed", "speculative_mix": "none"}
RELEASED_FORMAT = {"quantized": True, "dtype": torch.bfloat16}


def poison_cache(engine):
    """Fills the cache with NaN, so that anything read before it is written spoils the output."""
    cache = engine.runner.cache
    for tensor in [*cache.states, *(compressed_kv.data for compressed_kv in cache.compressed_kv)]:
        tensor.view(torch.uint8).fill_(255)
    return engine


def layer_outputs_in_transformers(model, token_ids):
    """Returns each layer's output, averaged over the hyper-connections' streams."""
    outputs = []
    hooks = [
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0].mean(1)))
        for layer in model.model.layers
    ]
    model(token_ids[None])
    for hook in hooks:
        hook.remove()
    return outputs


@backends
@versions
@torch.no_grad()
def test_draft_logits_match_a_reference_without_a_cache(tmp_path, backend, version):
    config, tensors = write_deepseek(tmp_path, version)
    is_v4 = version == "v4"
    reference = DeepseekOracle(config, tensors, is_v4)
    oracle = in_transformers(config, tensors, tmp_path / "oracle") if is_v4 else None

    for tokens, samples in collect_draft_steps(tmp_path, backend, {"speculative_algorithm": "auto"}):
        context_ids = torch.tensor(tokens[:-1])
        by_layer = layer_outputs_in_transformers(oracle, context_ids) if is_v4 else reference.target(context_ids)[1]
        hidden_states = torch.cat([by_layer[layer_id] for layer_id in config["dspark_target_layer_ids"]], dim=1)
        logits, log_odds = reference.drafts(hidden_states, previous_token_ids(tokens, samples))
        assert len(samples) == NUM_DRAFTS
        assert_sampled_from(logits, tokens, samples, log_odds)


@backends
@versions
def test_any_number_of_accepted_drafts_is_exact_around_a_compression_boundary(tmp_path, backend, version):
    """Each request verifies its first block at one of the positions before 128, where every kind of group ends."""
    write_deepseek(tmp_path, version, **RELEASED_FORMAT)
    cases = list(itertools.product(range(121, 129), range(NUM_DRAFTS + 1)))  # the anchor, and the drafts accepted
    params = SamplingParams(max_tokens=14, seed=0, logprobs=2)
    jobs = [(random_prompt(anchor, seed), params) for seed, (anchor, _) in enumerate(cases)]
    plain_runs = generate(new_engine(tmp_path, backend, enforce_eager=True), jobs)

    plans = {}  # by a prompt's first tokens
    for (request, _), (_, num_right) in zip(plain_runs, cases, strict=True):
        plans[tuple(request.tokens[:9])] = (request.tokens.tolist() + [0] * NUM_DRAFTS, num_right)

    def propose(token_ids, samples):
        truth, num_right = plans[tuple(token_ids[:9])]
        coming = truth[len(token_ids) :][:NUM_DRAFTS]
        wrong = [(token + 1) % VOCAB_SIZE for token in coming[num_right:]]
        return Proposal(coming[:num_right] + wrong, [2.0] * NUM_DRAFTS)

    engine = poison_cache(new_engine(tmp_path, backend, in_flight=1, chunked_prefill_size=512, **DSPARK))
    engine.speculator.drafter.new_proposer = lambda: propose
    batches = record_batches(engine)
    for (_, updates), (_, plain_updates) in zip(generate(engine, jobs), plain_runs, strict=True):
        assert without_ids(updates) == without_ids(plain_updates)

    decode_rows = [row for batch in batches for row in batch.rows.values() if row.position >= row.prompt_length]
    assert {(row.position - row.num_accepted - 1, row.num_accepted) for row in decode_rows} >= set(cases)


@backends
@versions
@pytest.mark.parametrize("stored_format", [{}, RELEASED_FORMAT], ids=["float32", "released"])
def test_any_traffic_on_any_deployment_gives_the_plain_outputs(tmp_path, backend, version, stored_format):
    write_deepseek(tmp_path, version, **stored_format)
    plain = new_engine(tmp_path, backend, context_length=CONTEXT, max_running_requests=1, disable_radix_cache=True)
    accepted_counts = []

    @settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
    @example({}, [((random_prompt(20), SamplingParams(max_tokens=40, seed=0, ignore_eos=True)), 0)], 0.9, "none")
    @given(
        deployments,
        st.lists(st.tuples(random_jobs, st.integers(0, 12)), min_size=3, max_size=6),
        st.sampled_from([0.7, None, 0.9]),
        st.sampled_from(["ngram", "none"]),
    )
    def check(deployment, traffic, accuracy, mix):
        jobs, arrivals = zip(*traffic, strict=True)
        options = DSPARK | deployment | {"speculative_mix": mix, "context_length": CONTEXT}
        engine = poison_cache(new_engine(tmp_path, backend, **options))
        if accuracy is not None:
            replace_proposals(engine, true_sequences(plain, jobs), accuracy)
        assert completions(engine, jobs, arrivals) == completions(plain, jobs)
        accepted_counts.append(engine.speculator.num_tokens - engine.speculator.num_rounds)

    check()
    assert sum(accepted_counts) > 10


@backends
@versions
def test_a_preempted_request_resumes_with_the_same_bits(tmp_path, backend, version):
    write_deepseek(tmp_path, version)
    jobs = [
        (random_prompt(100 + 7 * seed, seed), SamplingParams(max_tokens=90, seed=seed, logprobs=1)) for seed in range(3)
    ]
    plain = new_engine(tmp_path, backend)
    engine = poison_cache(new_engine(tmp_path, backend, max_total_tokens=384, context_length=256, **DSPARK))
    replace_proposals(engine, true_sequences(plain, jobs), accuracy=0.7)
    assert completions(engine, jobs) == completions(plain, jobs)
    assert engine.scheduler.stats.num_preemptions


@backends
@versions
def test_a_cached_prefix_gives_the_same_outputs_and_draft_tokens(tmp_path, backend, version):
    write_deepseek(tmp_path, version)
    pair = CachedAndCold(tmp_path, backend, **DSPARK)
    draft_steps = []
    replace_proposals(poison_cache(pair.engine), [], accuracy=0, seen=draft_steps)

    history = random_prompt(150)
    for turn in range(3):
        [request], _ = pair.ask(history, length=45)
        if turn:
            assert request.cached_tokens >= len(history) - 19 - pair.page_size
        history = request.tokens.tolist() + random_prompt(19, turn)
        pair.pause()

    def ask_again():
        draft_steps.clear()
        num_cached = pair.hit(history)
        return num_cached, [(samples["token"].tolist(), samples["logprob"].tolist()) for _, samples in draft_steps]

    num_cached, warm_drafts = ask_again()
    assert num_cached > 256 - pair.page_size
    assert warm_drafts
    pair.engine.flush_cache()
    assert ask_again() == (0, warm_drafts)


@versions
def test_several_ranks_draft_as_one_does_and_stay_exact(tmp_path, version):
    write_deepseek(tmp_path, version, moe_intermediate_size=64)
    params = SamplingParams(max_tokens=12, seed=0, logprobs=1)
    jobs = [(random_prompt(length, seed=length), params) for length in (124, 5)]
    with threaded_engine(tmp_path, tp=2) as plain:
        expected = completions(plain, jobs)
        truths = true_sequences(plain, jobs)

    def outputs_and_log_odds(engine):
        draft_steps = []
        replace_proposals(engine, truths, accuracy=0.7, seen=draft_steps)
        outputs = completions(engine, jobs)
        return outputs, torch.tensor([samples["logprob"].tolist() for _, samples in draft_steps])

    with threaded_engine(tmp_path, tp=2, **DSPARK) as engine:
        outputs, log_odds = outputs_and_log_odds(engine)
    _, single_rank_log_odds = outputs_and_log_odds(new_engine(tmp_path, **DSPARK))
    assert outputs == expected
    torch.testing.assert_close(log_odds, single_rank_log_odds, atol=2e-3, rtol=0)


@versions
def test_dcp_with_an_fp8_cache_keeps_its_bits_under_speculation_and_the_prefix_cache(tmp_path, version):
    write_deepseek(tmp_path, version, moe_intermediate_size=64)
    params = SamplingParams(max_tokens=12, seed=0, logprobs=1)
    jobs = [(random_prompt(length, seed=length), params) for length in (250, 5)]
    options = {"tp": 2, "dcp": 2, "kv_cache_dtype": "fp8_e4m3"}
    with threaded_engine(tmp_path, disable_radix_cache=True, **options) as plain:
        expected = completions(plain, jobs)
        truths = true_sequences(plain, jobs)

    with threaded_engine(tmp_path, chunked_prefill_size=48, **options, **DSPARK) as engine:
        replace_proposals(poison_cache(engine), truths, accuracy=0.7)
        assert completions(engine, jobs) == expected

        [(request, updates)] = generate(engine, jobs[:1])
        assert request.cached_tokens >= 192
        assert without_ids(updates) == expected[0][1]


def test_the_built_in_drafter_is_chosen_unless_another_is_given_or_it_is_unusable(tmp_path, caplog):
    def chosen_algorithm(**options):
        engine = new_engine(tmp_path, **{"speculative_algorithm": "auto"} | options)
        return engine.speculator.drafter.algorithm

    write_deepseek(tmp_path, "v4")
    assert chosen_algorithm() == "DSPARK"
    assert chosen_algorithm(speculative_draft_model_path=str(tmp_path)) == "DSPARK"
    with pytest.raises(LongstrideError, match="no MTP layer for NEXTN"):
        chosen_algorithm(speculative_algorithm="NEXTN")

    write_drafter(tmp_path / "drafter", "dflash-early")
    edit_json(tmp_path / "drafter" / "config.json", num_target_layers=4)
    assert chosen_algorithm(speculative_draft_model_path=tmp_path / "drafter") == "DFLASH"

    edit_json(tmp_path / "config.json", dspark_markov_rank=16)
    with caplog.at_level(logging.WARNING, "longstride"):
        assert chosen_algorithm() == "NGRAM"
    assert "mtp.1.markov_head.markov_w1" in caplog.text

    edit_json(tmp_path / "config.json", dspark_block_size=0)
    assert chosen_algorithm() == "NGRAM"
    with pytest.raises(LongstrideError, match="needs a drafter"):
        chosen_algorithm(speculative_algorithm="DSPARK")

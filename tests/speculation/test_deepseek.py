"""DeepSeek's built-in drafter, and that nothing a request keeps is changed by drafts, neighbours or the cache."""

import itertools
import logging

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.speculation.drafters.base import Proposal
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import edit_json
from tests.deepseek import VERSIONS, in_transformers, write_deepseek
from tests.engine.test_exactness import CONTEXT, deployments, jobs
from tests.engine.test_prefix_cache import Pair
from tests.engines import answers, generate, new_engine, random_prompt, record_batches
from tests.models.deepseek_maths import Maths
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import steer, write_drafter
from tests.speculation.test_draft_logits import assert_drafted_from, rounds
from tests.speculation.test_exactness import truths_of

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
versions = pytest.mark.parametrize("version", VERSIONS)
DSPARK = {"speculative_algorithm": "DSPARK", "speculative_verify": "fixed", "speculative_mix": "none"}
RELEASED = {"quantized": True, "dtype": torch.bfloat16}


def poisoned(engine):
    """Whatever is read before it is written now spoils the answer."""
    for table in (*engine.runner.cache.states, *(entries.data for entries in engine.runner.cache.compressed_kv)):
        table.view(torch.uint8).fill_(255)
    return engine


@backends
@versions
@torch.no_grad()
def test_draft_logits_against_a_reference_without_a_cache(tmp_path, backend, version):
    config, tensors = write_deepseek(tmp_path, version)
    maths, taps = Maths(config, tensors, version == "v4"), config["dspark_target_layer_ids"]
    if version == "v4":
        target, outputs = in_transformers(config, tensors, tmp_path / "oracle"), {}
        for index, layer in enumerate(target.model.layers):
            layer.register_forward_hook(lambda _, __, out, index=index: outputs.update({index: out[0].mean(1)}))
    for tokens, records in rounds(tmp_path, backend, {"speculative_algorithm": "auto"}):
        if version == "v4":
            target(torch.tensor([tokens[:-1]]))
        states = outputs if version == "v4" else maths.target(torch.tensor(tokens[:-1]))[1]
        previous = [tokens[-1], *records["token"][:-1].tolist()]
        logits, odds = maths.drafts(torch.cat([states[tap] for tap in taps], 1), previous)
        assert len(records) == 5
        assert_drafted_from(logits, tokens, records, odds)


@backends
@versions
def test_blocks_that_accept_0_to_5_drafts_around_every_edge(tmp_path, backend, version):
    """Each request verifies its first block at one of the places before 128, which ends every kind of group."""
    write_deepseek(tmp_path, version, **RELEASED)
    cases = list(itertools.product(range(121, 129), range(6)))
    params = SamplingParams(max_tokens=14, seed=0, logprobs=2)
    work = [(random_prompt(anchor, seed), params) for seed, (anchor, _) in enumerate(cases)]
    plain = new_engine(tmp_path, backend, enforce_eager=True)
    runs = generate(plain, work)
    plans = {tuple(r.tokens[:9]): (r.tokens + [0] * 5, right) for (r, _), (_, right) in zip(runs, cases, strict=True)}

    def propose(tokens, _):
        truth, right = plans[tuple(tokens[:9])]
        coming = truth[len(tokens) :][:5]
        return Proposal(coming[:right] + [(token + 1) % 203 for token in coming[right:]], [2.0] * 5)

    engine = poisoned(new_engine(tmp_path, backend, in_flight=1, chunked_prefill_size=512, **DSPARK))
    engine.speculator.drafter.proposer, batches = lambda: propose, record_batches(engine)
    assert [[u[1:] for u in updates] for _, updates in generate(engine, work)] == [[u[1:] for u in x] for _, x in runs]
    rows = [row for batch in batches for row in batch.rows.values() if row.position >= row.prompt_length]
    assert {(row.position - row.num_accepted - 1, row.num_accepted) for row in rows} >= set(cases)


@backends
@versions
@pytest.mark.parametrize("stored", [{}, RELEASED], ids=["float32", "released"])
def test_any_traffic_on_any_deployment(tmp_path, backend, version, stored):
    write_deepseek(tmp_path, version, **stored)
    plain = new_engine(tmp_path, backend, context_length=CONTEXT, max_running_requests=1, disable_radix_cache=True)
    gained = []

    @settings(max_examples=4, phases=[Phase.generate])
    @given(
        deployments,
        st.lists(st.tuples(jobs, st.integers(0, 12)), min_size=3, max_size=6),
        st.sampled_from([0.7, None, 0.9]),
        st.sampled_from(["ngram", "none"]),
    )
    def check(deployment, traffic, accuracy, mix):
        work, arrivals = zip(*traffic, strict=True)
        options = DSPARK | deployment | {"speculative_mix": mix, "context_length": CONTEXT}
        engine = poisoned(new_engine(tmp_path, backend, **options))
        if accuracy is not None:
            steer(engine, truths_of(plain, work), accuracy)
        assert answers(engine, work, arrivals) == answers(plain, work)
        gained.append(engine.speculator.tokens - engine.speculator.rounds)

    check()
    assert sum(gained) > 10


@backends
@versions
def test_a_preempted_request_resumes_with_the_same_bits(tmp_path, backend, version):
    write_deepseek(tmp_path, version)
    work = [(random_prompt(100 + 7 * n, n), SamplingParams(max_tokens=90, seed=n, logprobs=1)) for n in range(3)]
    plain = new_engine(tmp_path, backend)
    tight = poisoned(new_engine(tmp_path, backend, max_total_tokens=384, context_length=256, **DSPARK))
    steer(tight, truths_of(plain, work), 0.7)
    assert answers(tight, work) == answers(plain, work) and tight.scheduler.stats.num_preemptions


@backends
@versions
def test_a_cached_prefix_gives_the_same_answers_and_drafts(tmp_path, backend, version):
    write_deepseek(tmp_path, version)
    pair, history = Pair(tmp_path, backend, **DSPARK), random_prompt(150)
    steer(poisoned(pair.engine), [], 0, seen := [])
    for turn in range(3):
        [request], _ = pair.ask(history, length=45)
        assert request.cached_tokens >= (len(history) - 19 - pair.page if turn else 0)
        history = request.tokens + random_prompt(19, turn)
        pair.pause()

    def drafts():
        seen.clear()
        return pair.hit(history), [(r["token"].tolist(), r["logprob"].tolist()) for _, r in seen]

    hit, warm = drafts()
    pair.engine.flush_cache()
    assert hit > 256 - pair.page and warm and drafts() == (0, warm)


@versions
def test_several_ranks_draft_as_one_does_and_stay_exact(tmp_path, version):
    write_deepseek(tmp_path, version, moe_intermediate_size=64)
    work = [(random_prompt(n, n), SamplingParams(max_tokens=12, seed=0, logprobs=1)) for n in (124, 5)]
    with threaded_engine(tmp_path, tp=2) as plain:
        expected, truths = answers(plain, work), truths_of(plain, work)

    def drafted(engine):
        steer(engine, truths, 0.7, seen := [])
        return answers(engine, work), torch.tensor([records["logprob"].tolist() for _, records in seen])

    with threaded_engine(tmp_path, tp=2, **DSPARK) as engine:
        given, odds = drafted(engine)
    assert given == expected
    torch.testing.assert_close(odds, drafted(new_engine(tmp_path, **DSPARK))[1], atol=2e-3, rtol=0)


def test_the_choice_of_a_drafter(tmp_path, caplog):
    def chosen(**options):
        return new_engine(tmp_path, **{"speculative_algorithm": "auto"} | options).speculator.drafter.algorithm

    write_deepseek(tmp_path, "v4")
    assert chosen() == chosen(speculative_draft_model_path=str(tmp_path)) == "DSPARK"
    write_drafter(tmp_path / "drafter", "dflash-early")
    edit_json(tmp_path / "drafter" / "config.json", num_target_layers=4)
    assert chosen(speculative_draft_model_path=tmp_path / "drafter") == "DFLASH"
    with pytest.raises(LongstrideError, match="no MTP layer for NEXTN"):
        chosen(speculative_algorithm="NEXTN")

    edit_json(tmp_path / "config.json", dspark_markov_rank=16)
    with caplog.at_level(logging.WARNING, "longstride"):
        assert chosen() == "NGRAM" and "mtp.1.markov_head.markov_w1" in caplog.text
    edit_json(tmp_path / "config.json", dspark_block_size=0)
    assert chosen() == "NGRAM"
    with pytest.raises(LongstrideError, match="needs a drafter"):
        chosen(speculative_algorithm="DSPARK")

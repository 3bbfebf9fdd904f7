"""What rank 0 does in the tests of `test_hosts`. It imports this module, which therefore leaves transformers out.

Ranks that share a GPU take turns on it at every collective, so the scenarios take few steps.
"""

import os
import signal
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import Stats
from longstride.errors import LongstrideError
from tests.engines import drain, generate, random_prompt, submit, without_ids
from tests.parallel.hosts import read_pid

MIN_CACHED = 256  # of the first prompt: the largest page, which is a GPU's at DCP 4
PROMPTS = [random_prompt(340), random_prompt(1000, seed=1)]
NEIGHBOUR = random_prompt(400, seed=2)  # its prefill takes the largest tier, whose collectives are never in peer memory
# It is so hot that a random drafter's tokens are accepted.
PARAMS = SamplingParams(max_tokens=7, temperature=30, seed=1, logprobs=2, ignore_eos=True)
ENGINE_OPTIONS = {
    "context_length": 1024,
    "max_total_tokens": 1024,  # so that the second prompt evicts the first
    "max_running_requests": 2,
    "chunked_prefill_size": 1024,
    "cudagraph_capture_sizes": [16, 256],
    "prefix_cache_host_gb": 0.05,
    "speculative_verify": "fixed",
    "threads": 1,
}


class Outputs(NamedTuple):
    plain: list  # for each prompt, from cold caches and without drafts
    drafted: list  # the first prompt's from the host cache, twice in one batch and with drafts
    without_logprobs: list  # the same again from the device's cache, which lets a GPU leave the logits sharded
    beside_a_prefill: list  # the same again, with its first decode steps in the largest tier
    stats: Stats
    has_peer_memory: bool


def run_every_feature(engine):
    def run(jobs, arrivals=None):
        outputs = [without_ids(updates) for _, updates in generate(engine, jobs, arrivals)]
        engine.scheduler.kv_cache.offloader.finish_writes(max_seconds=30)
        return outputs

    speculator = engine.scheduler.speculator
    engine.scheduler.speculator = None
    plain = [run([(prompt, PARAMS)])[0] for prompt in PROMPTS]

    engine.scheduler.speculator = speculator
    if not speculator.drafter.has_draft_model:  # a random prompt has no n-gram that is worth drafting
        from tests.speculation.drafters import replace_proposals

        replace_proposals(engine, [PROMPTS[0] + [token for token, _, _ in plain[0]]], accuracy=0.8)
    drafted = run([(PROMPTS[0], PARAMS)] * 2)
    without_logprobs = run([(PROMPTS[0], replace(PARAMS, logprobs=None))])
    beside_a_prefill, _ = run([(PROMPTS[0], PARAMS), (NEIGHBOUR, replace(PARAMS, max_tokens=1))], arrivals=[0, 2])
    return Outputs(plain, drafted, without_logprobs, beside_a_prefill, engine.stats(), has_peer_memory(engine))


def has_peer_memory(engine):
    parallel = engine.ranks.parallel
    return all(group.peer_memory for group in (parallel.tp_group, parallel.dcp_group))


def kill_rank_1_in_a_request(folder, engine):
    submit(engine, PROMPTS[0], PARAMS)
    engine.step()
    os.kill(read_pid(folder, 1), signal.SIGKILL)
    drain(engine)


def stop_rank_1_in_a_request(folder, engine):
    return signal_while_decoding(engine, read_pid(folder, 1), signal.SIGSTOP)


def generate_and_kill_the_worker(engine):
    [(_, updates)] = generate(engine, [(PROMPTS[0], PARAMS)])
    [link] = engine.ranks._links
    return without_ids(updates), signal_while_decoding(engine, link.process.pid, signal.SIGKILL)


def signal_while_decoding(engine, pid, signum):
    """Returns the engine's error. No kernel may be left waiting for the other rank in peer memory."""
    assert has_peer_memory(engine)
    submit(engine, [1, 2, 3], replace(PARAMS, max_tokens=100))
    engine.step()
    os.kill(pid, signum)
    with pytest.raises(LongstrideError) as error:
        drain(engine)

    torch.accelerator.synchronize()
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return str(error.value)

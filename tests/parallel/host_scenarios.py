"""What rank 0 does in the tests of `test_hosts`. It imports this module, which therefore leaves transformers out.

Ranks that share a GPU take turns on it at every collective, so the scenarios take few steps.
"""

import os
import signal
from dataclasses import replace
from typing import NamedTuple

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import Stats
from tests.engines import drain, generate, random_prompt, submit, without_ids
from tests.parallel.hosts import read_pid

MIN_CACHED = 256  # of the first prompt: the largest page, which is a GPU's at DCP 4
PROMPTS = [random_prompt(340), random_prompt(745, seed=1)]
# It is so hot that a random drafter's tokens are accepted.
PARAMS = SamplingParams(max_tokens=7, temperature=30, seed=1, logprobs=2, ignore_eos=True)
ENGINE_OPTIONS = {
    "context_length": 768,
    "max_total_tokens": 768,  # so that the second prompt evicts the first
    "max_running_requests": 2,
    "chunked_prefill_size": 256,
    "cudagraph_capture_sizes": [16],
    "prefix_cache_host_gb": 0.05,
    "speculative_verify": "fixed",
    "threads": 1,
}


class Outputs(NamedTuple):
    plain: list  # for each prompt, from cold caches and without drafts
    drafted: list  # the first prompt's from the host cache, twice in one batch and with drafts
    without_logprobs: list  # the same again from the device's cache, which lets a GPU leave the logits sharded
    stats: Stats


def run_every_feature(engine):
    def run(jobs):
        outputs = [without_ids(updates) for _, updates in generate(engine, jobs)]
        engine.scheduler.kv_cache.offloader.finish_writes(max_seconds=30)
        return outputs

    speculator = engine.scheduler.speculator
    engine.scheduler.speculator = None
    plain = [run([(prompt, PARAMS)])[0] for prompt in PROMPTS]

    engine.scheduler.speculator = speculator
    drafted = run([(PROMPTS[0], PARAMS)] * 2)
    without_logprobs = run([(PROMPTS[0], replace(PARAMS, logprobs=None))])
    return Outputs(plain, drafted, without_logprobs, engine.stats())


def kill_rank_1_in_a_request(folder, engine):
    submit(engine, PROMPTS[0], PARAMS)
    engine.step()
    os.kill(read_pid(folder, 1), signal.SIGKILL)
    drain(engine)

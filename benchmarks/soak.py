"""Mixed traffic against a server on a tiny hybrid MoE model, with speculation and a prefix cache too small for it.

Usage, in the checkout: python -m benchmarks.soak

A tenth of the requests are dropped or malformed. Every other answer must equal that of a server without speculation or
a prefix cache, which gets the requests one at a time. Memory must stay flat, and every page and slot come back.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving import events, exchange, request, server
from tests.checkpoints import write_checkpoint
from tests.frontend.vocabularies import VOCAB_SIZE, byte_level, save

SLOTS = 64
CONTEXT = "--context-length=1024"
CROWDED = ["--speculative-verify=fixed", "--max-total-tokens=4096", f"--max-running-requests={SLOTS}"]
PLAIN = ["--speculative-algorithm=NONE", "--disable-radix-cache"]
PATIENCE = 300  # seconds, after which a request counts as lost
FLAT = 0.02  # the most that memory may grow once a third of the requests are done

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "sleeps", "in", "warm", "sun", "naïve", "猫"]
MALFORMED = [
    b'{"prompt": "the',
    b"\xff\xfe",
    b"[" * 5000,
    {"prompt": 7},
    {"prompt": [VOCAB_SIZE]},
    {"prompt": [5] * 2000, "stream": True},
    {"prompt": "the", "temperature": -1},
    {"prompt": "the", "json_schema": {"type": "nonsense"}},
]


def words(chance, most):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


def new_job(chance, prefixes):
    """A route and a body."""
    prefix, question, tokens = chance.choice(prefixes), words(chance, 20), chance.randint(1, 80)
    sampling = {"temperature": chance.choice([0, 0, 0.8]), "seed": chance.getrandbits(32)}
    if chance.random() < 0.05:
        count = {"type": "integer", "minimum": 0, "maximum": chance.randint(1, 999)}
        sampling["json_schema"] = {"type": "object", "properties": {"count": count}, "required": ["count"]}
    elif chance.random() < 0.2:
        sampling["stop"] = [chance.choice("aeiou")]
    elif chance.random() < 0.5:  # a random model seldom repeats itself, and n-gram drafts need that
        sampling["logit_bias"] = dict.fromkeys(map(str, chance.sample(range(3, VOCAB_SIZE), 3)), 6)
    fields, scored = sampling | {"max_tokens": tokens, "return_token_ids": True}, chance.random() < 0.3
    messages = [{"role": "system", "content": prefix}, {"role": "user", "content": question}]
    own = sampling | {"max_new_tokens": tokens, "sampling_seed": sampling["seed"]}
    return chance.choice(
        [
            ("/v1/chat/completions", fields | {"messages": messages, "logprobs": scored}),
            ("/v1/completions", fields | {"prompt": prefix + question, "logprobs": 0 if scored else None}),
            ("/generate", {"text": prefix + question, "sampling_params": own, "return_logprob": scored}),
        ]
    )


def answer_in(content):
    """The text, tokens, log-probabilities and finish reason of a reply, whole or streamed."""
    parts = [json.loads(content)] if content.startswith(b"{") else events(content)
    if meta := parts[-1].get("meta_info"):
        return parts[-1]["text"], parts[-1]["output_ids"], meta.get("output_token_logprobs"), meta["finish_reason"]
    choices = [part["choices"][0] for part in parts]
    texts = [
        (choice.get("delta") or choice.get("message") or {}).get("content", choice.get("text")) for choice in choices
    ]
    scores = [choice["logprobs"] or {} for choice in choices]
    return (
        "".join(texts),
        [token for choice in choices for token in choice.get("token_ids", ())],
        [entry for score in scores for entry in score.get("content") or score.get("token_logprobs", ())],
        choices[-1]["finish_reason"],
    )


async def solo_answers(port, jobs):
    return [answer_in((await exchange(port, *job))[1]) for job in jobs]


async def drop(port, route, body, chance):
    """Leaves in mid-body, after a random wait, or at the first event."""
    data, when = request(route, body), chance.randrange(3)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data[:-5] if when == 0 else data)
    await (reader.readuntil(b"{") if when == 2 else asyncio.sleep(chance.random()))
    writer.close()


async def outcome(port, job, expected, chance):
    route, body, fate = job[0], job[1] | {"stream": chance.random() < 0.5}, chance.random()
    if fate < 0.05:
        await drop(port, route, body, chance)
        return "dropped"
    if fate < 0.1:
        status, _ = await exchange(port, "/v1/completions", chance.choice(MALFORMED))
        return "refused" if status == 400 else f"malformed, and given a {status}"
    status, content = await exchange(port, route, body)
    return f"given a {status}" if status != 200 else "equal" if answer_in(content) == expected else "wrong"


async def scrape(port):
    families = text_string_to_metric_families((await exchange(port, "/metrics"))[1].decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


async def soak(port, jobs, expected, count, at_once):
    outcomes, memory, numbers = Counter(), [], iter(range(count))

    async def client():
        for number in numbers:
            index = number % len(jobs)
            try:
                work = outcome(port, jobs[index], expected[index], random.Random(number))
                result = await asyncio.wait_for(work, PATIENCE)
            except Exception as error:
                result = f"lost ({error!r})"
            outcomes[result] += 1
            if outcomes.total() % (count // 10) == 0:
                memory.append((await scrape(port))["process_resident_memory_bytes"] / 2**20)

    await asyncio.gather(*(client() for _ in range(at_once)))
    await asyncio.sleep(1)  # for the last drops to be noticed
    await exchange(port, "/flush_cache")
    return outcomes, memory, await scrape(port)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--distinct", type=int, default=2_500, help="How many differ; each needs a solo run.")
    parser.add_argument("--concurrency", type=int, default=256)
    args = parser.parse_args()

    chance, log = random.Random(0), []
    prefixes = [words(chance, 120) for _ in range(40)]
    jobs = [new_job(chance, prefixes) for _ in range(min(args.distinct, args.requests))]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LONGSTRIDE_CACHE"] = folder
        write_checkpoint(Path(folder), "qwen3_5_moe", vocab_size=VOCAB_SIZE, eos_token_id=2)
        save(byte_level(), Path(folder))
        with server(folder, CONTEXT, "--threads=1", *PLAIN) as (port, _):
            expected = asyncio.run(solo_answers(port, jobs))
        with server(folder, CONTEXT, *CROWDED, log=log) as (port, _):
            began = time.perf_counter()
            outcomes, memory, metrics = asyncio.run(soak(port, jobs, expected, args.requests, args.concurrency))

    print(f"{outcomes.total():,} requests in {time.perf_counter() - began:.0f} s:", dict(outcomes))
    print("Memory after each tenth, MiB:", *(f"{size:.1f}" for size in memory))
    exercised = ["prefix_cache_hits", "spec_decode_num_accepted_tokens", "num_preemptions"]
    counts = {name: int(metrics[f"vllm:{name}_total"]) for name in ["prompt_tokens", "generation_tokens", *exercised]}
    print("Counters:", counts)
    held = {
        name: int(metrics[f"sglang:{name}"]) for name in ["num_queue_reqs", "num_used_tokens", "kv_evictable_tokens"]
    }
    held["slots"] = SLOTS - int(metrics["sglang:mamba_available_tokens"])
    print("Held after a flush:", held)

    assert outcomes.keys() == {"equal", "dropped", "refused"}, "a request was lost or wrong"
    assert max(memory[2:]) < memory[2] * (1 + FLAT), "memory grew"
    assert not any(held.values()), "a page or a slot did not come back"
    assert all(counts.values()), "the traffic left a feature idle"
    assert not any("Traceback" in line for line in log), "".join(log)


if __name__ == "__main__":
    main()

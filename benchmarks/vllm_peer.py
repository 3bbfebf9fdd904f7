"""vLLM's side of cpu_vllm.py, run by vLLM's own Python: vllm_peer.py MODEL DTYPE CONTEXT REQUESTS STEPS.

Each line of input is `prefill TOKENS` or `decode REQUESTS`, and is answered with a line of seconds.
"""

import itertools
import os
import random
import sys
import time

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # so that it computes only when it is asked for a step


class Session:
    def __init__(self, model, dtype, context, requests, steps):
        from vllm import LLM, SamplingParams

        self.context, self.steps, self.running, self.names = context, steps, [], map(str, itertools.count())
        options = {"max_model_len": 2 * context, "max_num_seqs": requests, "kv_cache_memory_bytes": 2 << 30}
        self.engine = LLM(model, dtype=dtype, enable_prefix_caching=False, **options).llm_engine
        self.params = SamplingParams(temperature=1, ignore_eos=True, max_tokens=context, detokenize=False)
        self.prefill(256)  # warms it up

    def start(self, tokens):
        prompt = random.choices(range(self.engine.model_config.get_vocab_size()), k=tokens)
        self.running.append(name := next(self.names))
        self.engine.add_request(name, {"prompt_token_ids": prompt}, self.params)
        while not any(output.request_id == name for output in self.engine.step()):
            pass

    def prefill(self, tokens):
        self.engine.abort_request(self.running)
        self.running, began = [], time.perf_counter()
        self.start(tokens)
        return time.perf_counter() - began

    def decode(self, requests):
        while len(self.running) < requests:
            self.start(self.context)
        self.engine.step()
        began = time.perf_counter()
        assert sum(len(self.engine.step()) for _ in range(self.steps)) == self.steps * requests
        return (time.perf_counter() - began) / self.steps


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    session = Session(*sys.argv[1:3], *map(int, sys.argv[3:]))
    for work, size in map(str.split, sys.stdin):
        print(getattr(session, work)(int(size)), file=answers, flush=True)


if __name__ == "__main__":
    main()

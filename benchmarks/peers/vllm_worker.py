"""Times vLLM's steps for vllm_cpu.py, which runs this file in vLLM's own Python. So it imports nothing of ours.

    python vllm_worker.py MODEL DTYPE CONTEXT_LENGTH MAX_REQUESTS STEPS

Each line of input is `prefill TOKENS` or `decode REQUESTS`, and gets a line of seconds in reply.
"""

import itertools
import os
import random
import sys
import time

VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that it computes only when it is asked for a step
}
KV_CACHE_BYTES = 2 * 2**30
WARMUP_LENGTH = 256


class VllmEngine:
    """Does for vLLM what `CpuEngine` does for Longstride, but computes the prompt of every request."""

    def __init__(self, model: str, dtype: str, context_length: int, max_requests: int, num_steps: int) -> None:
        os.environ.update(VLLM_ENVIRONMENT)  # vLLM reads some of these when it is imported
        from vllm import LLM, SamplingParams  # type: ignore[import-not-found]

        llm = LLM(
            model,
            dtype=dtype,
            enable_prefix_caching=False,
            max_model_len=2 * context_length,
            max_num_seqs=max_requests,
            kv_cache_memory_bytes=KV_CACHE_BYTES,
        )
        self._engine = llm.llm_engine
        self._params = SamplingParams(temperature=1, ignore_eos=True, max_tokens=context_length, detokenize=False)
        self._context_length = context_length
        self._num_steps = num_steps
        self._request_numbers = itertools.count()
        self._running_ids: list[str] = []
        self.time_prefill(WARMUP_LENGTH)

    def time_prefill(self, num_tokens: int) -> float:
        self._engine.abort_request(self._running_ids)
        self._running_ids = []

        start = time.perf_counter()
        self._start_request(num_tokens)
        return time.perf_counter() - start

    def time_decode(self, num_requests: int) -> float:
        while len(self._running_ids) < num_requests:
            self._start_request(self._context_length)
        self._engine.step()

        start = time.perf_counter()
        num_outputs = sum(len(self._engine.step()) for _ in range(self._num_steps))
        seconds = time.perf_counter() - start

        assert num_outputs == self._num_steps * num_requests, "a request was not decoding"
        return seconds / self._num_steps

    def _start_request(self, prompt_length: int) -> None:
        """Adds a request, and steps until it has its first token."""
        vocabulary = range(self._engine.model_config.get_vocab_size())
        prompt = {"prompt_token_ids": random.choices(vocabulary, k=prompt_length)}
        request_id = str(next(self._request_numbers))
        self._engine.add_request(request_id, prompt, self._params)
        self._running_ids.append(request_id)

        has_output = False
        while not has_output:
            outputs = self._engine.step()
            has_output = any(output.request_id == request_id for output in outputs)


def main() -> None:
    # vLLM logs to standard output, so that is pointed at standard error, and the replies keep the original.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    model, dtype, context_length, max_requests, num_steps = sys.argv[1:]
    engine = VllmEngine(model, dtype, int(context_length), int(max_requests), int(num_steps))
    timers = {"prefill": engine.time_prefill, "decode": engine.time_decode}
    for line in sys.stdin:
        work, size = line.split()
        print(timers[work](int(size)), file=replies, flush=True)


if __name__ == "__main__":
    main()

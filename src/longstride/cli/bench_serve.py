"""The flags of `longstride bench serve`. They are spelt as in SGLang's benchmark client wherever it has them."""

import itertools
import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from longstride.bench.prompts import random_prompts
from longstride.cli import client_flags as shared
from longstride.config.peer_spellings import json_object
from longstride.errors import LongstrideError
from longstride.frontend.prompt_files import Flags, Prompt, read_prompts

log = logging.getLogger("longstride")

_USUAL_COUNT = 100
_WARM_UP_TOKENS = 32

Backend = Literal["openai", "openai-chat", "sglang-oai", "sglang-oai-chat", "vllm", "vllm-chat"]


def bench_serve(
    *,
    base_url: shared.BaseUrl = None,
    host: shared.Host = "127.0.0.1",
    port: shared.Port = 30000,
    api_key: shared.ApiKey = None,
    model: shared.ModelName = None,
    backend: Annotated[
        Backend | None, Option(help="The chat route if it ends in -chat, else completions. Default: by the prompt.")
    ] = None,
    dataset_name: Annotated[
        Literal["random", "custom"] | None, Option(help="Default: custom with --dataset-path, else random.")
    ] = None,
    dataset_path: Annotated[Path | None, Option(help="JSONL with a prompt, question or messages a line.")] = None,
    num_prompts: Annotated[
        int | None, Option(min=1, help=f"The measured requests. Default: {_USUAL_COUNT}, or all of a shorter file.")
    ] = None,
    random_input_len: Annotated[int, Option(min=1, help="The tokens in a random prompt.")] = 512,
    random_vocab_size: Annotated[int, Option(min=2, help="Random token ids are below this.")] = 30000,
    max_tokens: Annotated[
        int, Option("--random-output-len", "--max-tokens", min=1, help="The most tokens in an answer, for any dataset.")
    ] = 128,
    ignore_eos: Annotated[
        bool | None, Option("--ignore-eos/--disable-ignore-eos", help="Go on past EOS. Default: for random prompts.")
    ] = None,
    temperature: shared.Temperature = 0,
    extra_request_body: shared.ExtraBody = "{}",
    max_concurrency: Annotated[int | None, Option(min=1, help="The most requests in flight. Default: all.")] = None,
    request_rate: Annotated[float, Option(help="Requests a second, as a Poisson process.")] = math.inf,
    warmup_requests: Annotated[int, Option(min=0, help="Short requests that are sent first and not measured.")] = 1,
    timeout: shared.Timeout = 600,
    seed: Annotated[int, Option(min=0, help="Of random prompts, arrival times and sampling.")] = 0,
    output_file: shared.OutputFile = None,
) -> None:
    """Load an OpenAI-compatible server, and report its throughput and latency."""
    from longstride.bench.client import Client
    from longstride.bench.report import as_text
    from longstride.bench.traffic import Traffic, measure

    if not request_rate > 0:
        raise LongstrideError(f"--request-rate must be above 0, not {request_rate}")
    if dataset_name and (dataset_name == "custom") != bool(dataset_path):
        raise LongstrideError("--dataset-name custom needs --dataset-path, and random takes none")
    shared.check_writable(output_file)
    fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if dataset_path is None if ignore_eos is None else ignore_eos:
        fields["ignore_eos"] = True  # otherwise left out, since it is not in OpenAI's API
    fields |= json_object("--extra-request-body", extra_request_body)

    chat = None if backend is None else backend.endswith("-chat")
    if dataset_path:
        pool = read_prompts(dataset_path, chat=chat, flags=Flags("--dataset-path", "--backend"))
    else:
        count = (num_prompts or _USUAL_COUNT) + warmup_requests
        pool = random_prompts(count, random_input_len, random_vocab_size, seed, chat=bool(chat))
    prompts, warm_up = _split(pool, num_prompts or min(_USUAL_COUNT, len(pool)), warmup_requests)

    client = Client(shared.address(base_url, host, port), api_key, timeout)
    traffic = Traffic(prompts, warm_up, min(max_tokens, _WARM_UP_TOKENS), fields, max_concurrency, request_rate, seed)
    report = {"dataset": str(dataset_path or "random")} | measure(client, model, traffic)
    shared.deliver(report, as_text(report), output_file)


def _split(pool: list[Prompt], count: int, warm_ups: int) -> tuple[list[Prompt], list[Prompt]]:
    """The warm-up takes from the other end, so that it leaves no measured prompt in a cache if it can help it."""
    if count > len(pool):
        log.warning("the dataset has only %d prompts, so they repeat", len(pool))
    forwards, backwards = itertools.cycle(pool), itertools.cycle(reversed(pool))
    return list(itertools.islice(forwards, count)), list(itertools.islice(backwards, warm_ups))

"""`longstride bench serve` load-tests a server. Its flags are spelled as in SGLang's benchmark client."""

import itertools
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

from longstride.cli.flags import client as client_flags
from longstride.cli.reports import check_output_file, publish_report
from longstride.config.json_options import parse_json_object
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

T = TypeVar("T")
Backend = Literal["openai", "openai-chat", "sglang-oai", "sglang-oai-chat", "vllm", "vllm-chat"]

_DEFAULT_NUM_PROMPTS = 100
_MAX_WARMUP_TOKENS = 32


def bench_serve(
    *,
    base_url: client_flags.BaseUrl = None,
    host: client_flags.Host = "127.0.0.1",
    port: client_flags.Port = 30000,
    api_key: client_flags.ApiKey = None,
    model: client_flags.ModelName = None,
    backend: Annotated[
        Backend | None,
        Option(help="The chat API if it ends in -chat, else the completions API. Default: by the prompt."),
    ] = None,
    dataset_name: Annotated[
        Literal["random", "custom"] | None,
        Option(help="Where prompts come from. Default: custom with --dataset-path, else random."),
    ] = None,
    dataset_path: Annotated[
        Path | None,
        Option(help="A JSONL file with a prompt, a question or messages on each line."),
    ] = None,
    num_prompts: Annotated[
        int | None,
        Option(min=1, help=f"The requests to measure. Default: {_DEFAULT_NUM_PROMPTS}, or all of a shorter file."),
    ] = None,
    random_input_len: Annotated[
        int,
        Option(min=1, help="The number of tokens in a random prompt."),
    ] = 512,
    random_vocab_size: Annotated[
        int,
        Option(min=2, help="Random token ids are below this."),
    ] = 30000,
    max_tokens: Annotated[
        int,
        Option("--random-output-len", "--max-tokens", min=1, help="The most tokens in a completion, for any dataset."),
    ] = 128,
    ignore_eos: Annotated[
        bool | None,
        Option("--ignore-eos/--disable-ignore-eos", help="Generate past EOS. Default: only for random prompts."),
    ] = None,
    temperature: client_flags.Temperature = 0,
    extra_request_body: client_flags.ExtraBody = "{}",
    max_concurrency: Annotated[
        int | None,
        Option(min=1, help="The most requests in flight. Default: all."),
    ] = None,
    request_rate: Annotated[
        float,
        Option(help="The requests sent each second, as a Poisson process."),
    ] = math.inf,
    warmup_requests: Annotated[
        int,
        Option(min=0, help="The number of short requests that are sent first and not measured."),
    ] = 1,
    timeout: client_flags.Timeout = 600,
    seed: Annotated[
        int,
        Option(min=0, help="Seeds random prompts, arrival times and sampling."),
    ] = 0,
    output_file: client_flags.OutputFile = None,
) -> None:
    """Load-test an OpenAI-compatible server, and report its throughput and latency."""
    from longstride.bench.client import OpenAIClient
    from longstride.bench.load_test import LoadTest, run_load_test
    from longstride.bench.prompts import random_prompts
    from longstride.bench.report import format_report
    from longstride.frontend.datasets.prompt_files import FlagNames, read_prompts

    if not request_rate > 0:  # true for NaN too
        raise LongstrideError(f"--request-rate must be above 0, not {request_rate}")
    implied_dataset_name = "custom" if dataset_path else "random"
    if dataset_name not in (None, implied_dataset_name):
        raise LongstrideError("--dataset-name custom needs --dataset-path, and random takes none")
    check_output_file(output_file)

    if ignore_eos is None:
        ignore_eos = dataset_path is None
    request_fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if ignore_eos:
        request_fields["ignore_eos"] = True  # otherwise it is left out, since OpenAI's API lacks it
    request_fields |= parse_json_object("--extra-request-body", extra_request_body)

    is_chat = None if backend is None else backend.endswith("-chat")
    if dataset_path:
        dataset = read_prompts(dataset_path, chat=is_chat, flags=FlagNames("--dataset-path", "--backend"))
        num_prompts = num_prompts or min(_DEFAULT_NUM_PROMPTS, len(dataset))
    else:
        num_prompts = num_prompts or _DEFAULT_NUM_PROMPTS
        num_random = num_prompts + warmup_requests
        dataset = random_prompts(num_random, random_input_len, random_vocab_size, seed, chat=bool(is_chat))
    if num_prompts > len(dataset):
        log.warning("the dataset has only %d prompts, so they repeat", len(dataset))

    # The warm-up takes prompts from the other end, so that if possible it leaves no measured one in a prefix cache.
    traffic = LoadTest(
        prompts=_take_cycling(dataset, num_prompts),
        warmup_prompts=_take_cycling(reversed(dataset), warmup_requests),
        warmup_max_tokens=min(max_tokens, _MAX_WARMUP_TOKENS),
        common_fields=request_fields,
        max_concurrency=max_concurrency,
        request_rate=request_rate,
        seed=seed,
    )
    client = OpenAIClient(client_flags.server_address(base_url, host, port), api_key, timeout)

    report: dict[str, Any] = {"dataset": str(dataset_path or "random")}
    report |= run_load_test(client, model, traffic)
    publish_report(report, format_report(report), output_file)


def _take_cycling(items: Iterable[T], count: int) -> list[T]:
    """Returns the first `count` items, starting over whenever they run out."""
    return list(itertools.islice(itertools.cycle(items), count))

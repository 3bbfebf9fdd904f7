"""The flags of `longstride eval gsm8k`. Their other spellings are those of SGLang's evaluation scripts."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from longstride.cli import client_flags as shared
from longstride.config.peer_spellings import json_object
from longstride.errors import LongstrideError

_USUAL_TOKENS = {"completion": 512, "chat": 2048}


def eval_gsm8k(
    *,
    base_url: shared.BaseUrl = None,
    host: shared.Host = "127.0.0.1",
    port: shared.Port = 30000,
    api_key: shared.ApiKey = None,
    model: shared.ModelName = None,
    api: Annotated[Literal["completion", "chat"], Option(help="The route to ask.")] = "completion",
    dataset_path: Annotated[
        Path | None,
        Option("--dataset-path", "--data-path", help="A question and an answer a line. Default: the public test set."),
    ] = None,
    num_questions: Annotated[
        int | None, Option("--num-questions", "--num-examples", min=1, help="How many to score. Default: all.")
    ] = None,
    num_shots: Annotated[int, Option(min=0, help="The dataset's first problems, shown with their solutions.")] = 5,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in an answer. Default: 512, or 2048 for chat.")
    ] = None,
    temperature: shared.Temperature = 0,
    extra_request_body: shared.ExtraBody = "{}",
    max_concurrency: Annotated[
        int, Option("--max-concurrency", "--parallel", "--num-threads", min=1, help="The most requests in flight.")
    ] = 32,
    min_accuracy: Annotated[float, Option(help="Fail below this share of right answers, from 0 to 1.")] = 0,
    timeout: shared.Timeout = 600,
    output_file: shared.OutputFile = None,
) -> None:
    """Score an OpenAI-compatible server on GSM8K's word problems."""
    from longstride.bench import gsm8k
    from longstride.bench.accuracy import as_text, score
    from longstride.bench.client import Client

    if not 0 <= min_accuracy <= 1:
        raise LongstrideError(f"--min-accuracy must be a share from 0 to 1, such as 0.85, not {min_accuracy:g}")
    shared.check_writable(output_file)
    fields = {"max_tokens": max_tokens or _USUAL_TOKENS[api], "temperature": temperature}
    fields |= json_object("--extra-request-body", extra_request_body)
    client = Client(shared.address(base_url, host, port), api_key, timeout)

    file = dataset_path or gsm8k.public_set()
    shots, problems = gsm8k.split(gsm8k.read_problems(file), num_shots, num_questions)
    prompts = [gsm8k.prompt(shots, problem, chat=api == "chat") for problem in problems]
    report: dict[str, Any] = {"dataset": str(file), "shots": num_shots, "api": api}
    report |= score(client, prompts, problems, {"model": client.model(model)} | fields, max_concurrency)
    shared.deliver(report, as_text(report), output_file)
    if report["accuracy"] < min_accuracy:
        raise LongstrideError(f"the accuracy, {report['accuracy']:.4g}, is below --min-accuracy {min_accuracy:g}")

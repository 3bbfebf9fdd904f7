"""`longstride eval gsm8k` scores a server. Its flags' second names are those of SGLang's evaluation scripts."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from longstride.cli.flags import client as client_flags
from longstride.cli.reports import check_output_file, publish_report
from longstride.config.json_options import parse_json_object
from longstride.errors import LongstrideError

_DEFAULT_MAX_TOKENS = {"completion": 512, "chat": 2048}


def eval_gsm8k(
    *,
    base_url: client_flags.BaseUrl = None,
    host: client_flags.Host = "127.0.0.1",
    port: client_flags.Port = 30000,
    api_key: client_flags.ApiKey = None,
    model: client_flags.ModelName = None,
    api: Annotated[
        Literal["completion", "chat"],
        Option(help="The API that the questions are sent to."),
    ] = "completion",
    dataset_path: Annotated[
        Path | None,
        Option(
            "--dataset-path",
            "--data-path",
            help="A JSONL file with a question and an answer on each line. Default: the public test set.",
        ),
    ] = None,
    num_questions: Annotated[
        int | None,
        Option("--num-questions", "--num-examples", min=1, help="How many questions to score. Default: all."),
    ] = None,
    num_shots: Annotated[
        int,
        Option(min=0, help="The number of few-shot examples, which are the dataset's first problems."),
    ] = 5,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="The most tokens in a completion. Default: 512, or 2048 for chat."),
    ] = None,
    temperature: client_flags.Temperature = 0,
    extra_request_body: client_flags.ExtraBody = "{}",
    max_concurrency: Annotated[
        int,
        Option("--max-concurrency", "--parallel", "--num-threads", min=1, help="The most requests in flight."),
    ] = 32,
    min_accuracy: Annotated[
        float,
        Option(help="Fail if the accuracy, from 0 to 1, is below this."),
    ] = 0,
    timeout: client_flags.Timeout = 600,
    output_file: client_flags.OutputFile = None,
) -> None:
    """Score an OpenAI-compatible server on GSM8K's word problems."""
    from longstride.bench import gsm8k
    from longstride.bench.client import OpenAIClient
    from longstride.bench.evaluation import format_report, run_evaluation

    if not 0 <= min_accuracy <= 1:
        raise LongstrideError(f"--min-accuracy must be a fraction from 0 to 1, such as 0.85, not {min_accuracy:g}")
    check_output_file(output_file)

    request_fields = {"max_tokens": max_tokens or _DEFAULT_MAX_TOKENS[api], "temperature": temperature}
    request_fields |= parse_json_object("--extra-request-body", extra_request_body)
    client = OpenAIClient(client_flags.server_address(base_url, host, port), api_key, timeout)

    dataset_path = dataset_path or gsm8k.fetch_public_test_set()
    dataset = gsm8k.read_problems(dataset_path)
    shots, problems = gsm8k.split_few_shot(dataset, num_shots, num_questions)
    prompts = [gsm8k.few_shot_prompt(shots, problem, chat=api == "chat") for problem in problems]

    body = {"model": client.resolve_model(model), **request_fields}
    report: dict[str, Any] = {"dataset": str(dataset_path), "shots": num_shots, "api": api}
    report |= run_evaluation(client, prompts, problems, body, max_concurrency)
    publish_report(report, format_report(report), output_file)

    accuracy = report["accuracy"]
    if accuracy < min_accuracy:
        raise LongstrideError(f"the accuracy, {accuracy:.4g}, is below --min-accuracy {min_accuracy:g}")

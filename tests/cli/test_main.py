"""Errors, help and signals, which are the same for every command."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from longstride.cli import main
from longstride.config.fields import list_options
from longstride.config.options import TOPICS

MANUAL = Path(__file__).parents[2] / "docs/cli.md"
SLOW_MODULES = {"torch", "numpy", "fastapi", "tokenizers", "yaml"}

SIGTERM_WHILE_IMPORTING = """
import os, signal, sys
from longstride.cli import main

def terminate_at_typer(event, args):
    if event == "import" and args[0] == "typer":
        os.kill(os.getpid(), signal.SIGTERM)

sys.addaudithook(terminate_at_typer)
sys.exit(main(["serve", "--lora-init-without-apply"]))
"""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve m --max-modle-len 5", "the nearest is --max-model-len"),
        ("bench step m --zzz", "unknown flag --zzz; the nearest is"),
        ("serve m --threads", "--threads needs a value"),
        ("serve m --threads 0", "positive integer"),
        ("serve m --port http", "--port"),
        ("serve m --dtype int3", "one of auto, bfloat16"),
        ("generate m text --top-p 3", "--top-p must be a number from 0 to 1"),
        ("serve m --pp 2", "--pp 2 is not supported"),
        ("serve m --tp 6 --dcp-size 4", "--dcp-size 4 does not divide --tp-size 6; use --dcp-size 1 or 2 or 3 or 6"),
        ("serve m --speculative-algorithm EAGLE3", "only DFlash and DSpark"),
        ("serve m --quantization bitsandbytes", "one of int8"),
        ("serve m --max-model-len 1.5K", "positive integer"),
        ("serve m --hf-overrides {a:1}", "not JSON"),
        ("serve m --threads.many 1", "unknown flag --threads.many"),
        ("serve m --enforce-eager=3", "give it no value"),
        ("serve m --api-key=", "--api-key is empty"),
        ("serve m --config absent.yaml", "cannot read absent.yaml"),
        ("serve m --host=", "--host is empty"),
        ("serve m --served-model-name=", "--served-model-name is empty"),
        ("serve m --allowed-origins [a]", "JSON array of strings"),
        ("serve m --allowed-origins app.example.com", "--allowed-origins has"),
        ("draft train m --output o", "--prompts"),
        ("serve", "MODEL"),
        ("srve", "serve"),
    ],
)
def test_one_mistake_gives_one_line_of_error(capsys, line, cause):
    assert main(line.split()) != 0

    [message] = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert cause in message


WRONG_SERVE_FLAGS = [
    "--lora-init-without-apply",
    "--root-path llm",
    "--ssl-keyfile k",
    "--abort-on-priority-when-disabled",
    "--priority-scheduling-preemption-threshold -1",
    "--enable-force-include-usage",
    "--reasoning-format deepseek-legacy",
    "--max-logprobs 100",
    "--structured-outputs-config.disable_any_whitespace true",
    "--no-jinja",
    "--log-file server.log",
    "--mirostat 2",
    "--max-modle-len 5",
    "--config absent.yaml",
    "--port http",
    "--threads many",
    "--dtype int3",
    "--max-running-requests 0",
    "--json-model-override-args {a:1}",
    "--dcp-size 3",
    "--speculative-eagle-topk 4",
    "--api-key=",
    "--allowed-hosts a/b",
    "--allowed-origins example.com",
    "--tool-call-parser absent",
    "--reasoning-parser absent",
    "--override-generation-config.top_p 3",
    "--override-generation-config.typical_p 1",
]


@pytest.mark.parametrize(
    ("command", "wrong_flags"),
    [
        ("serve m", WRONG_SERVE_FLAGS),
        ("chat m", ["--top-p 3", "--max-tokens 0", "--seed x", "--threads 0"]),
        (
            "draft train m --prompts p --output o",
            ["--epochs 0", "--loss-temperature nan", "--markov-rank 33", "--drafts 64", "--dtype int3"],
        ),
    ],
)
def test_all_mistakes_are_reported_at_once_each_by_its_flag(capsys, caplog, command, wrong_flags):
    line = " ".join([command, *wrong_flags])
    assert main(line.split()) == 1

    messages = capsys.readouterr().err.splitlines()
    assert len(messages) == len(wrong_flags)
    assert all(message.startswith("error: ") for message in messages)
    assert not caplog.messages
    for wrong_flag in wrong_flags:
        name = re.split("[ .=]", wrong_flag)[0]
        assert any(name in message for message in messages), wrong_flag


def test_help_lists_each_option_under_its_topic_and_the_manual_has_it(capsys):
    assert main(["serve", "--help"]) == 0
    sections = {}
    for section in capsys.readouterr().out.split("\n\n"):
        heading, _, body = section.partition(":\n")
        sections[heading] = body

    manual = MANUAL.read_text()
    for topic, options_type in TOPICS.items():
        for option in list_options(options_type):
            for name in option.flags:
                assert name in sections[topic]
                assert name in manual
    assert "--api-key" in sections["API keys and CORS"]


@pytest.mark.parametrize(
    ("argv", "slow_modules"),
    [
        (["--help"], SLOW_MODULES | {"pydantic"}),
        (["serve", "--help"], SLOW_MODULES),  # Typer itself imports pydantic to parse a command's flags
    ],
)
def test_help_imports_nothing_slow(argv, slow_modules):
    code = f"import sys; from longstride.cli import main; main({argv}); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    modules = set(result.stdout.split())
    assert "typer" in modules
    assert not modules & slow_modules


def test_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == version("longstride") + "\n"


def test_sigterm_during_the_first_imports_exits_with_status_0():
    result = subprocess.run([sys.executable, "-c", SIGTERM_WHILE_IMPORTING], capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr == ""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from longstride import LongstrideError
from longstride.cli import commands, main
from longstride.engine.options import EngineOptions, flag


@pytest.fixture
def parse(monkeypatch):
    """What a `generate` line would load."""

    def run(line):
        seen = []

        def record(*arguments):
            seen.extend(arguments)
            raise LongstrideError("far enough")

        monkeypatch.setattr(commands, "_loaded", record)
        main(["generate", *line.split()])
        return tuple(seen)

    return run


@pytest.mark.parametrize("line", ["m text", "--model-path m text", "text --model=m", "m -- --text"])
def test_spellings_of_the_model(parse, line):
    assert parse(line) == ("m", EngineOptions())


def test_aliases_lists_and_underscores(parse):
    line = "--cudagraph-capture-sizes 1 2 4 m --max_model_len=99 --disable-cuda-graph text --gpu-memory-utilization 0.5"
    expected = EngineOptions(
        cudagraph_capture_sizes=[1, 2, 4], context_length=99, enforce_eager=True, mem_fraction_static=0.5
    )
    assert parse(line) == ("m", expected)


def test_peer_flags_get_a_notice(parse, caplog):
    assert parse("--attention-backend fa3 --trust-remote-code m text --enable-metrics") == ("m", EngineOptions())
    assert [line.split()[0] for line in caplog.messages] == [
        "--attention-backend",
        "--trust-remote-code",
        "--enable-metrics",
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("serve m --max-modle-len 5", "the nearest is --max-model-len"),
        ("bench step m --zzz", "unknown flag --zzz; the nearest is"),
        ("serve m --threads", "--threads needs a value"),
        ("serve m --threads 0", "positive integer"),
        ("serve m --port http", "--port"),
        ("serve m --dtype int3", "one of auto, bfloat16"),
        ("generate m text --top-p 3", "top_p"),
        ("serve", "MODEL"),
        ("srve", "serve"),
    ],
)
def test_a_bad_line_is_one_line_of_error(capsys, line, complaint):
    assert main(line.split()) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ") and complaint in message


def test_help_and_the_manual_list_every_engine_flag(capsys):
    assert main(["serve", "--help"]) == 0
    help_text, manual = capsys.readouterr().out, (Path(__file__).parents[2] / "docs/cli.md").read_text()
    for option in dataclasses.fields(EngineOptions):
        for name in map(flag, (option.name, *option.metadata["aliases"])):
            assert name in help_text and name in manual


def test_help_imports_nothing_heavy():
    code = "import sys; from longstride.cli import main; main(['serve', '--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in modules
    assert not {"torch", "numpy", "fastapi", "tokenizers"} & set(modules)

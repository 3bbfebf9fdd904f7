import shlex
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from longstride.cli import commands, main

KEY_VARIABLES = (
    "LONGSTRIDE_API_KEY",
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
    "LLAMA_ARG_API_KEY_FILE",
    "SGLANG_ADMIN_API_KEY",
)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def served(monkeypatch):
    """What `serve` would load and serve. It opens no port."""
    seen = SimpleNamespace()

    def load(model, options, chat_template, engine_process):
        seen.model = model
        seen.options = options
        return nullcontext()

    def run(pipeline, listener, settings):
        seen.settings = settings

    monkeypatch.setattr(commands, "_loaded", load)
    monkeypatch.setattr("longstride.server.listener.listen", lambda host, port: nullcontext(True))
    monkeypatch.setattr("longstride.server.lifecycle.serve", run)
    return seen


@pytest.fixture
def serve(served):
    def run(line):
        assert main(["serve", *shlex.split(line)]) == 0
        return served

    return run


@pytest.fixture
def refuse(served, capsys, caplog):
    """All that a refused `serve` line prints and logs."""

    def run(line):
        assert main(["serve", *shlex.split(line)]) == 1
        return "".join(capsys.readouterr()) + caplog.text

    return run

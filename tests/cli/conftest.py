"""Fixtures that run a command up to the point where it would load a model."""

import shlex
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from longstride.cli import main
from longstride.errors import LongstrideError

KEY_VARIABLES = (
    "LONGSTRIDE_API_KEY",
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
    "LLAMA_ARG_API_KEY_FILE",
    "SGLANG_ADMIN_API_KEY",
)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """Removes inherited API keys, keeps the engine in this process, and restores the SIGTERM handler afterwards."""
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("longstride.platform.gpu_probe.expects_gpu", lambda device: False)

    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def served(monkeypatch):
    """Records the model, options and settings that `serve` would use. No port is opened and nothing is loaded."""
    recorded = SimpleNamespace()

    def record_model(model, options, chat_template, engine_process):
        recorded.model = model
        recorded.options = options
        return nullcontext()

    def record_settings(front_end, http_server, settings):
        recorded.settings = settings

    monkeypatch.setattr("longstride.cli.commands.serve.load_front_end", record_model)
    monkeypatch.setattr("longstride.server.listener.listen", lambda host, port: nullcontext())
    monkeypatch.setattr("longstride.server.http_server.open_http_server", lambda listener, settings: nullcontext())
    monkeypatch.setattr("longstride.server.lifecycle.serve", record_settings)
    return recorded


@pytest.fixture
def serve(served):
    """Runs a `serve` line that must succeed, and returns what was recorded."""

    def run(line):
        assert main(["serve", *shlex.split(line)]) == 0
        return served

    return run


@pytest.fixture
def serve_error(served, capsys, caplog):
    """Runs a `serve` line that must fail before it loads a model, and returns all that it printed and logged."""

    def run(line):
        assert main(["serve", *shlex.split(line)]) == 1
        assert not hasattr(served, "model")
        return "".join(capsys.readouterr()) + caplog.text

    return run


@pytest.fixture
def parse_generate(monkeypatch):
    """Returns the model and the options that a `generate` line would load."""

    def run(line):
        recorded = []

        def record_and_stop(model, options):
            recorded.extend([model, options])
            raise LongstrideError("far enough")

        monkeypatch.setattr("longstride.cli.commands.generate.load_front_end", record_and_stop)
        main(["generate", *shlex.split(line)])
        return tuple(recorded)

    return run

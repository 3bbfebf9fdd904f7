"""Real coding agents, set up as docs/deployment.md says, read a file through a scripted model's tool call.

    npm install --prefix /some/folder @openai/codex @qwen-code/qwen-code
    CODING_AGENTS=/some/folder pytest tests/deploy/test_coding_agents.py

Each has an empty home folder, with its telemetry and update checks off, and talks to a server on loopback.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints import write_checkpoint
from tests.frontend.agents import OutputScripter, write_tokenizer, xml_call
from tests.frontend.vocabularies import VOCAB_SIZE
from tests.server.running import TIMEOUT_SECONDS, server_thread

pytestmark = pytest.mark.skipif(not os.environ.get("CODING_AGENTS"), reason="needs CODING_AGENTS")

DOCUMENTED_URL = "http://127.0.0.1:30000"
CONTEXT_LENGTH = 2**17  # the tiny vocabulary spells an agent's instructions and tools byte by byte
API_KEY = "sesame"
MAX_CALLS = 2  # an agent whose tool fails would go on for ever
FILE_TEXT = "the-lighthouse-is-green"
ANSWER = "The note is about a lighthouse."


class ToolCallScripter(OutputScripter):
    """Writes the tool call until a prompt holds the file's text, and then the answer."""

    def expect_call(self, name, **arguments):
        self._tool_call = xml_call(name, **arguments)
        self._num_calls = 0

    def add(self, request):
        self.prompt_ids = list(request.prompt_token_ids)
        has_result = re.search(rf"<\|turn\|>tool:.*{FILE_TEXT}", self.prompt, re.DOTALL)
        if has_result:
            output = ANSWER
        elif self._num_calls < MAX_CALLS:
            output = self._tool_call
            self._num_calls += 1
        else:
            output = f"The tool did not give the file. The prompt ends: {self.prompt[-500:].replace('<', '[')}"
        self.set_output(f"Let me see.</think>{output}")
        super().add(request)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}  # attention is quadratic
    write_checkpoint(folder, vocab_size=VOCAB_SIZE, eos_token_id=2, max_position_embeddings=CONTEXT_LENGTH, **sizes)
    write_tokenizer(folder)
    with server_thread(folder, api_keys=[API_KEY], speculative_algorithm="NONE") as server:
        server.scripter = ToolCallScripter(server.front_end)
        yield server


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "note.txt").write_text(FILE_TEXT)
    return folder


def documented_settings(pytestconfig, server, agent):
    """Returns the first code block after an agent's name."""
    page = (pytestconfig.rootpath / "docs/deployment.md").read_text()
    settings = re.search(rf"\*\*{agent}\*\*.*?```\w+\n(.*?)```", page, re.DOTALL)[1]
    return settings.replace(DOCUMENTED_URL, server.url).replace("65536", str(CONTEXT_LENGTH))


def run_agent(program, arguments, project, settings_file, settings):
    """Returns what the agent prints. `settings_file` is relative to its home folder."""
    home = project.parent / "home"
    (home / settings_file).parent.mkdir(parents=True)
    (home / settings_file).write_text(settings)

    command = [Path(os.environ["CODING_AGENTS"], "node_modules/.bin", program).resolve(), *arguments]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "LONGSTRIDE_API_KEY": API_KEY}
    process = subprocess.run(
        command,
        cwd=project,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def test_codex_runs_a_command_through_the_responses_api(pytestconfig, server, project):
    settings = documented_settings(pytestconfig, server, "Codex")
    offline = [
        "analytics.enabled=false",
        "feedback.enabled=false",
        "check_for_update_on_startup=false",
        "features.plugins=false",
        "features.apps=false",
        'otel.metrics_exporter="none"',
    ]
    arguments = ["exec", "--skip-git-repo-check", *(f"--config={line}" for line in offline), "What is in note.txt?"]

    server.scripter.expect_call("exec_command", cmd="cat note.txt")
    assert run_agent("codex", arguments, project, ".codex/config.toml", settings).strip() == ANSWER


def test_qwen_code_reads_a_file_through_chat_completions(pytestconfig, server, project):
    settings = json.loads(documented_settings(pytestconfig, server, "Qwen Code"))
    settings["privacy"] = {"usageStatisticsEnabled": False}
    settings["telemetry"] = {"enabled": False}
    settings["general"] = {"enableAutoUpdate": False}

    server.scripter.expect_call("read_file", file_path=str(project / "note.txt"))
    output = run_agent("qwen", ["What is in note.txt?"], project, ".qwen/settings.json", json.dumps(settings))
    assert output.strip() == ANSWER

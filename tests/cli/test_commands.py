import gc
import io
import socket
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version

import pytest

from longstride import LLM, SamplingParams
from longstride.cli import main
from longstride.frontend.chat.renderer import ChatRenderer
from tests.frontend.vocabularies import TEMPLATE, write_model

SMALL = ["--context-length", "256", "--threads", "1"]
SEEDED = ["--seed", "5", "--max-tokens", "12", *SMALL]
PARAMS = SamplingParams(seed=5, max_tokens=12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield str(write_model(tmp_path_factory.mktemp("model")))
    gc.unfreeze()


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, context_length=256, threads=1)
    yield llm
    llm.close()


def test_generate_prints_only_the_answer(folder, llm, capsys):
    assert main(["generate", folder, "the fox", *SEEDED]) == 0
    assert capsys.readouterr().out == llm.generate("the fox", PARAMS)[0].outputs[0].text + "\n"


def test_chat_keeps_its_history_until_cleared(folder, llm, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("fox\n\ndog\n/clear\nfox\n"))
    assert main(["chat", folder, "--system", "sun", *SEEDED]) == 0
    messages = [{"role": "system", "content": "sun"}, {"role": "user", "content": "fox"}]
    first = llm.chat(messages, PARAMS)[0].outputs[0].text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "dog"}]
    second = llm.chat(messages, PARAMS)[0].outputs[0].text
    assert first != second
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_chat_shows_reasoning_apart_and_leaves_it_to_the_template(folder, llm, capsys, monkeypatch):
    """The random model never closes its thought."""
    seen, render = [], ChatRenderer.render
    thought = llm.chat([{"role": "user", "content": "fox"}], PARAMS, chat_template_kwargs={"lead": "<think>"})
    monkeypatch.setattr(ChatRenderer, "render", lambda *args: seen.append(list(args[1].messages)) or render(*args))
    monkeypatch.setattr("sys.stdin", io.StringIO("fox\ndog\n"))
    template = TEMPLATE.replace("{{ lead }}", "<think>{# </think> #}")
    assert main(["chat", folder, "--chat-template", template, *SEEDED]) == 0
    text, (out, err) = thought[0].outputs[0].text.strip(), capsys.readouterr()
    assert out == "\n\n" and text and text in err
    assert (seen[1][1]["content"], seen[1][1]["reasoning_content"].strip()) == ("", text)


def test_the_engines_seed_repeats_a_run_of_requests_that_bring_none(folder):
    runs = []
    for _ in range(2):
        with closing(LLM(folder, context_length=256, threads=1, enforce_eager=True, seed=7)) as llm:
            outputs = llm.generate(["the fox"] * 2, SamplingParams(max_tokens=12, temperature=1, ignore_eos=True))
        runs.append([output.outputs[0].token_ids for output in outputs])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_sigterm_during_the_first_imports_exits_0():
    code = """
import os, signal, sys
from longstride.cli import main
sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and os.kill(os.getpid(), signal.SIGTERM))
sys.exit(main(["serve", "--enable-lora"]))
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_the_version(capsys):
    assert main(["--version"]) == 0 and capsys.readouterr().out == version("longstride") + "\n"


def test_bench_step_prints_a_table(folder, capsys):
    assert main(["bench", "step", folder, "--batch-sizes", "1", "3", "--context", "20", "--prefill", "37", *SMALL]) == 0
    assert {"3", "37"} <= set(capsys.readouterr().out.split())


def test_a_taken_port_is_found_before_the_model_is_looked_at(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(tmp_path / "absent"), "--port", str(port)]) == 1
    assert (
        capsys.readouterr().err == f"error: port {port} is in use; stop what holds it or choose another with --port\n"
    )


def test_a_missing_model_and_a_long_prompt_are_one_line_each(folder, tmp_path, capsys):
    for arguments, complaint in [([str(tmp_path / "absent"), "the"], "absent"), ([folder, "?" * 300], "context")]:
        assert main(["generate", *arguments, *SMALL]) == 1
        (message,) = capsys.readouterr().err.splitlines()
        assert message.startswith("error: ") and complaint in message


def test_ctrl_c_while_loading_is_quiet(folder, capsys, monkeypatch):
    def interrupted(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr("longstride.startup.build.start_rank", interrupted)
    assert main(["serve", folder, "--port", "0"]) == 130
    assert capsys.readouterr().err == ""

"""The commands on a small random model. `generate` and `chat` print what `LLM` returns."""

import gc
import io
import socket
from contextlib import closing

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
    with closing(LLM(folder, context_length=256, threads=1)) as llm:
        yield llm


def text_of(results):
    return results[0].outputs[0].text


def test_generate_prints_only_the_completion(folder, llm, capsys):
    assert main(["generate", folder, "the fox", *SEEDED]) == 0
    assert capsys.readouterr().out == text_of(llm.generate("the fox", PARAMS)) + "\n"


def test_chat_keeps_its_history_until_cleared(folder, llm, capsys, monkeypatch):
    messages = [{"role": "system", "content": "sun"}, {"role": "user", "content": "fox"}]
    first_reply = text_of(llm.chat(messages, PARAMS))
    messages += [{"role": "assistant", "content": first_reply}, {"role": "user", "content": "dog"}]
    second_reply = text_of(llm.chat(messages, PARAMS))
    assert first_reply != second_reply

    monkeypatch.setattr("sys.stdin", io.StringIO("fox\n\ndog\n/clear\nfox\n"))
    assert main(["chat", folder, "--system", "sun", *SEEDED]) == 0
    assert capsys.readouterr().out == f"{first_reply}\n{second_reply}\n{first_reply}\n"


def test_chat_shows_reasoning_apart_and_leaves_it_to_the_template(folder, llm, capsys, monkeypatch):
    """The random model never closes its reasoning, so all of its output is reasoning."""
    results = llm.chat([{"role": "user", "content": "fox"}], PARAMS, chat_template_kwargs={"lead": "<think>"})
    reasoning = text_of(results).strip()
    assert reasoning

    rendered_chats = []
    render = ChatRenderer.render

    def record_and_render(renderer, chat, *arguments):
        rendered_chats.append(list(chat.messages))
        return render(renderer, chat, *arguments)

    monkeypatch.setattr(ChatRenderer, "render", record_and_render)
    monkeypatch.setattr("sys.stdin", io.StringIO("fox\ndog\n"))
    template = TEMPLATE.replace("{{ lead }}", "<think>{# </think> #}")
    assert main(["chat", folder, "--chat-template", template, *SEEDED]) == 0

    printed = capsys.readouterr()
    assert printed.out == "\n\n"
    assert reasoning in printed.err

    first_reply = rendered_chats[1][1]
    assert first_reply["content"] == ""
    assert first_reply["reasoning_content"].strip() == reasoning


def test_the_engines_seed_repeats_a_run_of_unseeded_requests(folder):
    params = SamplingParams(max_tokens=12, temperature=1, ignore_eos=True)

    def run():
        with closing(LLM(folder, context_length=256, threads=1, enforce_eager=True, seed=7)) as llm:
            results = llm.generate(["the fox"] * 2, params)
        return [result.outputs[0].token_ids for result in results]

    token_ids = run()
    assert token_ids == run()
    assert token_ids[0] != token_ids[1]


def test_bench_step_prints_a_table(folder, capsys):
    assert main(["bench", "step", folder, "--batch-sizes", "1", "3", "--context", "20", "--prefill", "37", *SMALL]) == 0
    assert {"3", "37"} <= set(capsys.readouterr().out.split())


def test_a_taken_port_is_reported_before_the_model_is_looked_at(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(tmp_path / "absent"), "--port", str(port)]) == 1

    expected = f"error: port {port} is in use; stop what holds it or choose another with --port\n"
    assert capsys.readouterr().err == expected


def assert_one_line_of_error(capsys, cause):
    [message] = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert cause in message


def test_a_missing_model_gives_one_line_of_error(tmp_path, capsys):
    assert main(["generate", str(tmp_path / "absent"), "the", *SMALL]) == 1
    assert_one_line_of_error(capsys, "absent")


def test_a_long_prompt_gives_one_line_of_error(folder, capsys):
    assert main(["generate", folder, "?" * 300, *SMALL]) == 1
    assert_one_line_of_error(capsys, "context")


def test_ctrl_c_while_loading_is_quiet(folder, capsys, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr("longstride.startup.build.start_rank", interrupt)
    assert main(["serve", folder, "--port", "0"]) == 130
    assert capsys.readouterr().err == ""

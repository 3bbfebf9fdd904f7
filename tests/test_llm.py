import gc
import json
import linecache
import random
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoTokenizer

import longstride
from longstride import LLM, LongstrideError, SamplingParams
from tests.frontend.agents import Director, json_call, tool, write_agent
from tests.frontend.vocabularies import VOCAB_SIZE, write_model

SEEDED = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, max_model_len=128, threads=1)
    yield llm
    llm.close()


@pytest.fixture(scope="module")
def oracle(folder):
    return AutoTokenizer.from_pretrained(folder)


def test_exports():
    assert longstride.__all__ == ["LLM", "LongstrideError", "SamplingParams"]
    assert not hasattr(longstride, "Engine")


def test_every_form_of_prompt_gives_the_same_result(llm, oracle):
    ids = oracle.encode("the lazy dog")
    (result,) = llm.generate("the lazy dog", SEEDED)
    (output,) = result.outputs
    assert (result.prompt_token_ids, result.prompt_logprobs, output.finish_reason) == (ids, None, "length")
    assert output.text == oracle.decode(output.token_ids, skip_special_tokens=True)
    assert [(entry.token, len(entry.top)) for entry in output.logprobs] == [(token, 2) for token in output.token_ids]
    assert llm.generate(ids, SEEDED) == llm.generate(np.array(ids), SEEDED) == [result]
    assert llm.generate([ids, "the lazy dog", tuple(ids)], SEEDED) == [result] * 3
    assert llm.generate([]) == []


def test_each_prompt_takes_its_own_params(llm):
    params = [SamplingParams(max_tokens=5, ignore_eos=True), SamplingParams(max_tokens=1, prompt_logprobs=0)]
    first, second = llm.generate(["the", [5, 6, 7]], params)
    assert (len(first.outputs[0].token_ids), first.outputs[0].logprobs) == (5, None)
    assert [entry.token for entry in second.prompt_logprobs] == [6, 7]


def test_chat_matches_transformers_prompt_with_one_bos(llm, oracle):
    messages = [{"role": "user", "content": "the fox"}]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, lead="so")["input_ids"]
    assert expected.count(oracle.bos_token_id) == 1
    (result,) = llm.chat(messages, SEEDED, chat_template_kwargs={"lead": "so"})
    assert [result] == llm.generate(expected, SEEDED)
    assert llm.chat([messages, messages], SEEDED, chat_template_kwargs={"lead": "so"}) == [result] * 2


def test_a_stop_string_ends_the_tokens_at_the_one_that_completes_it(llm, oracle):
    whole = llm.generate("the", SEEDED)[0].outputs[0]
    stops = [stop for start in range(len(whole.text) - 1) if (stop := whole.text[start : start + 2]).isascii()]
    assert stops
    for stop, result in zip(
        stops, llm.generate(["the"] * len(stops), [replace(SEEDED, stop=s) for s in stops]), strict=True
    ):
        count = next(n for n in range(25) if stop in oracle.decode(whole.token_ids[:n], skip_special_tokens=True))
        output = result.outputs[0]
        assert (output.text, output.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
        assert (output.token_ids, output.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
    unfinished = replace(SEEDED, stop=whole.text[-2:] + "never")
    assert llm.generate("the", unfinished)[0].outputs[0] == whole


def test_several_tokens_in_a_step_change_nothing(llm, monkeypatch):
    text = llm.generate("the", SEEDED)[0].outputs[0].text
    params = [replace(SEEDED, stop=text[start : start + 2]) for start in range(0, len(text) - 1, 3)]
    expected = llm.generate(["the"] * len(params), params)
    engine = llm._front_end.client.engine
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: [update for _ in range(5) if engine.busy for update in step()])
    assert llm.generate(["the"] * len(params), params) == expected


def test_a_stop_token_is_counted_and_has_no_text(llm, oracle):
    tokens = llm.generate("the", SEEDED)[0].outputs[0].token_ids
    output = llm.generate("the", replace(SEEDED, stop_token_ids=[tokens[4]]))[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "stop")
    assert output.text == oracle.decode(output.token_ids[:-1], skip_special_tokens=True)


def test_the_tokenizers_eos_stops_though_the_config_names_another(llm, oracle):
    params = [SamplingParams(seed=seed, temperature=100, max_tokens=100) for seed in range(24)]
    outputs = [result.outputs[0] for result in llm.generate(["the"] * 24, params)]
    assert not any(oracle.eos_token_id in output.token_ids[:-1] for output in outputs)
    assert {output.finish_reason for output in outputs if output.token_ids[-1] == oracle.eos_token_id} == {"stop"}


@pytest.mark.parametrize("bad", [[], [VOCAB_SIZE], [-1], [1.5], [1] * 200, None, b"the", "\ud800"])
def test_a_bad_prompt_refuses_its_batch_and_leaves_nothing_running(llm, bad):
    with pytest.raises(LongstrideError):
        llm.generate(["the", bad], SEEDED)
    assert not llm._front_end.client.engine.busy


def test_a_json_schema_and_several_answers(llm):
    schema = {"type": "array", "items": {"enum": ["a", 1]}, "minItems": 3, "maxItems": 3}
    (result,) = llm.generate("the", SamplingParams(n=4, seed=1, json_schema=schema))
    answers = [json.loads(output.text) for output in result.outputs]
    assert len(answers) == 4 and all(len(answer) == 3 and set(answer) <= {"a", 1} for answer in answers)
    assert result.cached_tokens == 0


@pytest.mark.parametrize("markers", ["special", "plain"])
def test_chat_gives_reasoning_and_calls(tmp_path, markers):
    llm, tools = LLM(write_agent(tmp_path, markers), threads=1), [tool("f", {"x": {"const": 1}}, required=["x"])]
    messages, params = [{"role": "user", "content": "the"}], SamplingParams(seed=1, thinking_budget=5, max_tokens=200)
    Director(llm._front_end).says("1234567")
    (output,) = llm.chat(messages, params, tools=tools, tool_choice=tools[0])[0].outputs
    assert (output.reasoning, output.text, output.finish_reason) == ("12345", "", "tool_calls")
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("f", '{"x": 1}')]
    raw = llm.generate("the<think>\n", replace(params, json_schema={"const": 7}))[0].outputs[0]
    assert (raw.text.replace("</think>", "").split(), raw.reasoning) in [(["12345", "7"], ""), (["123457"], "")]
    llm.close()


def test_a_template_without_tools_has_them_described(folder, oracle):
    llm, tools = LLM(folder, threads=1), [tool("f", {"x": {"const": 1}}, required=["x"])]
    call = {"id": "a", "function": {"name": "f", "arguments": '{"x": 0}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wrong"}]
    (result,) = llm.chat(messages, SamplingParams(seed=1), tools=tools, tool_choice=tools[0])
    prompt = oracle.decode(result.prompt_token_ids)
    assert prompt.index('"const": 1') < prompt.index(json_call("f", x=0)) < prompt.index("user: <tool_response>\nwrong")
    assert json.loads(result.outputs[0].tool_calls[0].arguments) == {"x": 1}
    llm.close()


def test_params_must_match_the_prompts(llm):
    with pytest.raises(LongstrideError, match="a list of 2"):
        llm.generate(["a", "b"], [SEEDED])


@contextmanager
def signalled_in_a_step(engine, number, handler):
    """Raises the signal inside the engine's first step, and gives a list of the steps that completed."""
    step, completed = engine.step, []

    def interrupted_step():
        if not completed:
            signal.raise_signal(number)
        completed.append(step())
        return completed[-1]

    previous = signal.signal(number, handler)
    engine.step = interrupted_step
    try:
        yield completed
    finally:
        del engine.step
        assert signal.signal(number, previous) is handler


def time_out(number, frame):
    raise TimeoutError


@pytest.mark.parametrize(
    ("number", "handler", "error"),
    [(signal.SIGINT, signal.default_int_handler, KeyboardInterrupt), (signal.SIGUSR1, time_out, TimeoutError)],
)
def test_a_signal_waits_for_the_step_and_leaves_the_llm_usable(llm, number, handler, error):
    prompts, engine = [[number] * 80, "dog"], llm._front_end.client.engine
    cold = llm.generate(prompts, replace(SEEDED, cache_salt="cold"))
    with signalled_in_a_step(engine, number, handler) as completed, pytest.raises(error):
        llm.generate(prompts, SEEDED)
    assert len(completed) == 1 and engine.stats().num_used_tokens == 0
    retry = llm.generate(prompts, SEEDED)
    assert retry == cold and retry[0].cached_tokens and not engine.busy


def test_a_signal_handler_may_close_the_llm(folder):
    llm = LLM(folder, context_length=64, threads=1)
    closing_handler = signalled_in_a_step(llm._front_end.client.engine, signal.SIGUSR1, lambda *_: llm.close())
    with closing_handler, pytest.raises(LongstrideError, match="a signal handler ended this call"):
        llm.generate("the", SEEDED)


class Interrupter:
    """A trace function that raises at one of the lines run above the engine. With None it only counts them."""

    def __init__(self, target=None):
        self.target, self.lines = target, 0

    def __call__(self, frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(("longstride.llm", "longstride.text")):
            return None
        if event != "line" or frame.f_code.co_name.startswith("<"):  # comprehensions
            return self
        # Python runs no signal handler between the end of a `with` block and the release of its lock.
        if not linecache.getline(frame.f_code.co_filename, frame.f_lineno).endswith("lock:\n"):
            self.lines += 1
            if self.lines == self.target:
                raise TimeoutError
        return self

    def run(self, call):
        previous = sys.gettrace()
        sys.settrace(self)
        try:
            call()
        finally:
            sys.settrace(previous)


def test_after_an_exception_at_any_line_a_retry_equals_a_cold_run(llm):
    params = replace(SEEDED, n=2, max_tokens=3, min_tokens=2, stop="never", bad_words=["fox"])
    engine, handler = llm._front_end.client.engine, signal.getsignal(signal.SIGINT)

    def call():
        return llm.generate([7] * 70, params)

    cold, counter = call(), Interrupter()
    counter.run(call)
    ending = range(counter.lines - 60, counter.lines)  # the clean-up is among these
    for target in [*random.Random(0).sample(range(1, counter.lines), 60), *ending]:
        engine.flush_cache()
        with pytest.raises(TimeoutError):
            Interrupter(target).run(call)
        signal.signal(signal.SIGINT, handler)  # no real signal's handler runs while they are being swapped
        assert call() == cold
        assert (engine.stats().num_used_tokens, engine.scheduler.slots.available) == (0, engine.capacity.num_slots)


def test_logits_that_are_not_finite_raise_an_error_that_does_not_blame_the_request(llm, monkeypatch):
    expected, steerer = llm.generate("the", SEEDED), llm._front_end.client.engine.runner.bias_and_bitmask
    stage = steerer.stage

    def poisoned(*arguments):
        stage(*arguments)
        steerer.tables.biases.fill_(float("nan"))

    with monkeypatch.context() as patch, pytest.raises(LongstrideError, match="finite") as raised:
        patch.setattr(steerer, "stage", poisoned)
        llm.generate(["the", "the"], [replace(SEEDED, logit_bias={5: 1}), SEEDED])
    assert not isinstance(raised.value, ValueError)
    assert llm.generate("the", SEEDED) == expected


def test_threads_take_turns(llm):
    prompts = ["the", "fox", "dog", "sun"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, SEEDED)[0], prompts))
    assert results == llm.generate(prompts, SEEDED)


def test_a_config_alone_serves_token_ids(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    llm = LLM(tmp_path, load_format="dummy", context_length=64, threads=1)
    output = llm.generate([1, 2, 3], SEEDED)[0].outputs[0]
    assert (output.text, len(output.token_ids)) == ("", 24)
    for attempt in (
        lambda: llm.generate("the"),
        lambda: llm.generate([1], SamplingParams(stop="a")),
        lambda: llm.chat([{"role": "user", "content": "the"}]),
    ):
        with pytest.raises(LongstrideError, match=r"no tokenizer\.json"):
            attempt()
    llm.close()
    with pytest.raises(LongstrideError, match="closed"):
        llm.generate([1])


def test_an_llm_that_is_dropped_is_freed_and_saves_its_costs(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    llm = LLM(folder, context_length=64, threads=1)
    llm.generate("the", SEEDED)
    engine = weakref.ref(llm._front_end.client.engine)
    assert not list(tmp_path.iterdir())
    del llm
    gc.collect()
    assert engine() is None
    assert LLM(folder, context_length=64, threads=1)._front_end.client.engine.speculator.policy.costs.known


def test_costs_that_were_learnt_with_other_tiers_are_not_taken(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    with closing(LLM(folder, context_length=64, threads=1, cudagraph_capture_sizes=[1])) as llm:
        llm.generate("the", SEEDED)
    for sizes in ([1], [1, 8]):
        with closing(LLM(folder, context_length=64, threads=1, cudagraph_capture_sizes=sizes)) as llm:
            assert llm._front_end.client.engine.speculator.policy.costs.known == (sizes == [1])


def test_an_llm_that_is_open_at_exit_saves_its_costs(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    code = f"from longstride import *; llm = LLM({str(folder)!r}, context_length=64, threads=1); "
    subprocess.run([sys.executable, "-c", code + f"llm.generate('the', {SEEDED!r})"], check=True)
    assert LLM(folder, context_length=64, threads=1)._front_end.client.engine.speculator.policy.costs.known

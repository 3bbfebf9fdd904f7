"""The Python API."""

import gc
import json
import linecache
import pickle
import random
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
from transformers import AutoTokenizer

import longstride
from longstride import LLM, LongstrideError, SamplingParams
from tests.frontend.agents import OutputScripter, json_call, tool, write_agent
from tests.frontend.vocabularies import VOCAB_SIZE, write_model

SEEDED = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=2)
TOOL = tool("f", {"x": {"const": 1}}, required=["x"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with closing(LLM(folder, max_model_len=128, threads=1)) as llm:
        yield llm


@pytest.fixture(scope="module")
def hf_tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def small_llm(folder, **options):
    return LLM(folder, context_length=64, threads=1, **options)


def engine_of(llm):
    return llm._front_end.client.engine


def complete(llm, prompt, params):
    """Returns the first output of one prompt."""
    (result,) = llm.generate(prompt, params)
    return result.outputs[0]


def test_the_package_exports_only_the_documented_names(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "python.md").read_text()
    for name in longstride.__all__:
        assert isinstance(getattr(longstride, name), type)
        assert f"`{name}`" in manual
    assert not hasattr(longstride, "Engine")


# Prompts and parameters.


def test_every_form_of_prompt_gives_the_same_result(llm, hf_tokenizer):
    token_ids = hf_tokenizer.encode("the lazy dog")
    (result,) = llm.generate("the lazy dog", SEEDED)
    assert result.prompt_token_ids == token_ids
    assert result.prompt_logprobs is None

    (output,) = result.outputs
    assert output.finish_reason == "length"
    assert output.text == hf_tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert [entry.token for entry in output.logprobs] == output.token_ids
    assert {len(entry.top) for entry in output.logprobs} == {2}

    assert llm.generate(token_ids, SEEDED) == [result]
    assert llm.generate(np.array(token_ids), SEEDED) == [result]
    assert llm.generate([token_ids, "the lazy dog", tuple(token_ids)], SEEDED) == [result] * 3
    assert llm.generate([]) == []


def test_each_prompt_takes_its_own_params(llm):
    params = [SamplingParams(max_tokens=5, ignore_eos=True), SamplingParams(max_tokens=1, prompt_logprobs=0)]
    first, second = llm.generate(["the", [5, 6, 7]], params)

    assert len(first.outputs[0].token_ids) == 5
    assert first.outputs[0].logprobs is None
    assert [entry and entry.token for entry in second.prompt_logprobs] == [None, 6, 7]


def test_a_script_for_vllm_runs(folder, hf_tokenizer):
    assert longstride.__version__ == version("longstride")
    with LLM(model=folder, seed=3, max_model_len=64, threads=1) as llm:
        params = replace(llm.get_default_sampling_params(), n=2, max_tokens=4, logprobs=2, prompt_logprobs=0)
        prompts = ["the lazy dog", {"prompt_token_ids": [5, 6]}]
        result, from_ids = llm.generate(prompts, params, use_tqdm=False, priority=[1, 0])
        [chat] = llm.chat([{"role": "user", "content": "the fox"}], params, use_tqdm=True)
        tokenizer = llm.get_tokenizer()
    with pytest.raises(LongstrideError, match="closed"):
        llm.generate("the")

    assert [result.prompt, from_ids.prompt] == ["the lazy dog", None]
    assert chat.prompt == hf_tokenizer.decode(chat.prompt_token_ids)
    assert result.request_id != from_ids.request_id
    assert tokenizer.encode(result.prompt) == result.prompt_token_ids
    assert tokenizer.decode(result.prompt_token_ids, skip_special_tokens=True) == result.prompt
    assert tokenizer.eos_token_id == hf_tokenizer.eos_token_id
    assert pickle.loads(pickle.dumps(result)) == result

    scored = list(zip(result.prompt_token_ids, result.prompt_logprobs, strict=True))
    assert all(list(position) == [token] for token, position in scored[1:])
    for index, output in enumerate(result.outputs):
        assert output.index == index
        entries = [position[token] for token, position in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == sum(entry.logprob for entry in entries)
        assert [entry.decoded_token for entry in entries] == [hf_tokenizer.decode([each]) for each in output.token_ids]
        for position in output.logprobs:
            assert [position[token].rank for token, _ in position.top] == [1, 2]


def test_the_stop_reason_is_the_string_or_token_that_was_asked_for(llm):
    whole = complete(llm, "the", SEEDED)
    assert whole.stop_reason is None
    assert complete(llm, "the", replace(SEEDED, stop_token_ids=whole.token_ids[3:4])).stop_reason == whole.token_ids[3]
    assert complete(llm, "the", replace(SEEDED, stop=whole.text[:2])).stop_reason == whole.text[:2]


@pytest.mark.parametrize(("is_terminal", "use_tqdm"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_shows_only_on_a_terminal(llm, monkeypatch, capsys, is_terminal, use_tqdm):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    llm.generate(["the", "fox"], SEEDED, use_tqdm=use_tqdm)

    printed = capsys.readouterr()
    assert printed.out == ""
    assert ("2/2" in printed.err) == (is_terminal and use_tqdm)


def test_a_list_of_params_must_match_the_prompts(llm):
    with pytest.raises(LongstrideError, match="a list of 2"):
        llm.generate(["a", "b"], [SEEDED])


@pytest.mark.parametrize("bad_prompt", [[], [VOCAB_SIZE], [-1], [1.5], [1] * 200, None, b"the", "\ud800"])
def test_a_bad_prompt_refuses_its_batch_and_leaves_nothing_running(llm, bad_prompt):
    with pytest.raises(LongstrideError):
        llm.generate(["the", bad_prompt], SEEDED)
    assert not engine_of(llm).busy


def test_a_json_schema_holds_for_each_of_n_outputs(llm):
    schema = {"type": "array", "items": {"enum": ["a", 1]}, "minItems": 3, "maxItems": 3}
    (result,) = llm.generate("the", SamplingParams(n=4, seed=1, json_schema=schema))

    assert len(result.outputs) == 4
    for output in result.outputs:
        items = json.loads(output.text)
        assert len(items) == 3
        assert set(items) <= {"a", 1}
    assert result.cached_tokens == 0


def test_a_config_alone_serves_token_ids(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    llm = small_llm(tmp_path, load_format="dummy")
    output = complete(llm, [1, 2, 3], SEEDED)
    assert output.text == ""
    assert len(output.token_ids) == SEEDED.max_tokens

    no_tokenizer = r"no tokenizer\.json"
    with pytest.raises(LongstrideError, match=no_tokenizer):
        llm.generate("the")
    with pytest.raises(LongstrideError, match=no_tokenizer):
        llm.generate([1], SamplingParams(stop="a"))
    with pytest.raises(LongstrideError, match=no_tokenizer):
        llm.chat([{"role": "user", "content": "the"}])

    llm.close()
    with pytest.raises(LongstrideError, match="closed"):
        llm.generate([1])


# Stopping.


def test_a_stop_string_ends_the_tokens_at_the_one_that_completes_it(llm, hf_tokenizer):
    whole = complete(llm, "the", SEEDED)

    def count_tokens_until(stop):
        for num_tokens in range(len(whole.token_ids) + 1):
            if stop in hf_tokenizer.decode(whole.token_ids[:num_tokens], skip_special_tokens=True):
                return num_tokens
        raise AssertionError(stop)

    pairs = [whole.text[start : start + 2] for start in range(len(whole.text) - 1)]
    stops = [pair for pair in pairs if pair.isascii()]
    assert stops
    results = llm.generate(["the"] * len(stops), [replace(SEEDED, stop=stop) for stop in stops])

    for stop, result in zip(stops, results, strict=True):
        (output,) = result.outputs
        num_tokens = count_tokens_until(stop)
        assert output.text == whole.text[: whole.text.index(stop)]
        assert output.finish_reason == "stop"
        assert output.token_ids == whole.token_ids[:num_tokens]
        assert output.logprobs == whole.logprobs[:num_tokens]

    never_completed = whole.text[-2:] + "never"
    assert complete(llm, "the", replace(SEEDED, stop=never_completed)) == whole


def test_outputs_that_come_several_steps_at_a_time_stop_at_the_same_token(llm, monkeypatch):
    text = complete(llm, "the", SEEDED).text
    params = [replace(SEEDED, stop=text[start : start + 2]) for start in range(0, len(text) - 1, 3)]
    prompts = ["the"] * len(params)
    expected = llm.generate(prompts, params)

    engine = engine_of(llm)
    step = engine.step

    def five_steps():
        outputs = []
        for _ in range(5):
            if engine.busy:
                outputs += step()
        return outputs

    monkeypatch.setattr(engine, "step", five_steps)
    assert llm.generate(prompts, params) == expected


def test_a_stop_token_is_counted_and_has_no_text(llm, hf_tokenizer):
    token_ids = complete(llm, "the", SEEDED).token_ids
    stop_token = token_ids[4]
    output = complete(llm, "the", replace(SEEDED, stop_token_ids=[stop_token]))

    assert output.token_ids == token_ids[: token_ids.index(stop_token) + 1]
    assert output.finish_reason == "stop"
    assert output.text == hf_tokenizer.decode(output.token_ids[:-1], skip_special_tokens=True)


def test_the_tokenizers_eos_stops_though_the_config_names_another(llm, hf_tokenizer):
    eos = hf_tokenizer.eos_token_id
    params = [SamplingParams(seed=seed, temperature=100, max_tokens=100) for seed in range(24)]
    outputs = [result.outputs[0] for result in llm.generate(["the"] * len(params), params)]

    assert not any(eos in output.token_ids[:-1] for output in outputs)
    assert {output.finish_reason for output in outputs if output.token_ids[-1] == eos} == {"stop"}


# Chats.


def test_chat_matches_transformers_prompt_with_one_bos(llm, hf_tokenizer):
    messages = [{"role": "user", "content": "the fox"}]
    template_kwargs = {"lead": "so"}
    prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, **template_kwargs)["input_ids"]
    assert prompt.count(hf_tokenizer.bos_token_id) == 1

    (result,) = llm.chat(messages, SEEDED, chat_template_kwargs=template_kwargs)
    assert llm.generate(prompt, SEEDED) == [result]
    assert llm.chat([messages, messages], SEEDED, chat_template_kwargs=template_kwargs) == [result] * 2


@pytest.mark.parametrize("markers", ["special", "plain"])
def test_chat_splits_off_reasoning_and_tool_calls_and_generate_does_not(tmp_path, markers):
    messages = [{"role": "user", "content": "the"}]
    params = SamplingParams(seed=1, thinking_budget=5, max_tokens=200)
    with closing(LLM(write_agent(tmp_path, markers), threads=1)) as llm:
        OutputScripter(llm._front_end).set_output("1234567")
        (result,) = llm.chat(messages, params, tools=[TOOL], tool_choice=TOOL)
        raw = complete(llm, "the<think>\n", replace(params, json_schema={"const": 7}))

    (output,) = result.outputs
    assert (output.reasoning, output.text, output.finish_reason) == ("12345", "", "tool_calls")
    (call,) = output.tool_calls
    assert (call.name, call.arguments) == ("f", '{"x": 1}')

    assert raw.reasoning == ""
    assert raw.text.replace("</think>", "").split() in (["12345", "7"], ["123457"])


def test_a_template_without_tools_has_them_described(folder, hf_tokenizer):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"x": 0}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wrong"}]
    with closing(LLM(folder, threads=1)) as llm:
        (result,) = llm.chat(messages, SamplingParams(seed=1), tools=[TOOL], tool_choice=TOOL)

    prompt = hf_tokenizer.decode(result.prompt_token_ids)
    schema_start = prompt.index('"const": 1')
    call_start = prompt.index(json_call("f", x=0))
    response_start = prompt.index("user: <tool_response>\nwrong")
    assert schema_start < call_start < response_start
    assert json.loads(result.outputs[0].tool_calls[0].arguments) == {"x": 1}


# Signals, exceptions and threads.


@contextmanager
def signalled_in_first_step(engine, signum, handler):
    """Raises the signal inside the engine's first step. Yields a list of the outputs of each step that completed."""
    step = engine.step
    completed_steps = []

    def interrupted_step():
        if not completed_steps:
            signal.raise_signal(signum)
        outputs = step()
        completed_steps.append(outputs)
        return outputs

    previous_handler = signal.signal(signum, handler)
    engine.step = interrupted_step
    try:
        yield completed_steps
    finally:
        del engine.step
        handler_at_end = signal.signal(signum, previous_handler)
        assert handler_at_end is handler


def time_out(signum, frame):
    raise TimeoutError


@pytest.mark.parametrize(
    ("signum", "handler", "error"),
    [(signal.SIGINT, signal.default_int_handler, KeyboardInterrupt), (signal.SIGUSR1, time_out, TimeoutError)],
)
def test_a_signal_waits_for_the_step_and_leaves_the_llm_usable(llm, signum, handler, error):
    engine = engine_of(llm)
    prompts = [[signum] * 80, "dog"]
    cold = llm.generate(prompts, replace(SEEDED, cache_salt="cold"))

    with signalled_in_first_step(engine, signum, handler) as completed_steps, pytest.raises(error):
        llm.generate(prompts, SEEDED)
    assert len(completed_steps) == 1
    assert engine.stats().num_used_tokens == 0

    retry = llm.generate(prompts, SEEDED)
    assert retry == cold
    assert retry[0].cached_tokens > 0
    assert not engine.busy


def test_a_signal_handler_may_close_the_llm(folder):
    llm = small_llm(folder)
    with (
        signalled_in_first_step(engine_of(llm), signal.SIGUSR1, lambda *_: llm.close()),
        pytest.raises(LongstrideError, match="a signal handler ended this call"),
    ):
        llm.generate("the", SEEDED)


class Interrupter:
    """A trace function that counts the lines that run above the engine, and raises at the `target_line`th."""

    def __init__(self, target_line=None):
        self.target_line = target_line
        self.num_lines = 0

    def __call__(self, frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("longstride.llm", "longstride.frontend")):
            return None

        is_comprehension = frame.f_code.co_name.startswith("<")
        # Python runs no signal handler between the end of a `with` block and the release of its lock.
        is_lock_line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).endswith("lock:\n")
        if event == "line" and not is_comprehension and not is_lock_line:
            self.num_lines += 1
            if self.num_lines == self.target_line:
                raise TimeoutError
        return self

    def run(self, call):
        previous_trace = sys.gettrace()
        sys.settrace(self)
        try:
            call()
        finally:
            sys.settrace(previous_trace)


def test_after_an_exception_at_any_line_a_retry_equals_a_cold_run(folder, monkeypatch):
    params = replace(SEEDED, n=2, max_tokens=3, min_tokens=2, stop="never", bad_words=["fox"])
    sigint_handler = signal.getsignal(signal.SIGINT)

    # Every run must have the same lines, so nothing may depend on timing: no speculation, and no other thread.
    llm = LLM(folder, max_model_len=128, threads=1, speculative_algorithm="NONE")
    engine = engine_of(llm)
    build_constraints = llm._front_end.constraint_builder
    monkeypatch.setattr(llm._front_end.client, "add", lambda request: engine.add(request, build_constraints(request)))

    def call():
        return llm.generate([7] * 70, params)

    with closing(llm):
        cold = call()
        counter = Interrupter()
        counter.run(call)
        random_lines = random.Random(0).sample(range(1, counter.num_lines), 60)
        last_lines = range(counter.num_lines - 70, counter.num_lines)  # the clean-up is among these

        for line in [*random_lines, *last_lines]:
            engine.flush_cache()
            with pytest.raises(TimeoutError):
                Interrupter(line).run(call)
            signal.signal(signal.SIGINT, sigint_handler)  # no real signal's handler runs while they are being swapped

            assert call() == cold
            assert engine.stats().num_used_tokens == 0
            assert engine.scheduler.slots.available == engine.capacity.num_slots


def test_non_finite_logits_raise_an_error_that_does_not_blame_the_request(llm, monkeypatch):
    expected = llm.generate("the", SEEDED)
    bias_and_bitmask = engine_of(llm).runner.bias_and_bitmask
    stage = bias_and_bitmask.stage_biases

    def stage_nan_biases(*arguments):
        stage(*arguments)
        bias_and_bitmask.tables.biases.fill_(float("nan"))

    with monkeypatch.context() as patch:
        patch.setattr(bias_and_bitmask, "stage_biases", stage_nan_biases)
        with pytest.raises(LongstrideError, match="finite") as raised:
            llm.generate(["the", "the"], [replace(SEEDED, logit_bias={5: 1}), SEEDED])

    assert not isinstance(raised.value, ValueError)
    assert llm.generate("the", SEEDED) == expected


def test_threads_take_turns(llm):
    prompts = ["the", "fox", "dog", "sun"]
    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, SEEDED)[0], prompts))
    assert results == llm.generate(prompts, SEEDED)


# The step costs that speculation stores between runs.


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    return tmp_path


def finds_stored_costs(folder, **options):
    with closing(small_llm(folder, **options)) as llm:
        return engine_of(llm).speculator.policy.costs.has_timings


def test_an_llm_that_is_dropped_is_freed_and_saves_its_costs(folder, empty_cache):
    llm = small_llm(folder)
    llm.generate("the", SEEDED)
    engine = weakref.ref(engine_of(llm))
    assert not list(empty_cache.iterdir())

    del llm
    gc.collect()
    assert engine() is None
    assert finds_stored_costs(folder)


def test_costs_that_were_learnt_with_other_tiers_are_not_taken(folder, empty_cache):
    with closing(small_llm(folder, cudagraph_capture_sizes=[1])) as llm:
        llm.generate("the", SEEDED)

    assert finds_stored_costs(folder, cudagraph_capture_sizes=[1])
    assert not finds_stored_costs(folder, cudagraph_capture_sizes=[1, 8])


def test_an_llm_that_is_open_at_exit_saves_its_costs(folder, empty_cache):
    script = (
        "from longstride import LLM, SamplingParams\n"
        f"llm = LLM({str(folder)!r}, context_length=64, threads=1)\n"
        f"llm.generate('the', {SEEDED!r})"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert finds_stored_costs(folder)

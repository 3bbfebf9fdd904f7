"""What SamplingParams asks of the prompt and of the output's text, through the Python API."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from longstride import LLM, LongstrideError, SamplingParams
from longstride.frontend.chat.request import Chat
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import EOS, OutputScripter, tool, write_agent, xml_call
from tests.frontend.vocabularies import save, sentencepiece, write_model

CONTEXT_LENGTH = 512
BOS = 0
CONFIG_EOS = 2  # the one that config.json names, beside the tokenizer's
MESSAGES = [{"role": "user", "content": "the fox"}]
TOOLS = [tool("f", {"x": {"type": "string"}})]
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("agent"), "special")


@pytest.fixture(scope="module")
def llm(folder):
    with closing(LLM(folder, context_length=CONTEXT_LENGTH, threads=1)) as llm:
        yield llm


@pytest.fixture
def set_output(llm):
    """A function that makes the model write a text, until the test ends."""
    yield OutputScripter(llm._front_end).set_output
    del llm._front_end.client.add


@pytest.fixture(scope="module")
def encode(folder):
    hf_tokenizer = AutoTokenizer.from_pretrained(folder)
    return lambda text: hf_tokenizer.encode(text, add_special_tokens=False)


def complete(llm, max_tokens=60, **params):
    (result,) = llm.generate("the", SamplingParams(seed=0, max_tokens=max_tokens, **params))
    return result.outputs[0]


def chat(llm, tools=None, **params):
    (result,) = llm.chat(MESSAGES, SamplingParams(seed=0, max_tokens=120, **params), tools=tools)
    return result.outputs[0]


def text_of(results):
    (result,) = results
    return result.outputs[0].text


# Token limits.


@pytest.mark.parametrize("min_tokens", [0, 1, 7])
@pytest.mark.parametrize(("stop_token", "stop_token_ids"), [(EOS, None), (CONFIG_EOS, None), (77, [77])])
def test_min_tokens_holds_back_eos_and_stop_tokens(llm, min_tokens, stop_token, stop_token_ids):
    output = complete(llm, min_tokens=min_tokens, logit_bias={stop_token: 100}, stop_token_ids=stop_token_ids)
    assert output.token_ids.index(stop_token) == min_tokens
    assert output.finish_reason == "stop"


@pytest.mark.parametrize("min_tokens", [0, 1, 7])
def test_min_tokens_holds_back_an_ignored_eos(llm, min_tokens):
    output = complete(llm, min_tokens=min_tokens, max_tokens=9, logit_bias={EOS: 100}, ignore_eos=True)
    assert output.token_ids.index(EOS) == min_tokens
    assert len(output.token_ids) == 9


@pytest.mark.parametrize(
    ("stop", "min_tokens", "text"), [(".", 0, "1"), (".", 1, "1"), (".", 2, "1.2"), (".", 5, "1.2.3"), ("2.3", 4, "1.")]
)
def test_min_tokens_holds_back_stop_strings(llm, set_output, stop, min_tokens, text):
    set_output("1.2.3.4.")
    assert complete(llm, stop=stop, min_tokens=min_tokens).text == text


def test_bad_words_are_banned_with_and_without_a_space(llm, encode):
    (bare,) = encode("the")
    (spaced,) = encode(" the")
    biases = {bare: 50, spaced: 50}
    assert set(complete(llm, logit_bias=biases).token_ids) == {bare, spaced}

    for word in ("the", " the"):
        output = complete(llm, logit_bias=biases, bad_words=[word])
        assert {bare, spaced}.isdisjoint(output.token_ids)


def test_a_bad_word_of_several_tokens_leaves_its_parts_allowed(llm, encode):
    text = complete(llm, allowed_token_ids=encode("12\n"), bad_words=["121", "\n"]).text
    assert set(text) == {"1", "2"}
    assert "12" in text
    assert "21" in text
    assert "121" not in text


def test_a_bad_word_cannot_be_spelled_with_other_tokens(llm, encode):
    fragments = [*encode("t"), *encode("h"), *encode("e"), *encode("he")]
    assert "the" in complete(llm, allowed_token_ids=fragments).text

    allowed = [*fragments, *encode(" "), *encode(" the")]
    text = complete(llm, allowed_token_ids=allowed, bad_words=["the"], max_tokens=400).text
    assert "th" in text
    assert "he" in text
    assert "the" not in text

    (other,) = encode(" other")
    assert complete(llm, allowed_token_ids=[other], bad_words=["the"], max_tokens=2).text == " other other"


def test_limits_compose_with_a_schema_a_thinking_budget_and_n(llm, encode):
    params = SamplingParams(
        n=4,
        seed=0,
        max_tokens=30,
        min_tokens=10,
        thinking_budget=4,
        json_schema={"type": "integer", "minimum": 1, "maximum": 10**9},
        allowed_token_ids=[*encode("123</think>"), EOS],
        bad_words=["3", "11"],
        logit_bias={EOS: 100, encode("</think>")[0]: -100},
    )
    (result,) = llm.chat(MESSAGES, params)

    for output in result.outputs:
        number = json.loads(output.text)
        assert len(output.reasoning) == 4
        assert len(str(number)) == 5
        assert output.finish_reason == "stop"
        assert set(output.reasoning + output.text) <= {"1", "2"}
        assert "11" not in output.reasoning
        assert "11" not in output.text

    (single,) = llm.chat(MESSAGES, replace(params, n=1))
    assert result.outputs[0] == single.outputs[0]
    assert result.outputs[0] != result.outputs[1]


def test_a_grammar_holds_after_reasoning_and_with_the_limits(llm):
    limits = {"grammar": 'root ::= "(" [12]+ ")" | "3"', "bad_words": ["3", "2"], "logit_bias": {EOS: 100}}
    for output in (complete(llm, **limits), chat(llm, thinking_budget=0, **limits)):
        assert re.fullmatch(r"\(1+\)", output.text)
        assert output.finish_reason == "stop"


def test_an_ignored_eos_pads_a_complete_output_up_to_min_tokens(llm):
    output = complete(llm, regex="7", min_tokens=5, max_tokens=5, ignore_eos=True)
    assert output.text == "7"
    assert output.token_ids[1:] == [EOS] * 4
    assert output.finish_reason == "length"


def test_limits_that_are_wrong_or_leave_no_first_token_are_refused(llm, encode):
    one = encode("1")
    cases = [
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "under allowed_token_ids and min_tokens"),
        ({"allowed_token_ids": one, "bad_words": ["1"]}, "under allowed_token_ids and bad_words"),
        ({"allowed_token_ids": one, "regex": "2"}, "under allowed_token_ids and the request's schema, regex"),
        ({"bad_words": ["\ud800"]}, "bad_words .* holds a lone surrogate"),
        ({"allowed_token_ids": [320]}, "allowed_token_ids holds 320"),
        ({"allowed_token_ids": [True]}, "allowed_token_ids holds True"),
    ]
    for params, cause in cases:
        with pytest.raises(LongstrideError, match=cause):
            complete(llm, **params)


def test_limits_that_leave_no_later_token_end_only_their_own_output(llm):
    params = [SamplingParams(regex="12", min_tokens=3), SamplingParams(regex="12", min_tokens=2)]
    stuck, other = (result.outputs[0] for result in llm.generate(["the", "the"], params))

    assert (stuck.text, stuck.finish_reason) == ("12", "error")
    assert stuck.error.startswith("no token is allowed as output token 3 under min_tokens and")
    assert (other.finish_reason, other.error) == ("stop", None)


# The output's text.


def test_special_tokens_are_in_the_text_when_asked_for(llm, set_output):
    set_output("1<s>2 the 3")
    assert complete(llm).text == "12 the 3"
    assert complete(llm, skip_special_tokens=False).text == "1<s>2 the 3"
    assert complete(llm, skip_special_tokens=False, stop="<s>").text == "1"

    set_output("1</think>2<s>")
    output = chat(llm, skip_special_tokens=False)
    assert (output.reasoning, output.text) == ("1", "2<s>")


def test_stops_are_in_the_text_when_asked_for(llm, set_output, encode):
    def text_with_stop(**params):
        return complete(llm, include_stop_str_in_output=True, **params).text

    set_output("1<s>2 the 3")
    assert text_with_stop(stop="2 th") == "12 th"
    assert text_with_stop(stop_token_ids=encode(" the")) == "12 the"
    assert text_with_stop() == "12 the 3"
    assert text_with_stop(skip_special_tokens=False) == "1<s>2 the 3</s>"


@pytest.mark.parametrize(
    ("raw_text", "stop", "reasoning", "text", "num_calls", "finish_reason"),
    [
        ("1. 2</think>\n\n3. 4", ".", "1. 2", "3", 0, "stop"),
        ("1\n\n2\n</think>\n\n3\n\n4", "\n\n", "1\n\n2", "3", 0, "stop"),
        ("1</think>2", ["12", "think"], "1", "2", 0, "stop"),
        ("1</think>2" + xml_call("f", x="3.\n4"), [".", "\n", "25"], "1", "2", 1, "tool_calls"),
        ("1</think>2." + xml_call("f", x="3"), ".", "1", "2", 0, "stop"),
        (xml_call("f", x="3") + "</think>2.3", ".", xml_call("f", x="3"), "2", 0, "stop"),
    ],
)
def test_in_a_chat_stop_strings_apply_to_the_content(
    llm, set_output, raw_text, stop, reasoning, text, num_calls, finish_reason
):
    set_output(raw_text)
    output = chat(llm, TOOLS, stop=stop)
    assert (output.reasoning, output.text, output.finish_reason) == (reasoning, text, finish_reason)
    assert [json.loads(call.arguments) for call in output.tool_calls] == [{"x": "3.\n4"}] * num_calls

    front_end = llm._front_end
    request = Chat(MESSAGES, tools=read_tools(TOOLS, "auto"))
    deltas = []
    front_end.run(front_end.inputs.prepare(request, SamplingParams(stop=stop), stream=True), deltas.append)
    assert "".join(delta.text for delta in deltas) == text


def test_in_a_completion_stop_strings_apply_to_reasoning_too(llm, set_output):
    set_output("1.2</think>3")
    assert text_of(llm.generate("the<think>", SamplingParams(stop="."))) == "1"


def test_under_sentencepiece_only_a_new_message_drops_its_first_space(tmp_path):
    backend = sentencepiece()
    params = SamplingParams(max_tokens=2, allowed_token_ids=[backend.token_to_id("▁the")])
    begun_chat = Chat([*MESSAGES, {"role": "assistant", "content": "a"}], continue_final_message=True)

    with closing(LLM(save(backend, write_model(tmp_path)), context_length=64, threads=1)) as llm:
        assert text_of(llm.chat(MESSAGES, params)) == "the the"
        assert text_of(llm.generate("a", params)) == " the the"
        assert text_of(llm.chat(MESSAGES, replace(params, regex=" the the"))) == " the the"
        assert text_of(llm._run([begun_chat], [params], None, show_progress=False)) == " the the"


def test_under_a_byte_level_vocabulary_a_new_message_keeps_its_first_space(llm, set_output):
    set_output(" the")
    assert text_of(llm.chat(MESSAGES, chat_template_kwargs={"enable_thinking": False})) == " the"


# The prompt.


def test_special_tokens_are_added_to_a_text_by_default_and_to_a_chat_when_asked_for(llm, encode):
    def prompts_of(call, prompt):
        params = [replace(ONE_TOKEN, add_special_tokens=value) for value in (None, True, False)]
        return [result.prompt_token_ids for result in call([prompt] * 3, params)]

    token_ids = encode("the fox")
    assert prompts_of(llm.generate, "the fox") == [[BOS, *token_ids], [BOS, *token_ids], token_ids]
    assert prompts_of(llm.generate, token_ids) == [token_ids] * 3

    default, added, not_added = prompts_of(llm.chat, MESSAGES)
    assert default[0] != BOS
    assert added == [BOS, *default]
    assert not_added == default


def test_truncate_prompt_tokens_keeps_the_end(llm, encode):
    def prompt_of(call, prompt, num_kept, max_tokens=1):
        params = SamplingParams(truncate_prompt_tokens=num_kept, max_tokens=max_tokens, logit_bias={EOS: 100})
        (result,) = call(prompt, params)
        return result.prompt_token_ids

    text = "the lazy dog " * 1000 + "sleeps"
    token_ids = encode(text)
    assert prompt_of(llm.generate, text, 5) == token_ids[-5:]
    assert prompt_of(llm.generate, token_ids, 5) == token_ids[-5:]
    assert prompt_of(llm.generate, token_ids[:4], 5) == token_ids[:4]

    for max_tokens, num_reserved in [(400, 400), (None, 1), (10 * CONTEXT_LENGTH, 1)]:
        num_kept = CONTEXT_LENGTH - num_reserved
        assert prompt_of(llm.generate, text, -1, max_tokens) == token_ids[-num_kept:]

    chat_ending = encode(" sleeps</s><|turn|>assistant:<think>\n")
    assert prompt_of(llm.chat, [{"role": "user", "content": text}], len(chat_ending)) == chat_ending

    with pytest.raises(LongstrideError, match="too long"):
        prompt_of(llm.generate, text, CONTEXT_LENGTH)


def test_each_tenant_and_each_salt_has_its_own_prefixes(llm):
    front_end = llm._front_end

    def count_cached_tokens(tenant, cache_salt):
        params = replace(ONE_TOKEN, cache_salt=cache_salt)
        state = front_end.inputs.prepare_one([7] * 100, params, tenant=tenant)
        front_end.run([state], lambda delta: None)
        return state.num_cached_tokens

    digest_of_a = front_end.inputs.prepare_one([7], ONE_TOKEN, tenant="a").params.cache_salt
    owners = [("", None), ("a", None), ("b", None), ("", "a"), ("a", "b"), ("ab", None), ("b", "b"), ("", digest_of_a)]
    for tenant, cache_salt in owners:
        assert count_cached_tokens(tenant, cache_salt) == 0
        assert count_cached_tokens(tenant, cache_salt) > 0

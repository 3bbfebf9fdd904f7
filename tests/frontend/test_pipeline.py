"""What SamplingParams asks of the prompt and of the output's text, through the Python API."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from longstride import LLM, LongstrideError, SamplingParams
from longstride.frontend.chat.request import Chat
from longstride.frontend.tools import read_tools
from tests.frontend.agents import EOS, Director, tool, write_agent, xml_call
from tests.frontend.vocabularies import save, sentencepiece, write_model

CONTEXT = 512
MESSAGES = [{"role": "user", "content": "the fox"}]
TOOLS = [tool("f", {"x": {"type": "string"}})]
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("agent"), "special")


@pytest.fixture(scope="module")
def llm(folder):
    with closing(LLM(folder, context_length=CONTEXT, threads=1)) as llm:
        yield llm


@pytest.fixture
def says(llm):
    yield Director(llm._front_end).says
    del llm._front_end.client.add


@pytest.fixture(scope="module")
def encode(folder):
    oracle = AutoTokenizer.from_pretrained(folder)
    return lambda text: oracle.encode(text, add_special_tokens=False)


def complete(llm, **params):
    return llm.generate("the", SamplingParams(**{"seed": 0, "max_tokens": 60} | params))[0].outputs[0]


def chat(llm, tools=None, **params):
    return llm.chat(MESSAGES, SamplingParams(**{"seed": 0, "max_tokens": 120} | params), tools=tools)[0].outputs[0]


@pytest.mark.parametrize("min_tokens", [0, 1, 7])
def test_min_tokens_holds_back_eos_and_stop_tokens(llm, min_tokens):
    for end, stop_token_ids in [(EOS, None), (2, None), (77, [77])]:
        output = complete(llm, min_tokens=min_tokens, logit_bias={end: 100}, stop_token_ids=stop_token_ids)
        assert (output.token_ids.index(end), output.finish_reason) == (min_tokens, "stop")
    ignored = complete(llm, min_tokens=min_tokens, max_tokens=9, logit_bias={EOS: 100}, ignore_eos=True)
    assert (ignored.token_ids.index(EOS), len(ignored.token_ids)) == (min_tokens, 9)


def test_min_tokens_holds_back_stop_strings(llm, says):
    says("1.2.3.4.")
    assert [complete(llm, stop=".", min_tokens=count).text for count in (0, 1, 2, 5)] == ["1", "1", "1.2", "1.2.3"]
    assert complete(llm, stop="2.3", min_tokens=4).text == "1."


def test_bad_words_are_banned_with_and_without_a_space(llm, encode):
    (bare,), (spaced,) = encode("the"), encode(" the")
    biases = {bare: 50, spaced: 50}
    assert set(complete(llm, logit_bias=biases).token_ids) == {bare, spaced}
    for word in ("the", " the"):
        assert {bare, spaced}.isdisjoint(complete(llm, logit_bias=biases, bad_words=[word]).token_ids)
    text = complete(llm, allowed_token_ids=encode("12\n"), bad_words=["121", "\n"]).text
    assert set(text) == {"1", "2"} and "12" in text and "21" in text and "121" not in text


def test_a_bad_word_cannot_be_spelled_with_other_tokens(llm, encode):
    allowed = [token for text in ("t", "h", "e", "he", " ", " the") for token in encode(text)]
    assert "the" in complete(llm, allowed_token_ids=allowed[:4]).text
    text = complete(llm, allowed_token_ids=allowed, bad_words=["the"], max_tokens=400).text
    assert "th" in text and "he" in text and "the" not in text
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
    outputs = llm.chat(MESSAGES, params)[0].outputs
    for output in outputs:
        assert (len(output.reasoning), len(str(json.loads(output.text))), output.finish_reason) == (4, 5, "stop")
        assert set(output.reasoning + output.text) <= {"1", "2"} and "11" not in f"{output.reasoning} {output.text}"
    assert outputs[0] == llm.chat(MESSAGES, replace(params, n=1))[0].outputs[0] != outputs[1]


def test_a_grammar_holds_after_thinking_and_with_the_limits(llm):
    limits = {"grammar": 'root ::= "(" [12]+ ")" | "3"', "bad_words": ["3", "2"], "logit_bias": {EOS: 100}}
    for output in (complete(llm, **limits), chat(llm, thinking_budget=0, **limits)):
        assert re.fullmatch(r"\(1+\)", output.text) and output.finish_reason == "stop"


def test_an_ignored_eos_pads_a_complete_output_up_to_min_tokens(llm):
    output = complete(llm, regex="7", min_tokens=5, max_tokens=5, ignore_eos=True)
    assert (output.text, output.token_ids[1:], output.finish_reason) == ("7", [EOS] * 4, "length")


def test_limits_that_leave_no_token_are_named(llm, encode):
    for params, cause in [
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "under allowed_token_ids and min_tokens"),
        ({"allowed_token_ids": encode("1"), "bad_words": ["1"]}, "under allowed_token_ids and bad_words"),
        ({"allowed_token_ids": encode("1"), "regex": "2"}, "under allowed_token_ids and the request's schema, regex"),
        ({"bad_words": ["\ud800"]}, "bad_words holds a lone surrogate"),
        ({"allowed_token_ids": [320]}, "allowed_token_ids holds 320"),
        ({"allowed_token_ids": [True]}, "allowed_token_ids holds True"),
    ]:
        with pytest.raises(LongstrideError, match=cause):
            complete(llm, **params)
    params = [SamplingParams(regex="12", min_tokens=count) for count in (3, 2)]
    stuck, other = (result.outputs[0] for result in llm.generate(["the", "the"], params))
    assert (stuck.text, stuck.finish_reason, other.finish_reason, other.error) == ("12", "error", "stop", None)
    assert stuck.error.startswith("no token is allowed as output token 3 under min_tokens and")


def test_stops_and_special_tokens_are_in_the_text_when_asked_for(llm, says, encode):
    says("1<s>2 the 3")
    assert complete(llm).text == "12 the 3"
    assert complete(llm, skip_special_tokens=False).text == "1<s>2 the 3"
    assert complete(llm, skip_special_tokens=False, stop="<s>").text == "1"
    included = {"include_stop_str_in_output": True}
    assert complete(llm, stop="2 th", **included).text == "12 th"
    assert complete(llm, stop_token_ids=encode(" the"), **included).text == "12 the"
    assert complete(llm, **included).text == "12 the 3"
    assert complete(llm, skip_special_tokens=False, **included).text == "1<s>2 the 3</s>"
    says("1</think>2<s>")
    output = chat(llm, skip_special_tokens=False)
    assert (output.reasoning, output.text) == ("1", "2<s>")


@pytest.mark.parametrize(
    ("said", "stop", "reasoning", "text", "calls", "finish_reason"),
    [
        ("1. 2</think>\n\n3. 4", ".", "1. 2", "3", 0, "stop"),
        ("1\n\n2\n</think>\n\n3\n\n4", "\n\n", "1\n\n2", "3", 0, "stop"),
        ("1</think>2", ["12", "think"], "1", "2", 0, "stop"),
        ("1</think>2" + xml_call("f", x="3.\n4"), [".", "\n", "25"], "1", "2", 1, "tool_calls"),
        ("1</think>2." + xml_call("f", x="3"), ".", "1", "2", 0, "stop"),
        (xml_call("f", x="3") + "</think>2.3", ".", xml_call("f", x="3"), "2", 0, "stop"),
    ],
)
def test_in_a_chat_stop_strings_apply_to_the_content(llm, says, said, stop, reasoning, text, calls, finish_reason):
    says(said)
    output = chat(llm, TOOLS, stop=stop)
    assert (output.reasoning, output.text, output.finish_reason) == (reasoning, text, finish_reason)
    assert [json.loads(call.arguments) for call in output.tool_calls] == [{"x": "3.\n4"}] * calls

    pipeline, pieces = llm._front_end, []
    answer = pipeline.inputs.prepare_one(
        Chat(MESSAGES, tools=read_tools(TOOLS, "auto")), SamplingParams(stop=stop), stream=True
    )
    pipeline.run([answer], pieces.append)
    assert "".join(piece.text for piece in pieces) == text


def test_in_a_completion_stop_strings_apply_to_thinking_too(llm, says):
    says("1.2</think>3")
    assert llm.generate("the<think>", SamplingParams(stop="."))[0].outputs[0].text == "1"


def test_add_special_tokens(llm, encode):
    def prompts(call, prompt):
        params = [replace(ONE_TOKEN, add_special_tokens=value) for value in (None, True, False)]
        return [result.prompt_token_ids for result in call([prompt] * 3, params)]

    ids = encode("the fox")
    assert prompts(llm.generate, "the fox") == [[0, *ids], [0, *ids], ids]
    assert prompts(llm.generate, ids) == [ids] * 3
    usual, added, plain = prompts(llm.chat, MESSAGES)
    assert added == [0, *usual] and plain == usual and usual[0] != 0


def test_truncate_prompt_tokens_keeps_the_end(llm, encode):
    def prompt_of(call, prompt, kept, max_tokens=1):
        params = SamplingParams(truncate_prompt_tokens=kept, max_tokens=max_tokens, logit_bias={EOS: 100})
        return call(prompt, params)[0].prompt_token_ids

    text = "the lazy dog " * 1000 + "sleeps"
    ids = encode(text)
    assert prompt_of(llm.generate, text, 5) == prompt_of(llm.generate, ids, 5) == ids[-5:]
    assert prompt_of(llm.generate, ids[:4], 5) == ids[:4]
    for max_tokens, room in [(400, 400), (None, 1), (10 * CONTEXT, 1)]:
        assert prompt_of(llm.generate, text, -1, max_tokens) == ids[room - CONTEXT :]
    ending = encode(" sleeps</s><|turn|>assistant:<think>\n")
    assert prompt_of(llm.chat, [{"role": "user", "content": text}], len(ending)) == ending
    with pytest.raises(LongstrideError, match="too long"):
        prompt_of(llm.generate, text, CONTEXT)


def test_each_tenant_and_each_salt_has_its_own_prefixes(llm):
    def cached_tokens(tenant, cache_salt):
        answer = llm._front_end.inputs.prepare_one([7] * 100, replace(ONE_TOKEN, cache_salt=cache_salt), tenant=tenant)
        llm._front_end.run([answer], lambda piece: None)
        return answer.num_cached_tokens

    digest = llm._front_end.inputs.prepare_one([7], ONE_TOKEN, tenant="a").params.cache_salt
    for owner in [("", None), ("a", None), ("b", None), ("", "a"), ("a", "b"), ("ab", None), ("b", "b"), ("", digest)]:
        assert cached_tokens(*owner) == 0 < cached_tokens(*owner)


def test_under_sentencepiece_only_a_new_reply_drops_its_first_space(llm, says, tmp_path):
    backend = sentencepiece()
    with closing(LLM(save(backend, write_model(tmp_path)), context_length=64, threads=1)) as pieces:
        params = SamplingParams(max_tokens=2, allowed_token_ids=[backend.token_to_id("▁the")])
        assert pieces.chat(MESSAGES, params)[0].outputs[0].text == "the the"
        assert pieces.generate("a", params)[0].outputs[0].text == " the the"
        assert pieces.chat(MESSAGES, replace(params, regex=" the the"))[0].outputs[0].text == " the the"
        begun = Chat([*MESSAGES, {"role": "assistant", "content": "a"}], continued=True)
        assert pieces._run([begun], params)[0].outputs[0].text == " the the"
    says(" the")
    byte_level = llm.chat(MESSAGES, chat_template_kwargs={"enable_thinking": False})
    assert byte_level[0].outputs[0].text == " the"

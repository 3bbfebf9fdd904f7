"""The names that scripts for vLLM use beside `LLM`: `EngineArgs`, `LLMEngine`, and its kinds of parameters."""

import asyncio
import json
from argparse import ArgumentParser
from contextlib import closing
from dataclasses import replace

import pytest

from longstride import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineArgs,
    LLMEngine,
    LongstrideError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.frontend.vocabularies import write_model

SMALL = {"context_length": 64, "threads": 1}
SEEDED = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=1)
SCHEMA = {"enum": [[1, 2]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SMALL) as llm:
        yield llm


def test_a_scripts_parser_takes_the_engine_flags(folder):
    parser = EngineArgs.add_cli_args(ArgumentParser())
    parser.add_argument("--temperature", type=float)
    parser.set_defaults(model=folder, enforce_eager=True)
    assert "--context-length" in parser.format_help()

    args = parser.parse_args(
        ["--max-model-len", "1k", "--threads", "1", "--cudagraph-capture-sizes", "2", "4", "--temperature", "0"]
    )
    with LLM.from_engine_args(EngineArgs.from_cli_args(args)) as llm:
        options = llm._front_end.options
    assert (options.context_length, options.cudagraph_capture_sizes, options.enforce_eager) == (1000, [2, 4], True)
    with pytest.raises(LongstrideError, match="--runner pooling needs"):
        LLM(folder, runner="pooling")


def test_an_assigned_value_is_checked_and_reaches_only_later_calls(llm):
    params = replace(SEEDED)
    params.max_tokens = 5
    stream = llm.stream("a b", params)
    params.max_tokens = 2
    params.logprobs = None
    assert len(list(stream)[-1].outputs[0].logprobs) == 5

    params.top_p = 2
    with pytest.raises(LongstrideError, match="top_p"):
        llm.generate("a b", params)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"choice": ["a.b", "c|d"]}, {"regex": r"a\.b|c\|d"}),
        ({"json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"json_object": True}, {"json_schema": {"type": "object"}}),
        ({"grammar": 'root ::= "ab"'}, {"grammar": 'root ::= "ab"'}),
    ],
)
def test_structured_outputs_are_our_constraints(llm, theirs, ours):
    params = SamplingParams(seed=1, max_tokens=12)
    given = replace(params, structured_outputs=StructuredOutputsParams(**theirs))
    assert llm.generate("a", given) == llm.generate("a", replace(params, **ours))


@pytest.mark.parametrize("fields", [{}, {"regex": "a", "choice": ["a"]}, {"choice": "ab"}, {"json": "{"}])
def test_structured_outputs_need_one_valid_constraint(llm, fields):
    with pytest.raises(ValueError, match=r"structured_outputs|choice"):
        llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(**fields)))


def test_deltas_add_up_to_the_output(llm, folder):
    async def main():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(folder, **SMALL))
        params = replace(SEEDED, output_kind=RequestOutputKind.DELTA)
        stream = engine.generate("a b", params)
        params.max_tokens = 1  # for the caller's next request
        outputs = [result.outputs[0] async for result in stream]
        engine.shutdown()
        return outputs

    [whole] = llm.generate("a b", SEEDED)
    deltas = asyncio.run(asyncio.wait_for(main(), 60))
    assert "".join(delta.text for delta in deltas) == whole.outputs[0].text
    assert [token for delta in deltas for token in delta.token_ids] == whole.outputs[0].token_ids
    assert list(llm.stream("a b", replace(SEEDED, output_kind=RequestOutputKind.FINAL_ONLY))) == [whole]


def test_the_cumulative_logprob_of_a_delta_covers_the_whole_output(llm):
    params = replace(SEEDED, logprobs=0, output_kind=RequestOutputKind.DELTA)
    *earlier, last = [result.outputs[0] for result in llm.stream("a b", params)]
    assert earlier
    assert last.cumulative_logprob == sum(entry.logprob for delta in [*earlier, last] for entry in delta.logprobs)


def test_requests_join_and_leave_an_engine_between_its_steps(llm, folder):
    prompts = {"first": "a b", "aborted": "c", "late": "d e f"}
    params = replace(SEEDED, n=2)
    finished = {}
    with closing(LLMEngine.from_engine_args(EngineArgs(folder, **SMALL))) as engine:
        for request_id, prompt in prompts.items():
            engine.add_request(request_id, prompt, params)
            assert not any(result.finished for result in engine.step())
        with pytest.raises(LongstrideError, match="in use"):
            engine.add_request("late", "a", params)

        engine.abort_request("aborted")
        while engine.has_unfinished_requests():
            finished |= {result.request_id: result for result in engine.step() if result.finished}

    first, late = llm.generate([prompts["first"], prompts["late"]], params)
    assert finished == {"first": first, "late": late}

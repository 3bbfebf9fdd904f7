"""Streams, `AsyncLLM`, and what a trainer does with the library."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstride import LLM, AsyncLLM, LongstrideError, SamplingParams
from tests.frontend.vocabularies import write_model

SEEDED = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=2, temperature=0.7, top_p=0.9)
ENDLESS = replace(SEEDED, max_tokens=2000)
MESSAGES = [{"role": "user", "content": "the lazy dog"}]
OPTIONS = {"cudagraph_capture_sizes": [4], "threads": 1, "logprobs_mode": "processed_logprobs"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **OPTIONS) as llm:
        yield llm


async def last_of(stream):
    return [result async for result in stream][-1]


def test_a_stream_adds_up_to_the_whole_result(llm):
    params = replace(SEEDED, n=2, prompt_logprobs=1)
    results = list(llm.stream("the lazy", params))

    assert [results[-1]] == llm.generate("the lazy", params)
    assert [result.finished for result in results[-2:]] == [False, True]
    assert "".join(result.outputs[1].new_text for result in results) == results[-1].outputs[1].text
    assert [list(llm.stream_chat(MESSAGES, SEEDED))[-1]] == llm.chat(MESSAGES, SEEDED)


def test_another_call_ends_an_unfinished_stream(llm):
    expected = llm.generate("dog", SEEDED)
    stream = llm.stream("the", ENDLESS)
    next(stream)

    assert llm.generate("dog", SEEDED) == expected
    with pytest.raises(LongstrideError, match="ended the stream"):
        next(stream)


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_the_chat_template_is_applied_as_in_transformers(llm, folder, add_generation_prompt):
    ours = llm.get_tokenizer().apply_chat_template
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template
    for chats in (MESSAGES, [MESSAGES, MESSAGES * 2]):
        for tokenize in (True, False):
            keywords = {"add_generation_prompt": add_generation_prompt, "tokenize": tokenize, "return_dict": False}
            assert ours(chats, **keywords) == theirs(chats, **keywords)
    with pytest.raises(ValueError, match="return_tensors"):
        ours(MESSAGES, return_tensors="pt")


def test_processed_logprobs_are_those_of_the_sampled_distribution_and_score_exactly(llm, folder):
    [result] = llm.generate("the lazy", replace(SEEDED, top_p=1))
    [output] = result.outputs
    rollout = result.prompt_token_ids + output.token_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([rollout[:-1]])).logits[0, -12:]
    expected = (logits / 0.7).log_softmax(1)[range(12), output.token_ids]
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)

    [result] = llm.generate("the lazy", SEEDED)
    rollout = result.prompt_token_ids + result.outputs[0].token_ids
    assert llm.score_rollouts([rollout], [len(result.prompt_token_ids)], replace(SEEDED, seed=5)) == [result]
    with pytest.raises(ValueError, match="one after it"):
        llm.score_rollouts([rollout], [len(rollout)])


def test_a_model_in_training_updates_a_sleeping_llm(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1.1
    model.save_pretrained(tmp_path)

    with LLM(folder, **OPTIONS) as llm, LLM(tmp_path, **OPTIONS) as fresh:
        llm.sleep()
        with pytest.raises(LongstrideError, match="asleep"):
            llm.generate([1, 2], SEEDED)
        llm.wake_up(["weights"])
        llm.update_weights(model.named_parameters())
        llm.wake_up(["kv_cache"])
        [ours], [theirs] = (each.generate([1, 2], SEEDED) for each in (llm, fresh))

    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert ours.outputs[0].cumulative_logprob == theirs.outputs[0].cumulative_logprob


def test_an_update_keeps_the_overrides_of_the_config(llm, folder):
    with LLM(folder, hf_overrides={"rope_theta": 50.0}, **OPTIONS) as overridden:
        before = overridden.generate("the lazy", SEEDED)
        overridden.update_weights(folder)
        assert overridden.generate("the lazy", SEEDED) == before != llm.generate("the lazy", SEEDED)


def test_async_streams_share_steps_and_obey_a_trainer(llm, folder):
    prompts = ["the", "lazy dog", "a"]
    expected = llm.generate(prompts, SEEDED)
    changed = {name: tensor * 1.1 for name, tensor in AutoModelForCausalLM.from_pretrained(folder).state_dict().items()}

    async def main():
        async with AsyncLLM(folder, **OPTIONS) as engine:
            assert await asyncio.gather(*(last_of(engine.generate(each, SEEDED)) for each in prompts)) == expected
            assert [await last_of(engine.chat(MESSAGES, SEEDED))] == llm.chat(MESSAGES, SEEDED)

            # An abort returns the output so far, and leaving a stream frees its request.
            stream = engine.generate("the", ENDLESS, "mine")
            await anext(stream)
            await engine.abort("mine")
            [partial] = (await last_of(stream)).outputs
            assert partial.finish_reason == "abort"
            assert partial.token_ids[:12] == expected[0].outputs[0].token_ids[: len(partial.token_ids)]
            async with aclosing(engine.generate("the", ENDLESS)) as stream:
                await anext(stream)

            # A pause loses nothing.
            stream = engine.generate("the", SEEDED)
            await anext(stream)
            await engine.pause_generation("keep")
            await engine.resume_generation()
            assert await last_of(stream) == expected[0]

            # An update waits for the open stream, and a later one gets only the new weights.
            stream = engine.generate("the", SEEDED)
            await anext(stream)
            update = engine.update_weights(changed)
            _, earlier, later = await asyncio.gather(update, last_of(stream), last_of(engine.generate("the", SEEDED)))
            assert earlier == expected[0] != later == await last_of(engine.generate("the", SEEDED))

            await engine.pause_generation()
            waiting = asyncio.ensure_future(last_of(engine.generate("the", SEEDED)))
            await asyncio.sleep(0.02)
        with pytest.raises(LongstrideError, match="closed"):
            await waiting

    asyncio.run(asyncio.wait_for(main(), 60))

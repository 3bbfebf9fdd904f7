"""/v1/completions gives what the Python API gives, whole or streamed."""

from itertools import accumulate

import openai
import pytest
from openai.types import Completion

from tests.server.openai.seeded import WITH_STREAM_USAGE, complete_token_ids, seeded_params, seeded_request
from tests.server.running import server_thread

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for /v1/completions


def select_choice(chunks, index):
    """Returns the entries of one choice in a stream."""
    choices = [chunk.choices[0] for chunk in chunks]
    return [choice for choice in choices if choice.index == index]


def assert_stream_adds_up(streamed_choices, choice):
    assert "".join(streamed.text for streamed in streamed_choices) == choice.text
    for name, expected_values in choice.logprobs.to_dict().items():
        values = []
        for streamed in streamed_choices:
            values += getattr(streamed.logprobs, name)
        assert values == expected_values


def assert_logprobs_match(logprobs, entries):
    assert logprobs.token_logprobs == [entry.logprob for entry in entries]
    for token, top_logprobs, entry in zip(logprobs.tokens, logprobs.top_logprobs, entries, strict=True):
        assert top_logprobs[token] == entry.logprob
        assert list(top_logprobs.values())[:2] == [logprob for _, logprob in entry.top]


def test_the_model_is_listed_and_an_unknown_path_gets_an_openai_error(server):
    (model,) = server.client.models.list()
    assert model.id == "tiny/model"
    assert model.max_model_len == 128
    assert server.client.models.retrieve("tiny/model") == model
    assert server.http.get("/health").status_code == 200

    for path, status in [("/v1/models/other", 404), ("/nowhere", 404), ("/v1/completions", 405)]:
        response = server.http.get(path)
        assert response.status_code == status
        assert response.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("prompt", ["the dog", [0, 7, 9], ["the", "lazy dog"], [[4], [5, 6]]])
def test_a_completion_matches_the_library_whole_and_streamed(server, llm, prompt):
    results = llm.generate(prompt, seeded_params(logprobs=2))
    request = seeded_request(prompt=prompt, logprobs=2)
    completion = server.client.completions.create(**request)
    Completion.model_validate(completion.to_dict())
    *chunks, usage_chunk = server.client.completions.create(**request, **WITH_STREAM_USAGE)

    usage = completion.usage
    assert usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert usage.completion_tokens == 20 * len(results)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage_chunk.usage == usage
    assert usage_chunk.choices == []

    assert len(completion.choices) == len(results)
    for index, choice in enumerate(completion.choices):
        output = results[index].outputs[0]
        assert choice.index == index
        assert choice.text == output.text
        assert choice.token_ids == output.token_ids
        assert_logprobs_match(choice.logprobs, output.logprobs)

        streamed_choices = select_choice(chunks, index)
        assert_stream_adds_up(streamed_choices, choice)
        *earlier, last = streamed_choices
        assert all(streamed.finish_reason is None for streamed in earlier)
        assert last.finish_reason == "length"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 0),
        ("top_k", 2),
        ("top_p", 0.05),
        ("min_p", 0.95),
        ("repetition_penalty", 0.1),
        ("presence_penalty", -2),
        ("frequency_penalty", -2),
        ("seed", 4),
        ("stop_token_ids", list(range(100))),
    ],
)
def test_a_sampling_field_reaches_the_engine(server, llm, name, value):
    token_ids = complete_token_ids(server, max_tokens=60, extra_body={name: value})
    params = [seeded_params(max_tokens=60, **{name: value}), seeded_params(max_tokens=60)]
    with_field, without_field = llm.generate(["the", "the"], params)
    assert token_ids == with_field.outputs[0].token_ids
    assert token_ids != without_field.outputs[0].token_ids


def test_the_default_limit_is_16_tokens(server):
    response = server.http.post("/v1/completions", json={"prompt": "the", "ignore_eos": True})
    assert response.json()["usage"]["completion_tokens"] == 16


def test_each_of_n_choices_is_reproducible_and_a_prompt_counts_once(server, llm):
    prompts = ["the", "lazy dog"]
    results = llm.generate(prompts, seeded_params(n=3))
    expected = [output.token_ids for result in results for output in result.outputs]
    completion = server.client.completions.create(**seeded_request(prompt=prompts, n=3))
    assert [choice.token_ids for choice in completion.choices] == expected
    assert len(set(map(tuple, expected))) == 6
    assert completion.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert completion.usage.completion_tokens == 120

    # A prompt's first choice is what n=1 gives, and the next seed shares no choice.
    single_results = llm.generate(prompts, seeded_params())
    assert expected[::3] == [result.outputs[0].token_ids for result in single_results]
    (next_seed_result,) = llm.generate("the", seeded_params(seed=4))
    assert next_seed_result.outputs[0].token_ids not in expected


def test_logit_bias_forces_and_bans_tokens(server):
    assert complete_token_ids(server, logit_bias={"7": 100}) == [7] * 20

    unbiased = complete_token_ids(server)
    bans = {str(token): -100 for token in unbiased}
    assert set(unbiased).isdisjoint(complete_token_ids(server, logit_bias=bans))


@pytest.mark.parametrize("max_tokens", [0, 1, 4])
@pytest.mark.parametrize("prompts", [["the lazy dog", "é"], [[5, 6, 7], [9]]])
def test_echo_returns_and_scores_the_prompt(server, llm, prompts, max_tokens):
    request = seeded_request(prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens)
    completion = server.client.completions.create(**request)
    chunks = list(server.client.completions.create(**request, stream=True))
    results = llm.generate(prompts, seeded_params(max_tokens=max_tokens or 1, logprobs=1, prompt_logprobs=1))
    assert completion.usage.completion_tokens == 2 * max_tokens

    for prompt, choice, result in zip(prompts, completion.choices, results, strict=True):
        output = result.outputs[0]
        logprobs = choice.logprobs
        entries = result.prompt_logprobs[1:] + output.logprobs[:max_tokens]
        assert logprobs.token_logprobs == [None, *(entry.logprob for entry in entries)]
        assert logprobs.top_logprobs[0] is None
        for top_logprobs, entry in zip(logprobs.top_logprobs[1:], entries, strict=True):
            assert max(top_logprobs.values()) == entry.top[0][1]

        num_prompt_tokens = len(result.prompt_token_ids)
        prompt_text = prompt if isinstance(prompt, str) else "".join(logprobs.tokens[:num_prompt_tokens])
        output_text = output.text if max_tokens else ""
        assert choice.text == prompt_text + output_text

        assert len(logprobs.text_offset) == len(logprobs.tokens)
        for index in range(1, num_prompt_tokens):
            token = logprobs.tokens[index]
            assert token.startswith("bytes:") or choice.text.startswith(token, logprobs.text_offset[index])

        assert_stream_adds_up(select_choice(chunks, choice.index), choice)


def test_chunks_carry_running_usage_and_meta_info_and_a_repeat_is_cached(server):
    request = seeded_request(
        prompt=list(range(3, 103)),
        logit_bias={"7": 100},
        extra_body={"return_meta_info": True},
    )
    stream_options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, usage_chunk = server.client.completions.create(**request, stream=True, stream_options=stream_options)

    chunk_sizes = [len(chunk.choices[0].token_ids) for chunk in chunks]
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(accumulate(chunk_sizes))
    num_decode_steps = len(chunks) - 1
    assert chunks[-1].choices[0].meta_info["spec_accept_length"] == 20 / num_decode_steps

    repeat = server.client.completions.create(**request)
    assert usage_chunk.usage.prompt_tokens_details.cached_tokens == 0
    assert repeat.usage.prompt_tokens_details.cached_tokens > 0


def test_a_model_without_a_tokenizer_serves_token_ids(folder, tmp_path):
    config = (folder / "config.json").read_text()
    (tmp_path / "config.json").write_text(config)
    with server_thread(tmp_path, load_format="dummy", context_length=64) as server:
        (choice,) = server.client.completions.create(**seeded_request(prompt=[1, 2], logprobs=0)).choices
        assert choice.text == ""
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]

        with pytest.raises(openai.BadRequestError, match=r"no tokenizer\.json"):
            complete_token_ids(server)

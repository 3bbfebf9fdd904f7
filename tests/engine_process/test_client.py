"""An engine in its own process, against one in this process."""

from dataclasses import replace

import pytest

from longstride import SamplingParams
from longstride.errors import RequestError
from longstride.server import engine_drivers
from longstride.server.settings import ServerSettings
from tests.engines import random_prompt
from tests.server.running import open_front_end, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the OpenAI client's word for /v1/completions

OPTIONS = {
    "context_length": 512,
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": 4,
    "speculative_verify": "fixed",
}
SEEDED = SamplingParams(seed=2**64 - 1, max_tokens=40, ignore_eos=True, logprobs=3)
SCHEMA = {"type": "array", "items": {"enum": ["a", 1]}, "minItems": 8, "maxItems": 8}
PROMPT = random_prompt(150)


@pytest.fixture(scope="module")
def local(folder):
    with open_front_end(folder, **OPTIONS) as front_end:
        yield front_end


@pytest.fixture(scope="module")
def remote(folder):
    with open_front_end(folder, own_process=True, **OPTIONS) as front_end:
        yield front_end
    assert front_end.client.process.wait(0) == 0


def run(front_end, jobs):
    """Returns all that a caller sees of each job's choices, comparable with ==."""
    states = []
    for prompt, params in jobs:
        states += front_end.inputs.prepare(prompt, params)
    deltas = {}
    front_end.run(states, lambda delta: deltas.setdefault(delta.state, delta))

    seen = []
    for state in states:
        delta = deltas[state]
        seen.append([delta.text, delta.token_ids, delta.logprobs, delta.finish_reason])
        seen.append([state.prompt_logprobs, repr(state.error)])
    return seen


def wait_for_commands(engine_client):
    """Waits until the engine has run all the commands so far."""
    number = engine_client.ping()
    while engine_client.last_answered_ping < number:
        engine_client.outputs()


def test_tokens_and_logprobs_are_the_same_with_grammars_and_speculation(local, remote):
    jobs = [
        (PROMPT, replace(SEEDED, n=2, prompt_logprobs=2, top_p=0.9, logit_bias={5: 2.5})),
        ("the", replace(SEEDED, json_schema=SCHEMA, ignore_eos=False)),
        ("the", replace(SEEDED, regex="(12){15}", ignore_eos=False)),
        ("the", replace(SEEDED, allowed_token_ids=[70, 71], min_tokens=3, bad_words=["fox"], cache_salt="é")),
        ("the", replace(SEEDED, regex="1234567", stop="45")),
    ]
    assert run(remote, jobs) == run(local, jobs)
    assert sum(remote.client.stats().num_accepted_by_position) > 0


def test_a_failed_constraint_ends_only_its_own_request(local, remote):
    jobs = [("the", replace(SEEDED, regex="12", min_tokens=3, ignore_eos=False)), ("the", SEEDED)]
    seen = run(remote, jobs)
    assert seen == run(local, jobs)
    assert RequestError.__name__ in seen[1][1]


def test_aborting_and_flushing_show_in_the_stats(remote):
    (state,) = remote.inputs.prepare(PROMPT, replace(SEEDED, max_tokens=None))
    remote.outputs.submit(state)
    while not state.num_output_tokens:
        remote.outputs.process(remote.client.outputs())

    remote.outputs.abort(state)
    wait_for_commands(remote.client)
    stats = remote.client.stats()
    assert (stats.num_running, stats.num_used_tokens) == (0, 0)
    assert stats.num_evictable_tokens > 0
    assert not remote.client.busy

    remote.client.flush_cache()
    wait_for_commands(remote.client)
    assert remote.client.stats().num_evictable_tokens == 0


def test_an_idle_engine_prefills_a_finished_output_by_itself(remote):
    remote.client.flush_cache()
    run(remote, [([5], replace(SEEDED, max_tokens=200))])

    def has_cached_the_output():
        remote.client.outputs()
        return remote.client.stats().num_evictable_tokens > 100

    wait_until(has_cached_the_output)


def test_several_steps_that_are_read_at_once_become_one_delta(remote):
    params = replace(SEEDED, max_tokens=60)
    (state,) = remote.inputs.prepare([5], params, stream=True)
    remote.outputs.submit(state)
    outputs = []
    while remote.client.busy:
        outputs += remote.client.outputs()

    assert remote.outputs.process(outputs) == [state]
    delta = state.take_delta()
    assert (len(delta.token_ids), len(delta.logprobs), delta.finish_reason) == (60, 60, "length")
    assert delta.num_decode_steps == len(outputs) - 1


def test_a_server_gives_the_same_responses_and_its_operations_work(local, remote):
    body = {"prompt": PROMPT, "max_tokens": 30, "seed": 0, "logprobs": 2, "ignore_eos": True, "model": "tiny"}
    settings = ServerSettings(model_names=("tiny",))
    with serving(local, settings) as served:
        (expected,) = served.http.post("/v1/completions", json=body).json()["choices"]

    with serving(remote, settings) as served:
        assert served.http.post("/v1/completions", json=body).json()["choices"] == [expected]

        stream = served.client.completions.create(model="tiny", prompt=PROMPT, extra_body=body, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == expected["text"]

        assert served.http.get("/health_generate").status_code == 200
        assert served.http.post("/flush_cache").status_code == 200
        assert remote.client.stats().num_evictable_tokens == 0
        assert 'vllm:generation_tokens_total{engine="0",model_name="tiny"} 61.0' in served.http.get("/metrics").text


def test_a_server_that_pauses_after_every_read_loses_no_token(local, remote, monkeypatch):
    monkeypatch.setattr(engine_drivers, "MIN_PAUSE_SECONDS", 0)
    (_, expected, *_), _ = run(local, [([5], replace(SEEDED, max_tokens=300))])
    body = {"prompt": [5], "max_tokens": 300, "seed": SEEDED.seed, "ignore_eos": True, "return_token_ids": True}

    token_ids = []
    with serving(remote, ServerSettings(model_names=("tiny",))) as served:
        for chunk in served.client.completions.create(model="tiny", prompt=[5], extra_body=body, stream=True):
            token_ids += chunk.choices[0].token_ids
    assert token_ids == expected


def test_a_server_sends_and_receives_more_than_a_socket_holds(remote):
    num_choices = 128
    prompt = [300] * 400
    body = {"prompt": prompt, "n": num_choices, "max_tokens": 1, "logit_bias": dict.fromkeys(range(300), 1.5)}
    with serving(remote, ServerSettings(model_names=("tiny",))) as served:
        choices = served.http.post("/v1/completions", json=body).json()["choices"]
        assert len(choices) == num_choices

        body = {"prompt": [prompt] * 4, "max_tokens": 1, "prompt_logprobs": 20}
        choices = served.http.post("/v1/completions", json=body).json()["choices"]
        assert [len(choice["prompt_logprobs"]) for choice in choices] == [len(prompt)] * 4

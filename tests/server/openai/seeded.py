"""One seeded request, as OpenAI's SDK takes it and as the Python API does."""

from longstride import SamplingParams

WITH_STREAM_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def seeded_request(extra_body=None, **fields):
    return {
        "model": "any",
        "seed": 3,
        "max_tokens": 20,
        "extra_body": {"ignore_eos": True, "return_token_ids": True, **(extra_body or {})},
        **fields,
    }


def seeded_params(**fields):
    defaults = {"seed": 3, "max_tokens": 20, "ignore_eos": True}
    return SamplingParams(**defaults | fields)


def complete_token_ids(server, **fields):
    """Returns the tokens of a seeded completion of a short prompt."""
    completion = server.client.completions.create(**seeded_request(prompt="the", **fields))
    return completion.choices[0].token_ids

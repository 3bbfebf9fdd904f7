"""How the client reads the chunks of a stream."""

from longstride.bench.client import RequestResult


def delta_chunk(**delta):
    return {"choices": [{"delta": delta}]}


def test_only_chunks_with_output_are_arrivals():
    chunks = [
        delta_chunk(role="assistant", content=""),
        delta_chunk(reasoning_content="a"),
        delta_chunk(content=""),
        delta_chunk(content="b"),
        {"choices": [{"delta": {}, "finish_reason": "stop"}]},
        {"usage": {"completion_tokens": 7}},
    ]
    result = RequestResult(start_time=0)
    for now, chunk in enumerate(chunks):
        result.add(chunk, now)

    assert result.chunk_times == [1, 3]
    assert result.text == "ab"
    assert result.num_output_tokens == 7

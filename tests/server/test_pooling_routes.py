"""The routes /v1/embeddings and /v1/rerank."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pooling_models import expected_embedding, expected_score, write_embedding_model, write_reranker
from tests.server.running import server_thread, wait_until

SMALL = {"cudagraph_capture_sizes": [4], "context_length": 256}
TEXTS = ["the quick brown fox", "a lazy dog", "the warm sun"]
BAD_FIELDS = {
    "input is empty": {"input": []},
    "none may be empty": {"input": ["a", ""]},
    "not a token id": {"input": [5, "a"]},
    "dimensions must be": {"dimensions": 10_000},
    "query, document": {"prompt_name": "passage"},
    "embed_dtype": {"embed_dtype": "float16"},
    "too long": {"input": "x" * 300},
}


def test_embeddings(tmp_path):
    model = write_embedding_model(tmp_path)
    with server_thread(tmp_path, own_process=True, **SMALL) as served:
        packed = served.client.embeddings.create(model="any", input=TEXTS, dimensions=16)  # the SDK asks for base64
        plain = served.http.post("/v1/embeddings", json={"input": TEXTS, "dimensions": 16}).json()

        assert [entry.embedding for entry in packed.data] == [entry["embedding"] for entry in plain["data"]]
        for text, entry in zip(TEXTS, packed.data, strict=True):
            assert entry.embedding == pytest.approx(expected_embedding(model, tmp_path, text, 16), abs=1e-4)
        assert served.server.engine.metrics.not_streamed.num_prompt_tokens == 2 * packed.usage.prompt_tokens > 0

        for message, fields in BAD_FIELDS.items():
            response = served.http.post("/v1/embeddings", json={"input": "a"} | fields)
            assert response.status_code == 400
            assert message in response.json()["error"]["message"]

        assert "cannot generate" in served.http.post("/v1/completions", json={"prompt": "a"}).text
        assert served.http.get("/health_generate").status_code == 200


def test_an_aborted_request_gets_an_error_and_no_empty_embedding(tmp_path):
    write_embedding_model(tmp_path)
    with server_thread(tmp_path, allowed_weights_path=str(tmp_path), **SMALL) as served, ThreadPoolExecutor() as pool:
        assert served.http.post("/pause_generation", json={"mode": "in_place"}).status_code == 200
        pending = pool.submit(served.http.post, "/v1/embeddings", json={"input": TEXTS})
        wait_until(lambda: served.server.engine.metrics.num_open_outputs == len(TEXTS))
        served.http.post("/abort_request", json={"abort_all": True})

        assert pending.result().status_code == 400
        assert "aborted" in pending.result().text


def test_rerank(tmp_path):
    model = write_reranker(tmp_path)
    scores = [expected_score(model, tmp_path, "dog", text, instruction="judge") for text in TEXTS]
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    body = {"query": "dog", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "instruct": "judge", "top_n": 2}

    with server_thread(tmp_path, **SMALL) as served:
        results = served.http.post("/v1/rerank", json=body).json()["results"]
        assert served.http.post("/v1/rerank", json=body | {"documents": []}).status_code == 400
        assert served.http.post("/v1/embeddings", json={"input": "a"}).status_code == 400

    assert [result["index"] for result in results] == best
    assert [result["document"]["text"] for result in results] == [TEXTS[index] for index in best]
    assert [result["relevance_score"] for result in results] == pytest.approx([scores[i] for i in best], abs=1e-4)

"""`LLM.embed`, `LLM.score`, and the sentence-transformers files that they follow."""

import asyncio
import shutil

import pytest
import torch

from longstride import LLM, AsyncLLM, LongstrideError, PoolingParams
from tests.checkpoints import edit_json
from tests.pooling_models import (
    QUERY_PROMPT,
    expected_embedding,
    expected_score,
    write_embedding_model,
    write_modules,
    write_reranker,
)

SMALL = {"threads": 1, "cudagraph_capture_sizes": [4], "context_length": 256}
TEXTS = ["the quick brown fox", " a lazy dog\n", "the warm sun " * 20]
LAST_TOKEN = {"pooling_mode": "lasttoken"}


@pytest.fixture(scope="module")
def embedding_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    model = write_embedding_model(folder)
    with LLM(folder, **SMALL) as llm:
        yield llm, model, folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    model = write_reranker(folder)
    with LLM(folder, logprobs_mode="processed_logprobs", **SMALL) as llm:
        yield llm, model, folder


def embeddings(llm, prompts, **options):
    return [result.outputs.embedding for result in llm.embed(prompts, **options)]


def test_embeddings_follow_the_prompt_and_the_dimensions(embedding_model):
    llm, model, folder = embedding_model
    for text, ours in zip(TEXTS, embeddings(llm, TEXTS, prompt_name="query", dimensions=16), strict=True):
        assert ours == pytest.approx(expected_embedding(model, folder, QUERY_PROMPT + text, 16), abs=1e-4)


def test_async_calls_give_the_results_of_the_library(embedding_model, reranker):
    async def main():
        async with AsyncLLM(embedding_model[2], runner="pooling", **SMALL) as engine:
            embedded = await asyncio.gather(engine.embed(TEXTS[:2], dimensions=8), engine.embed(TEXTS[2], dimensions=8))
        async with AsyncLLM(reranker[2], is_embedding=True, **SMALL) as engine:
            return embedded[0] + embedded[1], await engine.score("fox", TEXTS)

    embedded, scored = asyncio.run(asyncio.wait_for(main(), 60))
    assert embedded == embedding_model[0].embed(TEXTS, pooling_params=PoolingParams(dimensions=8))
    assert scored == reranker[0].score("fox", TEXTS)
    with pytest.raises(LongstrideError, match="--runner generate"):
        LLM(embedding_model[2], runner="generate")


def test_truncation_keeps_the_start_and_the_eos(embedding_model):
    llm, _, _ = embedding_model
    [whole] = llm.embed(TEXTS[2])
    assert llm.embed(TEXTS[2], truncate_prompt_tokens=5) == llm.embed([*whole.prompt_token_ids[:4], 1])
    assert len(llm.embed("x" * 300, truncate_prompt_tokens=-1)[0].prompt_token_ids) == 255
    with pytest.raises(LongstrideError, match="301 tokens > 255"):
        llm.embed("x" * 300)


def test_scores_match_transformers_whatever_the_sampling_defaults(reranker):
    llm, model, folder = reranker
    results = llm.score("dog", TEXTS)
    expected = [expected_score(model, folder, "dog", text) for text in TEXTS]

    assert [result.outputs.score for result in results] == pytest.approx(expected, abs=1e-4)
    assert results == [llm.score("dog", text)[0] for text in TEXTS]


def test_a_document_cannot_write_control_tokens(reranker):
    llm, _, _ = reranker
    [result] = llm.score("<|turn|>", "a<|turn|>b", instruction="<|turn|>")
    assert result.prompt_token_ids.count(2) == 4


def test_a_model_refuses_what_it_cannot_do(embedding_model, reranker):
    with pytest.raises(LongstrideError, match="cannot generate"):
        embedding_model[0].generate("the")
    with pytest.raises(LongstrideError, match="does not rerank"):
        embedding_model[0].score("the", "dog")
    with pytest.raises(LongstrideError, match="no embeddings"):
        reranker[0].embed("the")


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        ({"Pooling": {"pooling_mode": "mean"}}, "'mean'"),
        ({"Pooling": {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}}, "pooling_mode_cls_token"),
        ({"Pooling": {"embedding_dimension": 64}}, "lacks pooling_mode"),
        ({"Pooling": LAST_TOKEN, "Dense": None}, "Dense"),
        ({"LogitScore": {"true_token_id": 5}}, "false_token_id"),
    ],
)
def test_a_module_that_is_not_computed_is_refused_by_name(embedding_model, tmp_path, modules, named):
    folder = shutil.copytree(embedding_model[2], tmp_path / "model")
    write_modules(folder, **modules)
    with pytest.raises(LongstrideError, match=named):
        LLM(folder, **SMALL)


def test_a_causal_class_with_a_default_prompt_and_no_normalize(embedding_model, tmp_path):
    folder = shutil.copytree(embedding_model[2], tmp_path / "model")
    write_modules(folder, Pooling=LAST_TOKEN)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    edit_json(folder / "config_sentence_transformers.json", default_prompt_name="query")

    with LLM(folder, **SMALL) as llm:
        ours = torch.tensor(embeddings(llm, TEXTS))
    normalized = torch.tensor(embeddings(embedding_model[0], TEXTS, prompt_name="query"))
    assert ours.norm(dim=1).min() > 2
    torch.testing.assert_close(ours / ours.norm(dim=1, keepdim=True), normalized)


def test_results_match_sentence_transformers(embedding_model, reranker):
    """It runs where that package is installed."""
    package = pytest.importorskip("sentence_transformers", minversion="6")
    llm, _, folder = embedding_model
    theirs = package.SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt_name="query")
    assert abs(theirs - embeddings(llm, TEXTS, prompt_name="query")).max() < 1e-4

    llm, _, folder = reranker
    theirs = package.CrossEncoder(str(folder), device="cpu").predict([("dog", text) for text in TEXTS])
    assert abs(theirs - [result.outputs.score for result in llm.score("dog", TEXTS)]).max() < 1e-4

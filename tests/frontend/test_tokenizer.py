import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.detokenizer import Detokenizer
from longstride.frontend.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM, edit_json
from tests.frontend.vocabularies import MARKED_WORDS, VOCAB_SIZE, byte_level, save, sentencepiece, with_qwen2s_pattern

TEXTS = [
    "",
    " the  other\n\n\tdog ",
    "naïve 日本語 🦙 \ufffd",
    "</s> the<|im_end|>12345 + 6.78",
    "def f():\n    return 1",
]


def load(folder):
    return Tokenizer(ModelSource(str(folder)))


def stream(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@pytest.fixture(scope="module", params=[byte_level, sentencepiece, pytest.param(None, marks=pytest.mark.hub)])
def pair(request, tmp_path_factory):
    name = str(save(request.param(), tmp_path_factory.mktemp("tokenizer"))) if request.param else SMOLLM
    return load(name), AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("special", [True, False])
def test_ids_match_transformers(pair, special):
    ours, theirs = pair
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=special) == theirs.encode(text, add_special_tokens=special)
    assert ours.stop_tokens == [theirs.eos_token_id]


@given(text=st.text() | st.sampled_from(TEXTS))
def test_streamed_text_continues_the_prompt(pair, text):
    ours, theirs = pair
    prompt, answer = ours.encode("the"), ours.encode(text, add_special_tokens=False)
    assert "the" + "".join(stream(ours, answer)) == theirs.decode(prompt + answer, skip_special_tokens=True)


def test_any_ids_stream_as_they_decode_whole(tmp_path):
    backend = byte_level()
    ours = load(save(backend, tmp_path))

    @given(st.lists(st.integers(0, VOCAB_SIZE + 20), max_size=40))
    def check(tokens):
        assert "".join(stream(ours, tokens)) == backend.decode(tokens)

    check()


def test_a_split_character_comes_out_whole_with_its_last_byte(tmp_path):
    tokenizer = load(save(byte_level(), tmp_path))
    tokens = tokenizer.encode("🦙", add_special_tokens=False)
    assert stream(tokenizer, tokens) == ["", "", "", "🦙", ""]
    assert stream(tokenizer, tokens[:2]) == ["", "", "\ufffd"]
    assert [tokenizer.token_label(token) for token in (tokens[0], 1, 9999)] == ["bytes:\\xf0", "</s>", "token_id:9999"]


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    backend, text = byte_level(), "the quick brown fox jumps"
    expected = [0, *backend.encode(text).ids]
    backend.enable_truncation(3)
    backend.enable_padding(length=50)
    assert load(save(backend, tmp_path)).encode(text) == expected


def test_tokens_named_outside_tokenizer_json(tmp_path):
    backend = byte_level()
    extra = backend.get_vocab_size()
    added = {str(extra): {"content": "<|end|>", "special": True, "normalized": False}}
    (save(backend, tmp_path) / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))
    tokenizer = load(tmp_path)
    assert tokenizer.encode("<|end|>") == [0, extra]
    assert tokenizer.stop_tokens == [extra]
    assert tokenizer.is_special(extra)


def test_bad_text_and_bad_files_are_named(tmp_path):
    with pytest.raises(RequestError, match=r"no tokenizer\.json"):
        load(tmp_path).encode("a")
    with pytest.raises(RequestError, match="surrogate"):
        load(save(byte_level(), tmp_path)).encode("a\ud800")
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(LongstrideError, match="not a tokenizer"):
        load(tmp_path)


def test_a_text_far_past_the_context_is_refused_before_most_of_it_is_read(tmp_path):
    tokenizer = Tokenizer(ModelSource(save(byte_level(), tmp_path)))
    with pytest.raises(RequestError, match="too long"):
        tokenizer.encode("the dog " * 10_000 + "\ud800", context=100)
    sparse = "<|turn|>" * 10_000 + " the"
    assert tokenizer.encode(sparse, context=9_999) == tokenizer.encode(sparse)


@pytest.mark.parametrize(
    ("model_type", "stated"),
    [("qwen3_5", "Qwen2Tokenizer"), ("qwen3_5_moe", "TokenizersBackend"), ("qwen3_5_text", None), ("qwen3", None)],
)
def test_a_qwen_tokenizer_that_was_saved_with_qwen2s_pattern_gives_transformers_ids(tmp_path, model_type, stated):
    edit_json(save(with_qwen2s_pattern(), tmp_path, tokenizer_class=stated) / "config.json", model_type=model_type)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(MARKED_WORDS, add_special_tokens=False)
    assert load(tmp_path).encode(MARKED_WORDS, add_special_tokens=False) == expected
    assert (len(expected) == len(MARKED_WORDS.split())) == (model_type != "qwen3")

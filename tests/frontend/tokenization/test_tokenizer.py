import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tokenization.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM, edit_json
from tests.frontend.vocabularies import MARKED_WORDS, VOCAB_SIZE, byte_level, save, sentencepiece, with_qwen2s_pattern

TEXTS = [
    "",
    " the  other\n\n\tdog ",
    "naïve 日本語 🦙 \ufffd",
    "</s> the<|im_end|>12345 + 6.78",
    "def f():\n    return 1",
]


def load_tokenizer(model):
    return Tokenizer(ModelSource(str(model)))


def detokenize(tokenizer, tokens):
    """Returns the text that each token releases, and then that of the flush."""
    detokenizer = Detokenizer(tokenizer)
    deltas = [detokenizer.add(token) for token in tokens]
    deltas.append(detokenizer.flush())
    return deltas


@pytest.fixture(scope="module", params=[byte_level, sentencepiece, pytest.param(None, marks=pytest.mark.hub)])
def model(request, tmp_path_factory):
    if request.param is None:
        return SMOLLM
    return str(save(request.param(), tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def tokenizer(model):
    return load_tokenizer(model)


@pytest.fixture(scope="module")
def oracle(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_ids_match_transformers(tokenizer, oracle, add_special_tokens):
    for text in TEXTS:
        expected = oracle.encode(text, add_special_tokens=add_special_tokens)
        assert tokenizer.encode(text, add_special_tokens=add_special_tokens) == expected
    assert tokenizer.stop_tokens == [oracle.eos_token_id]


@given(text=st.text() | st.sampled_from(TEXTS))
def test_streamed_text_continues_the_prompt(tokenizer, oracle, text):
    prompt_ids = tokenizer.encode("the")
    output_ids = tokenizer.encode(text, add_special_tokens=False)
    output = "".join(detokenize(tokenizer, output_ids))
    assert "the" + output == oracle.decode(prompt_ids + output_ids, skip_special_tokens=True)


def test_any_ids_stream_as_they_decode_whole(tmp_path):
    backend = byte_level()
    tokenizer = load_tokenizer(save(backend, tmp_path))

    @given(st.lists(st.integers(0, VOCAB_SIZE + 20), max_size=40))
    def check(tokens):
        assert "".join(detokenize(tokenizer, tokens)) == backend.decode(tokens)

    check()


def test_a_split_character_comes_out_whole_with_its_last_byte(tmp_path):
    tokenizer = load_tokenizer(save(byte_level(), tmp_path))
    tokens = tokenizer.encode("🦙", add_special_tokens=False)
    assert detokenize(tokenizer, tokens) == ["", "", "", "🦙", ""]
    assert detokenize(tokenizer, tokens[:2]) == ["", "", "\ufffd"]


def test_a_tokens_label_is_its_text_or_else_its_bytes_or_its_id(tmp_path):
    tokenizer = load_tokenizer(save(byte_level(), tmp_path))
    first_byte, *_ = tokenizer.encode("🦙", add_special_tokens=False)
    assert tokenizer.token_label(1) == "</s>"
    assert tokenizer.token_label(first_byte) == "bytes:\\xf0"
    assert tokenizer.token_label(9999) == "token_id:9999"


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    text = "the quick brown fox jumps"
    backend = byte_level()
    expected = [0, *backend.encode(text).ids]
    backend.enable_truncation(3)
    backend.enable_padding(length=50)
    assert load_tokenizer(save(backend, tmp_path)).encode(text) == expected


def test_tokens_may_be_named_outside_tokenizer_json(tmp_path):
    backend = byte_level()
    save(backend, tmp_path)
    new_token = backend.get_vocab_size()
    added_tokens = {str(new_token): {"content": "<|end|>", "special": True, "normalized": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added_tokens}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))

    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<|end|>") == [0, new_token]
    assert tokenizer.stop_tokens == [new_token]
    assert tokenizer.is_special(new_token)


def test_bad_text_and_bad_files_are_refused_with_their_cause(tmp_path):
    with pytest.raises(RequestError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path).encode("a")

    save(byte_level(), tmp_path)
    with pytest.raises(RequestError, match="surrogate"):
        load_tokenizer(tmp_path).encode("a\ud800")

    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(LongstrideError, match="not a tokenizer"):
        load_tokenizer(tmp_path)


def test_a_text_far_past_the_context_is_refused_before_most_of_it_is_read(tmp_path):
    tokenizer = load_tokenizer(save(byte_level(), tmp_path))
    with pytest.raises(RequestError, match="too long"):
        tokenizer.encode("the dog " * 10_000 + "\ud800", context_length=100)

    barely_too_long = "<|turn|>" * 10_000 + " the"
    assert tokenizer.encode(barely_too_long, context_length=9_999) == tokenizer.encode(barely_too_long)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class"),
    [("qwen3_5", "Qwen2Tokenizer"), ("qwen3_5_moe", "TokenizersBackend"), ("qwen3_5_text", None), ("qwen3", None)],
)
def test_a_qwen_tokenizer_saved_with_qwen2s_pattern_matches_transformers(tmp_path, model_type, tokenizer_class):
    save(with_qwen2s_pattern(), tmp_path, tokenizer_class=tokenizer_class)
    edit_json(tmp_path / "config.json", model_type=model_type)

    expected = AutoTokenizer.from_pretrained(tmp_path).encode(MARKED_WORDS, add_special_tokens=False)
    assert load_tokenizer(tmp_path).encode(MARKED_WORDS, add_special_tokens=False) == expected
    has_token_for_each_word = len(expected) == len(MARKED_WORDS.split())
    assert has_token_for_each_word == (model_type != "qwen3")

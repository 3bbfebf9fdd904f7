"""The tokenizer, chat template and sampling defaults inside a GGUF file."""

from contextlib import closing

import pytest
import tokenizers

from longstride import LLM, SamplingParams
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.tokenization.tokenizer import Tokenizer
from tests.checkpoint.formats.gguf.cases import SMALL_LLM, TOKENIZER_METADATA
from tests.checkpoint.formats.gguf.converter import convert, tokenizer_metadata, write_gguf
from tests.checkpoints import SMOLLM, write_checkpoint
from tests.frontend.tokenization.test_tokenizer import TEXTS
from tests.frontend.vocabularies import VOCAB_SIZE, byte_level, save, sentencepiece

MESSAGES = [{"role": "user", "content": "the dog"}]
GREEDY = SamplingParams(max_tokens=8, temperature=0)


def assert_conversion_keeps_tokens(source, file, pre_tokenizer, *, add_bos):
    hf_tokenizer = tokenizers.Tokenizer.from_file(str(source.require("tokenizer.json")))
    padded_vocab_size = hf_tokenizer.get_vocab_size() + 3
    metadata = tokenizer_metadata(hf_tokenizer, padded_vocab_size, pre_tokenizer) | {
        "tokenizer.ggml.add_bos_token": add_bos
    }
    write_gguf(file, "llama", metadata)

    original = Tokenizer(source)
    converted = Tokenizer(ModelSource(file))

    assert converted.strips_first_space == original.strips_first_space
    for text in TEXTS:
        assert converted.encode(text) == original.encode(text)
    for token_id in range(padded_vocab_size):
        assert converted.token_bytes(token_id) == original.token_bytes(token_id)
        assert converted.is_special(token_id) == original.is_special(token_id)


@pytest.mark.parametrize("build_tokenizer", [byte_level, sentencepiece])
def test_ids_and_bytes_are_those_of_the_original_tokenizer(tmp_path, build_tokenizer):
    source = ModelSource(save(build_tokenizer(), tmp_path))
    assert_conversion_keeps_tokens(source, tmp_path / "x.gguf", "gpt-2", add_bos=True)


@pytest.mark.hub
def test_ids_and_bytes_are_those_of_a_real_tokenizer(tmp_path):
    assert_conversion_keeps_tokens(ModelSource(SMOLLM), tmp_path / "x.gguf", "smollm", add_bos=False)


@pytest.mark.parametrize(
    ("pre_tokenizer", "words"),
    [
        ("llama-bpe", "It|'S| |123|4| कम|ी| aB|.\n| | x"),
        ("qwen2", "It|'S| |1|2|3|4| कम|ी| aB|.\n| | x"),
        ("qwen35", "It|'S| |1|2|3|4| कमी| aB|.\n| | x"),
        ("refact", "It|'|S| |1|2|3|4| कम|ी| aB|.|\n | x"),
        ("gpt-4o", "It'S| |123|4| कमी| a|B|.\n| | x"),
        ("tekken", "It|'S| |1|2|3|4| कमी| a|B|.\n| | x"),
    ],
)
def test_each_pre_tokenizer_splits_text_into_its_own_words(tmp_path, pre_tokenizer, words):
    file = write_gguf(tmp_path / "x.gguf", "llama", TOKENIZER_METADATA | {"tokenizer.ggml.pre": pre_tokenizer})
    tokenizer = tokenizers.Tokenizer.from_buffer(ModelSource(file).read("tokenizer.json"))
    text = words.replace("|", "")

    spans = [span for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    assert [text[start:stop] for start, stop in spans] == words.split("|")
    adds_bos = tokenizer.encode("").ids == [0]
    assert adds_bos == (pre_tokenizer in ("llama-bpe", "tekken"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, vocab_size=VOCAB_SIZE)
    return save(byte_level(), folder)


@pytest.fixture
def convert_with(folder, tmp_path):
    return lambda metadata: convert(folder, tmp_path / "model.gguf", "qwen3_5", metadata=metadata)


def chat(model, params=GREEDY, **options):
    with closing(LLM(model, **SMALL_LLM, **options)) as llm:
        [result] = llm.chat(MESSAGES, params)
    return result.prompt_token_ids, result.outputs[0].text


def test_a_chat_needs_only_the_file_whatever_its_name(folder, convert_with, tmp_path):
    file = convert_with(TOKENIZER_METADATA)
    expected = chat(folder)
    assert chat(file) == expected

    ollama_blob = file.rename(tmp_path / "sha256-0123")
    assert chat(ollama_blob) == expected


def test_defaults_come_from_the_file_and_can_be_overridden(folder, convert_with):
    defaults = {"general.sampling.temp": 0.6, "general.sampling.top_k": 1, "tokenizer.ggml.eot_token_id": 2}
    defaults["tokenizer.ggml.suppress_tokens"] = [0]
    file = convert_with(TOKENIZER_METADATA | defaults)

    generation_config = ModelSource(file).read_json("generation_config.json")
    stated = {key: value for key, value in generation_config.items() if value}
    assert stated == {"eos_token_id": [1, 2], "suppress_tokens": [0], "temperature": 0.6, "top_k": 1}

    # With the file's top_k of 1, sampling is greedy.
    unset_params = SamplingParams(max_tokens=8, seed=0)
    greedy_result = chat(folder)
    assert chat(file, unset_params) == greedy_result
    assert chat(file, unset_params, sampling_defaults="openai") != greedy_result

    overrides = {"rms_norm_eps": 3.0}
    overridden_result = chat(folder, hf_overrides=overrides)
    assert chat(file, hf_overrides=overrides) == overridden_result
    assert chat(file) != overridden_result


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "kimi-k2", "pre-tokenizer kimi-k2, which is not supported.*--tokenizer-path"),
        ("model", "t5", "tokenizer of the kind t5.*--tokenizer-path"),
        ("merges", ["no such"], "is not a tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_named_and_can_be_replaced(folder, convert_with, key, value, cause):
    file = convert_with(TOKENIZER_METADATA | {f"tokenizer.ggml.{key}": value})

    with pytest.raises(LongstrideError, match=cause):
        LLM(file)
    assert chat(file, tokenizer_path=str(folder)) == chat(folder)


def test_a_file_without_a_vocabulary_needs_token_ids_or_another_files_tokenizer(folder, convert_with, tmp_path):
    file = convert_with({"tokenizer.ggml.model": "none"})
    with pytest.raises(RequestError, match="use token ids"):
        chat(file)

    tokenizer_file = write_gguf(tmp_path / "tokenizer.gguf", "llama", TOKENIZER_METADATA)
    assert chat(file, tokenizer_path=str(tokenizer_file)) == chat(folder)

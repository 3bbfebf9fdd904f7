"""The tokenizer, chat template and defaults inside a GGUF file."""

from contextlib import closing

import pytest
import tokenizers

from longstride import LLM, SamplingParams
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.tokenizer import Tokenizer
from tests.checkpoint.gguf.files import convert, vocabulary, write
from tests.checkpoints import SMOLLM, write_checkpoint
from tests.frontend.test_tokenizer import TEXTS
from tests.frontend.vocabularies import TEMPLATE, VOCAB_SIZE, byte_level, save, sentencepiece

CHAT = [{"role": "user", "content": "the dog"}]
SMALL = {"threads": 1, "context_length": 128, "max_running_requests": 1, "speculative_algorithm": "none"}
OWN = vocabulary(byte_level(), VOCAB_SIZE) | {"tokenizer.chat_template": TEMPLATE}


@pytest.mark.parametrize("new", [byte_level, sentencepiece, pytest.param(None, marks=pytest.mark.hub)])
def test_ids_and_bytes_are_the_original_tokenizers(tmp_path, new):
    source = ModelSource(save(new(), tmp_path) if new else SMOLLM)
    inner = tokenizers.Tokenizer.from_file(str(source.require("tokenizer.json")))
    size, original = inner.get_vocab_size() + 3, Tokenizer(source)
    settings = vocabulary(inner, size, "gpt-2" if new else "smollm") | {"tokenizer.ggml.add_bos_token": bool(new)}
    ours = Tokenizer(ModelSource(write(tmp_path / "x.gguf", "llama", settings)))
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
    assert [ours.text(token) for token in range(size)] == [original.text(token) for token in range(size)]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", "It|'S| |123|4| कम|ी| aB|.\n| | x"),
        ("qwen2", "It|'S| |1|2|3|4| कम|ी| aB|.\n| | x"),
        ("qwen35", "It|'S| |1|2|3|4| कमी| aB|.\n| | x"),
        ("refact", "It|'|S| |1|2|3|4| कम|ी| aB|.|\n | x"),
        ("tekken", "It|'S| |1|2|3|4| कमी| a|B|.\n| | x"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(tmp_path, pre, words):
    source = ModelSource(write(tmp_path / "x.gguf", "llama", OWN | {"tokenizer.ggml.pre": pre}))
    inner, text = tokenizers.Tokenizer.from_buffer(source.read("tokenizer.json")), words.replace("|", "")
    assert "|".join(text[start:stop] for _, (start, stop) in inner.pre_tokenizer.pre_tokenize_str(text)) == words
    assert (inner.encode("").ids == [0]) == (pre in ("llama-bpe", "tekken"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, vocab_size=VOCAB_SIZE)
    return save(byte_level(), folder)


def converted(folder, tmp_path, settings):
    return convert(folder, tmp_path / "model.gguf", "qwen3_5", settings=settings)


def chat(model, params=None, **options):
    with closing(LLM(model, **SMALL, **options)) as llm:
        [result] = llm.chat(CHAT, params or SamplingParams(max_tokens=8, temperature=0))
    return result.prompt_token_ids, result.outputs[0].text


def test_a_chat_needs_only_the_file(folder, tmp_path):
    file = converted(folder, tmp_path, OWN)
    assert chat(file) == chat(folder) == chat(file.rename(tmp_path / "sha256-0123"))


def test_defaults_come_from_the_file_and_can_be_overridden(folder, tmp_path):
    settings = {"general.sampling.temp": 0.6, "general.sampling.top_k": 1, "tokenizer.ggml.eot_token_id": 2}
    file, free = converted(folder, tmp_path, OWN | settings), SamplingParams(max_tokens=8, seed=0)
    stated = {key: value for key, value in ModelSource(file).json("generation_config.json").items() if value}
    assert stated == {"eos_token_id": [1, 2], "temperature": 0.6, "top_k": 1}
    assert chat(file, free) == chat(folder) != chat(file, free, sampling_defaults="openai")
    changes = {"hf_overrides": {"rms_norm_eps": 3.0}}
    assert chat(file, **changes) == chat(folder, **changes) != chat(file)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "kimi-k2", "pre-tokenizer kimi-k2, which is not supported.*--tokenizer-path"),
        ("model", "t5", "tokenizer of the kind t5.*--tokenizer-path"),
        ("merges", ["no such"], "is not a tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_named_and_can_be_replaced(folder, tmp_path, key, value, cause):
    file = converted(folder, tmp_path, OWN | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(LongstrideError, match=cause):
        LLM(file)
    assert chat(file, tokenizer_path=str(folder)) == chat(folder)


def test_a_file_without_a_vocabulary_takes_ids_or_another_files(folder, tmp_path):
    file = converted(folder, tmp_path, {"tokenizer.ggml.model": "none"})
    with pytest.raises(RequestError, match="use token ids"):
        chat(file)
    assert chat(file, tokenizer_path=str(write(tmp_path / "words.gguf", "llama", OWN))) == chat(folder)

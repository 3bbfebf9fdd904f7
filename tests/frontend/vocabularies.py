"""Small tokenizers of both common kinds, saved as checkpoints save them."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from longstride.checkpoint.pre_tokenizers import PRE_TOKENIZERS
from tests.checkpoints import write_checkpoint

VOCAB_SIZE = 320
SPECIALS = ["<s>", "</s>", "<|turn|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{{ lead }}{% endif %}"
)
MARKED_WORDS = "किताबें วันนี้"  # Hindi and Thai, which write vowels as combining marks
_CORPUS = ["the quick brown fox jumps over the lazy dog, and then the other dog sleeps in the warm sun all day"]


def byte_level() -> Tokenizer:
    """Returns a byte-level BPE tokenizer, as Qwen and Llama 3 have."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def with_qwen2s_pattern() -> Tokenizer:
    """Returns a tokenizer with Qwen2's split pattern. Under Qwen3.5's, each of `MARKED_WORDS` is one token."""

    def pre_tokenizer(name):
        words = pre_tokenizers.Split(Regex(PRE_TOKENIZERS[name][0]), "isolated")
        return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer("qwen35")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([MARKED_WORDS], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer("qwen2")
    return tokenizer


def sentencepiece() -> Tokenizer:
    """Returns a SentencePiece tokenizer with byte fallback, as Llama 2 has."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    spellings = list(SPECIALS)
    spellings += [f"<0x{byte:02X}>" for byte in range(256)]
    spellings += "▁abcdefghijklmnopqrstuvwxyz"
    spellings += [left + right for left, right in merges]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def save(tokenizer: Tokenizer, folder: Path, **config) -> Path:
    """Writes the tokenizer's files. The tokenizer adds a BOS, and so does its chat template."""
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def write_model(folder: Path) -> Path:
    """Writes a random hybrid model. Like Qwen3.5, it has more ids than its tokenizer, and its own EOS."""
    write_checkpoint(folder, vocab_size=VOCAB_SIZE, eos_token_id=2)
    return save(byte_level(), folder)

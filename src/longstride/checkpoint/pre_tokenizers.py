"""The regular expressions with which byte-level BPE tokenizers split text into words, by their names in llama.cpp."""

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"


def _gpt4_style(letters: str, number: str) -> str:
    alternatives = [
        f"(?i:{_CONTRACTIONS})",
        f"{_WORD_PREFIX}[{letters}]+",
        number,
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        _WHITESPACE,
    ]
    return "|".join(alternatives)


def _gpt4o_style(word_suffix: str, number: str) -> str:
    alternatives = [
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{word_suffix}",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{word_suffix}",
        number,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _WHITESPACE,
    ]
    return "|".join(alternatives)


_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _gpt4_style(letters=r"\p{L}", number=r"\p{N}{1,3}")
_QWEN2 = _gpt4_style(letters=r"\p{L}", number=_DIGIT)
_QWEN35 = _gpt4_style(letters=r"\p{L}\p{M}", number=_DIGIT)
_TEKKEN = _gpt4o_style(word_suffix="", number=_DIGIT)
_GPT4O = _gpt4o_style(word_suffix=f"(?i:{_CONTRACTIONS})?", number=r"\p{N}{1,3}")

# The patterns of each pre-tokenizer, which are applied one after another.
PRE_TOKENIZERS = {
    "llama3": (_LLAMA3,),
    "llama-v3": (_LLAMA3,),
    "llama-bpe": (_LLAMA3,),
    "falcon3": (_LLAMA3,),
    "dbrx": (_LLAMA3,),
    "smaug-bpe": (_LLAMA3,),
    "qwen2": (_QWEN2,),
    "deepseek-r1-qwen": (_QWEN2,),
    "qwen35": (_QWEN35,),
    "smollm": (_DIGIT, _GPT2),
    "refact": (_DIGIT, _GPT2),
    "starcoder": (_DIGIT, _GPT2),
    "gpt-2": (_GPT2,),
    "tekken": (_TEKKEN,),
    "pixtral": (_TEKKEN,),
    "gpt-4o": (_GPT4O,),
}

# With these pre-tokenizers, a word that is a token skips the merges, and a text begins with BOS by default.
IGNORE_MERGES_PRE_TOKENIZERS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")

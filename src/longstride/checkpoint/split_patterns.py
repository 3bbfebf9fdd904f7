"""The regular expressions by which byte-level tokenizers cut a text into words, under llama.cpp's names."""

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _words(letters: str, number: str) -> str:
    return rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
WHOLE_WORDS = (*_LLAMA3, "tekken")  # these take a word that is a token without merging, and begin with BOS
# The patterns that cut a text into words, one after another.
PRE_TOKENIZERS = {
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (_words(r"\p{L}", r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{L}", r"\p{N}"),)),
    "qwen35": (_words(r"\p{L}\p{M}", r"\p{N}"),),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    "gpt-2": (_GPT2,),
    "tekken": (_TEKKEN,),
}

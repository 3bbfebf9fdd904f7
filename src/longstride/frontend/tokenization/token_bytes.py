"""Finds the bytes that a token's spelling in the vocabulary stands for."""

import re
from typing import Any

import tokenizers

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FIRST_PAST_LATIN_1 = 0x100


def _byte_level_alphabet() -> dict[str, int]:
    """Maps letters to bytes. A visible Latin-1 byte is its own letter, and the others are numbered from U+0100."""
    alphabet = {}
    next_code_point = _FIRST_PAST_LATIN_1
    for byte in range(256):
        letter = chr(byte)
        if letter == " " or not letter.isprintable():
            letter = chr(next_code_point)
            next_code_point += 1
        alphabet[letter] = byte
    return alphabet


_BYTE_OF_LETTER = _byte_level_alphabet()

# For `str.translate`: each letter becomes its byte as Latin-1, and any other character one that Latin-1 lacks.
_TO_LATIN_1 = dict.fromkeys(range(256), _FIRST_PAST_LATIN_1)
_TO_LATIN_1.update({ord(letter): byte for letter, byte in _BYTE_OF_LETTER.items()})


def decode_spelling(spelling: str, decoder: Any) -> bytes:
    """Returns what a token adds in the middle of a text, which may be only part of a character."""
    if isinstance(decoder, tokenizers.decoders.ByteLevel):
        return _decode_byte_level(spelling)
    if decoder is None:  # the library then joins tokens with spaces
        text = " " + spelling
    else:
        # SentencePiece decoders drop the space that starts a text, so the token is decoded after another.
        text = decoder.decode(["a", spelling])
        text = text[1:]

    if "\ufffd" in text:  # the token holds part of a character
        byte_fallback = _BYTE_FALLBACK.fullmatch(spelling)
        if byte_fallback:
            return bytes.fromhex(byte_fallback[1])
        if all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
    return text.encode()


def _decode_byte_level(spelling: str) -> bytes:
    """Does what the ByteLevel decoder does, far quicker than asking it."""
    try:
        return spelling.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which is spelled as plain text
        return spelling.encode()

"""Encodes text as token ids, and gives the bytes that each id stands for."""

from functools import cached_property

from longstride.checkpoint.source import ModelSource
from longstride.errors import PromptTooLongError, RequestError
from longstride.frontend.tokenization.encoding import EscapedPromptEncoder, encode_text
from longstride.frontend.tokenization.escaping import ESCAPE, unescape
from longstride.frontend.tokenization.markers import MARKERS
from longstride.frontend.tokenization.token_bytes import decode_spelling
from longstride.frontend.tokenization.tokenizer_files import load_tokenizer_files

MAX_TOKENS = 2**20  # in a text that is not a prompt

# A text that is past either of these limits is counted in chunks before it is encoded.
_MAX_CHARACTERS_PER_TOKEN = 8
_MAX_UNCOUNTED_CHARACTERS = 2**21

_CHUNK_CHARACTERS = 2**16
_MAX_TOKENS_PER_CUT = 64  # more than cutting a text in two can add to its tokens


class Tokenizer:
    """Wraps a model's tokenizer.json. Without that file no id has text, and text is refused."""

    def __init__(self, source: ModelSource) -> None:
        files = load_tokenizer_files(source)
        self._model_name = source.name
        self._backend = files.backend
        self._decoder = files.backend.decoder
        self._token_bytes: dict[int, bytes] = {}

        # bos_token, eos_token and so on, as chat templates know them.
        self.named_tokens = files.named_tokens

        self.added_tokens: dict[int, str] = {}
        self._special_ids: set[int] = set()  # special in tokenizer.json, and so left out of decoded text
        self.special_tokens: set[str] = set()  # special in any of the tokenizer's files
        for token, added in self._backend.get_added_tokens_decoder().items():
            self.added_tokens[token] = added.content
            if added.special:
                self._special_ids.add(token)
            if added.special or added.content in files.special_tokens:
                self.special_tokens.add(added.content)

    @property
    def stop_tokens(self) -> list[int]:
        """The EOS token that ends a turn, which a model's config does not always name."""
        token = self._backend.token_to_id(self.named_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    @property
    def strips_first_space(self) -> bool:
        """Whether a decoded text loses the space that its first token starts with, as under SentencePiece."""
        return self._decoder is None or self._decoder.decode(["\u2581a"]) == "a"

    def require_vocabulary(self, purpose: str) -> None:
        """Raises `RequestError` if the model has no tokenizer.json."""
        if not self._backend.get_vocab_size(with_added_tokens=False):
            raise RequestError(
                f"{self._model_name} has no tokenizer.json, which {purpose} needs; add the file or use token ids alone"
            )

    def encode(self, text: str, *, add_special_tokens: bool = True, context_length: int | None = None) -> list[int]:
        """Encodes a text in which every added token's spelling stands for that token.

        A prompt that is far longer than the context length is refused before most of it is read.
        """
        self.require_vocabulary("text")
        self._refuse_far_too_long(text, context_length)
        return encode_text(self._backend, text, add_special_tokens=add_special_tokens)

    def encode_escaped(self, prompt: str, context_length: int | None = None) -> list[int]:
        """Encodes a rendered chat, in which escaped tokens are text. It adds no BOS: a template writes its own."""
        self.require_vocabulary("text")
        self._refuse_far_too_long(unescape(prompt), context_length)
        if ESCAPE in prompt:
            return self._escaped_prompt_encoder.encode(prompt)
        return encode_text(self._backend, prompt)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Returns the ids with the BOS or other tokens that `add_special_tokens` puts around a text."""
        probe = self._backend.encode("a")
        text_indices = [index for index, is_special in enumerate(probe.special_tokens_mask) if not is_special]
        prefix = probe.ids[: text_indices[0]]
        suffix = probe.ids[text_indices[-1] + 1 :]
        return [*prefix, *token_ids, *suffix]

    def is_special(self, token: int) -> bool:
        return token in self._special_ids

    def token_bytes(self, token: int) -> bytes:
        """Returns what a token adds to a text, which may be part of a character. Unknown ids add nothing."""
        if token not in self._token_bytes:
            spelling = self._backend.id_to_token(token)
            self._token_bytes[token] = b"" if spelling is None else decode_spelling(spelling, self._decoder)
        return self._token_bytes[token]

    def output_bytes(self, token: int, *, keep_markers: bool = False) -> bytes:
        """Returns what a token adds to an output. A special token adds nothing, unless it is a marker that is kept."""
        if token in self._special_ids:
            is_kept = keep_markers and self.added_tokens[token] in MARKERS
            if not is_kept:
                return b""
        return self.token_bytes(token)

    def token_label(self, token: int) -> str:
        """Returns a token's name in lists of log-probabilities. That is its text, if it has whole characters."""
        data = self.token_bytes(token)
        if not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @cached_property
    def _escaped_prompt_encoder(self) -> EscapedPromptEncoder:
        return EscapedPromptEncoder(self._backend)

    def _refuse_far_too_long(self, text: str, context_length: int | None) -> None:
        """Counts a long text's tokens a chunk at a time, since the library takes a hundred bytes a character."""
        max_tokens = context_length or MAX_TOKENS
        if len(text) <= min(_MAX_CHARACTERS_PER_TOKEN * max_tokens, _MAX_UNCOUNTED_CHARACTERS):
            return

        min_tokens = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            min_tokens += len(encode_text(self._backend, chunk)) - _MAX_TOKENS_PER_CUT
            if min_tokens <= max_tokens:
                continue
            if context_length:
                raise PromptTooLongError.of(f"over {min_tokens}", context_length)
            raise RequestError(f"the text has more than {MAX_TOKENS} tokens; split it")

"""Formats logprobs as OpenAI's APIs do, and as vLLM's additions to them do."""

from collections.abc import Sequence

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.server.common.encoding import Json

_MIN_LOGPROB = -9999.0


def clamp_logprob(logprob: float) -> float:
    """Returns a finite logprob. JSON has no infinity, so OpenAI's API says -9999 for an impossible token."""
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


class LogprobsFormatter:
    """Formats the tokens of one response, with their logprobs."""

    def __init__(self, tokenizer: Tokenizer, *, tokens_as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def format_token(self, token: int) -> str:
        if self._tokens_as_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_label(token)

    def format_output_logprobs(self, entries: Sequence[TokenLogprobs]) -> list[Json]:
        """Returns logprobs in the form of Chat Completions and Responses."""
        positions = []
        for entry in entries:
            position = self._format_logprob(entry.token, entry.logprob)
            position["top_logprobs"] = [self._format_logprob(token, logprob) for token, logprob in entry.top]
            positions.append(position)
        return positions

    def format_prompt_logprobs(self, entries: Sequence[TokenLogprobs], num_top: int) -> list[Json | None]:
        """Returns vLLM's `prompt_logprobs`. Nothing predicts the first token, so the first position is None."""
        positions: list[Json | None] = [None]
        for entry in entries:
            positions.append(self._format_prompt_position(entry, num_top))
        return positions

    def _format_logprob(self, token: int, logprob: float) -> Json:
        return {
            "token": self.format_token(token),
            "logprob": clamp_logprob(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }

    def _format_prompt_position(self, entry: TokenLogprobs, num_top: int) -> Json:
        """Maps the prompt's token and the top tokens to their logprobs. Only a top token has a rank."""
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, start=1)}
        logprobs = [(entry.token, entry.logprob), *entry.top[:num_top]]

        position = {}
        for token, logprob in logprobs:
            position[str(token)] = {
                "logprob": clamp_logprob(logprob),
                "rank": ranks.get(token),
                "decoded_token": self.format_token(token),
            }
        return position

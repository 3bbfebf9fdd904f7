"""What a run is told."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError

ExportFormat = Literal["bfloat16", "int8", "int4"]


@dataclass(frozen=True)
class Effort:
    """What may change when a run is resumed."""

    epochs: float
    minutes: float | None
    batch_size: int  # answers in one process's step; 0 is the device's usual
    anchors: int  # in one answer
    learning_rate: float | None
    loss_temperature: float
    weight_format: ExportFormat


@dataclass(frozen=True)
class Recipe:
    """What makes a run the same run. It is stored whole, so that later defaults cannot change an old one."""

    algorithm: str
    drafts: int
    layers: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    markov_rank: int
    taps: list[int]
    draft_vocab_size: int

    prompt_style: str = "auto"
    max_prompt_tokens: int = 1024
    max_tokens: int = 256
    answers: int = 2
    temperature: float = 0.7
    held_out: int = 64
    seed: int = 0

    @property
    def dspark(self) -> bool:
        return self.algorithm == "dspark"

    @property
    def block(self) -> int:
        """The rows of a block. DFlash's first predicts nothing."""
        return self.drafts + (not self.dspark)


def choose_recipe(target: ModelConfig, given: dict[str, Any]) -> Recipe:
    """Sizes follow the target's, and at the 8B scale come to those of the published drafters."""
    hidden, depth, vocabulary = map(target.size, ("hidden_size", "num_hidden_layers", "vocab_size"))
    dspark = given.get("algorithm", "dspark") == "dspark"
    if not dspark and given.get("markov_rank"):
        raise LongstrideError("--markov-rank sizes a part that only DSpark has; leave it out with --algorithm dflash")
    layers = given.get("layers", min(5, max(2, hidden // 640), max(1, depth // 6)))
    head_size = 128 if hidden >= 2048 else 64 if hidden >= 256 else 16
    heads = max(1, hidden // head_size)
    # Other engines cannot tap the last layer: they see its output only after the final norm.
    first, last, count = min(1, depth - 2), depth - 2, min(5, layers + 2)
    usual = Recipe(
        algorithm="dspark",
        drafts=7,
        layers=layers,
        intermediate_size=-(-8 * hidden // (3 * 128)) * 128,
        heads=heads,
        kv_heads=heads // next(group for group in (4, 3, 2, 1) if heads % group == 0),
        head_size=head_size,
        markov_rank=min(256, max(32, hidden // 256 * 32)) if dspark else 0,
        taps=sorted({round(first + (last - first) * index / (count - 1)) for index in range(count)}),
        draft_vocab_size=vocabulary,
    )
    recipe = replace(usual, **given)
    if recipe.draft_vocab_size > vocabulary:
        raise LongstrideError(
            f"--draft-vocab-size {recipe.draft_vocab_size} is more than the model's {vocabulary} tokens; lower it"
        )
    return recipe

"""The settings of a training run."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError

ExportFormat = Literal["bfloat16", "int8", "int4"]

MAX_TARGET_LAYERS_READ = 5


@dataclass(frozen=True)
class TrainingOptions:
    """The settings that may change when a run is resumed."""

    epochs: float
    minutes: float | None
    batch_size: int  # completions in one process's step; 0 means the device's default
    anchors: int  # blocks trained in one visit to a completion
    learning_rate: float | None
    loss_temperature: float
    weight_format: ExportFormat


@dataclass(frozen=True)
class Recipe:
    """The settings that define a run. All are stored, so that later defaults cannot change an old run.

    The fields' names are the keys in run.json and, where there is one, the flag's name. They cannot change.
    """

    algorithm: str
    drafts: int  # draft tokens in a block
    layers: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    markov_rank: int
    taps: list[int]  # the target's layers whose outputs the drafter reads
    draft_vocab_size: int

    prompt_style: str = "auto"
    max_prompt_tokens: int = 1024
    max_tokens: int = 256
    answers: int = 2  # completions of each prompt; the first is greedy
    temperature: float = 0.7  # of the others
    held_out: int = 64  # the most prompts that are kept for evaluation
    seed: int = 0

    @property
    def is_dspark(self) -> bool:
        return self.algorithm == "dspark"

    @property
    def block_size(self) -> int:
        """The tokens in a block. DFlash's first, the anchor, predicts nothing."""
        return self.drafts if self.is_dspark else self.drafts + 1


def choose_recipe(target_config: ModelConfig, overrides: dict[str, Any]) -> Recipe:
    """Sizes the drafter after its target. At the 8B scale, the defaults are those of the published drafters."""
    hidden_size = target_config.get_size("hidden_size")
    num_target_layers = target_config.get_size("num_hidden_layers")
    vocab_size = target_config.get_size("vocab_size")
    is_dspark = overrides.get("algorithm", "dspark") == "dspark"
    if not is_dspark and overrides.get("markov_rank"):
        raise LongstrideError("--markov-rank sizes a part that only DSpark has; leave it out with --algorithm dflash")

    num_layers = overrides.get("layers", _default_num_layers(hidden_size, num_target_layers))
    head_dim = _default_head_dim(hidden_size)
    num_heads = max(1, hidden_size // head_dim)
    heads_per_kv_head = next(size for size in (4, 3, 2, 1) if num_heads % size == 0)
    defaults = Recipe(
        algorithm="dspark",
        drafts=7,
        layers=num_layers,
        intermediate_size=math.ceil(8 * hidden_size / (3 * 128)) * 128,
        heads=num_heads,
        kv_heads=num_heads // heads_per_kv_head,
        head_size=head_dim,
        markov_rank=min(256, max(32, hidden_size // 256 * 32)) if is_dspark else 0,
        taps=_default_target_layer_ids(num_layers, num_target_layers),
        draft_vocab_size=vocab_size,
    )

    recipe = replace(defaults, **overrides)
    if recipe.draft_vocab_size > vocab_size:
        raise LongstrideError(
            f"--draft-vocab-size {recipe.draft_vocab_size} is more than the model's {vocab_size} tokens; lower it"
        )
    return recipe


def _default_num_layers(hidden_size: int, num_target_layers: int) -> int:
    by_width = min(5, max(2, hidden_size // 640))
    by_depth = max(1, num_target_layers // 6)
    return min(by_width, by_depth)


def _default_head_dim(hidden_size: int) -> int:
    if hidden_size >= 2048:
        return 128
    if hidden_size >= 256:
        return 64
    return 16


def _default_target_layer_ids(num_layers: int, num_target_layers: int) -> list[int]:
    """Spreads them evenly. Other engines cannot read the last layer: they see its output only after the final norm."""
    last = num_target_layers - 2
    first = min(1, last)
    count = min(MAX_TARGET_LAYERS_READ, num_layers + 2)
    return sorted({round(first + (last - first) * index / (count - 1)) for index in range(count)})

"""Writes a drafter's model card."""

from pathlib import Path
from typing import NamedTuple

from longstride.training.completions import Dataset
from longstride.training.evaluation import Evaluation
from longstride.training.recipe import ExportFormat, Recipe
from longstride.training.trainer import TrainerState

_TEMPLATE = """\
---
{metadata}
---

# A {kind} drafter for {target}

It drafts that model's next tokens, for speculative decoding, and is of no use alone or with another model.
`longstride draft train` trained it on the model's own completions.

```sh
longstride serve {target} --speculative-draft-model-path THIS_FOLDER
```

| | |
|---|---|
{table}

The last two are of greedy completions of held-out prompts from the training file, with every draft token verified
and no n-gram matches mixed in. The accept length counts the target's own token. Unlike prompts will get less.
"""


class TargetName(NamedTuple):
    name: str
    hub_repository: str | None


def render_model_card(
    model: str,
    recipe: Recipe,
    weight_format: ExportFormat,
    dataset: Dataset,
    state: TrainerState,
    evaluation: Evaluation,
) -> str:
    target = name_target(model)
    metadata = f"tags: [speculative-decoding, {recipe.algorithm}, longstride]"
    if target.hub_repository:
        metadata = f"base_model: {target.hub_repository}\n{metadata}"

    train_split = dataset.train_split()
    num_train_tokens = sum(completion.num_generated for completion in train_split)
    num_held_out = len(evaluation.anchor_counts)
    num_held_out_tokens = sum(evaluation.anchor_counts) + num_held_out  # a completion's last token is no anchor
    facts = {
        "Draft tokens in a step": recipe.drafts,
        "Layers": recipe.layers,
        "Layers of the target that it reads": ", ".join(map(str, recipe.taps)),
        "Draft vocabulary": f"{recipe.draft_vocab_size:,}",
        "Weights": weight_format,
        "Completions trained on": f"{len(train_split):,}, of {num_train_tokens:,} tokens",
        "Training": f"{state.steps:,} steps, {state.tokens:,} tokens, {state.seconds / 60:.1f} minutes in all",
        "Held-out completions": f"{num_held_out:,}, of {num_held_out_tokens:,} tokens",
        "First draft token's hit rate": f"{evaluation.first_hit_rate:.1%}",
        "Accept length": f"{evaluation.accept_length:.2f}",
    }
    return _TEMPLATE.format(
        metadata=metadata,
        kind="DSpark" if recipe.is_dspark else "DFlash",
        target=target.name,
        table="\n".join(f"| {label} | {value} |" for label, value in facts.items()),
    )


def name_target(model: str) -> TargetName:
    """Names the target for publication. A local one loses its path."""
    path = Path(model).expanduser()
    if path.is_dir():
        return TargetName(path.resolve().name, hub_repository=None)
    if path.exists():
        return TargetName(path.name, hub_repository=None)

    location, colon, gguf_choice = model.partition(":")
    folder = Path(location).expanduser()
    if folder.is_dir():
        return TargetName(folder.resolve().name + colon + gguf_choice, hub_repository=None)
    return TargetName(model, hub_repository=location)

"""Makes random prompts for a load test."""

import random

from longstride.errors import LongstrideError
from longstride.frontend.datasets.prompt_files import PromptBody, single_turn_chat

# These are common enough to be one token each in any published vocabulary.
_COMMON_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work number night point home water room mother area money "
    "story fact month lot right study book eye job word business side kind head house service friend father power hour "
    "game line end member law car city"
)
_AMPLE_LENGTH = 64  # with this many tokens there are more distinct prompts than anyone can send


def random_prompts(num_prompts: int, length: int, vocab_size: int, seed: int, *, chat: bool) -> list[PromptBody]:
    """Returns distinct prompts, so that no cache helps. They hold token ids below `vocab_size`, or for a chat words."""
    if not chat:
        sequences = _distinct_sequences(num_prompts, length, vocab_size, seed)
        return [{"prompt": list(token_ids)} for token_ids in sequences]

    words = _COMMON_WORDS.split()
    prompts = []
    for indices in _distinct_sequences(num_prompts, length, len(words), seed):
        text = " ".join(words[index] for index in indices)
        prompts.append(single_turn_chat(text))
    return prompts


def _distinct_sequences(num_sequences: int, length: int, num_choices: int, seed: int) -> list[tuple[int, ...]]:
    num_possible = num_choices ** min(length, _AMPLE_LENGTH)
    if num_possible < num_sequences:
        raise LongstrideError(
            f"there are not {num_sequences} distinct prompts of {length} tokens; raise --random-input-len"
        )

    rng = random.Random(seed)
    sequences: dict[tuple[int, ...], None] = {}  # a set that keeps its order
    while len(sequences) < num_sequences:
        sequence = rng.choices(range(num_choices), k=length)
        sequences[tuple(sequence)] = None
    return list(sequences)

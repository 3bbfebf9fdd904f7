"""Random prompts for a load test."""

import random

from longstride.errors import LongstrideError
from longstride.frontend.prompt_files import Prompt, asked

# Common enough to be one token each in any published vocabulary.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work number night point home water room mother area money "
    "story fact month lot right study book eye job word business side kind head house service friend father power hour "
    "game line end member law car city"
)


def random_prompts(count: int, length: int, vocabulary: int, seed: int, *, chat: bool) -> list[Prompt]:
    """Distinct ones, so that no cache helps: token ids below `vocabulary`, or words for a chat."""
    words, chance = _WORDS.split(), random.Random(seed)
    choices = len(words) if chat else vocabulary
    if choices ** min(length, 64) < count:
        raise LongstrideError(f"there are not {count} distinct prompts of {length} tokens; raise --random-input-len")
    drawn: dict[tuple[int, ...], None] = {}
    while len(drawn) < count:
        drawn[tuple(chance.choices(range(choices), k=length))] = None
    return [asked(" ".join(words[n] for n in ids)) if chat else {"prompt": list(ids)} for ids in drawn]

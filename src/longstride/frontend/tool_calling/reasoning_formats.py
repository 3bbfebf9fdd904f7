"""The ways in which models mark their reasoning."""

from dataclasses import dataclass

from longstride.frontend.tokenization import markers

HARMONY_ASSISTANT = f"{markers.HARMONY_START}assistant"  # opens each message of an output but the first


@dataclass(frozen=True)
class ReasoningFormat:
    start_marker: str
    end_marker: str
    turn_opening: str = ""  # an output can open its reasoning only after a prompt that ends so
    efforts: tuple[str, ...] = ()  # all that the model knows, if its template accepts any
    # The special tokens of the two markers, which are never content. With them, reasoning may begin again anywhere.
    special_tokens: tuple[str, ...] = ()


THINK_TAGS = ReasoningFormat(markers.THINK, markers.END_THINK)
MISTRAL_THINK_TAGS = ReasoningFormat(
    start_marker=markers.MISTRAL_THINK,
    end_marker=markers.MISTRAL_END_THINK,
    special_tokens=(markers.MISTRAL_THINK, markers.MISTRAL_END_THINK),
)
GEMMA_THOUGHT = ReasoningFormat(
    start_marker=f"{markers.GEMMA_CHANNEL}thought",
    end_marker=markers.GEMMA_END_CHANNEL,
    special_tokens=(markers.GEMMA_CHANNEL, markers.GEMMA_END_CHANNEL),
)
TAGGED_FORMATS = (THINK_TAGS, GEMMA_THOUGHT, MISTRAL_THINK_TAGS)  # those that only set a stretch of text off

HARMONY_ANALYSIS = ReasoningFormat(
    start_marker=f"{markers.HARMONY_CHANNEL}analysis{markers.HARMONY_MESSAGE}",
    end_marker=markers.HARMONY_END,
    turn_opening=HARMONY_ASSISTANT,
    efforts=("low", "medium", "high"),
)

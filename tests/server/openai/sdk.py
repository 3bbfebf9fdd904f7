"""Calls /v1/chat/completions of a scripted server through OpenAI's own SDK."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.frontend.agents import OutputScripter, tool
from tests.server.raw_requests import USER_MESSAGE
from tests.server.running import server_thread
from tests.speculation.drafters import replace_proposals

NUM_DRAFT_TOKENS = 16

TOOLS = [
    tool("add", {"x": {"type": "integer"}, "label": {"type": "string"}}),
    tool("wait"),
]


class Vote(BaseModel):
    agree: bool
    colour: Literal["red", "blue"]


VOTE_TOOL = openai.pydantic_function_tool(Vote)  # it is strict


@dataclass(frozen=True, kw_only=True)
class Message:
    """What a chat completion says, and why it ended."""

    reasoning: str | None = None
    text: str = ""
    tool_calls: list[tuple[str, str]] = field(default_factory=list)  # the name and the arguments of each
    finish_reason: str = "stop"


@dataclass(frozen=True)
class ChatResult:
    """A chat completion with one choice, without its ids."""

    message: Message
    num_reasoning_tokens: int
    num_completion_tokens: int
    token_ids: list[int] | None = None
    logprobs: object = None


def chat(server, script, *, check_stream=True, messages=(USER_MESSAGE,), **fields):
    """Has the model say `script`, and returns a `ChatResult`. The SDK's sum of the stream must equal it."""
    server.director.set_output(script)
    request = {
        "model": "any",
        "messages": list(messages),
        "extra_body": {"seed": 1, "max_tokens": 400, "return_token_ids": True, **fields},
    }
    completion = server.client.chat.completions.create(**request)
    ChatCompletion.model_validate(completion.to_dict())
    result = _summarize(completion)
    if check_stream:
        assert _summarize(_accumulate_stream(server, request)) == result

    (choice,) = completion.choices
    return replace(result, token_ids=choice.token_ids, logprobs=choice.logprobs)


def _accumulate_stream(server, request):
    chunks = server.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


def _summarize(completion):
    (choice,) = completion.choices
    reasoning = getattr(choice.message, "reasoning", None)
    assert getattr(choice.message, "reasoning_content", None) == reasoning

    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)

    message = Message(
        reasoning=reasoning,
        text=choice.message.content or "",
        tool_calls=[(call.function.name, call.function.arguments) for call in calls],
        finish_reason=choice.finish_reason,
    )
    return ChatResult(
        message=message,
        num_reasoning_tokens=completion.usage.completion_tokens_details.reasoning_tokens,
        num_completion_tokens=completion.usage.completion_tokens,
    )


@contextmanager
def compare_with_speculation(plain, folder):
    """Starts a second server, whose draft tokens are the script. Yields a function that chats with both.

    It checks that the two results are equal, and returns one, with the number of verify steps that it took.
    """
    with server_thread(
        folder,
        context_length=plain.front_end.info.max_model_len,
        speculative_num_draft_tokens=NUM_DRAFT_TOKENS,
        speculative_verify="fixed",
    ) as speculative:
        speculative.director = OutputScripter(speculative.front_end)
        speculator = speculative.engine.speculator
        drafted_sequences = []
        replace_proposals(speculative.engine, drafted_sequences, accuracy=1)

        def chat_with_both(script, **fields):
            expected = chat(plain, script, check_stream=False, logprobs=True, **fields)
            padding = [7] * NUM_DRAFT_TOKENS
            drafted_sequences[:] = [plain.director.prompt_ids + plain.director.tokens + padding]

            num_earlier_steps = speculator.num_rounds
            assert chat(speculative, script, check_stream=False, logprobs=True, **fields) == expected
            return expected, speculator.num_rounds - num_earlier_steps

        yield chat_with_both

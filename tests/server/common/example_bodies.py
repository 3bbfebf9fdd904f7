"""Valid request bodies that between them hold every kind of object in the field table, and values to try in them."""

from longstride.server.anthropic.protocol import AnthropicMessagesRequest
from longstride.server.anthropic.signatures import encode_thinking
from longstride.server.native.protocol import GenerateRequest
from longstride.server.native.tokens import TokensRequest
from longstride.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from longstride.server.responses.protocol import ResponsesRequest

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
TEXT = {"type": "text", "text": "a"}
PARTS = [TEXT, {"type": "refusal", "refusal": "no"}]
USER = {"role": "user", "content": "a"}

# The objects that any request may hold, and those that any conversation may. Each entry goes into a body of its own.
SAMPLING_OBJECTS = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"response_format": FORMAT},
    {"structured_outputs": {}, "custom_params": {}},
]
CONVERSATION_OBJECTS = [
    *SAMPLING_OBJECTS,
    {"reasoning": {}, "thinking": {}, "text": {}, "output_config": {}},
]

CHAT_BODY = {
    "messages": [
        {"role": "user", "content": PARTS},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f"}}]},
        {"role": "tool", "content": [TEXT]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "stream_options": {},
}
RESPONSES_BODY = {
    "input": [
        {"role": "user", "content": PARTS},
        {"type": "reasoning"},
        {"type": "function_call", "name": "f"},
        {"type": "custom_tool_call", "name": "c"},
        {"type": "function_call_output"},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "h"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "current_time_reminder"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}],
}
ANTHROPIC_BLOCKS = [
    {"type": "compaction", "content": "a"},
    {"type": "document", "source": {"type": "content", "content": PARTS}},
    {"type": "search_result", "content": [TEXT]},
    {"type": "tool_result", "content": [TEXT]},
    {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}},
]
ANTHROPIC_BODY = {
    "messages": [
        {"role": "user", "content": ANTHROPIC_BLOCKS, "output_config": {}},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f"}]},
        USER,
    ],
    "tools": [{"name": "f"}, {"name": "x"}],
    "tool_choice": {"type": "auto"},
}


def with_each(body, additions):
    return [body | addition for addition in additions]


EXAMPLE_BODIES = {
    CompletionRequest: with_each({"prompt": "a", "stream_options": {}}, [{}, *SAMPLING_OBJECTS]),
    ChatCompletionRequest: [
        CHAT_BODY,
        *with_each({"messages": [USER], "logprobs": True}, CONVERSATION_OBJECTS),
    ],
    ResponsesRequest: [
        *with_each({"input": "a"}, CONVERSATION_OBJECTS),
        RESPONSES_BODY,
    ],
    AnthropicMessagesRequest: [
        *with_each({"messages": [USER]}, CONVERSATION_OBJECTS),
        ANTHROPIC_BODY,
        ANTHROPIC_BODY | {"tool_choice": {"type": "tool", "name": "f"}},
    ],
    GenerateRequest: [
        {"text": "a", "return_logprob": True, "sampling_params": {}},
        {"input_ids": [1]},
        *({"text": "a", "sampling_params": objects} for objects in SAMPLING_OBJECTS),
    ],
    TokensRequest: [{"token_ids": [1], "sampling_params": {}}],
}

_SCALARS = [True, False, 2, 0.5, "x"]
_KEYWORDS = ["low", "none", "any", "system", "failed", "omitted", "all_turns", "next_user_message"]
_LISTS = [["x"], [2], [TEXT], [USER], [], ["message.output_text.logprobs"]]
_OBJECTS = [
    {"2": 2},
    SCHEMA,
    FORMAT,
    {"type": "none"},
    {"effort": "max"},
    {"format": FORMAT},
    {"regex": "x"},
    {"thinking_budget": 2},
    {"n": 2},
    {"include_usage": True},
    {"schema": {}},
    {"name": "x"},
    {"type": "text", "data": "x"},
    {"syntax": "regex", "definition": "x"},
]

# For every honoured field, at least one of these is valid and differs from the default.
TRIAL_VALUES = [*_SCALARS, *_KEYWORDS, encode_thinking("x"), *_LISTS, *_OBJECTS]

"""The markers that divide an output into reasoning, content and tool calls."""

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<tool_call>"
END_TOOL_CALL = "</tool_call>"
GRANITE_TOOL_CALL = "<|tool_call|>"
LLAMA_TOOL_CALL = "<|python_tag|>"
NEMOTRON_TOOL_CALL = "<TOOLCALL>"  # of Nemotron Nano 2; Nemotron 3 writes calls as Qwen3.5 does
NEMOTRON_END_TOOL_CALL = "</TOOLCALL>"
DSML = "\uff5cDSML\uff5c"  # one token, which is part of every tag in DeepSeek's tool calls

MISTRAL_THINK = "[THINK]"
MISTRAL_END_THINK = "[/THINK]"
MISTRAL_TOOL_CALLS = "[TOOL_CALLS]"
MISTRAL_CALL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"

GEMMA_CHANNEL = "<|channel>"
GEMMA_END_CHANNEL = "<channel|>"
GEMMA_TOOL_CALL = "<|tool_call>"
GEMMA_END_TOOL_CALL = "<tool_call|>"
GEMMA_QUOTE = '<|"|>'

HARMONY_START = "<|start|>"
HARMONY_CHANNEL = "<|channel|>"
HARMONY_CONSTRAIN = "<|constrain|>"
HARMONY_MESSAGE = "<|message|>"
HARMONY_END = "<|end|>"
HARMONY_CALL = "<|call|>"

# A vocabulary may call these special. They keep their text all the same when a parser or a grammar looks for them.
MARKERS = (
    *(THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, DSML, GRANITE_TOOL_CALL, LLAMA_TOOL_CALL),
    *(NEMOTRON_TOOL_CALL, NEMOTRON_END_TOOL_CALL),
    *(MISTRAL_THINK, MISTRAL_END_THINK, MISTRAL_TOOL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS),
    *(GEMMA_CHANNEL, GEMMA_END_CHANNEL, GEMMA_TOOL_CALL, GEMMA_END_TOOL_CALL, GEMMA_QUOTE),
    *(HARMONY_START, HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_MESSAGE, HARMONY_END, HARMONY_CALL),
)

WHITESPACE = " \t\r\n"  # what may stand around a marker

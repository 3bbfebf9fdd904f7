"""The markers that divide an output into reasoning, content and tool calls."""

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<tool_call>"
END_TOOL_CALL = "</tool_call>"
GRANITE_TOOL_CALL = "<|tool_call|>"
LLAMA_TOOL_CALL = "<|python_tag|>"
DSML = "\uff5cDSML\uff5c"  # one token, which is part of every tag in DeepSeek's tool calls

# A vocabulary may call these special. They keep their text all the same when a parser or a grammar looks for them.
MARKERS = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, DSML, GRANITE_TOOL_CALL, LLAMA_TOOL_CALL)

WHITESPACE = " \t\r\n"  # what may stand around a marker

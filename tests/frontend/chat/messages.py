"""Builds chat messages in the form of OpenAI's API."""


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool_call_message(name, arguments):
    call = {"id": "0", "function": {"name": name, "arguments": arguments}}
    return message("assistant", "", tool_calls=[call])


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]

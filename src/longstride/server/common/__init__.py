"""What the HTTP APIs share: the field table, request fields, logprobs, content blocks and streaming."""

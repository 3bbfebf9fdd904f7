"""KV events tell cache-aware routers which pages the prefix cache holds, in the format that vLLM and SGLang share.

`recorder.py` follows the prefix tree and makes the `events.py`, and `publisher.py` sends them over ZeroMQ.
"""

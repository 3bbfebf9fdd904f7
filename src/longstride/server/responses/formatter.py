"""The wording of OpenAI's Responses API."""

import time
from collections import defaultdict
from contextlib import suppress
from itertools import count

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.schemas.json_values import parse_json
from longstride.frontend.tokenizer import Tokenizer
from longstride.server.common.blocks import Block, BlockWording
from longstride.server.common.encoding import Json
from longstride.server.openai.formatter import TokenFormatter
from longstride.server.responses.protocol import ResponsesBody
from longstride.server.responses.text_logprobs import TextLogprobs

# For each type of item: the name of its events, and the key that has its text.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponsesWording(BlockWording):
    def __init__(self, body: ResponsesBody, answer: OutputState, tokenizer: Tokenizer, model_name: str) -> None:
        super().__init__(answer, model_name)
        self._functions = body.functions
        self._shows_reasoning = body.shows_reasoning
        self._tokens = TokenFormatter(tokenizer)
        self._text_logprobs: TextLogprobs | None = None
        if body.wants_logprobs:
            self._text_logprobs = TextLogprobs(tokenizer, skip_special_tokens=body.skip_special_tokens)
        self._block_logprobs: dict[int, list[Json]] = defaultdict(list)
        self._numbers = count()
        quoted = {"instructions", "metadata", "parallel_tool_calls", "temperature", "tool_choice", "tools", "top_p"}
        self._response: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "store": False,
            "max_output_tokens": body.max_completion_tokens,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in sorted(quoted)},
        }

    def keep_alive(self) -> str:
        """An event, since Codex's idle timer counts nothing else."""
        return self._spell([{"type": "response.in_progress", "response": self._response}])

    def failure(self, message: str, status: int) -> str:
        code = "invalid_prompt" if status < 500 else "server_error"
        failed = self._response | {"status": "failed", "error": {"code": code, "message": message}}
        return self._spell([{"type": "response.failed", "response": failed}])

    def _spell(self, events: list[Json]) -> str:
        return super()._spell([each | {"sequence_number": next(self._numbers)} for each in events])

    def _events(self, piece: OutputDelta) -> list[Json]:
        if self._text_logprobs:
            self._text_logprobs.add(piece.logprobs)
        return super()._events(piece)

    def _reply(self, last: OutputDelta) -> Json:
        prompt, cut = len(last.state.prompt_token_ids), last.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": last.state.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": last.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": last.num_reasoning_tokens},
                "total_tokens": prompt + last.num_output_tokens,
            },
        }

    def _begin(self) -> list[Json]:
        return [{"type": f"response.{stage}", "response": self._response} for stage in ("created", "in_progress")]

    def _open(self, block: Block) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"}
        if parts := item.get("content", []):
            item["content"] = []
        return [
            {"type": "response.output_item.added", "output_index": block.index, "item": item},
            *(self._event(block, "response.content_part.added", part=part) for part in parts),
        ]

    def _grow(self, block: Block, text: str) -> list[Json]:
        kind = self._type(block)
        entries = self._text_logprobs.take(block.kind, text) if self._text_logprobs else []
        if kind == "custom_tool_call" or (kind == "reasoning" and not self._shows_reasoning):
            return []
        delta = self._event(block, f"{_STREAMS[kind][0]}.delta", delta=text)
        if kind == "message":
            delta["logprobs"] = self._tokens.logprobs(entries)
            self._block_logprobs[block.index] += delta["logprobs"]
        return [delta]

    def _close(self, block: Block) -> list[Json]:
        item = self._item(block)
        name, key = _STREAMS[item["type"]]
        events = []
        if "input" in item:
            events.append(self._event(block, f"{name}.delta", delta=item["input"]))
        if block.kind == "call":
            events.append(self._event(block, f"{name}.done", name=item["name"], **{key: item[key]}))
        for part in item.get("content", []):
            fields = {field: part[field] for field in ("text", "logprobs") if field in part}
            events.append(self._event(block, f"{name}.done", **fields))
            events.append(self._event(block, "response.content_part.done", part=part))
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _end(self, last: OutputDelta) -> list[Json]:
        response = self._reply(last)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _event(self, block: Block, name: str, /, **fields: object) -> Json:
        place: Json = {"item_id": _item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return {"type": name, **place, **fields}

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if self._functions.get(block.name, {}).get("type") == "custom" else "function_call"

    def _item(self, block: Block) -> Json:
        kind, text = self._type(block), block.text
        item: Json = {"id": _item_id(block), "type": kind, "status": "incomplete" if block.cut else "completed"}
        if kind == "reasoning":
            content = [{"type": "reasoning_text", "text": text}] if self._shows_reasoning else []
            return item | {"summary": [], "content": content}
        if kind == "message":
            logprobs = list(self._block_logprobs[block.index])
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
            return item | {"role": "assistant", "content": [part]}
        tool = self._functions.get(block.name, {"name": block.name})
        item |= {"call_id": f"call_{block.id}", **{key: tool[key] for key in ("name", "namespace") if tool.get(key)}}
        if kind == "function_call":
            return item | {"arguments": text}
        with suppress(ValueError, KeyError):
            text = str(parse_json(text)["input"])
        return item | {"input": text}


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id

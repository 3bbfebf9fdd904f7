"""Formats the response of /v1/responses."""

import itertools
import time

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.blocks import BlockFormatter, ContentBlock
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import new_id
from longstride.server.common.logprobs import LogprobsFormatter
from longstride.server.common.served_model import ServedModel
from longstride.server.responses.logprobs_aligner import LogprobsAligner
from longstride.server.responses.output_items import OutputItem, new_output_item
from longstride.server.responses.protocol import ResponsesRequest


class ResponsesFormatter(BlockFormatter):
    """Formats a response of output items, one for each content block. Events are numbered as they are made."""

    def __init__(self, request: ResponsesRequest, state: OutputState, model: ServedModel) -> None:
        super().__init__(state)
        self._client_tools = request.client_tools
        self._returns_reasoning = request.returns_reasoning
        self._empty_response = _format_empty_response(request, model.name)
        self._items: list[OutputItem] = []
        self._sequence_numbers = itertools.count()

        self._logprobs = LogprobsFormatter(model.tokenizer)
        self._aligner: LogprobsAligner | None = None
        if request.returns_logprobs:
            self._aligner = LogprobsAligner(model.tokenizer, skip_special_tokens=request.skip_special_tokens)

    def format_start(self) -> list[Json]:
        return [
            self._new_event("response.created", response=self._empty_response),
            self._new_event("response.in_progress", response=self._empty_response),
        ]

    def format_delta(self, delta: OutputDelta) -> list[Json]:
        if self._aligner:
            self._aligner.add(delta.logprobs)
        return super().format_delta(delta)

    def format_keep_alive(self) -> list[Json]:
        """Returns an event, since Codex's idle timer counts nothing else."""
        return [self._new_event("response.in_progress", response=self._empty_response)]

    def format_error(self, message: str, status: int) -> list[Json]:
        code = "invalid_prompt" if status < 500 else "server_error"
        response = {
            **self._empty_response,
            "status": "failed",
            "error": {"code": code, "message": message},
        }
        return [self._new_event("response.failed", response=response)]

    def _format_body(self, last_delta: OutputDelta) -> Json:
        response = {
            **self._empty_response,
            "status": "completed",
            "output": [item.format() for item in self._items],
            "usage": _format_usage(last_delta),
        }
        if last_delta.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if last_delta.finish_reason == "abort":
            response["status"] = "incomplete"
        return response

    def _format_block_start(self, block: ContentBlock) -> list[Json]:
        item = new_output_item(block, self._client_tools, returns_reasoning=self._returns_reasoning)
        self._items.append(item)

        # An item is added without its content parts, each of which has an event of its own.
        item_json = item.format()
        item_json["status"] = "in_progress"
        parts = item_json.get("content", [])
        if parts:
            item_json["content"] = []

        events = [self._new_event("response.output_item.added", output_index=block.index, item=item_json)]
        for part in parts:
            events.append(self._new_item_event("response.content_part.added", item, part=part))
        return events

    def _format_block_delta(self, block: ContentBlock, text: str) -> list[Json]:
        item = self._items[block.index]
        entries = self._aligner.take(block.kind, text) if self._aligner else []
        if item.is_hidden:
            return []
        if item.type == "custom_tool_call":
            return []  # its input is known only once its arguments can be parsed

        event_type = f"{item.text_event_prefix}.delta"
        if item.type != "message":
            return [self._new_item_event(event_type, item, delta=text)]

        logprobs = self._logprobs.format_output_logprobs(entries)
        item.logprobs += logprobs
        return [self._new_item_event(event_type, item, delta=text, logprobs=logprobs)]

    def _format_block_end(self, block: ContentBlock) -> list[Json]:
        item = self._items[block.index]
        item_json = item.format()
        if block.kind == "call":
            events = self._format_call_end(item, item_json)
        else:
            events = self._format_parts_end(item, item_json["content"])

        events.append(self._new_event("response.output_item.done", output_index=block.index, item=item_json))
        return events

    def _format_call_end(self, item: OutputItem, call: Json) -> list[Json]:
        prefix = item.text_event_prefix
        if item.type == "function_call":
            return [self._new_item_event(f"{prefix}.done", item, name=call["name"], arguments=call["arguments"])]
        return [
            self._new_item_event(f"{prefix}.delta", item, delta=call["input"]),
            self._new_item_event(f"{prefix}.done", item, name=call["name"], input=call["input"]),
        ]

    def _format_parts_end(self, item: OutputItem, parts: list[Json]) -> list[Json]:
        events = []
        for part in parts:
            fields = {"text": part["text"]}
            if item.type == "message":
                fields["logprobs"] = part["logprobs"]
            events.append(self._new_item_event(f"{item.text_event_prefix}.done", item, **fields))
            events.append(self._new_item_event("response.content_part.done", item, part=part))
        return events

    def _format_finish(self, last_delta: OutputDelta) -> list[Json]:
        response = self._format_body(last_delta)
        return [self._new_event(f"response.{response['status']}", response=response)]

    def _new_event(self, event_type: str, **fields: object) -> Json:
        return {
            "type": event_type,
            **fields,
            "sequence_number": next(self._sequence_numbers),
        }

    def _new_item_event(self, event_type: str, item: OutputItem, **fields: object) -> Json:
        """Returns an event about the inside of an item. One that is no call has a single content part."""
        position: Json = {"item_id": item.id, "output_index": item.block.index}
        if item.block.kind != "call":
            position["content_index"] = 0
        return self._new_event(event_type, **position, **fields)


def _format_empty_response(request: ResponsesRequest, model_name: str) -> Json:
    """Returns a response that has no output yet. It repeats some of the request's settings."""
    return {
        "id": f"resp_{new_id()}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "status": "in_progress",
        "output": [],
        "store": False,
        "max_output_tokens": request.max_completion_tokens,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": request.instructions,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "temperature": request.temperature,
        "tool_choice": request.tool_choice,
        "tools": request.tools,
        "top_p": request.top_p,
    }


def _format_usage(last_delta: OutputDelta) -> Json:
    state = last_delta.state
    num_prompt_tokens = len(state.prompt_token_ids)
    return {
        "input_tokens": num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": state.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": last_delta.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": last_delta.num_reasoning_tokens},
        "total_tokens": num_prompt_tokens + last_delta.num_output_tokens,
    }

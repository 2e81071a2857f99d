"""Writes the response object and its events. A non-streaming response discards the events."""

import time
from collections.abc import Iterator
from itertools import count

from server.api.encoding import BATCH_SIZE, to_json, to_json_fragments, to_json_preemptibly
from server.api.fields.constraints import ResponseFormat
from server.api.parsing import Json
from server.api.protocols.responses import records
from server.api.protocols.responses.output import (
    CustomCallItem,
    Event,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from server.api.protocols.responses.request import ResponsesRequest
from server.api.response_store import TenantStore
from server.api.response_writer import ResponseWriter, generate_id
from server.chat.output.deltas import Delta, Usage
from server.chat.service import Service


class ResponsesWriter(ResponseWriter[ResponsesRequest]):
    def __init__(self, request: ResponsesRequest, service: Service, store: TenantStore) -> None:
        super().__init__(request, service, store)
        self._store = store
        self._namespaced_tools = request.namespaced_tools
        self._id = generate_id("resp_")
        self._sequence_numbers = count()
        self._items: list[OutputItem] = []  # the last one is open, until the end
        self._state: Json = {"status": "in_progress", "incomplete_details": None, "usage": None}
        self._response_fragments: list[str] = []  # fragments of the complete response
        # These two may be large, so they are serialized once, here, off the event loop.
        identity = {"id": self._id, "object": "response", "created_at": int(time.time()), "error": None}
        settings = _build_echoed_fields(self.request)
        defaults = service.get_sampling_defaults(self.spec)
        settings |= {name: value for name, value in defaults.items() if name in settings}
        self._fixed_fields = to_json_preemptibly(identity | {"model": self._service.name} | settings)[1:-1]
        stored_items = self.request.items if self.request.store else []
        self._history = b",".join(item.to_record() for _, item in stored_items)

    def encode_response(self, deltas: list[Delta], usage: Usage) -> list[str]:
        for delta in deltas[0].split(BATCH_SIZE):
            list(self._iter_events(delta))
        return self._finish_response(usage)

    def encode_stream_start(self, choice_count: int, usage: Usage) -> str:
        fields = ['"response":', *self._encode_response_object([]), "}"]
        return "".join(
            self._encode_event("response.created", fields)
            + self._encode_event("response.in_progress", fields)
        )

    def encode_stream_delta(self, delta: Delta) -> list[str]:
        fragments = []
        for event_type, fields in self._iter_events(
            delta
        ):  # only events that close an item have an `EncodedArray`
            first, *rest = [to_json(fields)] if event_type.endswith(".delta") else to_json_fragments(fields)
            fragments += self._encode_event(f"response.{event_type}", [first[1:], *rest])
        return fragments

    def encode_stream_end(self, usage: Usage) -> list[str]:
        fields = ['"response":', *self._finish_response(usage), "}"]
        return self._encode_event(f"response.{self._state['status']}", fields)

    def encode_stream_error(self, body: Json) -> str:
        """Some clients read the message at the top level, and others only inside `error`."""
        flat = {name: body["error"][name] for name in ("code", "message", "param")}
        return "".join(self._encode_event("error", [to_json(flat | body)[1:]]))

    async def save(self) -> None:
        if self.request.store:
            await records.save_response(
                self._store, self._id, self._response_fragments, self._history, self._build_output()
            )

    def _iter_events(self, delta: Delta) -> Iterator[Event]:
        if delta.reasoning:
            if not self._items:
                yield from self._open_item(ReasoningItem(0))
            yield self._items[-1].extend(delta.reasoning)
        logprob_entries = [entry for entry in delta.logprob_entries if entry.is_content]
        last = self._items[-1] if self._items else None
        # A completed response has a message item, even if it is empty.
        needs_empty_message = delta.finish_reason == "stop" and not isinstance(last, MessageItem)
        if delta.text or logprob_entries or needs_empty_message:
            if not isinstance(last, MessageItem):
                yield from self._open_item(last := MessageItem(len(self._items)))
            yield last.extend_with_logprobs(delta.text, list(map(self._build_logprob_entry, logprob_entries)))
        for call in delta.tool_calls:
            if call.is_new:
                namespace, name = self._namespaced_tools.get(call.name, (None, call.name))
                item_type = CustomCallItem if call.is_custom else FunctionCallItem
                yield from self._open_item(item_type(len(self._items), call.id, namespace, name))
            if call.arguments:
                yield self._items[-1].extend(call.arguments)
        if delta.finish_reason:
            self._state |= {"status": "completed", **self._build_steered_field(delta)}
            if delta.finish_reason == "length":
                self._state |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            if self._items:
                yield from self._items[-1].close(self._state["status"])

    def _open_item(self, item: OutputItem) -> list[Event]:
        closing = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return closing + item.open()

    def _finish_response(self, usage: Usage) -> list[str]:
        self._state["usage"] = _build_usage(usage)
        self._response_fragments = self._encode_response_object(self._build_output())
        return self._response_fragments

    def _build_output(self) -> list[Json]:
        return [item.to_json() for item in self._items]

    def _encode_response_object(self, output: list[Json]) -> list[str]:
        first, *rest = to_json_fragments(self._state | {"output": output})
        return ["{", self._fixed_fields, ",", first[1:], *rest]

    def _encode_event(self, event_type: str, fields: list[str]) -> list[str]:
        """`fields` concatenates to a JSON object without its opening brace."""
        number = next(self._sequence_numbers)
        return [
            f'event: {event_type}\ndata: {{"type":"{event_type}","sequence_number":{number},',
            *fields,
            "\n\n",
        ]


def _build_echoed_fields(request: ResponsesRequest) -> Json:
    """Returns the request fields that a response echoes."""
    token_limit = request.get_token_limit()
    return {
        "instructions": request.instructions,
        "max_output_tokens": token_limit and token_limit[1],
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "previous_response_id": request.previous_response_id,
        "reasoning": {"effort": request.get_reasoning_effort(), "summary": None},
        "store": request.store,
        "temperature": request.temperature,
        "text": {"format": _build_text_format(request.text.format)},
        "tool_choice": request.tool_choice.to_flat_json(),
        "tools": [tool.to_flat_json() for tool in request.tools if tool],
        "top_logprobs": request.top_logprobs,
        "top_p": request.top_p,
        "truncation": "disabled",
    }


def _build_text_format(output_format: ResponseFormat | None) -> Json:
    """Returns the closest format that OpenAI's types can represent."""
    if output_format is None or output_format.type in ("text", "structural_tag"):
        return {"type": "text"}
    schema_fields = output_format.schema_fields
    if not isinstance(schema_fields.json_value, dict):
        return {"type": "json_object"}
    return schema_fields.model_dump(include={"description", "strict"}) | {
        "type": "json_schema",
        "name": schema_fields.name or "response",
        "schema": schema_fields.json_value,
    }


def _build_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

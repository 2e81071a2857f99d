"""Writes a message, or the events that build it."""

from server.api.encoding import to_json
from server.api.parsing import Json
from server.api.protocols.messages.blocks import encode_signature
from server.api.protocols.messages.request import MessagesRequest
from server.api.response_store import TenantStore
from server.api.response_writer import ResponseWriter, generate_id
from server.chat.output.deltas import Delta, ToolCallDelta, Usage
from server.chat.service import Service


class MessagesWriter(ResponseWriter[MessagesRequest]):
    def __init__(self, request: MessagesRequest, service: Service, store: TenantStore) -> None:
        super().__init__(request, service, store)
        self._envelope = {
            "id": generate_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": service.name,
        }
        self._omits_reasoning = bool(request.thinking and request.thinking.display == "omitted")
        self._omitted_fragments: list[str] = []
        self._block_index = -1
        self._open_block_type: str | None = None

    def encode_response(self, deltas: list[Delta], usage: Usage) -> list[str]:
        (delta,) = deltas
        blocks = []
        if delta.reasoning:
            text, omitted = ("", delta.reasoning) if self._omits_reasoning else (delta.reasoning, "")
            signature = encode_signature(omitted)
            blocks.append(to_json({"type": "thinking", "thinking": text, "signature": signature}))
        if delta.text:
            blocks.append(to_json({"type": "text", "text": delta.text}))
        for call in delta.tool_calls:
            is_truncated = delta.finish_reason == "length" and call is delta.tool_calls[-1]
            # The arguments are JSON already, and parsing them would round long numbers.
            arguments = "{}" if is_truncated else call.arguments
            blocks.append(f'{to_json(_build_tool_use(call))[:-1]},"input":{arguments}}}')
        fields = self._envelope | self._build_stop_fields(delta, usage) | {"usage": _build_usage(usage)}
        return [to_json(fields)[:-1], ',"content":[', ",".join(blocks), "]}"]

    def encode_stream_start(self, choice_count: int, usage: Usage) -> str:
        fields: Json = self._envelope | {"content": [], "stop_reason": None, "stop_sequence": None}
        return _encode_event("message_start", message=fields | {"usage": _build_usage(usage)})

    def encode_stream_delta(self, delta: Delta) -> list[str]:
        events = []
        if delta.reasoning:
            if self._open_block_type != "thinking":
                events += self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            if self._omits_reasoning:
                self._omitted_fragments.append(delta.reasoning)
                events.append(_encode_event("ping"))  # prevents the client's read timeout
            else:
                events.append(self._encode_block_delta(type="thinking_delta", thinking=delta.reasoning))
        if delta.text:
            if self._open_block_type != "text":
                events += self._open_block({"type": "text", "text": ""})
            events.append(self._encode_block_delta(type="text_delta", text=delta.text))
        for call in delta.tool_calls:
            if call.is_new:
                events += self._open_block(_build_tool_use(call) | {"input": {}})
            if call.arguments:
                events.append(self._encode_block_delta(type="input_json_delta", partial_json=call.arguments))
        if delta.finish_reason:
            assert delta.usage
            stop_fields = self._build_stop_fields(delta, delta.usage)
            events += self._close_block()
            events.append(_encode_event("message_delta", delta=stop_fields, usage=_build_usage(delta.usage)))
        return events

    def encode_stream_end(self, usage: Usage) -> list[str]:
        return [_encode_event("message_stop")]

    def encode_stream_error(self, body: Json) -> str:
        return _encode_event("error", error=body["error"])

    def _open_block(self, block: Json) -> list[str]:
        events = self._close_block()
        self._block_index += 1
        self._open_block_type = block["type"]
        return [*events, _encode_event("content_block_start", index=self._block_index, content_block=block)]

    def _close_block(self) -> list[str]:
        if self._open_block_type is None:
            return []
        events = []
        if self._open_block_type == "thinking":
            signature = encode_signature("".join(self._omitted_fragments))
            self._omitted_fragments.clear()
            events.append(self._encode_block_delta(type="signature_delta", signature=signature))
        return [*events, _encode_event("content_block_stop", index=self._block_index)]

    def _encode_block_delta(self, **fields: str) -> str:
        return _encode_event("content_block_delta", index=self._block_index, delta=fields)

    def _build_stop_fields(self, delta: Delta, usage: Usage) -> Json:
        stop_sequence = delta.stopped_by if isinstance(delta.stopped_by, str) else None
        if stop_sequence:
            reason = "stop_sequence"
        elif delta.finish_reason != "length":
            reason = "tool_use" if delta.finish_reason == "tool_calls" else "end_turn"
        elif usage.prompt_tokens + usage.completion_tokens >= self._service.model.max_context:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop_sequence, **self._build_steered_field(delta)}


def _encode_event(event_type: str, **fields: object) -> str:
    return f"event: {event_type}\ndata: {to_json({'type': event_type, **fields})}\n\n"


def _build_tool_use(call: ToolCallDelta) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name}


def _build_usage(usage: Usage) -> Json:
    """The three input counts are disjoint, and their sum is the prompt's length."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }

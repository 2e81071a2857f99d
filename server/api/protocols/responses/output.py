"""The items of a response's output, and the events that build each of them."""

from abc import ABC, abstractmethod
from typing import ClassVar

from server.api.encoding import EncodedArray
from server.api.parsing import Json
from server.api.response_writer import generate_id

Event = tuple[str, Json]  # its type without `response.`, and its own fields


class OutputItem(ABC):
    """Accumulates one text between `open` and `close`."""

    id_prefix: ClassVar[str]
    event_prefix: ClassVar[str]
    text_field: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._id = generate_id(self.id_prefix)
        self._index = index
        self._location_fields: Json = {"item_id": self._id, "output_index": index}
        self._fragments: list[str] = []
        self._status = "in_progress"

    def to_json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._build_fields()}

    def open(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._index, "item": self.to_json()})]

    def extend(self, text: str) -> Event:
        self._fragments.append(text)
        return f"{self.event_prefix}.delta", {**self._location_fields, "delta": text}

    def close(self, status: str) -> list[Event]:
        self._status = status
        return [
            *self._build_done_events(),
            ("output_item.done", {"output_index": self._index, "item": self.to_json()}),
        ]

    def _build_done_events(self) -> list[Event]:
        return [(f"{self.event_prefix}.done", {**self._location_fields, **self._build_result()})]

    def _build_result(self) -> Json:
        return {self.text_field: "".join(self._fragments)}

    @abstractmethod
    def _build_fields(self) -> Json: ...


class _ItemWithPart(OutputItem):
    """Its text is in the one part of its `content`."""

    text_field = "text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._location_fields["content_index"] = 0

    def open(self) -> list[Event]:
        return [
            *super().open(),
            ("content_part.added", {**self._location_fields, "part": self._build_part()}),
        ]

    def _build_done_events(self) -> list[Event]:
        return [
            *super()._build_done_events(),
            ("content_part.done", {**self._location_fields, "part": self._build_part()}),
        ]

    def _build_fields(self) -> Json:
        return {"content": [] if self._status == "in_progress" else [self._build_part()]}

    def _build_part(self) -> Json:
        return {"type": self.event_prefix, **self._build_result()}


class ReasoningItem(_ItemWithPart):
    id_prefix = "rs_"
    event_prefix = "reasoning_text"

    def _build_fields(self) -> Json:
        return {"type": "reasoning", "summary": [], **super()._build_fields()}


class MessageItem(_ItemWithPart):
    id_prefix = "msg_"
    event_prefix = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs = EncodedArray()

    def extend_with_logprobs(self, text: str, logprobs: list[Json]) -> Event:
        self._logprobs.extend(logprobs)
        event_type, fields = self.extend(text)
        return event_type, fields | {"logprobs": logprobs}

    def _build_result(self) -> Json:
        return super()._build_result() | {"logprobs": EncodedArray(list(self._logprobs.fragments))}

    def _build_part(self) -> Json:
        return super()._build_part() | {"annotations": []}

    def _build_fields(self) -> Json:
        return {"type": "message", "role": "assistant", **super()._build_fields()}


class FunctionCallItem(OutputItem):
    id_prefix = "fc_"
    event_prefix = "function_call_arguments"
    text_field = "arguments"
    item_type = "function_call"

    def __init__(self, index: int, call_id: str, namespace: str | None, name: str) -> None:
        super().__init__(index)
        self._name = name
        self._call_fields = {"call_id": call_id} | ({"namespace": namespace} if namespace else {})

    def _build_result(self) -> Json:
        return {"name": self._name, **super()._build_result()}

    def _build_fields(self) -> Json:
        return {"type": self.item_type, **self._call_fields, **self._build_result()}


class CustomCallItem(FunctionCallItem):
    id_prefix = "ctc_"
    event_prefix = "custom_tool_call_input"
    text_field = "input"
    item_type = "custom_tool_call"

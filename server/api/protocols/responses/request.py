"""The body of POST /v1/responses."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from pydantic_core import from_json

from server import limits
from server.api.fields.constraints import ResponseFormat
from server.api.parsing import ClosedModel, make_field_error, require_field
from server.api.protocols.responses import records
from server.api.protocols.responses.items import InputItem, join_turns
from server.api.protocols.responses.tools import ResponsesToolFields
from server.api.requests import ConversationRequest
from server.api.response_store import TenantStore
from server.chat.generation_spec import Message
from server.errors import RequestError

_NOT_STORED = "is not stored. It was never created, was created with `store` false, or has been evicted"


def _coerce_to_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextSettings(ClosedModel):
    format: ResponseFormat | None = None
    verbosity: str | None = Field(default=None, description="Without effect.")


class ResponsesRequest(ResponsesToolFields, ConversationRequest):
    unsupported_here = ("background", "context_management", "conversation", "prompt")

    input: Annotated[
        list[InputItem],
        Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_coerce_to_items, json_schema_input_type=str | list[InputItem]),
    ] = Field([])
    instructions: str | None = None
    text: TextSettings = Field(default_factory=TextSettings)
    previous_response_id: str | None = None
    store: bool = True
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({}, fail_fast=True)
    n: Literal[1] = 1
    n_cmpl: Literal[1] = 1

    _previous_conversation: bytes = PrivateAttr(b"[]")
    _referenced_items: dict[int, bytes] = PrivateAttr(default_factory=dict)  # by index in `input`

    @model_validator(mode="before")
    @classmethod
    def _unwrap_extra_params(cls, fields: Any) -> Any:
        """llama.cpp takes its own fields inside `extra_params` on this route."""
        if isinstance(fields, dict) and isinstance(fields.get("extra_params"), dict):
            outer = {name: value for name, value in fields.items() if name != "extra_params"}
            if duplicates := outer.keys() & fields["extra_params"].keys():
                raise make_field_error(f"extra_params.{min(duplicates)}", "it is also given at the top level")
            return outer | fields["extra_params"]
        return fields

    async def load_references(self, store: TenantStore) -> int:
        if self.previous_response_id:
            previous = await records.load_conversation(store, self.previous_response_id)
            if previous is None:
                reason = f"the response `{self.previous_response_id}` {_NOT_STORED}"
                raise make_field_error("previous_response_id", reason, "previous_response_not_found")
            self._previous_conversation = previous
        ids = {
            index: require_field(item.id, f"input[{index}].id")
            for index, item in enumerate(self.input)
            if item.is_reference
        }
        found = await records.load_items(store, list(ids.values())) if ids else []
        for index, item in zip(ids, found, strict=True):
            if item is None:
                raise make_field_error(
                    f"input[{index}].id", f"the item `{ids[index]}` {_NOT_STORED}", "item_not_found"
                )
            self._referenced_items[index] = item
        size = len(self._previous_conversation) + sum(map(len, self._referenced_items.values()))
        if size > limits.MAX_BODY_BYTES:
            raise make_field_error(
                "input", f"the referenced items are larger than {limits.MAX_BODY_BYTES} bytes"
            )
        return size

    @cached_property
    def items(self) -> list[tuple[str, InputItem]]:
        """The full conversation, each item with the `param` that it came from."""
        items = [
            ("previous_response_id", InputItem.read(item)) for item in from_json(self._previous_conversation)
        ]
        for index, item in enumerate(self.input):
            stored = self._referenced_items.get(index)
            items.append((f"input[{index}]", InputItem.read(from_json(stored)) if stored else item))
        return items

    def get_renamed_fields(self) -> dict[str, str]:
        return super().get_renamed_fields() | {"messages": "input"}

    def _iter_formats(self) -> Iterator[tuple[str, ResponseFormat]]:
        if self.text.format:
            yield "text.format", self.text.format
        yield from super()._iter_formats()

    def _build_messages(self) -> list[Message]:
        messages = join_turns(item.to_message(param) for param, item in self.items)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise RequestError("`input` is required.", "input")
        return messages

    def _get_top_logprob_count(self) -> int | None:
        is_requested = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_requested else None

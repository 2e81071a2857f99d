"""A message's content: a string, or a list of text parts."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from server.api.parsing import WireModel


class TextPart(WireModel):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def coerce_to_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[
    list[TextPart],
    Field(fail_fast=True),
    BeforeValidator(coerce_to_parts, json_schema_input_type=str | list[TextPart]),
]


def join_text_parts(content: list[TextPart] | None) -> str:
    return "\n".join(part.text for part in content or ())

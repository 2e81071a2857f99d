"""Parses and validates request bodies, with errors that name the field."""

import codecs
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from server import limits
from server.api.json_reader import read_json
from server.chat.threads import run_in_thread
from server.errors import RequestError

Json = dict[str, Any]

_INLINE_BYTES = 2**14  # up to here, parsing takes about as long as handing it to a thread
_BATCH_SIZE = 2**16  # token ids that are validated in one call, which holds the GIL


def _validate_in_batches(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, list) or len(value) <= _BATCH_SIZE:
        return validate(value)
    for start in range(0, len(value), _BATCH_SIZE):
        batch = value[start : start + _BATCH_SIZE]
        if set(map(type, batch)) != {int}:
            index = start + next(index for index, item in enumerate(batch) if type(item) is not int)
            raise ValueError(f"Item {index} should be a valid integer")
    return value


TokenIds = Annotated[list[int], Field(fail_fast=True), WrapValidator(_validate_in_batches)]


class WireModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > limits.MAX_FIELDS:
            raise RequestError(f"An object in the request has more than {limits.MAX_FIELDS} fields.")
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def read(cls, fields: Any, param: str = "") -> Self:
        """`param` is the path of `fields` in the body."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _to_request_error(error, param) from None

    def resolve_alias(self, *synonyms: str) -> str:
        """Returns which of `synonyms` is set. Raises RequestError if their values differ."""
        fields = type(self).model_fields
        names = [
            name
            for name in synonyms
            if name in self.model_fields_set and getattr(self, name) != fields[name].default
        ]
        for name in names[1:]:
            if getattr(self, name) != getattr(self, names[0]):
                raise RequestError(f"`{names[0]}` and `{name}` are aliases, and their values differ.", name)
        return names[0] if names else synonyms[0]

    def get_aliased_value(self, *synonyms: str) -> Any:
        return getattr(self, self.resolve_alias(*synonyms))


class ClosedModel(WireModel):
    """Rejects unknown keys, for objects in which one might contain a constraint."""

    model_config = ConfigDict(extra="forbid")


def make_field_error(param: str, reason: str, code: str | None = None) -> RequestError:
    return RequestError(f"Invalid `{param}`: {reason}.", param, code)


def require_field[T](value: T | None, param: str) -> T:
    if value is None:
        raise RequestError(f"`{param}` is required.", param)
    return value


async def run_in_thread_if_large[T](size: int, function: Callable[[], T]) -> T:
    return function() if size <= _INLINE_BYTES else await run_in_thread(size, function)


def read_object(body: bytes) -> Json:
    fields = read_json(body.removeprefix(codecs.BOM_UTF8))
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return fields


def _to_request_error(error: ValidationError, prefix: str) -> RequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    segments = [
        f"[{segment}]" if isinstance(segment, int) else f".{segment}"
        for segment in first["loc"]
        if segment != "[key]"
    ]
    # pydantic would name our class.
    reason = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    return make_field_error((prefix + "".join(segments)).lstrip("."), reason.removeprefix("Value error, "))

"""The request fields that constrain the output."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from server.api.fields.schemas import ANY_OBJECT, serialize_schema
from server.api.fields.structural_tags import TagFields, read_structural_tag
from server.api.parsing import ClosedModel, WireModel, make_field_error
from server.constraints.specs import (
    AnyConstraint,
    Constraint,
    JsonStyle,
    KeyOrder,
    LazyGrammar,
    OneOf,
    Trigger,
    Whitespace,
)
from server.errors import RequestError

StringList = Annotated[list[str], Field(fail_fast=True)]

_CONSTRAINT_FIELD = re.compile(
    r"guided_\w+|grammar|ebnf|regex|structural_tag|structured_outputs?|(response|json|output)_?(format|schema)",
    re.IGNORECASE,
)
_OPTIONAL_SPACING = re.compile(r"(?P<characters> |\\s|\[[^^\]][^\]]*\])(\*|\?|\{0,([1-9]\d*)?\})")


class DescribedSchema(ClosedModel):
    json_value: Any = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(default=None, description="Without effect: every schema is enforced.")


class ResponseFormat(DescribedSchema, TagFields):
    """Chat nests the schema in `json_schema`. Responses, llama.cpp and SGLang have it beside `type`."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: DescribedSchema | None = None

    @property
    def schema_fields(self) -> DescribedSchema:
        return self.json_schema or self

    def to_constraint(self, param: str) -> AnyConstraint | None:
        nested = self.json_schema.json_value if self.json_schema else None
        schemas = [schema for schema in (nested, self.json_value) if schema is not None]
        if len(schemas) > 1:
            raise make_field_error(param, "it has two schemas, `schema` and `json_schema.schema`")
        if schemas and self.type in ("text", "structural_tag"):
            raise make_field_error(param, f"it has a schema, but its `type` is `{self.type}`")
        if self.type == "structural_tag":
            return self.to_tags(param)
        if self.model_fields_set & TagFields.model_fields.keys():
            raise make_field_error(
                param, f"it has a structural tag's fields, but its `type` is `{self.type}`"
            )
        if self.type == "text":
            return None
        if self.type == "json_object" and schemas in ([], [{}]):
            return Constraint("schema", ANY_OBJECT, param)
        if not schemas:
            raise make_field_error(param, "the `schema` is missing")
        return Constraint("schema", serialize_schema(schemas[0], param), param)


class StructuredOutputs(ClosedModel):
    """vLLM's `structured_outputs` object."""

    json_value: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: StringList | None = None
    grammar: str = ""
    structural_tag: Any = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = Field(default=False, description="Without effect: always true.")
    whitespace_pattern: str | None = None
    disable_fallback: bool = Field(default=False, description="Without effect.")


class LazyTrigger(ClosedModel):
    type: Literal[0, 1, 2, 3] = Field(
        description="A token, a word, a pattern, or a pattern for all the text."
    )
    value: str = ""
    token: int | None = None

    def to_trigger(self) -> Trigger:
        if self.type == 0 and self.token is not None:
            return Trigger("token", self.token)
        return Trigger(("word", "word", "pattern", "anchored_pattern")[self.type], self.value)


class GuidedFields(WireModel):
    """vLLM's older names."""

    guided_json: Any = None
    guided_regex: str = ""
    guided_choice: StringList | None = None
    guided_grammar: str = ""
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str = Field("", description="Only its option `disable-any-whitespace` counts.")


class NvidiaExtensions(GuidedFields):
    model_config = ConfigDict(extra="allow")


class ConstraintFields(GuidedFields):
    response_format: ResponseFormat | None = None
    grammar: str = Field("", description="GBNF or Lark that the text must follow.")
    whitespace: Whitespace | None = Field(None, description="For schemas. Default: the server's.")
    key_order: KeyOrder | None = Field(None, description="For schemas. Default: the server's.")
    # llama.cpp
    json_schema: Any = None
    grammar_lazy: bool = False
    grammar_triggers: list[LazyTrigger] = Field([], fail_fast=True)
    # SGLang
    regex: str = ""
    ebnf: str = ""
    # vLLM
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    structural_tag: Any = None
    # NVIDIA NIM
    nvext: NvidiaExtensions | None = None

    def to_constraint(self) -> AnyConstraint | None:
        self._reject_nested_constraints()
        constraints = list(self._iter_constraints())
        schemas = [item for item in constraints if isinstance(item, Constraint) and item.kind == "schema"]
        if len(schemas) == len(constraints) > 1:  # beside a schema, `json_object` only requests JSON
            constraints = [schema for schema in schemas if schema.source != ANY_OBJECT] or constraints[:1]
        if len(constraints) > 1:
            first, second = (constraint.param for constraint in constraints[:2])
            raise RequestError(
                f"Set `{first}` or `{second}`, not both: only one constraint is allowed.", second
            )
        constraint = constraints[0] if constraints else None
        if self.grammar_lazy and constraint:
            return self._to_lazy_grammar(constraint)
        return constraint

    def get_schema_description(self) -> str | None:
        return next(
            filter(
                None, (output_format.schema_fields.description for _, output_format in self._iter_formats())
            ),
            None,
        )

    def _iter_formats(self) -> Iterator[tuple[str, ResponseFormat]]:
        if self.response_format:
            yield "response_format", self.response_format

    def _iter_constraints(self) -> Iterator[AnyConstraint]:
        for param, output_format in self._iter_formats():
            if constraint := output_format.to_constraint(param):
                yield constraint
        vllm = self.structured_outputs
        for param, schema in (
            ("json_schema", self.json_schema),
            *self._get_guided("guided_json"),
            ("structured_outputs.json", vllm.json_value),
            ("structured_outputs.json_object", ANY_OBJECT if vllm.json_object else None),
        ):
            if schema not in (None, ""):
                yield Constraint("schema", serialize_schema(schema, param), param)
        for param, grammar in (
            ("grammar", self.grammar),
            ("ebnf", self.ebnf),
            *self._get_guided("guided_grammar"),
            ("structured_outputs.grammar", vllm.grammar),
        ):
            if grammar:
                yield Constraint("gbnf", grammar, param)
        for param, pattern in (
            ("regex", self.regex or None),
            *((param, pattern or None) for param, pattern in self._get_guided("guided_regex")),
            ("structured_outputs.regex", vllm.regex),
        ):
            if pattern is not None:
                yield Constraint("regex", pattern, param)
        for param, texts in (
            *self._get_guided("guided_choice"),
            ("structured_outputs.choice", vllm.choice),
        ):
            if texts == []:
                raise make_field_error(param, "the list of choices is empty")
            if texts:
                yield OneOf(tuple(texts), param)
        for param, tags in (
            ("structural_tag", self.structural_tag),
            ("structured_outputs.structural_tag", vllm.structural_tag),
        ):
            if tags not in (None, False, "", []):
                yield read_structural_tag(tags, param)

    def _to_lazy_grammar(self, constraint: AnyConstraint) -> LazyGrammar:
        if not isinstance(constraint, Constraint) or constraint.kind != "gbnf":
            raise make_field_error("grammar_lazy", f"it needs a `grammar`, not `{constraint.param}`")
        if not self.grammar_triggers:
            raise make_field_error("grammar_triggers", "a lazy grammar needs at least one")
        triggers = tuple(trigger.to_trigger() for trigger in self.grammar_triggers)
        return LazyGrammar(constraint.source, triggers, constraint.param)

    def _get_guided(self, name: str) -> list[tuple[str, Any]]:
        """Returns `param` and value of a `GuidedFields` field, at the top level and in `nvext`."""
        nested = [(f"nvext.{name}", getattr(self.nvext, name))] if self.nvext else []
        return [(name, getattr(self, name)), *nested]

    def _reject_nested_constraints(self) -> None:
        """Unknown fields are otherwise ignored, which would drop a constraint in another server's format."""
        unknown = {name: value for name, value in (self.model_extra or {}).items() if name != "metadata"}
        unknown["nvext"] = self.nvext and self.nvext.model_extra
        for name, value in unknown.items():
            members = value if isinstance(value, dict) else {}
            params = [f"{name}.{key}" for key in members if members[key] and _CONSTRAINT_FIELD.fullmatch(key)]
            if name == "output_config" and members.get("format"):
                params.append("output_config.format")
            if value and _CONSTRAINT_FIELD.fullmatch(name):
                params.append(name)
            if params:
                reason = "it is not supported; constrain the output with `response_format` or `grammar`"
                raise make_field_error(params[0], reason, "unsupported_parameter")

    def get_json_style(self) -> JsonStyle:
        return JsonStyle(self.whitespace or self._get_vllm_whitespace(), self.key_order)

    def _get_vllm_whitespace(self) -> Whitespace | None:
        vllm = self.structured_outputs
        for param, pattern in (
            ("structured_outputs.whitespace_pattern", vllm.whitespace_pattern),
            *self._get_guided("guided_whitespace_pattern"),
        ):
            if pattern is not None:
                return _parse_whitespace_pattern(pattern, param)
        backends = [backend for _, backend in self._get_guided("guided_decoding_backend")]
        if vllm.disable_any_whitespace or any("disable-any-whitespace" in backend for backend in backends):
            return "single_line"
        return None


def _parse_whitespace_pattern(pattern: str, param: str) -> Whitespace:
    """Returns a whitespace style that is a subset of `pattern`."""
    if not pattern:
        return "compact"
    if spacing := _OPTIONAL_SPACING.fullmatch(pattern):
        return "single_line" if re.search(r" |\\s", spacing["characters"]) else "compact"
    raise make_field_error(
        param, "it must be empty, or one optional class such as `[ ]?` or `[\\n ]*`", "unsupported_parameter"
    )

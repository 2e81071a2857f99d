"""The conversion's entry points."""

import json
from typing import Any

from grammar_engine import Grammar, GrammarError
from grammar_engine.errors import NoSentenceError
from grammar_engine.expressions import NOTHING, Expr
from schema_converter.codegen.generator import CodeGenerator
from schema_converter.codegen.parameters import ParameterGenerator
from schema_converter.codegen.punctuation import STYLES
from schema_converter.errors import SchemaError, UnlocatedError
from schema_converter.normalizer.containers import get_member_schema
from schema_converter.parser.subschema import Document
from schema_converter.type_constraints import ArrayConstraint, ObjectConstraint, Schema

KEY_ORDERS = ("required", "any", "declared")


def schema_to_grammar(
    schema: Any,
    whitespace: str = "flexible",
    *,
    declared_keys_only: bool = False,
    key_order: str = "required",
    root_type: str | None = None,
) -> Grammar:
    """The grammar of the JSON texts that are valid under a schema.

    `schema` is a dict, a bool, JSON text or a pydantic model. `whitespace` is "compact" (none),
    "single_line" (a space may follow a comma or a colon) or "flexible" (line breaks and indents too).
    `declared_keys_only` omits undeclared keys if an object declares some and has no keyword on others.
    `key_order` is "required" (required keys in declared order, the others at any position), "any" or
    "declared" (all declared keys in declared order). See docs/internals/key-order.md.
    `root_type` restricts the top-level value to one JSON type; references to `#` are unaffected.
    """
    return _convert_schema(schema, whitespace, declared_keys_only, key_order, root_type)[1]


def schema_to_expression(
    schema: Any,
    whitespace: str,
    *,
    declared_keys_only: bool = False,
    key_order: str = "required",
    root_type: str | None = None,
) -> Expr:
    """Returns an expression for use in a larger grammar. Raises the same errors as `schema_to_grammar`."""
    return _convert_schema(schema, whitespace, declared_keys_only, key_order, root_type)[0]


def _convert_schema(
    schema: Any, whitespace: str, declared_keys_only: bool, key_order: str, root_type: str | None
) -> tuple[Expr, Grammar]:
    if whitespace not in STYLES:
        raise ValueError(f"whitespace must be one of {', '.join(STYLES)}, not {whitespace!r}")
    if key_order not in KEY_ORDERS:
        raise ValueError(f"key_order must be one of {', '.join(KEY_ORDERS)}, not {key_order!r}")
    generator = CodeGenerator.create_for_style(STYLES[whitespace], key_order)
    generator.declared_keys_only = declared_keys_only
    return _run_generator(generator, schema, root_type)


def parameters_to_expression(schema: Any, generator: ParameterGenerator) -> Expr:
    """Like `schema_to_expression`, for the objects of `schema` in the parameter syntax of `generator`."""
    return _run_generator(generator, schema, "object")[0]


def _run_generator(generator: CodeGenerator, schema: Any, root_type: str | None) -> tuple[Expr, Grammar]:
    root = _load_schema(schema)
    try:
        node = Document(root, root_type=root_type).root
        expression = generator.generate_document(node, "document")
        try:
            return expression, Grammar(expression)
        except NoSentenceError:
            raise UnlocatedError(
                "no value satisfies the schema", _find_unsatisfiable_part(node, generator)
            ) from None
        except GrammarError as error:
            raise UnlocatedError(str(error)) from None
    except UnlocatedError as error:
        raise error.resolve_location(root) from None


def _load_schema(schema: Any) -> dict[str, Any] | bool:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str | bytes):
        try:
            schema = json.loads(schema.removeprefix("\ufeff") if isinstance(schema, str) else schema)
        except (ValueError, RecursionError) as error:
            raise SchemaError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise SchemaError("a schema must be an object or a boolean")
    return schema


def _find_unsatisfiable_part(root: Schema, generator: CodeGenerator) -> object:
    """Returns the JSON of an unsatisfiable required item or property, or None if there is none."""
    pending, seen = [root], {root}
    for schema in pending:
        if schema.source is not None and generator.generate_value(schema, "") is NOTHING:
            return schema.source
        parts: list[Schema] = []
        match generator.solver.solve_schema(schema):
            case [ObjectConstraint() as constraint]:
                parts = [
                    get_member_schema(constraint, name, generator.solver) for name in constraint.required
                ]
            case [ArrayConstraint() as array]:
                parts = [*array.prefix, array.rest][: array.minimum]
        pending += [part for part in parts if part not in seen]
        seen.update(parts)
    return None

"""Combines a subschema's keywords into one formula."""

from schema_converter.parser.constants import parse_constants
from schema_converter.parser.dependencies import forbid_key, parse_dependencies, require_key
from schema_converter.parser.keywords import COMBINING_KEYWORDS, DEPENDENCIES, REFERENCES
from schema_converter.parser.subschema import Subschema
from schema_converter.parser.typed_keywords import parse_key_patterns, parse_type_constraints
from schema_converter.parser.unevaluated import parse_unevaluated
from schema_converter.type_constraints import (
    ANY_BY_TYPE,
    NO_VALUE,
    AllOf,
    AnyOf,
    ArrayConstraint,
    ObjectConstraint,
    OneOf,
    Schema,
    negate_schema,
    restrict_type,
)

_NULL = Schema((ANY_BY_TYPE["null"],))


def get_definition(subschema: Subschema) -> Schema:
    if subschema.definition is None:
        subschema.definition = _parse_formula(subschema)
    return subschema.definition


def _parse_formula(subschema: Subschema) -> Schema:
    source = subschema.source
    typed: Schema = Schema(parse_type_constraints(subschema), source)
    keywords = subschema.keywords & COMBINING_KEYWORDS
    if "prefixItems" in subschema.keywords and subschema.is_foreign("prefixItems"):
        # Before 2020-12 it exempts no item from `items`.
        typed = AllOf([typed, restrict_type(ArrayConstraint(subschema.parse_schemas("prefixItems")))], source)
    if not keywords:
        return typed

    # An object's keys are generated in the order in which these parts first declare them.
    parts = [parse_constants(subschema, keyword) for keyword in ("const", "enum") if keyword in keywords]
    if "patternProperties" in keywords:
        values = subschema.parse_named_schemas("patternProperties").values()
        extras = tuple(zip(parse_key_patterns(subschema), values, strict=True))
        parts.append(restrict_type(ObjectConstraint({}, {}, extras)))
    parts.append(typed)
    parts += [subschema.resolve_target(keyword) for keyword in REFERENCES if keyword in keywords]
    if "allOf" in keywords:
        parts += subschema.parse_schemas("allOf")
    if "propertyNames" in keywords:
        other_keys = negate_schema(subschema.parse_schema("propertyNames"))
        parts.append(restrict_type(ObjectConstraint({}, {}, ((other_keys, NO_VALUE),))))
    if "anyOf" in keywords:
        parts.append(AnyOf(subschema.parse_schemas("anyOf"), source))
    if "oneOf" in keywords:
        parts.append(
            OneOf(
                subschema.parse_schemas("oneOf"), subschema.get_strict_view().parse_schemas("oneOf"), source
            )
        )
    if "if" in keywords and ("then" in subschema.values or "else" in subschema.values):
        # A foreign `if` only narrows, under either interpretation of its condition.
        condition = (subschema if subschema.is_foreign("if") else subschema.get_strict_view()).parse_schema(
            "if"
        )
        when_true = AllOf([subschema.parse_schema("then"), condition])
        when_false = AllOf([subschema.parse_schema("else"), negate_schema(condition)])
        parts.append(AnyOf([when_true, when_false], source))
    if not keywords.isdisjoint(DEPENDENCIES):
        parts += _build_dependencies(subschema)
    if "not" in keywords:
        parts.append(negate_schema(subschema.get_strict_view().parse_schema("not")))
    for keyword in ("unevaluatedProperties", "unevaluatedItems"):
        if keyword in keywords:
            parts.append(parse_unevaluated(subschema, keyword))

    conjunction = AllOf(parts, source)
    return (
        AnyOf([conjunction, _NULL], source)
        if "nullable" in keywords and subschema.get_flag("nullable")
        else conjunction
    )


def _build_dependencies(subschema: Subschema) -> list[Schema]:
    needed_names, needed_schemas = parse_dependencies(subschema)
    # As exclusions, which are tracked in one pass over the keys; alternatives would double with each.
    parts = [
        negate_schema(Schema([ObjectConstraint({needed: NO_VALUE}, {name: None})]))
        for name, needed in needed_names
        if needed != name
    ]
    return parts + [
        AnyOf([forbid_key(name), AllOf([require_key(name), needed])]) for name, needed in needed_schemas
    ]

"""`type`, and the keywords that apply to values of one type."""

from collections.abc import Callable
from math import inf

from schema_converter.languages import get_format_language
from schema_converter.parser.keywords import KEYWORDS_BY_TYPE
from schema_converter.parser.subschema import TYPE_CONSTRAINTS, Subschema
from schema_converter.type_constraints import (
    ANY_BY_TYPE,
    ANY_INTEGER,
    ANYTHING,
    AllOf,
    ArrayConstraint,
    Bound,
    Contains,
    NumberConstraint,
    ObjectConstraint,
    Schema,
    StringConstraint,
    TypeConstraint,
    Uniqueness,
    intersect_numbers,
    negate_schema,
    normalize_number,
    to_exact_fraction,
)


def parse_type_constraints(subschema: Subschema) -> list[TypeConstraint]:
    """At most one constraint of each type."""
    constraints = []
    for name in _parse_type_names(subschema):
        constraint: TypeConstraint | None = TYPE_CONSTRAINTS[name]
        json_type = TYPE_CONSTRAINTS[name].json_type
        if json_type in _PARSERS and not subschema.keywords.isdisjoint(KEYWORDS_BY_TYPE[json_type]):
            constraint = _PARSERS[json_type](subschema)
            if isinstance(constraint, NumberConstraint) and name == "integer":
                constraint = intersect_numbers(constraint, ANY_INTEGER)
        if constraint is not None:
            constraints.append(constraint)
    return constraints


def _parse_type_names(subschema: Subschema) -> list[str]:
    if "type" not in subschema.keywords:
        return list(ANY_BY_TYPE)
    given = subschema.values["type"]
    names = given if isinstance(given, list | tuple) else [given]
    for name in names:
        if not isinstance(name, str) or name not in TYPE_CONSTRAINTS:
            subschema.raise_error(f"type {name!r:.40} is not one of {', '.join(TYPE_CONSTRAINTS)}", "type")
    return [name for name in dict.fromkeys(names) if name != "integer" or "number" not in names]


def _parse_string(subschema: Subschema) -> StringConstraint | None:
    languages = []
    if "pattern" in subschema.keywords:
        languages.append(subschema.parse_pattern(subschema.get_string("pattern"), "pattern"))
    if "format" in subschema.keywords:
        languages.append(get_format_language(subschema.get_string("format"), subschema.scope.draft))
    minimum, maximum = subschema.get_count("minLength") or 0, subschema.get_count("maxLength")
    return StringConstraint(minimum, maximum, tuple(languages)) if _is_valid_range(minimum, maximum) else None


def _parse_number(subschema: Subschema) -> NumberConstraint | None:
    low = max(_parse_bounds(subschema, "minimum", "exclusiveMinimum", 1), default=(-inf, 0))
    high = min(_parse_bounds(subschema, "maximum", "exclusiveMaximum", -1), default=(inf, 0))
    multiple_of = (
        to_exact_fraction(subschema.get_number("multipleOf")) if "multipleOf" in subschema.keywords else None
    )
    if multiple_of is not None and multiple_of <= 0:
        subschema.raise_error("multipleOf must be greater than 0", "multipleOf")
    return NumberConstraint(low, high, multiple_of) if low <= high else None


def _parse_bounds(subschema: Subschema, inclusive: str, exclusive: str, inward: int) -> list[Bound]:
    bounds = []
    # In draft 4 the exclusive keyword is a flag on the other one.
    flag = subschema.values.get(exclusive, False)
    if inclusive in subschema.keywords:
        bounds.append((normalize_number(subschema.get_number(inclusive)), inward if flag is True else 0))
    if not isinstance(flag, bool):
        bounds.append((normalize_number(subschema.get_number(exclusive)), inward))
    return bounds


def get_item_keywords(subschema: Subschema) -> tuple[str | None, str]:
    """The keywords that describe the first items, if any does, and the rest."""
    if "prefixItems" in subschema.values and not subschema.is_foreign("prefixItems"):
        return "prefixItems", "items"
    if isinstance(subschema.values.get("items"), list | tuple):
        return "items", "additionalItems"
    return None, "items"


def _parse_array(subschema: Subschema) -> ArrayConstraint | None:
    first_items, other_items = get_item_keywords(subschema)
    constraint = ArrayConstraint(
        subschema.parse_schemas(first_items) if first_items else (),
        subschema.parse_schema(other_items),
        subschema.get_count("minItems") or 0,
        subschema.get_count("maxItems"),
    )
    if subschema.get_flag("uniqueItems"):
        constraint.uniqueness = Uniqueness(True, subschema.source)
    if "contains" in subschema.keywords:
        constraint.contains = (_parse_contains(subschema),)
    return constraint if _is_valid_range(constraint.minimum, constraint.maximum) else None


def _parse_contains(subschema: Subschema) -> Contains:
    minimum, maximum = subschema.get_count("minContains"), subschema.get_count("maxContains")
    is_native = not subschema.is_foreign("contains")
    if minimum is None or (minimum == 0 and is_native and subschema.is_foreign("minContains")):
        minimum = 1
    # A maximum negates the subschema for all further items.
    view = subschema.get_strict_view() if maximum is not None and is_native else subschema
    return Contains(view.parse_schema("contains"), minimum, maximum)


def parse_key_patterns(subschema: Subschema) -> list[Schema]:
    """The keys that each of the `patternProperties` applies to."""
    patterns = subschema.get_mapping("patternProperties")
    languages = [subschema.parse_pattern(pattern, "patternProperties", pattern) for pattern in patterns]
    return [Schema([StringConstraint(required=(language,))], patterns) for language in languages]


_OTHER_KEYS = ("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties")


def _parse_object(subschema: Subschema) -> ObjectConstraint | None:
    constraint = ObjectConstraint(
        subschema.parse_named_schemas("properties"),
        subschema.parse_names(subschema.values.get("required", ()), "required"),
        minimum=subschema.get_count("minProperties") or 0,
        maximum=subschema.get_count("maxProperties"),
        mentions_other_keys=any(keyword in subschema.values for keyword in _OTHER_KEYS),
    )
    additional = subschema.parse_schema("additionalProperties")
    if additional is not ANYTHING:
        keys = ANYTHING
        if "patternProperties" in subschema.keywords:
            keys = AllOf(
                [negate_schema(pattern) for pattern in parse_key_patterns(subschema)], subschema.source
            )
        constraint.extras = ((keys, additional),)
    return constraint if _is_valid_range(constraint.minimum, constraint.maximum) else None


def _is_valid_range(minimum: int, maximum: int | None) -> bool:
    return maximum is None or minimum <= maximum


_PARSERS: dict[str, Callable[[Subschema], TypeConstraint | None]] = {
    "string": _parse_string,
    "number": _parse_number,
    "array": _parse_array,
    "object": _parse_object,
}

"""The keywords that constrain a value, and the drafts that define them."""

from typing import Any

DRAFTS = (4, 6, 7, 2019, 2020)

KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties", "minProperties", "maxProperties"},
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# These need more than one constraint of each type.
COMBINING_KEYWORDS = {
    *REFERENCES,
    *DEPENDENCIES,
    *("const", "enum", "allOf", "anyOf", "oneOf", "not", "if", "patternProperties", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "nullable"),
}
# Any other keyword is an annotation, or has an effect only together with one of these.
CONSTRAINING_KEYWORDS = {"type"}.union(COMBINING_KEYWORDS, *KEYWORDS_BY_TYPE.values())

# The first and the last draft of each keyword that some draft lacks.
_DRAFT_RANGES = {
    **dict.fromkeys(("const", "contains", "propertyNames"), (6, 2020)),
    **dict.fromkeys(("if", "then", "else"), (7, 2020)),
    **dict.fromkeys(("minContains", "maxContains", "dependentRequired", "dependentSchemas"), (2019, 2020)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (2019, 2020)),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), (2020, 2020)),
    "$recursiveRef": (2019, 2019),
    "dependencies": (4, 7),
}
_UNDEFINED_KEYWORDS = {
    draft: {keyword for keyword, (first, last) in _DRAFT_RANGES.items() if not first <= draft <= last}
    for draft in DRAFTS
}

# The empty values that have a meaning of their own. `{}` is a schema, and `items: []` is a tuple.
_MEANINGFUL_EMPTY_ARRAY = {"enum", "items"}
_MEANINGFUL_EMPTY_OBJECT = {
    *("not", "if", "then", "else", "contains", "items", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
}


def find_foreign_keywords(subschema: dict[str, Any], draft: int) -> set[str]:
    """The keywords of `subschema` that another draft defines and `draft` does not."""
    keywords = _UNDEFINED_KEYWORDS[draft].intersection(subschema)
    if draft == 4:
        # Draft 4 defines only the boolean form.
        exclusive = ("exclusiveMinimum", "exclusiveMaximum")
        keywords.update(name for name in exclusive if not isinstance(subschema.get(name, False), bool))
    return keywords


def remove_unset_keywords(subschema: dict[str, Any]) -> dict[str, Any]:
    """Serializers emit an unset field as `null`, and PHP and Lua confuse `[]` with `{}`."""
    if all(subschema.values()):
        return subschema
    return {keyword: value for keyword, value in subschema.items() if value or _is_set(keyword, value)}


def _is_set(keyword: str, empty_value: object) -> bool:
    if keyword == "const":
        return True
    if isinstance(empty_value, dict):
        return keyword in _MEANINGFUL_EMPTY_OBJECT
    if isinstance(empty_value, list | tuple):
        return keyword in _MEANINGFUL_EMPTY_ARRAY
    return empty_value is not None

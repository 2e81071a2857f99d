"""Random schemas and values over a small domain, so that keywords interact and values are often valid."""

import itertools
import json

KEYS = ["a", "b", "ab", "é"]
NUMBERS = [-2, -0.5, 0, 0.25, 1, 1.5, 2, 3, 6]
STRINGS = ["", "a", "b", "ab", "ba", "abb", "é", "a\n", "🚀"]
PATTERNS = ["^a", "b$", "a", "^[ab]*$", "^.$", "^(?!ab)", "^(a|b)b?$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def generate_value(generator, depth=2):
    kind = generator.randrange(8 if depth else 4)
    if kind < 4:
        return generator.choice([[None, True, False], NUMBERS, NUMBERS, STRINGS][kind])
    if kind < 6:
        return [generate_value(generator, depth - 1) for _ in range(generator.randrange(4))]
    return {
        key: generate_value(generator, depth - 1) for key in generator.sample(KEYS, generator.randrange(4))
    }


def generate_schema(generator, depth=3, may_recurse=False):
    choose = generator.choice
    if generator.random() < 0.08:
        return generator.random() < 0.7
    if may_recurse and generator.random() < 0.08:
        return {"$ref": "#"}

    def generate_branch():
        return generate_schema(generator, depth - 1, may_recurse)

    def generate_child():
        return generate_schema(generator, depth - 1, True)

    def sample_keys():
        return generator.sample(KEYS, generator.randint(1, 2))

    def sample_count():
        return generator.randrange(4)

    factories = [
        lambda: {"type": choose(TYPES)},
        lambda: {"type": generator.sample(TYPES, 3)},
        lambda: {"const": generate_value(generator, 1)},
        lambda: {"enum": [generate_value(generator, 1) for _ in range(4)]},
        lambda: {choose(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): choose(NUMBERS)},
        lambda: {"multipleOf": choose([0.5, 1, 2, 3])},
        lambda: {choose(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"]): sample_count()},
        lambda: {
            choose(["minProperties", "minItems"]): sample_count(),
            "uniqueItems": generator.random() < 0.5,
        },
        lambda: {"pattern": choose(PATTERNS)},
        lambda: {"required": sample_keys()},
        lambda: {"dependentRequired": {choose(KEYS): sample_keys()}},
    ]
    if depth:
        factories += [
            lambda: {"properties": {key: generate_child() for key in sample_keys()}},
            lambda: {
                "properties": {key: generate_child() for key in sample_keys()},
                "additionalProperties": generate_child(),
            },
            lambda: {
                "patternProperties": {choose(PATTERNS): generate_child(), choose(PATTERNS): generate_child()}
            },
            lambda: {"propertyNames": generate_schema(generator, 0)},
            lambda: {choose(["additionalProperties", "unevaluatedProperties"]): generate_child()},
            lambda: {"dependentSchemas": {choose(KEYS): generate_branch()}},
            lambda: {choose(["items", "contains", "unevaluatedItems"]): generate_child()},
            lambda: {"prefixItems": [generate_child(), generate_child()]},
            lambda: {"contains": generate_child(), choose(["minContains", "maxContains"]): sample_count()},
            lambda: {
                "items": {"enum": [generate_value(generator, 1) for _ in range(3)]},
                "uniqueItems": True,
            },
            lambda: {"if": generate_branch(), "then": generate_branch(), "else": generate_branch()},
            *[lambda: {"not": generate_branch()}] * 2,
            *[
                lambda: {
                    choose(["allOf", "anyOf", "oneOf"]): [
                        generate_branch() for _ in range(generator.randint(2, 3))
                    ]
                }
            ]
            * 4,
        ]
    return {key: value for _ in range(generator.randint(1, 3)) for key, value in choose(factories)().items()}


def list_key_orders(value):
    """The texts of a value, with its keys in every order."""
    if isinstance(value, list):
        return ["[" + ", ".join(items) + "]" for items in itertools.product(*map(list_key_orders, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f"{json.dumps(key)}: {text}" for text in list_key_orders(value[key])] for key in value]
    return [
        "{" + ", ".join(texts) + "}"
        for order in itertools.permutations(members)
        for texts in itertools.product(*order)
    ]

"""For each limit on a constraint: a source builder, a valid and an excessive size, and the expected error."""

import json
from collections.abc import Callable
from typing import NamedTuple

from server.constraints.specs import Constraint


class LimitCase(NamedTuple):
    kind: str
    build_source: Callable[[int], object]
    valid_size: int
    excessive_size: int
    expected_error: str

    def build_constraint(self, size):
        source = self.build_source(size)
        return Constraint(self.kind, source if isinstance(source, str) else json.dumps(source), "grammar")


def make_nesting_builder(prefix, innermost, suffix):
    return lambda depth: prefix * depth + innermost + suffix * depth


def make_mutual_left_recursion(count):
    rules = [f'r{n} ::= "x" | ' + " | ".join(f'r{m} "{n}"' for m in range(count)) for n in range(count)]
    return "\n".join(["root ::= r0", *rules])


def make_string_schema(pattern, **lengths):
    return {"type": "string", "pattern": pattern, **lengths}


def make_any_of_schemas(count, branch_count):
    return [{"anyOf": [{"required": [f"{n}-{m}"]} for m in range(branch_count)]} for n in range(count)]


def make_const_schemas(first):
    return [
        {"type": "object", "required": ["a"], "properties": {"a": {"const": n}}}
        for n in range(first, first + 100)
    ]


def make_branches(count):
    return [{"properties": {str(n): {"const": n}}} for n in range(count)]


FAST_CASES = {
    "gbnf text": LimitCase("gbnf", lambda n: 'root ::= "a" #'.ljust(n), 4_000_000, 16_000_000, "longer than"),
    "gbnf nesting": LimitCase(
        "gbnf", lambda n: "root ::= " + make_nesting_builder("(", '"a"', ")")(n), 200, 10**6, "nested"
    ),
    "token terminals": LimitCase(
        "gbnf", lambda n: "root ::= " + "|".join(f"<[{m}]>" for m in range(n)), 256, 10**5, "token terminals"
    ),
    "literal text": LimitCase("gbnf", lambda n: f'root ::= "{"a" * n}"', 999_990, 3_900_000, "too large"),
    "count": LimitCase("gbnf", lambda n: f'root ::= "a"{{{n}}}', 2 * 10**9, 10**25, "above the limit"),
    "groups": LimitCase("regex", make_nesting_builder("(", "a", ")"), 50, 10**6, "deeper than 50"),
    "applicators": LimitCase("schema", make_nesting_builder('{"not":', "{}", "}"), 98, 800, "nest deeper"),
    "constant": LimitCase(
        "schema", lambda n: f'{{"const":{make_nesting_builder("[", "", "]")(n)}}}', 100, 800, "nests deeper"
    ),
}
SLOW_CASES = {
    "symbols": LimitCase("gbnf", lambda n: "root ::= " + ".?" * n, 166_000, 1_990_000, "too large"),
    "left recursion": LimitCase("gbnf", make_mutual_left_recursion, 50, 400, "left-recursive"),
    "automaton table": LimitCase(
        "schema", lambda n: make_string_schema("^(a{100})*$", minLength=n), 19_000, 10**9, "minimum length"
    ),
    "nfa nodes": LimitCase("regex", lambda n: f"(?!a)a{{{n}}}|b", 190_000, 10**9, "nodes"),
    "dfa states": LimitCase("regex", lambda n: f"(?!b)a{{{n}}}", 19_900, 190_000, "states"),
    "thread steps": LimitCase("regex", lambda n: f"(?!b)(a?){{{n}}}", 400, 19_000, "steps"),
    "alternatives": LimitCase(
        "schema", lambda n: {"allOf": make_any_of_schemas(2, n), "type": "object"}, 140, 250, "alternatives"
    ),
    "steps": LimitCase(
        "schema",
        lambda n: {
            "properties": {
                str(m): {"allOf": [{"anyOf": make_const_schemas(0)}, {"anyOf": make_const_schemas(99)}]}
                for m in range(n)
            }
        },
        14,
        500,
        "steps to combine",
    ),
    "array states": LimitCase(
        "schema", lambda n: {"contains": {"const": 1}, "minContains": n}, 4990, 10**9, "states"
    ),
    "unevaluated": LimitCase(
        "schema",
        lambda n: {"anyOf": make_branches(n), "unevaluatedProperties": False},
        8,
        1000,
        "sets of branches",
    ),
    "schema time": LimitCase(
        "schema",
        lambda n: {"properties": {str(m): make_string_schema(f"^(?!b)(a?){{300}}{m}$") for m in range(n)}},
        3,
        5000,
        "more than 10 seconds",
    ),
}

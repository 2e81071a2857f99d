"""Characters that only some validators treat as whitespace are not generated where that matters."""

import json

import pytest

from schema_converter import schema_to_grammar


@pytest.mark.parametrize(
    ("schema", "accepted"),
    [
        ({"pattern": r"^\s$"}, " \xa0"),
        ({"pattern": r"^\S$"}, "a"),
        ({"pattern": r"^[^\s@]$"}, "a"),
        ({"pattern": r"^(?!\s).$"}, "a"),
        ({"not": {"pattern": r"\s"}}, "a"),
        ({"pattern": r"^[\s\S]$"}, "a \xa0\x1c\x85\ufeff"),
    ],
)
def test_dialect_dependent_whitespace_is_not_generated(schema, accepted):
    grammar = schema_to_grammar({"type": "string", **schema})
    assert "".join(filter(lambda text: grammar.accepts(json.dumps(text)), "a \xa0\x1c\x85\ufeff")) == accepted

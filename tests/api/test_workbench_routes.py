import json

import pytest

import grammars
from grammar_engine import Grammar

BAD_SCHEMA = {"properties": {"a/b": {"anyOf": [True, {"type": "str"}]}}}
POINTER = "#/properties/a~1b/anyOf/1/type"


def post(http, route, **body):
    return http.post(f"/v1/grammars/{route}", json=body)


@pytest.mark.parametrize(
    ("body", "location"),
    [
        ({"grammar": 'root ::= "😀" x'}, (1, 14, None)),
        ({"schema": json.dumps(BAD_SCHEMA, indent=1)}, (7, 14, POINTER)),
        ({"schema": BAD_SCHEMA}, (None, None, POINTER)),
        ({"schema": '{\n"type" "string"}'}, (2, 8, None)),
        ({"schema": "[" * 100_000}, (None, None, "#")),
        ({"regex": "a("}, (None, None, None)),
    ],
)
def test_check_locates_an_error_and_other_routes_reject_it(http, body, location):
    response = post(http, "check", **body, text="").json()
    assert not response["valid"] and response["mismatch"] is None
    assert tuple(response["problem"][name] for name in ("line", "column", "pointer")) == location
    for route in ("convert", "sample"):
        response = post(http, route, **body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, *body)


def test_check_validates_a_text(http):
    schema = {"type": "array", "uniqueItems": True}
    assert post(http, "check", schema=schema).json() == {"valid": True, "problem": None, "mismatch": None}
    assert post(http, "check", schema=schema, text="[\n  1, 2\n]").json()["valid"]
    assert (
        post(http, "check", schema=schema, text="[1, 2]", whitespace="compact").json()["mismatch"]["offset"]
        == 3
    )
    assert post(http, "check", schema=schema, text="[1,1]").json()["mismatch"]["found"] == "]"
    assert post(http, "check", schema=schema, text="").json()["mismatch"]["found"] == ""


def test_samples_are_seeded_sentences_of_the_converted_grammar(http):
    schema = {"type": "array", "items": {"type": "string", "format": "date"}}
    grammar = Grammar.from_gbnf(post(http, "convert", schema=schema).json()["grammar"])
    first, second = (post(http, "sample", schema=schema, count=5, seed=3).json()["texts"] for _ in range(2))
    assert first == second and len(first) == 5 and all(map(grammar.accepts, first))


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("check", {}, "exactly one of"),
        ("check", {"grammar": "", "regex": ""}, "exactly one of"),
        ("check", {"regex": "a", "txt": "b"}, "`txt`"),
        ("check", {"schema": 1}, "an object or a boolean"),
        ("check", {"grammar": "root ::= <think>", "text": "a"}, "names tokens"),
        ("sample", {"regex": "a", "count": 1001}, "`count`"),
        (
            "sample",
            {"grammar": f'root ::= "{"a" * 5000}"', "count": 1000},
            "longer than 4,000,000 characters",
        ),
    ],
)
def test_bad_requests(http, route, body, cause):
    response = post(http, route, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_the_shipped_grammars(http):
    assert [entry["id"] for entry in http.get("/v1/grammars").json()["data"]] == grammars.names()
    assert http.get("/v1/grammars/sql-select").json()["grammar"] == grammars.read("sql-select")


@pytest.mark.parametrize(
    "path", ["/v1/grammars/none", "/v1/grammars/..%2Fjson", "/playground/..%2F__init__.py"]
)
def test_nothing_else_is_served(http, path):
    assert http.get(path).status_code == 404


def test_key_order_field(http):
    schema = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}
    fields = {"schema": schema, "text": '{"b": 1, "a": 2}'}
    assert not post(http, "check", **fields).json()["valid"]
    assert post(http, "check", **fields, key_order="any").json()["valid"]

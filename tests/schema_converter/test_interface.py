import datetime
import io
import json
import random
import uuid
from typing import Literal

import pydantic
import pytest

from grammar_engine import Grammar
from schema_converter import schema_to_grammar
from server.cli import main
from tests.support.schema_oracle import sample_document

VALUE = {"a": [1, {"b": None}, []], "c": {}}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: datetime.datetime


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    tags: set[str]
    location: tuple[float, float]
    successor: "Owner | None" = None


def test_documents_of_a_pydantic_model_validate():
    grammar, generator = schema_to_grammar(Owner), random.Random(0)
    documents = [sample_document(grammar, generator) for _ in range(30)]
    for document in documents:
        assert len(Owner.model_validate_json(document).tags) == len(json.loads(document)["tags"])


@pytest.mark.parametrize(
    "text", ['{"type": "null"}', '\ufeff{\r\n"type": "null"}', b'\xef\xbb\xbf{"type": "null"}']
)
def test_schema_may_be_json_text(text):
    assert schema_to_grammar(text) == schema_to_grammar({"type": "null"})


@pytest.mark.parametrize(
    ("whitespace", "expected"),
    [("compact", [True, False, False]), ("single_line", [True, True, False]), ("flexible", [True] * 3)],
)
def test_whitespace_style_selects_accepted_texts(whitespace, expected):
    grammar = schema_to_grammar(True, whitespace)
    texts = [json.dumps(VALUE, separators=(",", ":")), json.dumps(VALUE), json.dumps(VALUE, indent=4)]
    assert [grammar.accepts(text) for text in texts] == expected
    assert not any(map(grammar.accepts, ["{} ", " {}", "[\n\n1]", "[\n" + " " * 129 + "1]"]))


def test_unknown_whitespace_style_is_rejected():
    with pytest.raises(ValueError, match="compact, single_line, flexible"):
        schema_to_grammar(True, "tabs")


def test_schema_is_not_modified():
    schema = Owner.model_json_schema()
    schema_to_grammar(schema)
    assert schema == Owner.model_json_schema()


def test_convert_prints_parsable_gbnf(tmp_path, capsys):
    path = tmp_path / "schema.json"
    schema = {"type": "array", "items": {"$ref": "#/$defs/Cat"}, "$defs": {"Cat": Cat.model_json_schema()}}
    path.write_text(json.dumps(schema, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert main(["convert", str(path), "--whitespace", "compact"]) == 0
    gbnf = capsys.readouterr().out
    assert "\nCat ::=" in gbnf
    grammar = Grammar.from_gbnf(gbnf)
    assert grammar.accepts('[{"kind":"cat","lives":9}]')
    assert not grammar.accepts('[{"kind":"cat","lives":10}]')
    assert not grammar.accepts('[{"kind": "cat", "lives": 9}]')


def test_convert_reports_errors(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"type": "str"}')))
    with pytest.raises(SystemExit, match=r"is not one of .* \(at #/type\)"):
        main(["convert", "-"])
    with pytest.raises(SystemExit, match="No such file"):
        main(["convert", str(tmp_path / "missing.json")])

import json
import random

from schema_converter import schema_to_grammar
from tests.support.schema_oracle import is_valid_document, sample_document


def check_schema(schema, accepted, rejected, walks=8):
    """`accepted` and `rejected` are values, or JSON `Text`. Random documents must be valid too."""
    grammar = schema_to_grammar(schema)
    assert [value for value in accepted if not grammar.accepts(_serialize_value(value))] == []
    assert [value for value in rejected if grammar.accepts(_serialize_value(value))] == []
    check_walks(schema, grammar, random.Random(0), walks)


def check_walks(schema, grammar, generator, walks):
    for _ in range(walks):
        document = sample_document(grammar, generator, max_length=40)
        assert is_valid_document(schema, document), (json.dumps(schema), document)


class Text(str):
    pass


def _serialize_value(value):
    return value if isinstance(value, Text) else json.dumps(value, ensure_ascii=False)

"""The values that one schema allows and another does not."""

from typing import Any

from grammar_engine.expressions import Expr
from schema_converter.codegen.generator import CodeGenerator
from schema_converter.codegen.punctuation import STYLES
from schema_converter.errors import UnlocatedError
from schema_converter.parser.subschema import Document
from schema_converter.type_constraints import AllOf


def schema_difference_to_expression(
    schema: Any, excluded: Any, whitespace: str, *, declared_keys_only: bool, key_order: str
) -> Expr:
    """Both schemas are parsed JSON. Each is resolved alone, under its own draft and references.

    The result may have no sentence. The other arguments are those of `schema_to_grammar`.
    """
    generator = CodeGenerator.create_for_style(STYLES[whitespace], key_order)
    generator.declared_keys_only = declared_keys_only
    try:
        return generator.generate_document(
            AllOf([Document(schema).root, Document({"not": excluded}).root], schema), "document"
        )
    except UnlocatedError as error:
        raise error.resolve_location(schema) from None

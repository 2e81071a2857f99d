"""Converts JSON Schema to grammars. Each keyword is enforced, or rejected with a `SchemaError`."""

from schema_converter.codegen.escapes import ANY_JSON_CHARACTER, encode_expression
from schema_converter.codegen.parameter_syntax import PYTHON_CONSTANTS, ParameterSyntax, encode_key
from schema_converter.codegen.parameters import LiteralGenerator, ParameterGenerator
from schema_converter.convert import (
    KEY_ORDERS,
    parameters_to_expression,
    schema_to_expression,
    schema_to_grammar,
)
from schema_converter.difference import schema_difference_to_expression
from schema_converter.errors import SchemaError

__all__ = [
    "ANY_JSON_CHARACTER",
    "KEY_ORDERS",
    "PYTHON_CONSTANTS",
    "LiteralGenerator",
    "ParameterGenerator",
    "ParameterSyntax",
    "SchemaError",
    "encode_expression",
    "encode_key",
    "parameters_to_expression",
    "schema_difference_to_expression",
    "schema_to_expression",
    "schema_to_grammar",
]

"""Real parsers for the shipped grammars' languages. Each raises on a text with a syntax error."""

import ast
import csv
import io
import json
import re
import sqlite3
import warnings
from contextlib import closing

import pycparser

# pycparser reads C after the preprocessor.
C_LITERAL_OR_SKIPPED = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|//.*|/\*.*?\*/|^#include.*""", re.M
)
SQL_SYNTAX_ERROR = re.compile("syntax error|unrecognized token|incomplete input|one statement|null character")


def parse_json(text):
    value = json.loads(text)
    json.dumps(value, ensure_ascii=False).encode()  # fails on a lone surrogate
    return value


def parse_json_array(text):
    assert isinstance(parse_json(text), list)


def parse_csv(text):
    widths = {len(row) for row in csv.reader(io.StringIO(text, newline=""), strict=True)}
    assert len(widths) == 1 and 0 not in widths


def parse_sql(text):
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            database.execute(f"EXPLAIN {text}")
        except sqlite3.Error as error:
            if SQL_SYNTAX_ERROR.search(str(error)):
                raise


def parse_python(text):
    with warnings.catch_warnings(action="error"):
        ast.parse(text)


def parse_arithmetic(text):
    parse_python(text.replace("^", "**").replace("=", "=="))


def parse_c(text):
    code = C_LITERAL_OR_SKIPPED.sub(lambda match: match[1] or " ", text)
    pycparser.CParser().parse(re.sub(r"(?m)^#define \w+ (.*)", r"void macro(void) { \1; }", code))


ORACLES = {
    "arithmetic": parse_arithmetic,
    "c": parse_c,
    "csv": parse_csv,
    "json": parse_json,
    "json-array": parse_json_array,
    "python": parse_python,
    "sql-select": parse_sql,
}

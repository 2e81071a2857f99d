"""The terminals of `%import common`, as Python regular expressions."""

_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT})"
_NUMBER = f"(?:{_DECIMAL}|[0-9]+)(?:{_EXPONENT})?"

COMMON_TERMINALS = {
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "CPP_COMMENT": "//.*",
    "CR": r"\r",
    "C_COMMENT": r"/\*(?:\**[^*/]|/)*\*+/",
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "FLOAT": _FLOAT,
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "NUMBER": _NUMBER,
    "SH_COMMENT": "#.*",
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "SIGNED_INT": "[+-]?[0-9]+",
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "SQL_COMMENT": "--.*",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[\t\n\f\r ]+",
    "WS_INLINE": r"[\t ]+",
}

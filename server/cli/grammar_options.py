"""The options that specify a grammar, shared by every subcommand that takes one."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from server.cli.terminal import exit_with_error, format_diagnostic, read_text
from server.constraints.grammar_syntax import is_lark_grammar
from server.constraints.specs import DEFAULT_STYLE, Constraint, JsonStyle, KeyOrder, Whitespace

if TYPE_CHECKING:
    from grammar_engine import Grammar

GRAMMAR_HELP = (
    "a GBNF or Lark file, a schema file ending in .json, or the name of a shipped grammar, such as json"
)
STYLE_OPTIONS: dict[str, dict[str, Any]] = {
    "whitespace": {"choices": get_args(Whitespace), "help": "the whitespace allowed in a schema's JSON"},
    "key_order": {
        "choices": get_args(KeyOrder),
        "help": "which keys of a schema's objects keep their declared order: the required keys, none (any), "
        "or all declared keys",
    },
}


class NamedConstraint(NamedTuple):
    name: str  # for error messages
    constraint: Constraint
    style: JsonStyle = DEFAULT_STYLE


def add_grammar_options(parser: argparse.ArgumentParser, default_whitespace: Whitespace) -> None:
    group = parser.add_argument_group("grammar", "A file named - is standard input.")
    exclusive_group = group.add_mutually_exclusive_group()
    exclusive_group.add_argument("-g", "--grammar", metavar="GRAMMAR", help=GRAMMAR_HELP)
    exclusive_group.add_argument("-s", "--schema", metavar="FILE", help="a JSON Schema file")
    exclusive_group.add_argument(
        "-r", "--regex", metavar="PATTERN", help="a regular expression that the entire text must match"
    )
    add_style_options(group.add_argument, default_whitespace)


def add_style_options(add_argument: Callable[..., object], default_whitespace: Whitespace) -> None:
    """`add_argument` is the method of a parser or of an argument group."""
    for name, default in [("whitespace", default_whitespace), ("key_order", "required")]:
        help_text = f"{STYLE_OPTIONS[name]['help']} (default: {default})"
        options = STYLE_OPTIONS[name] | {"default": default, "help": help_text}
        add_argument("--" + name.replace("_", "-"), **options)


def read_style_options(arguments: argparse.Namespace) -> JsonStyle:
    return JsonStyle(arguments.whitespace, arguments.key_order)


def read_grammar_options(arguments: argparse.Namespace) -> NamedConstraint | None:
    if arguments.regex is not None:
        return NamedConstraint("--regex", Constraint("regex", arguments.regex, "regex"))
    if arguments.schema is not None:
        return read_schema(arguments.schema, read_style_options(arguments))
    return (
        None if arguments.grammar is None else _read_grammar(arguments.grammar, read_style_options(arguments))
    )


def read_required_grammar(arguments: argparse.Namespace, operands: list[str]) -> NamedConstraint:
    """Reads the grammar from the options, or else from the first of `operands`, which it removes."""
    if source := read_grammar_options(arguments):
        return source
    if not operands:
        arguments.parser.error("name a GRAMMAR, or give --schema or --regex")
    return _read_grammar(operands.pop(0), read_style_options(arguments))


def read_schema(name: str, style: JsonStyle) -> NamedConstraint:
    return NamedConstraint(name, Constraint("schema", read_text(name), "schema"), style)


def _read_grammar(name: str, style: JsonStyle) -> NamedConstraint:
    if name.lower().endswith(".json"):
        return read_schema(name, style)
    if name == "-" or (os.path.exists(name) and not os.path.isdir(name)):
        text = read_text(name)
        if name.lower().endswith(".lark") and not is_lark_grammar(text):
            exit_with_error(f"{name}: a Lark grammar must define the rule 'start', with ':' and not '::='")
        return NamedConstraint(name, Constraint("gbnf", text, "grammar"))

    import grammars

    if name not in grammars.names():
        exit_with_error(f"{name} is neither a file nor a shipped grammar ({', '.join(grammars.names())})")
    return NamedConstraint(name, Constraint("gbnf", grammars.read(name), "grammar"))


@contextmanager
def compile_or_exit(source: NamedConstraint) -> Iterator["Grammar"]:
    """Exits with a diagnostic on a `GrammarError`, from compilation or from the body of the `with`."""
    from grammar_engine import GrammarError
    from server.constraints.sources import compile_source
    from server.workbench.source_location import locate_error

    text = source.constraint.source
    try:
        yield compile_source(source.constraint, source.style)
    except GrammarError as error:
        problem = locate_error(error, text)
        if problem.line is None or problem.column is None:
            exit_with_error(f"{source.name}: {problem.message}")
        exit_with_error(format_diagnostic(source.name, text, problem.line, problem.column, problem.message))

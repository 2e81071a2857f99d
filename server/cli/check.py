"""Validate a grammar or schema, and texts against it.

examples:
  gramserve check list.gbnf
  gramserve check json output.txt
  gramserve check --schema person.json --text '{"name": "Ada"}'

exit codes:
  0  success
  1  the grammar is not valid, or a file cannot be read
  2  usage error
  3  a text is not a sentence of the grammar
"""

import argparse
from typing import TYPE_CHECKING

from server.cli.grammar_options import (
    GRAMMAR_HELP,
    add_grammar_options,
    compile_or_exit,
    read_required_grammar,
)
from server.cli.terminal import EXIT_CODE_NOT_A_SENTENCE, format_diagnostic, read_text, write_output

if TYPE_CHECKING:
    from grammar_engine import Grammar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operands",
        nargs="*",
        metavar="[GRAMMAR] FILE",
        help=f"GRAMMAR, unless an option names it, is {GRAMMAR_HELP}. Each FILE contains one text.",
    )
    parser.add_argument("-t", "--text", action="append", default=[], help="a text to check; may be repeated")
    parser.add_argument(
        "--exact",
        action="store_true",
        help="count a file's byte-order mark, CRLF line endings and final line breaks as part of its text",
    )
    add_grammar_options(parser, default_whitespace="flexible")


def run_command(arguments: argparse.Namespace) -> int:
    files = arguments.operands
    if [*files, arguments.grammar, arguments.schema].count("-") > 1:
        arguments.parser.error("standard input can be read only once")
    source = read_required_grammar(arguments, files)
    with compile_or_exit(source) as grammar:
        results = [_check_text(grammar, "--text", {text: ""}) for text in arguments.text]
        for name in files:
            file_text = read_text(name, keep_byte_order_mark=arguments.exact)
            results.append(
                _check_text(grammar, name, {file_text: ""} if arguments.exact else _list_variants(file_text))
            )
    if not results:
        write_output(f"{source.name}: ok\n")
    return 0 if all(results) else EXIT_CODE_NOT_A_SENTENCE


def _check_text(grammar: "Grammar", name: str, variants: dict[str, str]) -> bool:
    """Succeeds if any of `variants` matches. Otherwise reports the one with the longest valid prefix."""
    failures = []
    for text, note in variants.items():
        mismatch = grammar.mismatch(text)
        if mismatch is None:
            write_output(f"{name}: ok{note}\n")
            return True
        failures.append((mismatch, text))
    mismatch, text = max(failures, key=lambda failure: (failure[0].line, failure[0].column))
    write_output(format_diagnostic(name, text, mismatch.line, mismatch.column, mismatch.reason) + "\n")
    return False


def _list_variants(file_text: str) -> dict[str, str]:
    """Maps each text that an editor could save as `file_text` to a note. A grammar may require CRLF."""
    variants: dict[str, str] = {}
    for text, note in [(file_text, ""), (file_text.replace("\r\n", "\n"), ", reading CRLF as LF")]:
        stripped, line_ending = text.rstrip("\r\n"), "\r\n" if "\r\n" in text else "\n"
        variants.setdefault(text, note)
        variants.setdefault(stripped, f"{note}, without the final line break")
        variants.setdefault(stripped + line_ending, f"{note}, with one final line break")
    return variants

"""Print the GBNF grammar of a JSON schema."""

import argparse

from server.cli.grammar_options import add_style_options, compile_or_exit, read_schema, read_style_options
from server.cli.terminal import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schema", metavar="SCHEMA", help="a JSON file, or - for standard input")
    add_style_options(parser.add_argument, default_whitespace="flexible")


def run_command(arguments: argparse.Namespace) -> int:
    with compile_or_exit(read_schema(arguments.schema, read_style_options(arguments))) as grammar:
        write_output(grammar.to_gbnf())
    return 0

"""Print random sentences of a grammar or schema.

examples:
  gramserve sample chess
  gramserve sample --schema person.json -n 100 --seed 1 > people.jsonl
"""

import argparse
import json
import sys
from itertools import islice

from server.cli.grammar_options import (
    GRAMMAR_HELP,
    add_grammar_options,
    compile_or_exit,
    read_required_grammar,
)
from server.cli.terminal import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operand", nargs="?", metavar="GRAMMAR", help=GRAMMAR_HELP)
    parser.add_argument(
        "-n",
        "--count",
        type=_parse_positive_integer,
        default=10,
        help="number of sentences (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, help="the same seed gives the same sentences (default: random)")
    parser.add_argument("--json", action="store_true", help="print each sentence as a JSON string")
    parser.add_argument(
        "--odd", action="store_true", help="sample escapes and rare characters often, to test a parser"
    )
    add_grammar_options(parser, default_whitespace="single_line")


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def run_command(arguments: argparse.Namespace) -> int:
    operands = [arguments.operand] if arguments.operand else []
    source = read_required_grammar(arguments, operands)
    if operands:
        arguments.parser.error("name only one grammar")
    with compile_or_exit(source) as grammar:
        sentences = grammar.sentences(arguments.seed, readable=not arguments.odd)
    for sentence in islice(sentences, min(arguments.count, sys.maxsize)):
        if arguments.json:
            write_output(json.dumps(sentence, ensure_ascii=False) + "\n")
        else:
            write_output(sentence.removesuffix("\n") + ("\n\n" if "\n" in sentence else "\n"))
    return 0

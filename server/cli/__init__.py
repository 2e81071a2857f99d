"""The `gramserve` command.

Each subcommand is a module with `add_arguments(parser)` and `run_command(arguments)`. Its docstring is its
help: a summary line, then the epilog. All are imported at start-up, so slow imports belong inside those two
functions.
"""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence

from server.cli import check, convert, generate, sample, serve, tokenizer
from server.cli.command_parser import CommandParser

_SUBCOMMANDS = {
    "serve": serve,
    "generate": generate,
    "check": check,
    "sample": sample,
    "convert": convert,
    "tokenizer": tokenizer,
}


def build_parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="gramserve", description="Language model output that always matches a grammar or JSON schema."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _SUBCOMMANDS.items():
        summary, _, epilog = (module.__doc__ or "").partition("\n\n")
        subparser = subparsers.add_parser(
            name,
            add_arguments=module.add_arguments,
            help=summary,
            description=summary,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(run_command=module.run_command, parser=subparser)
    return parser


def _block_torch_import() -> None:
    """Only the engine process needs torch, but transformers would spend seconds on it to load a tokenizer."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if argv is None:  # running as the program, not called by one
        _block_torch_import()
        atexit.register(gc.freeze)  # the final garbage collection would scan every imported object
    try:
        return arguments.run_command(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141

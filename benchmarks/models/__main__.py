"""Times models on a CPU: decode steps, speculative decoding and start-up."""

import argparse
from pathlib import Path

from benchmarks.models.decoding import time_decoding, time_drafts
from benchmarks.models.shapes import HYBRID_SHAPE, SHAPES
from benchmarks.models.startup import time_startup


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    decode = commands.add_parser("decode", help="decode time over the time to read the active weights")
    decode.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    drafts = commands.add_parser("drafts", help="replayed extraction, with drafts on against off")
    drafts.add_argument("--shape", choices=SHAPES, default=HYBRID_SHAPE)
    drafts.add_argument("--requests", type=int, default=6)
    start = commands.add_parser("start", help="the server's start time and peak memory")
    start.add_argument("model", help="a hub name or a directory")
    start.add_argument("--source-trees", nargs="+", type=Path, default=[Path(__file__).parents[2]])
    arguments = parser.parse_args()
    if arguments.command == "decode":
        for shape in arguments.shapes:
            time_decoding(shape)
    elif arguments.command == "drafts":
        time_drafts(arguments.shape, arguments.requests)
    else:
        time_startup(arguments.model, [tree.resolve() for tree in arguments.source_trees])


if __name__ == "__main__":
    main()

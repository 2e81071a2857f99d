"""Counts correct answers under a constraint, beside the same prompt unconstrained and beside llama-server.

Runs the cases that RESULTS lacks on the servers that are given, then prints the table of all of RESULTS.
With no server, it only prints the table.
"""

import argparse
import asyncio
import hashlib
import json
from pathlib import Path

import aiohttp
from tqdm import tqdm

from benchmarks.accuracy.results import Result, append_result, format_report, load_results
from benchmarks.accuracy.scoring import Score, score_message, score_text
from benchmarks.accuracy.systems import GRAMSERVE, LLAMA_SERVER, UNCONSTRAINED, build_request, post_json
from benchmarks.accuracy.tasks import TASKS, Case, Json, sample_cases

_REQUEST_TIMEOUT_SECONDS = 1800


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a JSON Lines file to append to")
    parser.add_argument("--gramserve", metavar="URL", help="also serves the unconstrained requests")
    parser.add_argument("--llama-server", metavar="URL")
    parser.add_argument("--model", help="the table's name for the model that the servers run")
    parser.add_argument("--data", type=Path, help="function calls: `{id, messages, tools, calls}` a line")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--count", type=int, default=120, help="cases for each task (default: %(default)s)")
    parser.add_argument("--skip", type=int, default=0, help="omit the first cases, such as a tuning sample")
    parser.add_argument("--seed", type=int, default=0, help="selects the cases (default: %(default)s)")
    parser.add_argument("--concurrency", type=int, default=4, help="default: %(default)s")
    parser.add_argument(
        "--rerun", action="store_true", help="repeat gramserve's constrained requests, as after a code change"
    )
    arguments = parser.parse_args()
    if arguments.gramserve or arguments.llama_server:
        if not arguments.model:
            parser.error("--model is required with --gramserve or --llama-server")
        if not arguments.data and set(arguments.tasks) != {"extraction"}:
            parser.error("--data is required for the tasks `tools` and `response_format`")
    return arguments


def score_response(case: Case, response: Json) -> tuple[Score, Json | str]:
    """Returns the score and the output to record."""
    if "choices" not in response:
        return Score(False, False), response
    choice = response["choices"][0]
    if "message" in choice:
        return score_message(case, choice["message"]), choice["message"]
    return score_text(case, choice["text"]), choice["text"]


async def run_cases(arguments: argparse.Namespace, urls: dict[str, str]) -> None:
    stored = load_results(arguments.results)
    cases = [
        case
        for task in arguments.tasks
        for case in sample_cases(task, arguments.data, arguments.skip + arguments.count, arguments.seed)[
            arguments.skip :
        ]
    ]
    pending = iter(tqdm(cases, mininterval=10))

    async def run_case(session: aiohttp.ClientSession, system: str, case: Case) -> None:
        request = await build_request(session, urls[system], system, case)
        digest = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:16]
        key = (arguments.model, case.task, system, case.id)
        is_stored = key in stored and stored[key].request_digest == digest
        if is_stored and not (arguments.rerun and system == GRAMSERVE):
            return
        response = await post_json(session, urls[system] + request.path, request.body)
        score, output = score_response(case, response)
        append_result(arguments.results, Result(*key, digest, *score, output))

    async def run_worker(session: aiohttp.ClientSession) -> None:
        for case in pending:
            for system in urls:  # consecutively, so that the unconstrained request hits the prefix cache
                await run_case(session, system, case)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_REQUEST_TIMEOUT_SECONDS)) as session:
        await asyncio.gather(*(run_worker(session) for _ in range(arguments.concurrency)))


def main() -> None:
    arguments = parse_arguments()
    servers = {
        GRAMSERVE: arguments.gramserve,
        UNCONSTRAINED: arguments.gramserve,
        LLAMA_SERVER: arguments.llama_server,
    }
    if urls := {system: url.rstrip("/") for system, url in servers.items() if url}:
        asyncio.run(run_cases(arguments, urls))
    print(format_report(load_results(arguments.results)))


if __name__ == "__main__":
    main()

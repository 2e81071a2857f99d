"""Runs a JSON Lines file of prompts, concurrently, and writes the results in input order."""

import asyncio
import codecs
import json
from collections import Counter, deque
from contextlib import closing
from typing import Any

from pydantic_core import from_json
from tqdm import tqdm

from server.chat.service import Service
from server.cli.spec_factory import SpecFactory
from server.cli.terminal import (
    EXIT_CODE_NOT_A_SENTENCE,
    describe_decode_error,
    exit_with_error,
    print_warning,
    read_bytes,
    write_output,
)
from server.errors import RequestError

_MAX_CONCURRENCY = 256
_MAX_PENDING_RESULTS = 4096  # results that are buffered to preserve the input order

Line = tuple[int, bytes]  # the line number and the content


def read_lines(name: str) -> list[Line]:
    """Returns undecoded lines, so that invalid UTF-8 in one does not fail the others."""
    lines = [
        (line_number, line)
        for line_number, line in enumerate(read_bytes(name).splitlines(), 1)
        if not _is_blank(line)
    ]
    if not lines:
        exit_with_error(f"{name} has no prompts")
    first_error = ""
    for line_number, line in lines:
        try:
            _parse_line(line)
            return lines
        except RequestError as error:
            first_error = first_error or f"{name}:{line_number}: {error}"
    exit_with_error(
        f"{first_error} No line is valid: every line must contain one complete JSON string or object."
    )


def _is_blank(line: bytes) -> bool:
    return not line.decode("utf-8-sig", "replace").strip()


def _parse_line(line: bytes) -> dict[str, Any]:
    try:
        line.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"{describe_decode_error(error)}.") from None
    try:
        value = from_json(line.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"Not valid JSON: {str(error).replace('line 1 ', '')}.") from None
    if not isinstance(value, str | dict):
        raise RequestError("A line must be a JSON string or object.")
    return {"prompt": value} if isinstance(value, str) else value


async def run_batch(service: Service, spec_factory: SpecFactory, name: str, lines: list[Line]) -> int:
    """Returns the exit code. An engine error aborts the batch. Results already written remain valid."""
    semaphore = asyncio.Semaphore(_MAX_CONCURRENCY)
    pending_tasks: deque[asyncio.Task[dict[str, Any]]] = deque()
    finish_reason_counts: Counter[str] = Counter()
    progress = tqdm(total=len(lines), unit=" prompts", disable=None)

    async def run_line(line_number: int, line: bytes) -> dict[str, Any]:
        async with semaphore:
            result = {"line": line_number} | await _generate_result(service, spec_factory, line)
        progress.update()
        return result

    async def write_next_result() -> None:
        result = await pending_tasks.popleft()
        finish_reason_counts[result.get("finish_reason", "error")] += 1
        with tqdm.external_write_mode():
            write_output(json.dumps(result, ensure_ascii=False) + "\n")
            if "error" in result:
                print_warning(f"{name}:{result['line']}: {result['error']}")

    with progress:
        try:
            for line_number, line in lines:
                pending_tasks.append(asyncio.create_task(run_line(line_number, line)))
                if len(pending_tasks) >= _MAX_PENDING_RESULTS:
                    await write_next_result()
            while pending_tasks:
                await write_next_result()
        finally:
            for task in pending_tasks:
                task.cancel()
            await asyncio.gather(*pending_tasks, return_exceptions=True)
    error_count, truncated_count = finish_reason_counts["error"], finish_reason_counts["length"]
    if error_count or truncated_count:
        print_warning(f"of {len(lines)} prompts, {error_count} failed and {truncated_count} were truncated")
    return 1 if error_count else EXIT_CODE_NOT_A_SENTENCE if truncated_count else 0


async def _generate_result(service: Service, spec_factory: SpecFactory, line: bytes) -> dict[str, Any]:
    result: dict[str, Any] = {}
    try:
        fields = _parse_line(line)
        if "id" in fields:
            result["id"] = fields.pop("id")
        spec = spec_factory.create_spec(fields)
        with closing(await service.generate(spec)) as generation:
            (output,) = await generation.collect()
    except RequestError as error:
        return result | {"error": str(error)}
    if output.reasoning:
        result["reasoning"] = output.reasoning
    result |= {"text": output.text, "finish_reason": output.finish_reason}
    if spec.sampling.finish_in_time:
        result["steered"] = output.steered
    return result

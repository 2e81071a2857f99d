"""Streams requests to a server that speaks OpenAI's chat API, validates the replies and sums them up."""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp
import jsonschema
import numpy as np
from referencing import Registry

from benchmarks.serving.workloads import Case


@dataclass(frozen=True)
class Load:
    url: str = "http://127.0.0.1:8000/v1"
    model: str = "default"
    api_key: str = "unused"
    concurrency: int = 16
    seconds: float = 600  # the run stops after this long
    max_tokens: int = 256
    temperature: float = 0.0
    free: bool = False  # send no schema


@dataclass
class Result:
    case: Case
    sent_at: float
    outcome: str = "unfinished"  # or a finish reason, "rejected" or "failed"
    detail: str = ""
    text: str = ""
    arrivals: list[float] = field(default_factory=list)  # of each piece of text
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Run(NamedTuple):
    results: list[Result]
    seconds: float


def build_request_body(case: Case, load: Load) -> dict[str, Any]:
    body = {
        "model": load.model,
        "messages": [{"role": "user", "content": case.prompt}],
        "temperature": load.temperature,
        "max_tokens": load.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if not load.free:
        described = {"name": "document", "schema": case.schema, "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    return body


async def read_response(response: aiohttp.ClientResponse, result: Result) -> None:
    if response.status != 200:
        result.outcome = "rejected" if response.status == 400 else "failed"
        result.detail = await response.text()
        return
    finish_reason = None
    async for line in response.content:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line[6:])
        if "error" in chunk:
            result.detail = str(chunk["error"])
            break
        for choice in chunk["choices"]:
            if piece := choice["delta"].get("content"):
                result.text += piece
                result.arrivals.append(time.perf_counter())
            finish_reason = choice.get("finish_reason") or finish_reason
        if usage := chunk.get("usage"):
            result.prompt_tokens, result.completion_tokens = (
                usage["prompt_tokens"],
                usage["completion_tokens"],
            )
    result.outcome = finish_reason or "failed"


async def run_load(cases: Iterable[Case], load: Load, until: Awaitable[object] | None = None) -> Run:
    """Each client sends its next request when its last one ends. `until` may end the run early."""
    results: list[Result] = []
    waiting = iter(cases)

    async def client(session: aiohttp.ClientSession) -> None:
        for case in waiting:
            result = Result(case, time.perf_counter())
            results.append(result)
            try:
                url = f"{load.url.rstrip('/')}/chat/completions"
                async with session.post(url, json=build_request_body(case, load)) as response:
                    await read_response(response, result)
            except aiohttp.ClientError as error:
                result.outcome, result.detail = "failed", str(error)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {load.api_key}"},
    ) as session:
        start = time.perf_counter()
        work = [asyncio.gather(*(client(session) for _ in range(load.concurrency)))]
        work += [asyncio.ensure_future(until)] if until else []
        done, rest = await asyncio.wait(work, timeout=load.seconds, return_when=asyncio.FIRST_COMPLETED)
        seconds = time.perf_counter() - start
        for each in rest:
            each.cancel()
        await asyncio.gather(*rest, return_exceptions=True)
        for each in done:
            each.result()
        return Run(results, seconds)


def validate_result(result: Result) -> tuple[str, str]:
    """Returns "valid", "invalid" or "unchecked", and the reason."""
    schema = result.case.schema
    try:
        document = json.loads(result.text)
    except ValueError as error:
        return "invalid", str(error)
    latest = jsonschema.Draft202012Validator
    try:
        validator = jsonschema.validators.validator_for(schema, default=latest)
        # An empty registry, or jsonschema would fetch remote references.
        validator(schema, format_checker=latest.FORMAT_CHECKER, registry=Registry()).validate(document)
    except jsonschema.ValidationError as error:
        return "invalid", f"{error.json_path}: {error.message}"
    except Exception as error:  # jsonschema cannot read the schema, such as a pattern that `re` lacks
        return "unchecked", repr(error)
    return "valid", ""


def compute_percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {f"p{rank}": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in (50, 99)}


def summarize(run: Run) -> dict[str, Any]:
    """Also prints each request that went wrong."""
    results, seconds = run
    counts = Counter(
        dict.fromkeys(["stop", "length", "rejected", "failed", "unfinished", "valid", "invalid"], 0)
    )
    right_values = 0
    for result in results:
        counts[result.outcome] += 1
        verdict, detail = result.outcome, result.detail
        if result.outcome == "stop":
            verdict, detail = validate_result(result)
            counts[verdict] += 1
        if verdict == "valid" and result.case.answer:
            right_values += sum(
                item in result.case.answer.items() for item in json.loads(result.text).items()
            )
        if detail:
            print(f"{verdict} {result.case.name}: {detail[:300]} {result.text[:300]!r}", file=sys.stderr)
    asked_values = sum(len(result.case.answer or ()) for result in results)
    # A reply that the time limit cut off has no usage.
    tokens = sum(result.completion_tokens or len(result.arrivals) for result in results)
    return {
        "requests": len(results),
        **counts,
        "share_of_values_right": round(right_values / asked_values, 3) if asked_values else None,
        "seconds": round(seconds, 2),
        "prompt_tokens": sum(result.prompt_tokens for result in results),
        "completion_tokens": tokens,
        "valid_documents_per_second": round(counts["valid"] / seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        "first_token_ms": compute_percentiles_ms(
            [result.arrivals[0] - result.sent_at for result in results if result.arrivals]
        ),
        # As the client sees it: a piece may hold several tokens.
        "between_tokens_ms": compute_percentiles_ms(
            [later - earlier for result in results for earlier, later in pairwise(result.arrivals)]
        ),
    }

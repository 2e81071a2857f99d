"""Runs the soak's clients against a server, and evaluates its conditions."""

import asyncio
import io
import json
import statistics
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import aiohttp
import psutil

from benchmarks.server_process import ServerProcess, start_server
from benchmarks.soak.requests import RESPONSES, Case, generate_largest_cases, generate_mixed_cases

RESPONSE_TIMEOUT_SECONDS = 300
MEMORY_SAMPLES = 20
MAX_GROWTH_MIB = 10  # the most that a process may grow over the second half of a run
MIN_REQUESTS_FOR_MEMORY = 5000  # before that, caches are still filling


@dataclass(frozen=True)
class SoakOptions:
    request_count: int
    client_count: int
    max_context: int
    seed: int = 0
    expects_preemption: bool = True
    starts_with_largest: bool = False  # first send the requests that need the most device memory


@dataclass
class SoakResults:
    outcomes: Counter = field(default_factory=Counter)  # by kind of request, and status or "cancelled"
    errors: defaultdict = field(default_factory=lambda: defaultdict(list))  # by the condition that they break
    checked_texts: int = 0
    memory: list = field(default_factory=list)  # requests done, and MiB by process


def read_finished_texts(case: Case, response_text: str) -> list[str]:
    """The texts and call arguments that ended by themselves. Raises ValueError on an error frame."""
    if case.path == RESPONSES:
        body = json.loads(response_text)
        parts = [part for item in body["output"] for part in item["content"]]
        return [part["text"] for part in parts] if body["status"] == "completed" else []
    frames = [response_text]
    if case.body.get("stream"):
        *frames, last = (
            line[len("data: ") :] for line in response_text.split("\n") if line.startswith("data: ")
        )
        if last != "[DONE]":
            raise ValueError(last)
    texts, finished = defaultdict(str), []
    for choice in (choice for frame in frames for choice in json.loads(frame)["choices"]):
        message = choice.get("message") or choice.get("delta") or {}
        arguments = "".join(call["function"].get("arguments", "") for call in message.get("tool_calls") or ())
        texts[choice["index"]] += arguments or message.get("content") or choice.get("text", "")
        if choice["finish_reason"] in ("stop", "tool_calls"):
            finished.append(texts[choice["index"]])
    return finished


async def send(session: aiohttp.ClientSession, kind: str, case: Case, results: SoakResults) -> None:
    body = case.body if isinstance(case.body, bytes) else json.dumps(case.body).encode()
    try:
        async with asyncio.timeout(case.disconnect_after or RESPONSE_TIMEOUT_SECONDS):
            async with session.post(case.path, data=io.BytesIO(body)) as response:
                status, response_text = response.status, await response.text()
    except (TimeoutError, aiohttp.ClientError) as error:
        has_disconnected = case.disconnect_after and isinstance(error, TimeoutError)
        results.outcomes[kind, "cancelled" if has_disconnected else "unanswered"] += 1
        if not has_disconnected:
            results.errors["answered"].append(f"{kind}: {error!r}")
        return
    results.outcomes[kind, str(status)] += 1
    if status != case.status:
        results.errors["5xx" if status >= 500 else "status"].append(f"{kind}: {status} {response_text}")
    elif status == 200:
        try:
            texts = read_finished_texts(case, response_text)
        except ValueError as error:
            return results.errors["5xx"].append(f"{kind}: a stream ended with {error}")
        if case.is_valid:
            results.checked_texts += len(texts)
            results.errors["valid"] += [f"{text!r} for {body}" for text in texts if not case.is_valid(text)]


def measure_resident_mib(process: psutil.Process) -> float:
    """Without mapped files, which the system takes back and reads again as it likes."""
    memory = process.memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def read_memory(server: ServerProcess) -> dict[str, float]:
    """Compile workers come and go, so the largest stands for them."""
    front_end = server.process
    engine = next(
        child for child in front_end.children() if "server.engine.process.worker" in child.cmdline()
    )
    others = []
    for process in set(front_end.children(recursive=True)) - {engine}:
        with suppress(psutil.Error):
            others.append(measure_resident_mib(process))
    return {
        "front end": measure_resident_mib(front_end),
        "engine": measure_resident_mib(engine),
        "largest worker": max(others),
    }


async def run_clients(server: ServerProcess, options: SoakOptions) -> tuple[SoakResults, dict]:
    """Also returns the engine's stats, once it is idle."""
    results, count = SoakResults(), options.request_count
    cases = chain(
        generate_largest_cases(options.max_context) if options.starts_with_largest else (),
        generate_mixed_cases(count, options.max_context, options.seed),
    )

    async def client() -> None:
        for kind, case in cases:
            await send(session, kind, case, results)
            if (done := results.outcomes.total()) % max(count // MEMORY_SAMPLES, 1) == 0:
                results.memory.append((done, sizes := read_memory(server)))
                print(
                    f"{done:6}",
                    *(f"{name} {size:6.1f} MiB" for name, size in sizes.items()),
                    sep="  ",
                    flush=True,
                )

    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client() for _ in range(options.client_count)))
        for _ in range(100):
            async with session.get("/health") as response:
                stats = (await response.json())["engine"]
            if not stats["running"] and not stats["waiting"]:
                break
            await asyncio.sleep(0.05)
    return results, stats


def fit_memory_growth(samples: list) -> dict[str, float]:
    """MiB over the second half, by a line fitted to it."""
    done, sizes = zip(*samples[len(samples) // 2 :], strict=True)
    slopes = {
        name: statistics.linear_regression(done, [sample[name] for sample in sizes])[0] for name in sizes[0]
    }
    return {name: slope * done[-1] / 2 for name, slope in slopes.items()}


def evaluate_conditions(
    results: SoakResults, stats: dict, log: str, expects_preemption: bool
) -> dict[str, bool]:
    errors = results.errors
    # The log also has the statuses of requests whose clients had left.
    statuses = [json.loads(line)["status"] for line in log.splitlines() if line.startswith("{")]
    checked, pages = results.checked_texts, f"{stats['free_pages']} of {stats['total_pages']}"
    conditions = {
        "every request answered or cancelled": not errors["answered"],
        "every status as expected": not errors["status"],
        f"no finished output invalid ({checked} checked)": checked > 0 and not errors["valid"],
        "no 5xx, error frame or traceback": not (errors["5xx"] or max(statuses) >= 500 or "Traceback" in log),
        f"{stats['preemptions']} preemptions": stats["preemptions"] > 0 or not expects_preemption,
        f"all pages free ({pages})": stats["free_pages"] == stats["total_pages"] and not stats["waiting"],
    }
    if results.outcomes.total() >= MIN_REQUESTS_FOR_MEMORY:
        for name, growth in fit_memory_growth(results.memory).items():
            conditions[f"memory flat: {name} ({growth:+.1f} MiB over the second half)"] = (
                growth < MAX_GROWTH_MIB
            )
    return conditions


def run_soak(server_arguments: list[str], options: SoakOptions) -> bool:
    """Prints the results, and returns whether every condition holds."""
    with start_server([*server_arguments, "--max-context", str(options.max_context)]) as server:
        started = time.monotonic()
        results, stats = asyncio.run(run_clients(server, options))
        print(f"\n{results.outcomes.total()} requests in {time.monotonic() - started:.0f} s\n{stats}")
        conditions = evaluate_conditions(
            results, stats, server.log_path.read_text(), options.expects_preemption
        )
        log = [line for line in server.log_path.read_text().splitlines() if not line.startswith("{")]

    for (kind, outcome), count in sorted(results.outcomes.items()):
        print(f"{count:6}  {kind}: {outcome}")
    for errors in results.errors.values():
        for error in errors[:5]:
            print(error[:1000])
    for condition, holds in conditions.items():
        print("ok    " if holds else "FAILED", condition)
    if options.request_count < MIN_REQUESTS_FOR_MEMORY:
        print(f"Memory is evaluated only from {MIN_REQUESTS_FOR_MEMORY} requests on.")
    if not all(conditions.values()):
        print("The server's log, without its request lines:", *log[-60:], sep="\n")
    return all(conditions.values())

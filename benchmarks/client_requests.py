"""Replays recorded client requests against a server, and checks each response with the OpenAI SDK's types.

    python benchmarks/client_requests.py requests.jsonl http://127.0.0.1:8000

Each line has `method`, `path` and `body`, and may have `client` and `what` to name it. The exit status
is 1 if any response fails. A 400 for an id that this server never stored is expected.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from openai.pagination import SyncPage
from openai.types import Completion, CompletionChoice, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_UNKNOWN_ID_CODES = ("previous_response_not_found", "item_not_found")


class _UnfinishedChoice(CompletionChoice):
    finish_reason: None


class _CompletionChunk(Completion):
    """The SDK has no type for these: it reads them as a `Completion`, whose choices have all finished."""

    choices: list[CompletionChoice | _UnfinishedChoice]


_BODY_AND_EVENT_TYPES = {
    "/v1/chat/completions": (TypeAdapter(ChatCompletion), TypeAdapter(ChatCompletionChunk)),
    "/v1/completions": (TypeAdapter(Completion), TypeAdapter(_CompletionChunk)),
    "/v1/responses": (TypeAdapter(Response), TypeAdapter(ResponseStreamEvent)),
    "/v1/models": (TypeAdapter(SyncPage[Model]), None),
}


def parse_stream_frames(text: str) -> list[str]:
    """Returns the JSON of each event."""
    lines = (line for line in text.split("\n") if line.startswith("data: ") and line != "data: [DONE]")
    return [line.removeprefix("data: ") for line in lines]


def validate_response(path: str, response: httpx.Response) -> None:
    """Raises ValueError unless the response is a success of the route's type, with no coercion."""
    if response.status_code != 200:
        raise ValueError(f"{response.status_code} {response.text}")
    body_type, event_type = _BODY_AND_EVENT_TYPES.get(path) or (TypeAdapter(Model), None)
    if not response.headers["content-type"].startswith("text/event-stream"):
        body_type.validate_json(response.content, strict=True)
        return
    frames = parse_stream_frames(response.text)
    for frame in frames:
        event_type.validate_json(frame, strict=True)
    last = json.loads(frames[-1])
    if last.get("type") not in ("response.completed", "response.incomplete") and not response.text.endswith(
        "data: [DONE]\n\n"
    ):
        raise ValueError(f"The stream ends with {last}")


def replay_request(http: httpx.Client, record: dict, max_tokens: int | None) -> tuple[str, str]:
    """Returns the outcome and its reason."""
    body = record.get("body")
    if body and max_tokens and all(body.get(name) is None for name in _TOKEN_LIMIT_FIELDS):
        body = body | {"max_tokens": max_tokens}
    try:
        response = http.request(record["method"], record["path"], json=body)
        if response.status_code == 400:
            error = response.json()["error"]
            if error["code"] in _UNKNOWN_ID_CODES:
                return "rejected as expected", error["message"]
        validate_response(record["path"], response)
    except (ValueError, httpx.HTTPError) as error:
        return "failed", str(error)
    return "valid", ""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("requests", type=Path, help="a JSON Lines file")
    parser.add_argument("url", help="the server's URL, with or without /v1")
    parser.add_argument(
        "--max-tokens", type=int, help="token limit for requests that set none, for a slow machine"
    )
    parser.add_argument("--clients", type=int, default=4, help="concurrent requests")
    options = parser.parse_args()

    lines = options.requests.read_text(encoding="utf-8-sig").split("\n")
    records = {number: json.loads(line) for number, line in enumerate(lines, 1) if line.strip()}
    outcomes = Counter()
    base_url = options.url.rstrip("/").removesuffix("/v1")
    with httpx.Client(base_url=base_url, timeout=None) as http, ThreadPoolExecutor(options.clients) as pool:
        results = pool.map(lambda record: replay_request(http, record, options.max_tokens), records.values())
        for (number, record), (outcome, reason) in zip(records.items(), results, strict=True):
            outcomes[outcome] += 1
            if reason:
                name = f"{record.get('client', '')} {record.get('what', '')}".strip()
                print(f"line {number} ({name}): {outcome}: {reason[:500]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())

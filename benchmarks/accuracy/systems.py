"""The request that each compared system gets for a case."""

import json
from typing import NamedTuple

import aiohttp

from benchmarks.accuracy.tasks import Case, Json

GRAMSERVE, UNCONSTRAINED, LLAMA_SERVER = SYSTEMS = ("gramserve", "unconstrained", "llama-server")
_CHAT_PATH = "/v1/chat/completions"


class Request(NamedTuple):
    path: str
    body: Json
    prompt_tokens: list[int] | None = None  # the server's rendering, so that a changed prompt is run again


async def post_json(session: aiohttp.ClientSession, url: str, body: Json) -> Json:
    """Returns the body of a 200 or 400 response, or of llama-server's 500 for output that it cannot parse."""
    async with session.post(url, json=body) as response:
        if response.status not in (400, 500):
            response.raise_for_status()
        return await response.json()


async def build_request(session: aiohttp.ClientSession, url: str, system: str, case: Case) -> Request:
    sampling = {"temperature": 0, "max_tokens": case.max_tokens}
    body = sampling | {"messages": case.messages}
    if case.tools is not None:
        body["tools"] = [{"type": "function", "function": tool} for tool in case.tools]
    else:
        body["response_format"] = {"type": "json_schema", "json_schema": case.output_schema}
    if system == LLAMA_SERVER:
        return Request(_CHAT_PATH, body | {"messages": _paste_schema(case)})
    tokens = (await post_json(session, f"{url}/tokenize", body)).get("tokens")
    if system == UNCONSTRAINED:
        return Request("/v1/completions", sampling | {"prompt": tokens})
    return Request(_CHAT_PATH, body, tokens)


def _paste_schema(case: Case) -> list[Json]:
    """llama-server does not show an output schema to the model, so its callers write it into the prompt."""
    if case.output_schema is None:
        return case.messages
    lines = [
        case.output_schema.get("description"),
        "Reply with JSON that follows this JSON Schema:",
        json.dumps(case.output_schema["schema"], ensure_ascii=False),
    ]
    instruction = "\n".join(filter(None, lines))
    *earlier, last = case.messages
    return [*earlier, last | {"content": f"{instruction}\n\n{last['content']}"}]

"""The stored records of a response: its body, its output items, and the conversation through its end.

Each conversation is a full copy, so it outlives the earlier responses. The body's record starts with a line
that lists the keys of its items, so deletion needs no parsing. Everything else is JSON.
"""

from collections.abc import Sequence

from starlette.exceptions import HTTPException

from server.api.parsing import Json
from server.api.protocols.responses.items import InputItem
from server.api.response_store import TenantStore


async def save_response(
    store: TenantStore, response_id: str, body: list[str], history: bytes, output: list[Json]
) -> None:
    """`body` is in fragments. `history` is the items before `output`, joined with commas."""
    items = {f"item:{item['id']}": InputItem.read(item).to_record() for item in output}
    conversation = b",".join(filter(None, [history, *items.values()]))
    record = b"".join(fragment.encode() for fragment in [" ".join(items), "\n", *body])
    await store.put(
        {f"body:{response_id}": record, f"conversation:{response_id}": b"[%b]" % conversation, **items}
    )


async def load_conversation(store: TenantStore, response_id: str) -> bytes | None:
    return (await store.get([f"conversation:{response_id}"]))[0]


async def load_items(store: TenantStore, item_ids: Sequence[str]) -> list[bytes | None]:
    return await store.get([f"item:{item_id}" for item_id in item_ids])


async def load_body(store: TenantStore, response_id: str) -> bytes:
    return (await _load_record(store, response_id))[1]


async def _load_record(store: TenantStore, response_id: str) -> tuple[list[str], bytes]:
    """Returns the keys of the response's items, and its body."""
    (record,) = await store.get([f"body:{response_id}"])
    if record is None:
        raise HTTPException(404, f"No response with the id `{response_id}` is stored.")
    item_keys, _, body = record.partition(b"\n")
    return item_keys.decode().split(), body


async def delete_response(store: TenantStore, response_id: str) -> None:
    keys = [f"body:{response_id}", f"conversation:{response_id}"]
    try:
        keys += (await _load_record(store, response_id))[0]
    finally:  # the body may have been evicted before the conversation
        await store.delete(keys)

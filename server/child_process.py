"""Message framing and parent-death detection for the engine process and the compile workers.

A frame is a payload prefixed with its length. Payloads are pickles, which is safe because both ends are this
program and the pipes are private.
"""

import asyncio
import multiprocessing
import os
import pickle
import struct
import threading
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

_LENGTH_PREFIX = struct.Struct("<Q")
_PARENT_POLL_INTERVAL_SECONDS = 0.5


def encode_frame(payload: bytes) -> bytes:
    return _LENGTH_PREFIX.pack(len(payload)) + payload


def encode_message(message: object) -> bytes:
    return encode_frame(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """Returns the payload. Raises `EOFError` if the stream ends first."""
    (length,) = _LENGTH_PREFIX.unpack(await reader.readexactly(_LENGTH_PREFIX.size))
    return await reader.readexactly(length)


def iter_messages(stream: BinaryIO) -> Iterator[Any]:
    """Yields each unpickled message until `stream` ends. Blocks between messages."""
    while prefix := stream.read(_LENGTH_PREFIX.size):
        yield pickle.loads(stream.read(*_LENGTH_PREFIX.unpack(prefix)))


def exit_on_parent_death() -> None:
    """Starts a thread that exits this process when the process that started it dies.

    End-of-file on the command pipe is not sufficient: a busy child does not read it, and a process that the
    parent forked may hold it open.
    """
    threading.Thread(target=_monitor_parent, args=(os.getppid(),), daemon=True).start()


def _monitor_parent(parent_pid: int) -> None:
    if parent := multiprocessing.parent_process():  # `parent_pid` is the fork server, which outlives it
        parent.join()
    else:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)

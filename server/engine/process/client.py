"""The front end's handle on an engine in a child process. Imports no torch."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any

from server.child_process import encode_message, read_frame
from server.engine.process.messages import Abort, Submit, Update
from server.engine.protocol import EngineConfig, EngineError, EngineStats, Event, Failure, ModelInfo, Request
from server.errors import QueueFullError

logger = logging.getLogger(__name__)

# By default OpenMP threads spin-wait for milliseconds. If another process preempts one thread, the others
# spin for that long in every matmul, and a forward pass becomes many times slower.
ENGINE_ENVIRONMENT_DEFAULTS = {"GOMP_SPINCOUNT": "5000"}


class EngineClient:
    """Not thread-safe: use it from one event loop."""

    def __init__(self, config: EngineConfig, hang_timeout_seconds: float = 300) -> None:
        """The engine is killed if it has requests and completes no step within `hang_timeout_seconds`."""
        self.config = config
        self._hang_timeout_seconds = hang_timeout_seconds
        self.alive = False
        self.stats = EngineStats(running=0, waiting=0, free_pages=0, total_pages=0, preemptions=0)
        self._request_ids = itertools.count()
        self._callbacks: dict[int, Callable[[Event], None]] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._receive_task: asyncio.Task[None] | None = None
        self._received_update = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> ModelInfo:
        """Returns once the model is loaded. Raises `EngineError` with the cause."""
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "server.engine.process.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={**ENGINE_ENVIRONMENT_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C then signals only the parent, which drains before it kills the engine. A new session
            # would do that too, but Linux autogroup scheduling would then ignore a compile's niceness.
            preexec_fn=os.setpgrp,
        )
        try:
            self._send_message(self.config)
            model_info = await self._receive_message()
            if isinstance(model_info, EngineError):
                raise model_info
            self._dispatch_update(await self._receive_message())
        except BaseException as error:
            await self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise EngineError(
                    f"The engine process exited with status {process.returncode} while loading the model."
                ) from None
            raise
        self.alive = True
        self._receive_task = asyncio.create_task(self._run_receive_loop())
        return model_info

    def new_request_id(self) -> int:
        return next(self._request_ids)

    def submit(self, requests: list[Request], on_event: Callable[[Event], None]) -> None:
        """Never blocks. The event loop later calls `on_event` with every event of `requests`, in order.

        Raises `QueueFullError`. A queue below capacity accepts any batch, so that a large one never starves.
        """
        if len(self._callbacks) >= self.config.max_sequences + self.config.max_queue:
            raise QueueFullError(f"The server is busy with {len(self._callbacks)} sequences.")
        if self.alive:
            self._send_message(Submit(requests))
        else:
            asyncio.get_running_loop().call_soon(self._fail_open_requests)
        self._callbacks.update((request.id, on_event) for request in requests)

    def abort(self, request_ids: Iterable[int]) -> None:
        """Frees the requests' pages and discards their remaining events. Ignores unknown ids."""
        open_ids = [
            request_id for request_id in request_ids if self._callbacks.pop(request_id, None) is not None
        ]
        if open_ids and self.alive:
            self._send_message(Abort(open_ids))

    async def close(self) -> None:
        """Kills the process. Open requests get a `Failure`."""
        self.alive = False
        await self._kill_process()
        if self._receive_task:
            await self._receive_task

    async def wait_until_stopped(self) -> str:
        """Returns the cause of the process's exit, such as "signal SIGKILL" or "status 1"."""
        assert self._receive_task and self._process
        await asyncio.shield(self._receive_task)
        status = self._process.returncode or 0
        return f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"

    async def _run_receive_loop(self) -> None:
        watchdog = asyncio.create_task(self._kill_if_hung())
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._dispatch_update(await self._receive_message())
        finally:
            watchdog.cancel()
            self.alive = False
            self._fail_open_requests()
            await self._kill_process()

    async def _kill_if_hung(self) -> None:
        while True:
            self._received_update, had_requests = False, bool(self._callbacks)
            await asyncio.sleep(self._hang_timeout_seconds)
            if had_requests and not self._received_update:
                logger.error("The engine completed no step in %g s", self._hang_timeout_seconds)
                return await self._kill_process()

    async def _kill_process(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()  # it has no state to persist
            await self._process.wait()

    def _dispatch_update(self, update: Update) -> None:
        self.stats, self._received_update = update.stats, True
        for event in update.events:
            self._dispatch_event(event)

    def _dispatch_event(self, event: Event) -> None:
        if (on_event := self._callbacks.get(event.request_id)) is None:  # the request was aborted
            return
        if isinstance(event, Failure) or event.finish_reason:
            del self._callbacks[event.request_id]
        try:
            on_event(event)
        except Exception:
            logger.exception("The event callback of request %d failed", event.request_id)
            self.abort([event.request_id])

    def _fail_open_requests(self) -> None:
        for request_id in list(self._callbacks):
            self._dispatch_event(Failure(request_id, "The engine is not running.", caused_by_request=False))

    def _send_message(self, message: object) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(encode_message(message))

    async def _receive_message(self) -> Any:
        assert self._process and self._process.stdout
        return pickle.loads(await read_frame(self._process.stdout))

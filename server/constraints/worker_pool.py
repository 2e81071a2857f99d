"""Schedules calls of unknown cost on compile workers, as a multilevel feedback queue."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from server import limits
from server.constraints.worker import CompileWorker
from server.errors import QueueFullError, ServiceError


class CallResult(NamedTuple):
    pickled: bytes  # the return value or a `RequestError`
    was_slow: bool  # the call exceeded the first tier's time limit


class _Tier:
    """Alternates between FIFO and LIFO order, so that no waiter starves and a burst delays no new call."""

    def __init__(self, time_limit: float, worker_count: int) -> None:
        self.time_limit = time_limit  # CPU seconds
        self.free_slot_count = worker_count
        self.waiters: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._is_lifo = False

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        self.waiters[slot_granted := asyncio.Event()] = None
        self._grant_slot()
        try:
            await slot_granted.wait()
            yield
        finally:
            self.waiters.pop(slot_granted, None)
            self.free_slot_count += slot_granted.is_set()
            self._grant_slot()

    def _grant_slot(self) -> None:
        if self.free_slot_count and self.waiters:
            self.free_slot_count -= 1
            self._is_lifo = not self._is_lifo
            self.waiters.popitem(last=self._is_lifo)[0].set()


class CompileWorkerPool:
    """See `limits.COMPILE_TIERS`."""

    def __init__(self) -> None:
        self._tiers = [_Tier(time_limit, worker_count) for time_limit, worker_count in limits.COMPILE_TIERS]
        self._idle_workers: list[CompileWorker] = []
        self._busy_workers: set[CompileWorker] = set()
        self._is_closed = False

    async def start(self) -> None:
        """Starts the fork server and one worker, so that the first request does not wait for imports."""
        self._idle_workers.append(await CompileWorker.start())

    def close(self) -> None:
        """Running and waiting calls raise `ServiceError`."""
        self._is_closed = True
        for worker in (*self._idle_workers, *self._busy_workers):
            worker.kill()
        self._idle_workers.clear()

    async def run_call(self, call: bytes, param: str) -> CallResult:
        """Cancellation kills the worker. Errors are attributed to the request field `param`."""
        worker: CompileWorker | None = None
        try:
            for tier_index, tier in enumerate(self._tiers):
                if worker and not tier.free_slot_count:
                    # The call restarts when it gets a slot, because a suspended worker would hold its memory.
                    self._kill_worker(worker)
                    worker = None
                    if len(tier.waiters) >= limits.MAX_WAITING_COMPILES:
                        raise QueueFullError(f"`{param}` is slow to compile, and the compile queue is full.")
                async with tier.acquire_slot():
                    if worker is None:
                        worker = await self._acquire_worker()
                        *checkpoints, time_limit = (later.time_limit for later in self._tiers[tier_index:])
                        worker.submit_call(call, param, checkpoints, time_limit)
                    if tier_index:
                        worker.lower_priority()
                    if pickled := await worker.read_report():
                        break
            if worker and not tier_index:
                self._busy_workers.remove(worker)
                self._idle_workers.append(worker)
                worker = None
            return CallResult(pickled, was_slow=tier_index > 0)
        finally:
            if worker:
                self._kill_worker(worker)

    async def _acquire_worker(self) -> CompileWorker:
        self._idle_workers[:] = [worker for worker in self._idle_workers if worker.is_alive]
        if not self._idle_workers and not self._is_closed:
            await self.start()
        if self._is_closed:
            self.close()  # the first `close` may have run while that worker was starting
            raise ServiceError("The server is stopping.")
        self._busy_workers.add(worker := self._idle_workers.pop())
        return worker

    def _kill_worker(self, worker: CompileWorker) -> None:
        self._busy_workers.remove(worker)
        worker.kill()

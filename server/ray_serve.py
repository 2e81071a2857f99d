"""The server as a Ray Serve application, `server.ray_serve:app`. Requires the `ray` extra.

Each replica runs the app of `gramserve serve`, configured by the same environment variables. Ray routes the
requests, and replaces replicas that die.
"""

import asyncio
import gc
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from cachetools import TTLCache
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayActorError

from server.api.response_store import MemoryStore
from server.api.run import ERROR_FLUSH_TIMEOUT_SECONDS, open_app
from server.config import ServerSettings

_HEALTH_CHECK_INTERVAL_SECONDS = 2
# Disables Ray's limit, which defaults to 5: a replica has its own admission control, and returns 429.
_MAX_ONGOING_REQUESTS = 100_000


@serve.deployment(max_ongoing_requests=_MAX_ONGOING_REQUESTS, ray_actor_options={"num_cpus": 0})
class Shared(MemoryStore):
    """The actor that holds the stored responses and the metrics of all replicas."""

    def __init__(self) -> None:
        super().__init__()
        self._metrics: TTLCache[str, list[Metric]] = TTLCache(
            _MAX_ONGOING_REQUESTS, 10 * _HEALTH_CHECK_INTERVAL_SECONDS
        )

    async def put_metrics(self, replica: str, metrics: list[Metric]) -> None:
        self._metrics[replica] = metrics

    async def get_metrics(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for replica, metrics in self._metrics.items():
            for metric in metrics:
                family = merged.setdefault(
                    metric.name, Metric(metric.name, metric.documentation, metric.type)
                )
                for sample in metric.samples:
                    family.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
        return list(merged.values())


class _SharedStore:
    """A `ResponseStore`. Ray replaces a dead actor with an empty one, so an actor error is a cache miss."""

    def __init__(self, shared_actor: Any) -> None:
        self._shared_actor = shared_actor

    async def get(self, tenant: str, ids: Sequence[str]) -> list[bytes | None]:
        with suppress(RayActorError):
            return await self._shared_actor.get.remote(tenant, ids)
        return [None] * len(ids)

    async def put(self, tenant: str, values: Mapping[str, bytes]) -> None:
        with suppress(RayActorError):
            await self._shared_actor.put.remote(tenant, values)

    async def delete(self, tenant: str, ids: Sequence[str]) -> None:
        with suppress(RayActorError):
            await self._shared_actor.delete.remote(tenant, ids)


@serve.deployment(
    max_ongoing_requests=_MAX_ONGOING_REQUESTS,
    health_check_period_s=_HEALTH_CHECK_INTERVAL_SECONDS,
    graceful_shutdown_timeout_s=30,
)
@serve.ingress()
class Replica:
    async def __init__(self, shared_actor: Any) -> None:  # type: ignore[misc]  # Ray awaits it
        settings = ServerSettings.load()
        # Otherwise multiprocessing imports Ray's main script, and all of Ray, into every compile worker.
        vars(sys.modules["__main__"]).pop("__file__", None)
        self._shared_actor = shared_actor
        self._exit_stack = AsyncExitStack()
        self._service, self._app = await self._exit_stack.enter_async_context(
            open_app(settings, _SharedStore(shared_actor))
        )
        # A scrape reaches an arbitrary replica, so every replica reports the metrics of all.
        self._read_local_metrics = self._app.state.read_metrics
        self._app.state.read_metrics = shared_actor.get_metrics.remote
        self._engine_monitor_task = asyncio.create_task(self._exit_on_engine_death())
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        """Ray calls this every `_HEALTH_CHECK_INTERVAL_SECONDS`."""
        replica = serve.get_replica_context().replica_id.unique_id
        self._shared_actor.put_metrics.remote(replica, await self._read_local_metrics())

    async def _exit_on_engine_death(self) -> None:
        """Ray stops routing to a dead replica immediately, but to an unhealthy one after three checks."""
        exit_cause = await self._service.engine.wait_until_stopped()
        print(f"The engine process exited with {exit_cause}.", file=sys.stderr, flush=True)
        self._service.compiler.close()
        await asyncio.sleep(ERROR_FLUSH_TIMEOUT_SECONDS)
        os._exit(1)

    async def __del__(self) -> None:
        self._engine_monitor_task.cancel()
        await self._exit_stack.aclose()


app = Replica.bind(Shared.bind())  # type: ignore[attr-defined]

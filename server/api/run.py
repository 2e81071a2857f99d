"""Runs the app on uvicorn, from loading the model to the exit of the last child process."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import uvicorn
from fastapi import FastAPI

from server.api.app import AccessConfig, create_app
from server.api.connections import BoundedHttpProtocol, configure_connection_limits
from server.api.middleware.access_log import request_log
from server.api.response_store import ResponseStore
from server.chat.service import Service, open_service
from server.config import ServerSettings
from server.engine.protocol import EngineError

_KEEP_ALIVE_TIMEOUT_SECONDS = 75  # longer than the timeouts of clients and proxies, so that they close first
ERROR_FLUSH_TIMEOUT_SECONDS = 1  # for sending error responses to aborted requests
_SIGNAL_POLL_INTERVAL_SECONDS = 0.1


@asynccontextmanager
async def open_app(
    settings: ServerSettings, store: ResponseStore | None = None
) -> AsyncIterator[tuple[Service, FastAPI]]:
    """Loads the model and builds the app, for uvicorn or for a Ray Serve replica."""
    if not settings.no_request_log:
        request_log.addHandler(logging.StreamHandler())
        request_log.setLevel(logging.INFO)
        request_log.propagate = False
    max_open_requests = settings.max_sequences + settings.max_queue
    access = AccessConfig(settings.get_api_keys(), settings.allow_origin, max_open_requests)
    async with open_service(
        settings.to_engine_config(),
        not settings.no_schema_in_prompt,
        settings.to_json_style(),
        settings.chat_template,
        settings.served_model_name,
    ) as service:
        yield service, create_app(service, access, store)


async def _serve_until_stopped(
    listener: socket.socket, service: Service, app: FastAPI, drain_seconds: int
) -> None:
    """Serves until a signal or the engine's exit, then drains. An engine exit raises EngineError."""
    config = uvicorn.Config(
        app,
        http=BoundedHttpProtocol,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    serve_task = asyncio.create_task(server.serve(sockets=[listener]))
    engine_exit_task = asyncio.create_task(service.engine.wait_until_stopped())
    tasks = [serve_task, engine_exit_task]
    while not (server.should_exit or serve_task.done() or engine_exit_task.done()):
        await asyncio.wait(tasks, timeout=_SIGNAL_POLL_INTERVAL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    await asyncio.wait(tasks, timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)
    exit_cause = engine_exit_task.result() if engine_exit_task.done() else None
    # Requests still open get an error. Several clients treat a truncated stream as a success.
    service.compiler.close()
    await service.engine.close()
    await asyncio.wait([serve_task], timeout=ERROR_FLUSH_TIMEOUT_SECONDS)
    for connection in list(server.server_state.connections):  # of clients that neither send nor read
        connection.transport.abort()
    await serve_task
    if exit_cause:
        raise EngineError(f"The engine process exited with {exit_cause}.")


async def run_server(listener: socket.socket, settings: ServerSettings) -> None:
    """Returns after SIGINT or SIGTERM. Raises EngineError if the model does not load, or the engine dies."""
    configure_connection_limits(listener)
    async with AsyncExitStack() as stack:
        load_task = asyncio.create_task(stack.enter_async_context(open_app(settings)))
        # uvicorn replaces these handlers while it serves. It calls them at exit, when they have no effect.
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(load_task.cancel))
        try:
            service, app = await load_task
        except asyncio.CancelledError:
            return

        gc.freeze()  # otherwise each full garbage collection pauses all streams to scan imported objects
        model, url = service.model, _get_url(listener)
        print(
            f"Serving {service.name} ({model.device}, {model.dtype}, {model.max_context} tokens of context) "
            f"at {url}/v1\n{service.format_description}\nThe playground is at {url}/",
            file=sys.stderr,
        )
        await _serve_until_stopped(listener, service, app, settings.drain_seconds)


def _get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

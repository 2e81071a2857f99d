"""Assembles the routes and the middleware into the application."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from server.api.errors import EXPECTED_ERRORS, handle_error
from server.api.metrics import Metrics, encode_metrics
from server.api.middleware.access_log import AccessLogMiddleware
from server.api.middleware.admission import AdmissionMiddleware
from server.api.middleware.api_key import ApiKeyMiddleware
from server.api.middleware.origin_check import OriginCheckMiddleware
from server.api.openapi import register_body_schemas
from server.api.response_store import MemoryStore, ResponseStore
from server.api.routes.inference import create_model_router
from server.api.routes.playground import create_playground_router
from server.api.routes.workbench import create_grammar_router
from server.chat.service import Service


@dataclass(frozen=True, slots=True)
class AccessConfig:
    """Authentication, CORS and concurrency settings."""

    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_open_requests: int = sys.maxsize


def create_app(
    service: Service, access: AccessConfig | None = None, store: ResponseStore | None = None
) -> FastAPI:
    # FastAPI's documentation pages would load scripts from a CDN.
    app = FastAPI(title="gramserve", docs_url=None, redoc_url=None)
    for error_type in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(error_type, handle_error)
    metrics = Metrics(service.engine)
    app.state.read_metrics = metrics.collect  # Ray replicas replace this with a cluster-wide reader
    app.user_middleware = [
        Middleware(AccessLogMiddleware, metrics),
        *_create_access_middleware(access or AccessConfig()),
    ]

    app.include_router(create_model_router(service, store or MemoryStore()))
    app.include_router(create_grammar_router(service))
    app.include_router(create_playground_router())

    @app.get("/health")
    async def health() -> Response:
        if not service.engine.alive:
            raise HTTPException(503, "The engine has stopped.")
        return JSONResponse({"status": "ok", "engine": asdict(service.engine.stats)})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics() -> Response:
        return PlainTextResponse(
            encode_metrics(await app.state.read_metrics()), media_type=CONTENT_TYPE_LATEST
        )

    register_body_schemas(app)
    return app


def _create_access_middleware(access: AccessConfig) -> Iterator[Middleware]:
    """Yields the middleware from outermost to innermost."""
    yield Middleware(OriginCheckMiddleware, access.allowed_origins, has_key=bool(access.api_keys))
    if access.allowed_origins:  # before authentication, since a CORS preflight has no key
        yield Middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["request-id", "retry-after", "x-request-id"],
        )
    if access.api_keys:
        yield Middleware(ApiKeyMiddleware, access.api_keys)
    yield Middleware(AdmissionMiddleware, access.max_open_requests)

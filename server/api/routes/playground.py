"""Serves the playground, whose files are in `server/playground`."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from fastapi.responses import Response
from starlette.exceptions import HTTPException

# `mimetypes` follows the system's settings, and a browser runs no module that has the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_playground_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in files("server").joinpath("playground").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @router.get("/playground/{name}")
    async def get_asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        content, media_type = assets[name]
        return Response(content, media_type=media_type, headers=_HEADERS)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def get_page() -> Response:
        return await get_asset("index.html")

    return router

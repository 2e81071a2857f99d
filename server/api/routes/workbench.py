"""The routes that work on a grammar alone."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from starlette.exceptions import HTTPException

import grammars
from server import limits
from server.api.fields.schemas import serialize_schema
from server.api.openapi import describe_request_body
from server.api.parsing import ClosedModel, Json, read_object, run_in_thread_if_large
from server.api.transport import cancel_on_disconnect, read_body
from server.chat.service import Service
from server.constraints.specs import Constraint, JsonStyle, KeyOrder, Whitespace
from server.errors import RequestError
from server.workbench import tasks


class GrammarRequest(ClosedModel):
    grammar: str | None = Field(None, description="GBNF or Lark.")
    json_value: Any = Field(None, alias="schema", description="A JSON Schema, or a string that holds one.")
    regex: str | None = None
    whitespace: Whitespace = "flexible"
    key_order: KeyOrder = "required"

    def to_constraint(self) -> Constraint:
        constraints = []
        if self.grammar is not None:
            constraints.append(Constraint("gbnf", self.grammar, "grammar"))
        if (schema := self.json_value) is not None:
            # A string stays as it is, so that an error's line and column are those of the caller's text.
            source = schema if isinstance(schema, str) else serialize_schema(schema, "schema")
            constraints.append(Constraint("schema", source, "schema"))
        if self.regex is not None:
            constraints.append(Constraint("regex", self.regex, "regex"))
        if len(constraints) != 1:
            raise RequestError("Set exactly one of `grammar`, `schema` and `regex`.")
        return constraints[0]

    def get_task_arguments(self) -> tuple[Any, ...]:
        """Returns the task's arguments after the constraint and the style."""
        return ()


class CheckRequest(GrammarRequest):
    text: str | None = Field(None, description="A text to check. Without it, only the grammar is checked.")

    def get_task_arguments(self) -> tuple[Any, ...]:
        return self.text, isinstance(self.json_value, str | None)


class SampleRequest(GrammarRequest):
    whitespace: Whitespace = "single_line"
    count: int = Field(10, ge=1, le=limits.MAX_SAMPLES)
    seed: int | None = None

    def get_task_arguments(self) -> tuple[Any, ...]:
        return self.count, self.seed


def create_grammar_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/grammars")
    shipped = {name: grammars.read(name) for name in grammars.names()}

    async def run_task(
        request: Request, body_type: type[GrammarRequest], task: Callable[..., Json]
    ) -> Response:
        data = await read_body(request)
        body = await run_in_thread_if_large(len(data), lambda: body_type.read(read_object(data)))
        constraint = await run_in_thread_if_large(len(data), body.to_constraint)
        style = JsonStyle(body.whitespace, body.key_order)
        coroutine = service.compiler.run(
            task, constraint, style, *body.get_task_arguments(), param=constraint.param
        )
        return JSONResponse(await cancel_on_disconnect(coroutine, request.receive))

    @router.post("/check", openapi_extra=describe_request_body(CheckRequest))
    async def check_grammar(request: Request) -> Response:
        return await run_task(request, CheckRequest, tasks.check_grammar)

    @router.post("/convert", openapi_extra=describe_request_body(GrammarRequest))
    async def convert_to_gbnf(request: Request) -> Response:
        return await run_task(request, GrammarRequest, tasks.convert_to_gbnf)

    @router.post("/sample", openapi_extra=describe_request_body(SampleRequest))
    async def sample_sentences(request: Request) -> Response:
        return await run_task(request, SampleRequest, tasks.sample_sentences)

    @router.get("")
    async def list_shipped_grammars() -> Json:
        return {"object": "list", "data": [{"id": name, "object": "grammar"} for name in shipped]}

    @router.get("/{name}")
    async def get_shipped_grammar(name: str) -> Json:
        if name not in shipped:
            raise HTTPException(
                404, f"There is no shipped grammar of that name. There are {', '.join(shipped)}."
            )
        return {"id": name, "object": "grammar", "grammar": shipped[name]}

    return router

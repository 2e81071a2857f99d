"""The routes that use the model."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from server.api import handler
from server.api.middleware.api_key import get_tenant
from server.api.openapi import describe_request_body
from server.api.parsing import Json, make_field_error
from server.api.protocols.messages.request import MessagesRequest
from server.api.protocols.responses import records
from server.api.protocols.responses.request import ResponsesRequest
from server.api.requests import ConversationRequest
from server.api.response_store import ResponseStore, TenantStore
from server.api.routes.tokenization import create_tokenization_router
from server.api.transport import GenerationResponse, cancel_on_disconnect, read_body
from server.chat.service import Service


def create_model_router(service: Service, store: ResponseStore) -> APIRouter:
    router = APIRouter()
    model_card = {
        "id": service.name,
        "object": "model",
        "created": service.loaded_at,
        "owned_by": "gramserve",
        "max_model_len": service.model.max_context,
    }

    def get_store(request: Request) -> TenantStore:
        return TenantStore(store, get_tenant(request.scope))

    def create_generation_route(path: str) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            writer = await handler.prepare_request(
                path, await read_body(request), service, get_store(request)
            )
            return GenerationResponse(writer, service)

        return generate

    for path, (request_type, _) in handler.PROTOCOLS.items():
        router.post(path, openapi_extra=describe_request_body(request_type))(create_generation_route(path))

    async def count_tokens(
        request: Request, request_type: type[ConversationRequest], **fields: str
    ) -> Response:
        body = await read_body(request)
        token_count = await cancel_on_disconnect(
            handler.count_input_tokens(request_type, body, service, get_store(request)), request.receive
        )
        return Response() if token_count is None else JSONResponse({**fields, "input_tokens": token_count})

    @router.post("/v1/messages/count_tokens", openapi_extra=describe_request_body(MessagesRequest))
    async def count_message_tokens(request: Request) -> Response:
        return await count_tokens(request, MessagesRequest)

    @router.post("/v1/responses/input_tokens", openapi_extra=describe_request_body(ResponsesRequest))
    async def count_response_tokens(request: Request) -> Response:
        return await count_tokens(request, ResponsesRequest, object="response.input_tokens")

    @router.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise make_field_error(
                "stream", "a stored response's events are not stored", "unsupported_parameter"
            )
        body = await records.load_body(get_store(request), response_id)
        return Response(body, media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        await records.delete_response(get_store(request), response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model_card]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        """Any name selects the loaded model."""
        return model_card

    router.include_router(create_tokenization_router(service))
    return router

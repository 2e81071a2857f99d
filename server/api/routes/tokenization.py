"""The routes that turn text and messages into tokens, and back, as llama.cpp and vLLM have them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field

from server.api.encoding import to_json
from server.api.openapi import describe_request_body
from server.api.parsing import (
    Json,
    TokenIds,
    WireModel,
    make_field_error,
    read_object,
    require_field,
    run_in_thread_if_large,
)
from server.api.protocols.chat import ChatRequest
from server.api.requests import Body
from server.api.transport import JsonFragmentsResponse, cancel_on_disconnect, read_body
from server.chat.generation_spec import Conversation
from server.chat.prompt.encoder import check_tokens
from server.chat.service import Service

_TOKEN_BATCH_SIZE = 2048


class TokenizeOptions(WireModel):
    with_pieces: bool = Field(False, description="Give each token as its `id` and its `piece`.")
    return_token_strs: bool = Field(False, description="Add the tokens' texts, as `token_strs`.")
    add_special: bool | None = Field(None, description="Add the BOS to a text. Default: only to `prompt`.")
    add_special_tokens: bool | None = None


class TokenizeRequest(TokenizeOptions, Body):
    """Instead of a text, the body may have `messages` and any other chat fields."""

    content: str | None = None
    prompt: str | None = None


class DetokenizeRequest(Body):
    tokens: TokenIds


def create_tokenization_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", openapi_extra=describe_request_body(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        (options, prompt, add_bos), body_bytes = await _read_request(request, _parse_tokenize_request)
        tokens = await cancel_on_disconnect(service.tokenize(prompt, add_bos, body_bytes), request.receive)
        return (
            Response() if tokens is None else JsonFragmentsResponse(_write_tokens(tokens, options, service))
        )

    def read_tokens(fields: Json) -> list[int]:
        tokens = DetokenizeRequest.read(fields).tokens
        check_tokens(tokens, service.model, "tokens")
        return tokens

    @router.post("/detokenize", openapi_extra=describe_request_body(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        tokens, _ = await _read_request(request, read_tokens)
        return JsonFragmentsResponse(_write_text(tokens, ("content", "prompt"), service))

    @router.post("/apply-template", openapi_extra=describe_request_body(ChatRequest))
    async def apply_template(request: Request) -> Response:
        conversation, body_bytes = await _read_request(request, _parse_conversation)
        tokens = await cancel_on_disconnect(
            service.tokenize(conversation, False, body_bytes), request.receive
        )
        return (
            Response() if tokens is None else JsonFragmentsResponse(_write_text(tokens, ("prompt",), service))
        )

    return router


async def _read_request[T](request: Request, translate: Callable[[Json], T]) -> tuple[T, int]:
    """Returns the translated body, and its size in bytes."""
    body = await read_body(request)
    return await run_in_thread_if_large(len(body), lambda: translate(read_object(body))), len(body)


def _parse_conversation(fields: Json) -> Conversation:
    chat = ChatRequest.read(fields)
    return chat.to_conversation(chat.to_constraint())


def _parse_tokenize_request(fields: Json) -> tuple[TokenizeOptions, Conversation | str, bool]:
    """Returns the options, the prompt to tokenize, and whether to add a BOS token."""
    options = TokenizeOptions.read(fields)
    bos_param = options.resolve_alias("add_special", "add_special_tokens")
    add_bos = getattr(options, bos_param)
    if fields.get("messages") is not None:
        if add_bos:
            raise make_field_error(
                bos_param, "the chat template writes the BOS of `messages`", "unsupported_parameter"
            )
        chat_fields = {
            name: value for name, value in fields.items() if name not in TokenizeOptions.model_fields
        }
        return options, _parse_conversation(chat_fields), False
    text = TokenizeRequest.read(fields)
    param = text.resolve_alias("content", "prompt")
    return (
        options,
        require_field(getattr(text, param), param),
        param == "prompt" if add_bos is None else add_bos,
    )


def _write_tokens(tokens: Sequence[int], options: TokenizeOptions, service: Service) -> Iterator[str]:
    def write_array(convert: Callable[[int], Any]) -> Iterator[str]:
        for start in range(0, len(tokens), _TOKEN_BATCH_SIZE):
            items = list(map(convert, tokens[start : start + _TOKEN_BATCH_SIZE]))
            yield "," * bool(start) + to_json(items)[1:-1]

    yield '{"tokens":['
    if options.with_pieces:
        yield from write_array(
            lambda token: {"id": token, "piece": _decode_piece(service.get_token_bytes(token))}
        )
    else:
        yield from write_array(int)
    if options.return_token_strs:
        yield '],"token_strs":['
        yield from write_array(lambda token: service.get_token_bytes(token).decode(errors="backslashreplace"))
    yield f'],"count":{len(tokens)},"max_model_len":{service.model.max_context}}}'


def _write_text(tokens: Sequence[int], field_names: Sequence[str], service: Service) -> Iterator[str]:
    """An object that has the text of `tokens` under each of `field_names`."""
    for index, name in enumerate(field_names):
        yield f'{"," if index else "{"}"{name}":"'
        yield from (to_json(piece)[1:-1] for piece in service.detokenize(tokens))
        yield '"'
    yield "}"


def _decode_piece(token_bytes: bytes) -> str | list[int]:
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return list(token_bytes)

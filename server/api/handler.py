"""Handles a request body for every generation route, independently of HTTP."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from server.api.encoding import BATCH_SIZE, BLOCK_CHARACTERS, join_into_blocks
from server.api.parsing import make_field_error, read_object, run_in_thread_if_large
from server.api.protocols.chat import ChatRequest, ChatWriter
from server.api.protocols.completions import CompletionRequest, CompletionWriter
from server.api.protocols.llama_cpp import LlamaCppRequest, LlamaCppWriter
from server.api.protocols.messages.request import MessagesRequest
from server.api.protocols.messages.writer import MessagesWriter
from server.api.protocols.responses.request import ResponsesRequest
from server.api.protocols.responses.writer import ResponsesWriter
from server.api.requests import ConversationRequest, GenerationRequest
from server.api.response_store import TenantStore
from server.api.response_writer import ResponseWriter
from server.chat.generation import Generation
from server.chat.generation_spec import Conversation, Message
from server.chat.output.deltas import Delta
from server.chat.service import Service
from server.errors import RequestError

PROTOCOLS: dict[str, tuple[type[GenerationRequest], type[ResponseWriter[Any]]]] = {
    "/v1/chat/completions": (ChatRequest, ChatWriter),
    "/v1/completions": (CompletionRequest, CompletionWriter),
    "/v1/responses": (ResponsesRequest, ResponsesWriter),
    "/v1/messages": (MessagesRequest, MessagesWriter),
    "/completion": (LlamaCppRequest, LlamaCppWriter),
    # llama.cpp's aliases
    "/chat/completions": (ChatRequest, ChatWriter),
    "/completions": (LlamaCppRequest, LlamaCppWriter),
}

_BYTES_PER_LOGPROB = 64  # approximate size in a response
_BYTES_PER_TOKEN = 4


async def handle_request(path: str, body: bytes, service: Service, store: TenantStore) -> str:
    """Returns the non-streaming JSON response to `body`, regardless of its `stream` field."""
    writer = await prepare_request(path, body, service, store, may_stream=False)
    with closing(await start_generation(writer, service)) as generation:
        return "".join(await write_non_streaming(writer, generation))


async def prepare_request(
    path: str, body: bytes, service: Service, store: TenantStore, may_stream: bool = True
) -> ResponseWriter[Any]:
    request_type, writer_type = PROTOCOLS[path]
    request = await run_in_thread_if_large(len(body), lambda: request_type.read(read_object(body)))
    if not may_stream:
        request.stream = False
    size = len(body) + await request.load_references(store)
    writer = await run_in_thread_if_large(size, lambda: writer_type(request, service, store))
    writer.body_bytes = size
    return writer


async def start_generation(writer: ResponseWriter[Any], service: Service) -> Generation:
    """The caller must close the result, or the engine continues to generate."""
    with _translate_field_names(writer.request):
        await _check_documents(writer.request, service)
        return await service.generate(writer.spec, writer.body_bytes)


async def count_input_tokens(
    request_type: type[ConversationRequest], body: bytes, service: Service, store: TenantStore
) -> int:
    """Returns the length of the prompt that `body` would have, even if it exceeds the context."""
    request = await run_in_thread_if_large(len(body), lambda: request_type.read(read_object(body)))
    size = len(body) + await request.load_references(store)
    conversation = await run_in_thread_if_large(
        size, lambda: request.to_conversation(request.to_constraint())
    )
    with _translate_field_names(request):
        return len(await service.tokenize(conversation, False, size))


async def _check_documents(request: GenerationRequest, service: Service) -> None:
    """Raises RequestError if `request` has `documents` and the chat template would drop them."""
    if not isinstance(request, ConversationRequest) or not request.documents:
        return
    messages = [Message("user", "?")]
    with_document, without_document = [
        await service.tokenize(Conversation(messages, template_kwargs=variables), False)
        for variables in ({"documents": [{"title": "?", "text": "?"}]}, {})
    ]
    if with_document == without_document:
        reason = "this model's chat template does not render documents; put them in a message"
        raise make_field_error("documents", reason, "unsupported_parameter")


async def write_non_streaming(writer: ResponseWriter[Any], generation: Generation) -> list[str]:
    """Returns strings that concatenate to the body."""
    await wait_for_first_output(writer, generation)
    deltas, usage = await generation.collect(), generation.get_usage()
    logprob_count = sum(len(delta.logprob_entries) for delta in deltas) * (
        1 + (writer.spec.sampling.top_logprobs or 0)
    )

    def encode() -> list[str]:
        fragments = writer.encode_response(deltas, usage)
        for delta in deltas:  # one at a time, since deallocation holds the GIL
            delta.logprob_entries.clear()
        return fragments

    byte_count = logprob_count * _BYTES_PER_LOGPROB + usage.completion_tokens * _BYTES_PER_TOKEN
    fragments = await run_in_thread_if_large(byte_count, encode)
    await writer.save()
    return fragments


async def wait_for_first_output(writer: ResponseWriter[Any], generation: Generation) -> None:
    """Raises the engine's error if it rejects the request."""
    with _translate_field_names(writer.request):
        await generation.wait_until_started()
    writer.first_output_at = generation.first_output_at or writer.received_at


async def write_stream(writer: ResponseWriter[Any], generation: Generation) -> AsyncIterator[str]:
    """Requires that `wait_for_first_output` has returned."""
    text = writer.encode_stream_start(len(generation.choices), generation.get_usage())
    async for deltas in generation.stream():
        for fragment in _encode_deltas(writer, deltas):
            text += fragment
            if len(text) >= BLOCK_CHARACTERS:
                yield text
                text = ""
                await asyncio.sleep(0)
        if text:
            yield text
            text = ""
    fragments = writer.encode_stream_end(generation.get_usage())
    await writer.save()
    for index, block in enumerate(join_into_blocks([text, *fragments])):
        if index:
            await asyncio.sleep(0)
        yield block


def _encode_deltas(writer: ResponseWriter[Any], deltas: list[Delta]) -> Iterator[str]:
    for delta in deltas:
        for part in delta.split(BATCH_SIZE) if len(delta.logprob_entries) > BATCH_SIZE else (delta,):
            yield from writer.encode_stream_delta(part)


@contextmanager
def _translate_field_names(request: GenerationRequest) -> Iterator[None]:
    """Translates the chat field names in a RequestError to those that `request` used."""
    try:
        yield
    except RequestError as error:
        for chat_name, request_name in request.get_renamed_fields().items():
            error.args = (str(error).replace(f"`{chat_name}`", f"`{request_name}`"),)
            if error.param == chat_name:
                error.param = request_name
        raise

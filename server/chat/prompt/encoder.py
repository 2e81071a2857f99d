"""Tokenizes any kind of prompt, and validates it against the model's context."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import AddedToken, Tokenizer

from server import limits
from server.chat.formats.builtin import GENERIC
from server.chat.formats.inference import create_prober, infer_formats
from server.chat.generation_spec import Conversation, Prompt
from server.chat.prompt.chunked_tokenizer import ChunkedTokenizer, SegmentTooLongError
from server.chat.prompt.special_tokens import SpecialTokenEscaper
from server.chat.prompt.template import ChatTemplate, OutputStart
from server.engine.protocol import ModelInfo
from server.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    output_start: OutputStart | None = None  # for a conversation


class PromptEncoder:
    """Thread-safe. The slow steps release the GIL."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", model: ModelInfo, schema_in_prompt: bool
    ) -> None:
        self._model = model
        self._schema_in_prompt = schema_in_prompt
        self._bos: int | None = tokenizer.bos_token_id

        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())  # a copy, to add a token to
        self._backend.no_truncation()
        self._backend.no_padding()
        pieces = self._backend.get_vocab()
        self._max_characters = model.max_context * max(map(len, pieces))
        self._max_brackets = model.max_context * max(1, max(map(_count_brackets, pieces)))

        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        in_template = {token.content for token in added if token.content in str(tokenizer.chat_template)}
        sources = []
        if tokenizer.chat_template:  # the default template, and perhaps another for tools
            sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
        formats = {
            source: infer_formats(create_prober(tokenizer, source, model.end_tokens))
            for source in dict.fromkeys(sources)
        }
        markers = {marker for inferred in formats.values() for marker in inferred.markers}
        markers &= {token.content for token in added}
        escaper = SpecialTokenEscaper(special | in_template | markers, assistant_markers=markers - special)
        # The escape token is dropped after tokenization, which leaves the escaped string as plain text.
        self._backend.add_tokens([AddedToken(escaper.escape_marker, normalized=False)])
        self._escape_token = self._backend.token_to_id(escaper.escape_marker)
        self._chunked = ChunkedTokenizer(self._backend)
        # Prompts share these int objects, so a token takes 8 bytes instead of 40.
        self._token_ids = list(range(model.vocabulary_size))

        templates = [ChatTemplate(tokenizer, source, formats[source], escaper) for source in formats]
        self._template = templates[0] if templates else None
        self._tool_template = next(
            (template for template in templates[1:] if template.call_format is not GENERIC), None
        )

    def describe_formats(self) -> str:
        template = self._tool_template or self._template
        return template.formats.describe() if template else "The model has no chat template"

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        if isinstance(prompt, Conversation):
            encoded = self._encode_conversation(prompt)
        else:
            encoded = EncodedPrompt(self._encode_text(prompt) if isinstance(prompt, str) else prompt)
        if not encoded.tokens:
            raise RequestError("The prompt is empty.", param)
        if len(encoded.tokens) >= self._model.max_context:
            raise self._make_too_long_error(f"{len(encoded.tokens)} tokens", param)
        check_tokens(encoded.tokens, self._model, param)
        return encoded._replace(tokens=[self._token_ids[token] for token in encoded.tokens])

    def iter_token_chunks(self, prompt: Conversation | str, add_special_tokens: bool) -> Iterator[list[int]]:
        """Applies the chat template at once. Each step of the iterator then tokenizes one chunk."""
        if isinstance(prompt, Conversation):
            return self._iter_chunks(self._render(prompt)[0], False, "messages")
        return self._iter_chunks(prompt, add_special_tokens, "prompt")

    def _iter_chunks(self, text: str, add_special_tokens: bool, param: str) -> Iterator[list[int]]:
        limit = limits.MAX_UNBROKEN_CHARACTERS
        yield self._chunked.special_prefix * add_special_tokens
        try:
            for tokens in self._chunked.iter_chunks(text, max_segment_characters=limit):
                yield [token for token in tokens if token != self._escape_token]
        except SegmentTooLongError:
            message = f"The text has more than {limit} consecutive characters without a word boundary."
            raise RequestError(message, param) from None
        yield self._chunked.special_suffix * add_special_tokens

    def _encode_conversation(self, conversation: Conversation) -> EncodedPrompt:
        text, start = self._render(conversation)
        return EncodedPrompt(
            self._tokenize_within_context(text, "messages"), start
        )  # the template writes the BOS

    def _render(self, conversation: Conversation) -> tuple[str, OutputStart]:
        template = (self._tool_template if conversation.tools else None) or self._template
        if template is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or serve a chat model.",
                "messages",
                "no_chat_template",
            )
        if not self._schema_in_prompt:
            conversation = replace(conversation, schema=None)
        self._check_size(conversation)
        return template.render(conversation)

    def _encode_text(self, text: str) -> list[int]:
        """Special tokens are parsed here, since the caller formats the prompt itself."""
        self._check_characters(len(text), "prompt")
        tokens = self._tokenize_within_context(text, "prompt")
        tokens = [*self._chunked.special_prefix, *tokens, *self._chunked.special_suffix]
        if not tokens and self._bos is not None:
            return [self._bos]
        bos_is_doubled = tokens[:2] == [self._bos, self._bos]
        return tokens[1:] if bos_is_doubled else tokens

    def _tokenize_within_context(self, text: str, param: str) -> list[int]:
        """Adds no special tokens. Raises RequestError at the first chunk that starts beyond the context."""
        max_context = self._model.max_context
        tokens: list[int] = []
        try:
            # Escape tokens count in a segment's estimate, and each precedes at least one real token.
            for chunk in self._chunked.iter_chunks(text, max_segment_tokens=2 * max_context):
                if len(tokens) > max_context:
                    raise SegmentTooLongError
                tokens += [token for token in chunk if token != self._escape_token]
        except SegmentTooLongError:
            raise self._make_too_long_error(f"more than {max_context} tokens", param) from None
        return tokens

    def _check_size(self, conversation: Conversation) -> None:
        texts = [conversation.schema, conversation.schema_description, str(conversation.template_kwargs)]
        for tool in conversation.tools:
            texts += (tool.name, tool.description, tool.parameters, tool.pattern)
        for message in conversation.messages:
            texts += (message.content, message.name, message.reasoning, message.call_id)
            texts += (call.id + call.name + call.arguments for call in message.tool_calls)
        text = "".join(filter(None, texts))
        self._check_characters(len(text), "messages")
        if _count_brackets(text) > self._max_brackets:  # brackets are the slowest to escape
            raise self._make_too_long_error(f"{len(text)} characters", "messages")

    def _check_characters(self, count: int, param: str) -> None:
        """Rejects a text that would exceed the context even if every token had the maximum length."""
        if count > self._max_characters:
            raise self._make_too_long_error(f"{count} characters", param)

    def _make_too_long_error(self, size: str, param: str) -> RequestError:
        # LangChain and LiteLLM detect a context overflow by the words "prompt is too long".
        return RequestError(
            f"The prompt is too long: it has {size}, and the model's context length is "
            f"{self._model.max_context} tokens, including the output.",
            param,
            "context_length_exceeded",
        )


def _count_brackets(text: str) -> int:
    return text.count("<") + text.count("[")


def check_tokens(tokens: Iterable[int], model: ModelInfo, param: str) -> None:
    for token in tokens:
        if not 0 <= token < model.vocabulary_size:
            raise RequestError(
                f"`{param}` has the token {token}; the model's tokens are 0 to {model.vocabulary_size - 1}.",
                param,
            )

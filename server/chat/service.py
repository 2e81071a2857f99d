"""One loaded model with its engine, tokenizer and grammar compiler."""

import asyncio
import codecs
import time
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grammar_engine.tokenizers import read_token_table
from server.chat.formats.selection import OutputFormatSelector
from server.chat.generation import Generation
from server.chat.generation_spec import Conversation, GenerationSpec
from server.chat.output.detokenizer import DetokenizerConfig, IncrementalDetokenizer
from server.chat.output.echo import Echo
from server.chat.output.parser import ParserTables
from server.chat.prompt.encoder import PromptEncoder, check_tokens
from server.chat.prompt.template_override import override_chat_template
from server.chat.threads import run_in_thread
from server.constraints.compiler import GrammarCompiler
from server.constraints.output_format import OutputFormat
from server.constraints.prefill import Prefill, check_prefill
from server.constraints.specs import JsonStyle
from server.engine.process.client import EngineClient
from server.engine.protocol import EngineConfig, ModelInfo, Request, Sampling
from server.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Far apart, so that the second choice of seed 1 is not the first choice of seed 2.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# Concurrent `Service.tokenize` calls alternate on this thread, a chunk at a time. No other work uses it.
_TOKENIZE_EXECUTOR = ThreadPoolExecutor(1, "tokenize")
_DETOKENIZE_BATCH_SIZE = 4096


class Service:
    def __init__(
        self,
        name: str,
        engine: EngineClient,
        model: ModelInfo,
        tokenizer: "PreTrainedTokenizerBase",
        compiler: GrammarCompiler,
        schema_in_prompt: bool,
    ) -> None:
        self.name = name
        self.engine = engine
        self.model = model
        self.loaded_at = int(time.time())
        table = read_token_table(tokenizer)
        self._token_bytes = table.token_bytes + [b""] * (model.vocabulary_size - len(table.token_bytes))
        self._strips_leading_space = table.strips_leading_space
        self._added_tokens = {token: name for name, token in table.added_tokens.items()}
        self._encoder = PromptEncoder(tokenizer, model, schema_in_prompt)
        self.format_description = self._encoder.describe_formats()
        self._format_selector = OutputFormatSelector(table, model.end_tokens)
        self.compiler = compiler

    async def generate(self, spec: GenerationSpec, body_bytes: int = 0) -> Generation:
        """Raises RequestError if `spec` is invalid. The caller must close the result.

        `body_bytes` is the size of the request, which selects the thread that tokenizes it.
        """
        spec = replace(spec, sampling=replace(spec.sampling, **self.get_sampling_defaults(spec)))
        prompts, echoes, output_format, prefill, config = await run_in_thread(
            body_bytes, lambda: self._prepare(spec)
        )
        source = output_format if output_format.has_markup else output_format.constraint
        grammar = (
            await self.compiler.compile(source, spec.json_style)
            if source and output_format.needs_grammar
            else None
        )
        if grammar and prefill.text:
            await self.compiler.run(check_prefill, grammar, prefill, param="messages")
        requests: list[Request] = []
        choices: list[IncrementalDetokenizer] = []
        for tokens, echo in zip(prompts, echoes, strict=True):
            for choice_index in range(spec.choices_per_prompt):
                requests.append(
                    Request(
                        self.engine.new_request_id(),
                        tokens,
                        self._clamp_sampling(spec, tokens, choice_index),
                        grammar,
                        prefill.grammar_prefix,
                        cache_namespace=spec.cache_namespace,
                    )
                )
                choices.append(IncrementalDetokenizer(len(choices), config, len(tokens), echo))
        return Generation(self.engine, requests, choices, spec.choices_per_prompt)

    async def tokenize(
        self, prompt: Conversation | str, add_special_tokens: bool = True, body_bytes: int = 0
    ) -> Sequence[int]:
        """The tokens of a prompt, even if they exceed the context. Cancelling this stops the work."""
        chunks = await run_in_thread(
            body_bytes if isinstance(prompt, Conversation) else 0,
            lambda: self._encoder.iter_token_chunks(prompt, add_special_tokens),
        )
        loop, tokens = asyncio.get_running_loop(), array("i")
        while (chunk := await loop.run_in_executor(_TOKENIZE_EXECUTOR, next, chunks, None)) is not None:
            tokens.extend(chunk)
        return tokens

    def detokenize(self, tokens: Sequence[int]) -> Iterator[str]:
        """Yields the text of valid token ids in bounded chunks. Special tokens decode to their names."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for start in range(0, len(tokens), _DETOKENIZE_BATCH_SIZE):
            yield decoder.decode(
                b"".join(map(self.get_token_bytes, tokens[start : start + _DETOKENIZE_BATCH_SIZE]))
            )
        yield decoder.decode(b"", final=True)

    def get_token_bytes(self, token: int) -> bytes:
        """Returns the bytes that logprobs report. A special token, which has no text, returns its name."""
        return self._token_bytes[token] or self._added_tokens.get(token, "").encode()

    def get_sampling_defaults(self, spec: GenerationSpec) -> dict[str, Any]:
        """The model's defaults for the fields of `Sampling` that `spec` omits."""
        defaults = self.model.sampling_defaults
        return {name: defaults[name] for name in spec.omitted_sampling_fields if name in defaults}

    def _prepare(
        self, spec: GenerationSpec
    ) -> tuple[list[list[int]], list[Echo | None], OutputFormat, Prefill, DetokenizerConfig]:
        """The work that is linear in the request size, which runs in a thread."""
        check_tokens(spec.sampling.logit_bias, self.model, "logit_bias")
        check_tokens(spec.stop_tokens, self.model, "stop_token_ids")
        encoded = [self._encoder.encode(prompt) for prompt in spec.prompts]
        prompts = [encoded_prompt.tokens for encoded_prompt in encoded]
        echoes = [
            Echo.from_prompt(prompt, tokens, self.get_token_bytes) if spec.echo else None
            for prompt, tokens in zip(spec.prompts, prompts, strict=True)
        ]
        conversation, output_start = spec.prompts[0], encoded[0].output_start
        if isinstance(conversation, Conversation) and output_start:
            output_format = self._format_selector.select_chat_format(
                spec.constraint, conversation, output_start
            )
            prefill = self._format_selector.build_prefill(output_format, conversation, output_start)
            starts_new_turn = not conversation.continue_final_message
        else:
            output_format, prefill, starts_new_turn = (
                self._format_selector.select_text_format(spec.constraint),
                Prefill(),
                False,
            )
        config = DetokenizerConfig(
            self._token_bytes,
            frozenset(self.model.end_tokens),
            spec.stop_strings,
            spec.sampling.min_tokens,
            constrained=not output_format.is_content_unconstrained,
            # A completion continues its prompt, and a grammar determines every byte.
            strip_leading_space=self._strips_leading_space
            and starts_new_turn
            and output_format.is_content_unconstrained,
            stop_tokens=spec.stop_tokens,
            include_stop=spec.include_stop,
            parser_tables=ParserTables(output_format, prefill.text) if output_format.has_markup else None,
        )
        return prompts, echoes, output_format, prefill, config

    def _clamp_sampling(self, spec: GenerationSpec, prompt_tokens: list[int], choice: int) -> Sampling:
        sampling = spec.sampling
        max_tokens = min(sampling.max_tokens, self.model.max_context - len(prompt_tokens))
        return replace(
            sampling,
            max_tokens=max_tokens,
            min_tokens=max_tokens if spec.ignore_eos else min(sampling.min_tokens, max_tokens),
            top_k=sampling.top_k if 0 < sampling.top_k < self.model.vocabulary_size else 0,
            seed=None if sampling.seed is None else (sampling.seed + choice * _SEED_STRIDE) % 2**63,
            score_prompt=spec.echo and sampling.top_logprobs is not None,
        )


@asynccontextmanager
async def open_service(
    config: EngineConfig,
    schema_in_prompt: bool,
    default_style: JsonStyle,
    chat_template: str | None = None,
    served_model_name: str | None = None,
) -> AsyncIterator[Service]:
    """Loads the model. On exit, terminates every process that it started."""
    engine = EngineClient(config)
    compiler = GrammarCompiler(default_style)
    tokenizer = asyncio.create_task(asyncio.to_thread(load_tokenizer, config.model, config.revision))
    try:
        # The engine comes first, as its error best explains a model that does not load.
        model, *_ = await asyncio.gather(
            engine.start(), compiler.start(), _override_template(tokenizer, chat_template)
        )
        yield Service(
            served_model_name or config.model, engine, model, await tokenizer, compiler, schema_in_prompt
        )
    finally:
        tokenizer.cancel()
        compiler.close()
        await engine.close()


async def _override_template(tokenizer: "asyncio.Task[PreTrainedTokenizerBase]", source: str | None) -> None:
    """Raises SettingsError without waiting for the weights. Leaves a tokenizer error to the caller."""
    if source is not None:
        await asyncio.wait([tokenizer])
        if not tokenizer.cancelled() and not tokenizer.exception():
            override_chat_template(tokenizer.result(), source)

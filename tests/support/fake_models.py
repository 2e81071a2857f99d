"""A small tokenizer and template for each model family, and a service whose engine only checks grammars."""

import asyncio
import itertools
import json
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grammar_engine import Matcher, Vocabulary
from grammar_engine.tokenizers import encode_byte_level
from server.chat.generation_spec import Conversation, GenerationSpec, Message, ToolUse
from server.chat.service import Service
from server.constraints.builders import build_grammar
from server.constraints.specs import Constraint, JsonStyle, Tool
from server.engine.protocol import ModelInfo, Output, Sampling, TokenLogprobs
from tests.support.call_templates import CALL_FAMILIES

EOS = "<|end|>"
# Tokens that straddle the borders of markup, strings and characters.
PIECES = [
    *('{"', '":', '": "', '", "', '"}', '"}}', "}}", "}\n", "}]", '\\"', "\\\\", "\\u", "\n\n", ">\n", ".<"),
    *(".</", "</", "><", ">{", "<th", "think", "ink>", "tool", "_call", "name", "response", " a", "ab", "é"),
]
TURN = "<|turn|>{{ m.role }}\n{{ m.content }}"
LISTING = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
GENERATION_PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
HERMES_HELP = '{% if tools %}<tool_call>\n{"name": ...}\n</tool_call>{% endif %}'
SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
# As Mistral's: the system message shows only beside a last user message, and other roles must alternate.
INSTRUCT = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}"
    + LISTING
    + "{% for m in messages %}{% if m.tool_calls %}<|turn|>assistant\n{{ '' }}CALLS<|end|>"
    "{% elif m.role != 'system' or (loop.first and messages[-1].role == 'user') %}" + TURN + "<|end|>"
    "{% endif %}{% endfor %}" + GENERATION_PROMPT
)


def loop_over_messages(message):
    return "{% for m in messages %}" + message + "<|end|>{% endfor %}"


def loop_over_tool_calls(call, separator=""):
    separator = f"{{{{ {separator!r} if not loop.first }}}}"
    return "{% for c in m.tool_calls or [] %}" + separator + call + "{% endfor %}"


# The template, the special tokens, and the added tokens that have text.
FAMILIES = {
    "plain": (loop_over_messages(TURN) + GENERATION_PROMPT, [], []),
    "qwen": (
        LISTING
        + HERMES_HELP
        + loop_over_messages(TURN + loop_over_tool_calls(f"<tool_call>\n{CALL}\n</tool_call>", "\n"))
        + GENERATION_PROMPT
        + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        [],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    # Reads tools by another name and can leave them out, drops earlier calls, and deletes a word.
    "smol": (
        "{% set tools = xml_tools %}"
        "{% if '/override' not in messages[0].content %}"
        + LISTING
        + HERMES_HELP
        + "{% endif %}"
        + loop_over_messages("<|turn|>{{ m.role }}\n{{ m.content | replace('/quiet', '') }}{{ note }}")
        + GENERATION_PROMPT,
        [],
        ["<tool_call>", "</tool_call>"],
    ),
    "llama": (
        LISTING
        + loop_over_messages(
            "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one call only') }}{% endif %}"
            + "<|turn|>assistant\n"
            + loop_over_tool_calls(CALL.replace('"arguments"', '"parameters"'))
            + "{% else %}"
            + TURN
            + "{% endif %}"
        )
        + GENERATION_PROMPT,
        ["<|python_tag|>"],
        [],
    ),
    "mistral-list": (
        INSTRUCT.replace("CALLS", "[TOOL_CALLS][" + loop_over_tool_calls(SHORT_ID + CALL, ", ") + "]"),
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral": (
        "<|turn|>system\nReason between [THINK] and [/THINK].<|end|>"
        + INSTRUCT.replace(
            "CALLS",
            loop_over_tool_calls(
                SHORT_ID + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments|tojson }}"
            ),
        ),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "granite": (
        LISTING + "{% if tools %}Use <|tool_call|>.{% endif %}"
        "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
        + loop_over_messages(TURN)
        + GENERATION_PROMPT,
        ["<|tool_call|>"],
        [],
    ),
    "trims": (loop_over_messages(TURN.replace("m.content", "m.content | trim")) + GENERATION_PROMPT, [], []),
    "opens-last-turn": (
        loop_over_messages(
            "<|turn|>{{ m.role }}\n{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        )
        + GENERATION_PROMPT,
        [],
        ["<think>", "</think>"],
    ),
    "always-reasons": (
        loop_over_messages(TURN) + GENERATION_PROMPT + "<think>\n",
        [],
        ["<think>", "</think>"],
    ),
    **CALL_FAMILIES,
}


def to_compact_json(schema):
    return json.dumps(schema, separators=(",", ":"), ensure_ascii=False)


def make_closed_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def make_function_tool(name, schema=None):
    return Tool(name, f"tools.{name}", f"About {name}.", None if schema is None else to_compact_json(schema))


def make_schema_constraint(value):
    return Constraint("schema", to_compact_json(value), "response_format")


def make_chat_spec(
    constraint=None, tools=(), mode="auto", allowed=None, parallel=True, spec_fields=None, **conversation
):
    tool_use = ToolUse(tuple(tools), mode, allowed, parallel) if tools else None
    messages = conversation.pop("messages", [Message("user", "Hi")])
    return GenerationSpec(
        [Conversation(messages, tool_use=tool_use, **conversation)],
        Sampling(1000),
        constraint,
        **spec_fields or {},
    )


@dataclass
class AccumulatedOutput:
    """Deltas accumulated as a client would."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list = field(default_factory=list)
    logprob_entries: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    finish_reason: str | None = None
    stopped_by: object = None
    usage: object = None

    def add(self, delta):
        assert not (delta.reasoning and (self.text or self.tool_calls)) and not (
            delta.text and self.tool_calls
        )
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.logprob_entries += delta.logprob_entries
        self.tokens += delta.tokens
        for call in delta.tool_calls:
            if call.is_new:
                self.tool_calls.append((call.name, ""))
            assert call.index == len(self.tool_calls) - 1
            self.tool_calls[-1] = (call.name, self.tool_calls[-1][1] + call.arguments)
        self.finish_reason, self.stopped_by, self.usage = delta.finish_reason, delta.stopped_by, delta.usage


class FakeModel:
    """Acts as the engine and the compiler of its own service."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.eos_token = tokenizer.eos_token_id
        self.new_request_id = itertools.count().__next__
        info = ModelInfo("cpu", "float32", 1_000_000, len(tokenizer), (self.eos_token,))
        self.service = Service("model", self, info, tokenizer, self, True)

    async def compile(self, source, style):
        return build_grammar(source, style.with_defaults(JsonStyle("single_line")))

    async def run(self, function, *arguments, param):
        return function(*arguments)

    def submit(self, requests, deliver):
        self.request = requests[0]

    def abort(self, request_ids):
        pass

    def start(self, spec):
        """Returns a detokenizer that has received no tokens."""
        return asyncio.run(self.service.generate(spec)).choices[0]

    def start_choices(self, spec, count):
        """Returns `count` such detokenizers, with one compilation."""
        return asyncio.run(self.service.generate(replace(spec, choices_per_prompt=count))).choices

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render_prompt(self, spec):
        self.start(spec)
        return self.tokenizer.decode(self.request.prompt_tokens)

    def allows(self, spec, text):
        self.start(spec)
        return self.accepts_tokens([*self.encode(text), self.eos_token])

    def parse_output(self, spec, text, finish_reason="stop"):
        choice = self.start(spec)
        tokens = self.encode(text) + [self.eos_token] * (finish_reason == "stop")
        assert self.accepts_tokens(tokens)
        return read_output(choice, [[token] for token in tokens], finish_reason)

    def accepts_tokens(self, tokens):
        grammar = self.request.grammar
        if grammar is None:
            return True
        matcher = Matcher(grammar, self.vocabulary)
        return all(
            matcher.advance_bytes(piece) if isinstance(piece, bytes) else matcher.advance(piece)
            for piece in (*self.request.grammar_prefix, *tokens)
        )

    def sample_tokens(self, rng, phrases, length):
        """Samples tokens that the last request's grammar allows, biased towards `phrases`."""
        grammar = self.request.grammar
        matcher = Matcher(grammar or build_grammar(Constraint("gbnf", "root ::= .*", "")), self.vocabulary)
        row, tokens, preferred = self.vocabulary.new_bitmask(), [], []
        while len(tokens) < length and self.eos_token not in tokens[-1:]:
            if not preferred and rng.random() < 0.8:
                phrase = rng.choice([*phrases, EOS])
                offset = rng.choice([0, 0, rng.randrange(len(phrase))])
                preferred = self.encode(phrase[:offset]) + self.encode(phrase[offset:])
            if preferred and matcher.advance(preferred[0]):
                tokens.append(preferred.pop(0))
                continue
            matcher.fill_bitmask(row)
            allowed = np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0]
            tokens.append(int(rng.choice(allowed)))
            preferred = []
            assert matcher.advance(tokens[-1])
        return tokens


def read_output(choice, groups, finish_reason):
    output = AccumulatedOutput()
    for index, tokens in enumerate(groups, 1):
        logprobs = [TokenLogprobs(-1.0, [])] * len(tokens)
        choice.add_output(Output(0, tokens, logprobs, finish_reason if index == len(groups) else None))
        if choice.has_pending_output:
            output.add(choice.pop_delta())
        if choice.finish_reason:
            break
    return output


@cache
def get_fake_model(family):
    return create_fake_model(*FAMILIES[family])


def create_fake_model(template, special_tokens=(), added=()):
    texts = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in PIECES] + [b"\xa9<"]
    backend = Tokenizer(models.Unigram([(encode_byte_level(text), -1.0) for text in texts]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([EOS, "<|turn|>", *special_tokens])
    backend.add_tokens(list(added))
    return FakeModel(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=template))

"""The soak's mix of requests. Each comes with what is expected of its response_text."""

import json
import random
import re
import string
from collections.abc import Callable
from dataclasses import dataclass

import jsonschema

from server import limits

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
OVERSIZED = b'{"prompt": "' + b"x" * limits.MAX_BODY_BYTES + b'"}'


@dataclass
class Case:
    path: str
    body: dict | bytes
    status: int = 200
    is_valid: Callable[[str], bool] | None = None  # asked of sample text or call that ended by itself
    disconnect_after: float | None = None  # seconds


def make_word(generator: random.Random) -> str:
    return "".join(generator.choices(string.ascii_lowercase, k=generator.randint(3, 7)))


def make_words(generator: random.Random, count: int) -> str:
    return " ".join(make_word(generator) for _ in range(count))


def make_schema(generator: random.Random, depth: int = 1) -> dict:
    """Bounded everywhere, so that a model with random weights soon comes to an end."""
    low = generator.randint(-500, 500)
    makers = [
        lambda: {"type": "string", "maxLength": generator.randint(1, 24)},
        lambda: {
            "type": "string",
            "pattern": f"^{make_word(generator)}-[0-9a-f]{{{generator.randint(1, 4)}}}$",
        },
        lambda: {"type": "string", "format": "date"},
        lambda: {"type": "integer", "minimum": low, "maximum": low + generator.randint(0, 900)},
        lambda: {"type": ["boolean", "null"]},
        lambda: {"enum": make_words(generator, 3).split()},
        lambda: {"type": "array", "items": {"enum": make_words(generator, 3).split()}, "uniqueItems": True},
    ]
    if depth:
        makers.append(lambda: make_schema(generator, depth - 1))
    properties = {make_word(generator): generator.choice(makers)() for _ in range(generator.randint(1, 3))}
    required = list(properties)[: generator.randint(1, 3)]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def make_validator(schema: dict) -> Callable[[str], bool]:
    def is_valid(text: str) -> bool:
        validator = jsonschema.Draft202012Validator
        try:
            return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(json.loads(text))
        except ValueError:
            return False

    return is_valid


def make_chat_body(generator: random.Random, **fields) -> dict:
    messages = [{"role": "user", "content": make_words(generator, generator.randint(1, 20))}]
    return {"messages": messages, "max_tokens": 80, "stream": generator.random() < 0.5, **fields}


def schema_case(generator: random.Random) -> Case:
    schema = make_schema(generator)
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    return Case(
        CHAT, make_chat_body(generator, response_format=response_format), is_valid=make_validator(schema)
    )


def tool_case(generator: random.Random) -> Case:
    schema = make_schema(generator, depth=0)
    tools = [{"type": "function", "function": {"name": make_word(generator), "parameters": schema}}]
    body = make_chat_body(generator, tools=tools, tool_choice="required", parallel_tool_calls=False)
    return Case(CHAT, body, is_valid=make_validator(schema))


def responses_case(generator: random.Random) -> Case:
    schema = make_schema(generator)
    text = {"format": {"type": "json_schema", "name": "record", "schema": schema}}
    body = {"input": make_words(generator, 8), "text": text, "max_output_tokens": 80}
    return Case(RESPONSES, body, is_valid=make_validator(schema))


def grammar_case(generator: random.Random) -> Case:
    first, second, count = make_word(generator), make_word(generator), generator.randint(1, 3)
    grammar = f'root ::= item ("," item){{0,{count}}}\nitem ::= "{first}" | "{second}" [0-9]{{1,3}}'
    item = f"({first}|{second}[0-9]{{1,3}})"
    body = {"prompt": make_words(generator, 10), "grammar": grammar, "n": 2, "max_tokens": 20}
    return Case(COMPLETIONS, body, is_valid=re.compile(f"{item}(,{item}){{0,{count}}}").fullmatch)


def free_case(generator: random.Random) -> Case:
    return Case(
        CHAT, make_chat_body(generator, max_tokens=12, logprobs=True, top_logprobs=3, top_p=0.9, stop="e")
    )


def make_token_prompt(generator: random.Random, length: int) -> list[int]:
    return generator.choices(range(1000, 40_000), k=length)


def penalty_case(generator: random.Random) -> Case:
    schema = make_schema(generator)
    options = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.3, "top_k": 40}
    options |= {"logit_bias": {"1000": 5}, "logprobs": True, "top_logprobs": 20, "json_schema": schema}
    return Case(CHAT, make_chat_body(generator, **options), is_valid=make_validator(schema))


def long_prompt_case(generator: random.Random, max_context: int) -> Case:
    """Its length is log-uniform, from a 64th of the context to all that the output leaves."""
    schema, length = make_schema(generator), round((max_context - 80) * 64 ** -generator.random())
    body = {"prompt": make_token_prompt(generator, length), "json_schema": schema, "max_tokens": 80}
    return Case(COMPLETIONS, body, is_valid=make_validator(schema))


def generate_largest_cases(max_context: int):
    """Yields (kind, case): full contexts with their logprobs, and full batches with every option."""
    generator = random.Random("largest")
    options = {"logprobs": limits.MAX_TOP_LOGPROBS, "top_k": 39_999, "top_p": 0.99, "repetition_penalty": 1.1}
    for length, fields in [
        (max_context - 8, {"echo": True}),
        (max_context - 8, {"n": limits.MAX_CHOICES}),
        *[(100, {"n": limits.MAX_CHOICES, "regex": "[a-z ]{99}", "explain": True})] * 3,
    ]:
        body = {"prompt": make_token_prompt(generator, length), "max_tokens": 8, **options, **fields}
        yield "largest", Case(COMPLETIONS, body)


def invalid_case(generator: random.Random) -> Case:
    name = make_word(generator)
    schemas = [{"$ref": f"#/{name}"}, {"type": "string", "pattern": f"({name}"}, {"enum": [], "title": name}]
    fields = [
        {"grammar": f'root ::= "{name}'},
        {"grammar": f"root ::= {name}-rule"},
        {"grammar": f'root ::= "{name}" root'},
        {"grammar": "root ::= " + "(" * 5000 + name},
        {"response_format": {"type": "json_object", "schema": generator.choice(schemas)}},
        {"messages": [{"role": "user", "content": make_words(generator, 40_000)}]},
        {"n": limits.MAX_CHOICES + 1},
    ]
    return Case(CHAT, make_chat_body(generator) | generator.choice(fields), status=400)


def oversized_case(generator: random.Random) -> Case:
    return Case(COMPLETIONS, OVERSIZED, status=413)


def disconnect_case(generator: random.Random) -> Case:
    """The client disconnects while its grammar compiles, while it waits, or in mid-response_text."""
    grammar = f'root ::= "{make_word(generator)}" [0-9]{{5000}}'
    body = make_chat_body(generator, grammar=grammar, max_tokens=600)
    return Case(CHAT, body, disconnect_after=generator.choice([0.002, 0.02, 0.1, 0.3]))


CASE_COUNTS = {
    schema_case: 30,
    penalty_case: 8,
    long_prompt_case: 2,
    tool_case: 10,
    responses_case: 10,
    grammar_case: 12,
    free_case: 7,
    invalid_case: 12,
    oversized_case: 1,
    disconnect_case: 8,
}


def generate_mixed_cases(count: int, max_context: int, seed: int):
    """Yields (kind, case). Each hundred has the exact counts."""
    generator = random.Random(seed)
    makers = [maker for maker, share in CASE_COUNTS.items() for _ in range(share)]
    for number in range(count):
        if number % len(makers) == 0:
            generator.shuffle(makers)
        maker = makers[number % len(makers)]
        arguments = [max_context] if maker is long_prompt_case else []
        yield maker.__name__.removesuffix("_case"), maker(generator, *arguments)

"""The benchmark's cases. A case builds an input of a given size, and returns the function to time."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import httpx

import grammars
from benchmarks.features.fixtures import CHAT, Fixtures
from benchmarks.server_process import start_server
from grammar_engine import Grammar, Matcher
from schema_converter import schema_to_grammar
from server.cli.terminal import EXIT_CODE_NOT_A_SENTENCE

# Every sentence can be extended, so `min_tokens` determines the output length.
RECORDS = {"grammar": r'root ::= ("{\"" [a-z]{1,12} "\": " ("\"" [^"\\\n]{0,40} "\"" | [0-9]{1,6}) "}\n")+'}


@dataclass(frozen=True)
class Case:
    interface: str
    feature: str
    size: int
    unit: str
    prepare: Callable[[Fixtures, int], Callable[[], object]]
    needs_warm_up: bool

    @property
    def title(self) -> str:
        return f"{self.interface}: {self.feature}"


CASES: list[Case] = []


def register_case(interface: str, feature: str, size: int, unit: str, needs_warm_up: bool = True):
    def add_case(prepare):
        CASES.append(Case(interface, feature, size, unit, prepare, needs_warm_up))
        return prepare

    return add_case


http_case, library_case, command_case = (
    partial(register_case, interface) for interface in ("HTTP", "Library", "Command line")
)


def make_response_format(schema: dict) -> dict:
    return {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}


@http_case("Long prompt", 200, "words")
def prepare_long_prompt(fixtures, size):
    return fixtures.prepare_chat(1, messages=fixtures.make_messages(size))


@http_case("Long conversation", 10, "turns")
def prepare_long_conversation(fixtures, size):
    roles = ["user", "assistant"] * size + ["user"]
    return fixtures.prepare_chat(
        1, messages=[{"role": role, "content": fixtures.make_words(3)} for role in roles]
    )


for feature, fields in {
    "Unconstrained output": {},
    "Constrained output": RECORDS,
    "Streaming": RECORDS | {"stream": True},
    "Logprobs, top 20": RECORDS | {"logprobs": True, "top_logprobs": 20},
    "Explained tokens": RECORDS | {"logprobs": True, "explain": True, "stream": True},
    "Penalties and top-p": {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "top_p": 0.9,
    },
    "`finish_in_time`": RECORDS | {"finish_in_time": True},
}.items():
    http_case(feature, 15, "tokens")(partial(Fixtures.prepare_chat, **fields))


@http_case("`n=16`", 5, "tokens each")
def prepare_sixteen_choices(fixtures, size):
    return fixtures.prepare_chat(size, n=16, **RECORDS)


@http_case("Stop strings, 20 tokens", 6, "strings")
def prepare_stop_strings(fixtures, size):
    return fixtures.prepare_chat(20, stop=[fixtures.make_name() for _ in range(size)])


@http_case("Many tools, to the first token", 3, "tools")
def prepare_many_tools(fixtures, size):
    functions = [
        {
            "name": fixtures.make_name(),
            "description": fixtures.make_words(4),
            "parameters": fixtures.make_record(1)[0],
        }
        for _ in range(size)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return fixtures.prepare_post(
        CHAT, messages=fixtures.make_messages(), tools=tools, tool_choice="required", max_tokens=1
    )


@http_case("Large schema, to the first token", 100, "properties")
def prepare_large_schema(fixtures, size):
    """Uses a completion, because a chat request would also add the schema to the prompt."""
    schema, _ = fixtures.make_record(size)
    return fixtures.prepare_post(
        "/v1/completions",
        prompt=fixtures.make_words(5),
        response_format=make_response_format(schema),
        max_tokens=1,
    )


@http_case("Large grammar, to the first token", 500, "rules")
def prepare_large_grammar(fixtures, size):
    return fixtures.prepare_chat(1, grammar=fixtures.make_gbnf(size))


@http_case("Completions, 4 tokens each", 4, "prompts")
def prepare_many_prompts(fixtures, size):
    prompts = [fixtures.make_words(10) for _ in range(size)]
    return fixtures.prepare_post("/v1/completions", prompt=prompts, max_tokens=4, min_tokens=4, **RECORDS)


@http_case("Echo with logprobs", 50, "words")
def prepare_prompt_logprobs(fixtures, size):
    return fixtures.prepare_post(
        "/v1/completions", prompt=fixtures.make_words(size), echo=True, logprobs=5, max_tokens=0
    )


@http_case("`/v1/responses`, streamed", 16, "tokens")
def prepare_responses(fixtures, size):
    fields = {"max_output_tokens": size, "min_tokens": size, "temperature": 1.5, "stream": True}
    return fixtures.prepare_post("/v1/responses", input=fixtures.make_words(10), **fields, **RECORDS)


@http_case("Tokenize", 10_000, "words")
def prepare_tokenize(fixtures, size):
    return fixtures.prepare_post("/tokenize", content=fixtures.make_words(size))


@http_case("Check a text", 100, "kB")
def prepare_check_over_http(fixtures, size):
    return fixtures.prepare_post(
        "/v1/grammars/check", text=fixtures.make_json_text(size), grammar=grammars.read("json")
    )


@http_case("Sample", 100, "sentences")
def prepare_sample_over_http(fixtures, size):
    return fixtures.prepare_post("/v1/grammars/sample", schema=fixtures.make_record(10)[0], count=size)


@http_case("Convert", 100, "properties")
def prepare_convert_over_http(fixtures, size):
    return fixtures.prepare_post("/v1/grammars/convert", schema=fixtures.make_record(size)[0])


@library_case("Compile a schema", 100, "properties")
def prepare_compile_schema(fixtures, size):
    return partial(schema_to_grammar, fixtures.make_record(size)[0])


@library_case("Compile GBNF", 500, "rules")
def prepare_compile_gbnf(fixtures, size):
    return partial(Grammar.from_gbnf, fixtures.make_gbnf(size))


@library_case("Compile a regex", 200, "alternatives")
def prepare_compile_regex(fixtures, size):
    return partial(Grammar.from_regex, "|".join(f"{fixtures.make_name()}[a-f]{{2,4}}" for _ in range(size)))


@library_case("Convert to GBNF", 100, "properties")
def prepare_print_gbnf(fixtures, size):
    return schema_to_grammar(fixtures.make_record(size)[0]).to_gbnf


@library_case("Pickle a grammar", 100, "properties")
def prepare_pickle_grammar(fixtures, size):
    grammar = schema_to_grammar(fixtures.make_record(size)[0])
    return lambda: pickle.loads(pickle.dumps(grammar))


def prepare_document_masks(fixtures, schema, text):
    vocabulary, grammar = fixtures.vocabulary, schema_to_grammar(schema)
    tokens, mask = fixtures.tokenizer.encode(text, add_special_tokens=False), vocabulary.new_bitmask()

    def consume_tokens():
        matcher = Matcher(grammar, vocabulary)
        for token in tokens:
            matcher.fill_bitmask(mask)
            assert matcher.advance(token)

    return consume_tokens


@library_case("Masks for a document", 40, "properties")
def prepare_masks(fixtures, size):
    return prepare_document_masks(fixtures, *fixtures.make_record(size))


@library_case("Masks under `uniqueItems`", 50, "items")
def prepare_distinct_masks(fixtures, size):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    return prepare_document_masks(
        fixtures, schema, json.dumps(list({fixtures.make_name(): 0 for _ in range(size)}))
    )


@library_case("Check a text that fails at its end", 100, "kB")
def prepare_find_mismatch(fixtures, size):
    return partial(grammars.load("json").mismatch, fixtures.make_json_text(size)[:-4] + "\n")


@library_case("Sample", 100, "sentences")
def prepare_many_sentences(fixtures, size):
    return lambda: list(islice(grammars.load("sql-select").sentences(fixtures.random.randrange(2**31)), size))


@library_case("Sample a large schema", 100, "properties")
def prepare_large_sentence(fixtures, size):
    grammar = schema_to_grammar(fixtures.make_record(size)[0])
    return lambda: next(grammar.sentences(0))


def prepare_processor(fixtures, properties, rows):
    """Calls the processor as `generate` does, on a fixed text and without a model."""
    import torch

    from grammar_engine.logits_processor import GrammarLogitsProcessor

    schema, text = fixtures.make_record(properties)
    processor = GrammarLogitsProcessor(schema_to_grammar(schema), fixtures.vocabulary)
    tokens = torch.tensor([[0, *fixtures.tokenizer.encode(text, add_special_tokens=False)]] * rows)
    scores = torch.zeros(rows, fixtures.vocabulary.size)

    def consume_tokens():
        for length in range(1, tokens.shape[1]):
            assert processor(tokens[:, :length], scores)[0, tokens[0, length]] == 0

    return consume_tokens


library_case("transformers processor, one row", 10, "properties")(partial(prepare_processor, rows=1))
library_case("transformers processor, 4 properties", 4, "rows")(
    lambda fixtures, size: prepare_processor(fixtures, 4, size)
)


@command_case("Check a grammar", 500, "rules")
def prepare_check_grammar(fixtures, size):
    return fixtures.prepare_command("check", fixtures.write_file(fixtures.make_gbnf(size), ".gbnf"))


@command_case("Check a text", 100, "kB")
def prepare_check_text(fixtures, size):
    return fixtures.prepare_command("check", "json", fixtures.write_file(fixtures.make_json_text(size)))


@command_case("Sample", 100, "sentences")
def prepare_sample(fixtures, size):
    return fixtures.prepare_command(
        "sample", fixtures.write_file(json.dumps(fixtures.make_record(10)[0]), ".json"), "-n", size
    )


@command_case("Convert", 100, "properties")
def prepare_convert(fixtures, size):
    return fixtures.prepare_command(
        "convert", fixtures.write_file(json.dumps(fixtures.make_record(size)[0]), ".json")
    )


@command_case("Batch generate, start-up included", 10, "prompts", needs_warm_up=False)
def prepare_batch(fixtures, size):
    prompts = fixtures.write_file("".join(json.dumps(fixtures.make_words(10)) + "\n" for _ in range(size)))
    flags = ["--model", fixtures.model, "--regex", "[a-z ]{1000}", "--max-tokens", 8, "--batch", prompts]
    return fixtures.prepare_command("generate", *flags, expected_exit_code=EXIT_CODE_NOT_A_SENTENCE)


@command_case("Start-up, to the first response", 3, "random layers", needs_warm_up=False)
def prepare_start_up(fixtures, size):
    from transformers import AutoConfig

    directory = fixtures.directory / fixtures.make_name()
    AutoConfig.from_pretrained(fixtures.model, num_hidden_layers=size).save_pretrained(directory)
    fixtures.tokenizer.save_pretrained(directory)

    def start_and_request():
        with start_server([str(directory), "--random-weights"]) as server:
            body = {"messages": fixtures.make_messages(), "max_tokens": 1, **RECORDS}
            httpx.post(server.url + CHAT, json=body, timeout=300).raise_for_status()

    return start_and_request

"""Fuzzes a parser with atheris, which the `fuzz` extra installs. Anything but a `GrammarError` is a finding.

    python -m tests.operations.fuzz gbnf|regex|schema CORPUS_DIRECTORY -max_total_time=120

Further arguments are libFuzzer's. Keep each finding as a case in the tests of its parser.
"""

import json
import random
import sys
from contextlib import suppress
from pathlib import Path

import atheris

from tests.support.random_schemas import generate_schema

ROOT = Path(__file__).parents[2]

# numba cannot compile instrumented code.
JIT_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").containers).removesuffix(".__init__")
    for path in ROOT.glob("grammar_engine/core/**/*.py")
]
with atheris.instrument_imports(include=["grammar_engine", "schema_converter"], exclude=JIT_MODULES):
    import grammar_engine.gbnf.printer
    import grammar_engine.regex  # noqa: F401
    from grammar_engine import Grammar, GrammarError
    from schema_converter import schema_to_grammar

MAX_INPUT_BYTES = 600
PATTERNS = [
    r"^(?!0\d)[+-]?\d{1,3}(?:\.\d+)?$",
    r"(?i)\b[a-f\p{Lu}]+?(?<=\w)\u{1F680}|\ud83d\ude80\cJ\012",
    r"(?<name>[^\s\-\]]{2,})(?=.*x)(?m:^a$)(?<!b)\B\x41{,3}",
    r"^(?:(?:a|b)*c){3,40}[\w-.]\P{Script=Greek}\Z",
]
GRAMMARS = [
    'root ::= <think> !<[3,5-9]>* "\\x41\\u00e9\\U0001F680" [^\\d\\]-]{2,5} .?\n',
    'root ::= root "+" a | a |\na ::= ("(" root ")" | \\w{3,}) a? # comment\r\n',
]
KEYWORDS = """$ref $defs $id $anchor $dynamicRef $dynamicAnchor $recursiveRef $schema id definitions type enum
const nullable format pattern minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
items prefixItems additionalItems contains minContains maxContains minItems maxItems uniqueItems properties
patternProperties additionalProperties propertyNames required minProperties maxProperties dependencies
dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties allOf anyOf oneOf not if then else
a 0""".split()  # noqa: SIM905
EDGE_CASE_VALUES = [
    *(None, True, False, 0, -1, 1, 2.0, 0.1, -0.0, 7, 300, 2**31, 2**63, 10**400, 1e308, 5e-324),
    *(float("inf"), float("nan"), [], {}, [[]], [{}], ["a", "a"], [True], {"a": ["a"]}, {"a": {}}),
    *(
        "",
        "a",
        "\0",
        "\ud800",
        "#",
        "#a",
        "#/",
        "#/$defs/a",
        "#/allOf/0",
        "#/enum/0",
        "#/%zz~2",
        "//[",
        "a:b",
    ),
    *("string", "integer", "number", "array", "object", "date-time", "email", "uri", "ipv6", "duration"),
    *(f"http://json-schema.org/draft-0{draft}/schema#" for draft in (3, 4, 7)),
    "https://json-schema.org/draft/2019-09/schema",
    *PATTERNS,
]


def iter_containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_containers(child)


def mutate_schema(data, max_size, seed):
    """Mutates the JSON tree, because mutated bytes would rarely be valid JSON."""
    generator = random.Random(seed)
    schema = json.loads(data or "{}")
    for _ in range(generator.randint(1, 3)):
        container = generator.choice(containers := list(iter_containers(schema)))
        edge_case = generator.choice(EDGE_CASE_VALUES)
        if isinstance(edge_case, str) and generator.random() < 0.3:
            edge_case = atheris.Mutate(edge_case.encode(errors="ignore"), 60).decode(errors="ignore")
        value = generator.choice(
            [edge_case, edge_case, edge_case, generate_schema(generator, 1), generator.choice(containers)]
        )
        value = json.loads(json.dumps(value))
        if isinstance(container, list):
            container.insert(generator.randint(0, len(container)), value)
        elif container and generator.random() < 0.2:
            del container[generator.choice(list(container))]
        else:
            container[generator.choice(KEYWORDS)] = value
    mutated = json.dumps(schema).encode()
    return mutated if len(mutated) <= max_size else data


def list_seeds(kind):
    if kind == "schema":
        texts = [json.dumps({"allOf": [generate_schema(random.Random(seed), 2)]}) for seed in range(60)]
        return [text for text in texts if len(text) <= MAX_INPUT_BYTES]
    bundled = ROOT.glob("grammars/*.gbnf")
    return PATTERNS if kind == "regex" else GRAMMARS + [path.read_text() for path in bundled]


def main(kind, corpus, *options):
    parse = {"gbnf": Grammar.from_gbnf, "regex": Grammar.from_regex, "schema": schema_to_grammar}[kind]

    def fuzz_one_input(data):
        with suppress(GrammarError):
            parse(data.decode(errors="surrogateescape")).to_gbnf()

    Path(corpus).mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(list_seeds(kind)):
        Path(corpus, f"seed-{index}").write_text(text)
    arguments = [sys.argv[0], corpus, f"-max_len={MAX_INPUT_BYTES}", f"-artifact_prefix={corpus}-"]
    mutation = {"custom_mutator": mutate_schema} if kind == "schema" else {}
    atheris.Setup([*arguments, *options], fuzz_one_input, **mutation)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Input generators, and the server and tokenizer that the cases share."""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random

import httpx

from benchmarks.server_process import start_server
from grammar_engine import Vocabulary

CHAT = "/v1/chat/completions"
# Every word is one token in common vocabularies.
WORDS = ["river", "stone", "market", "winter", "garden", "letter", "engine", "doctor", "island", "number"]
VALUE_SCHEMAS = [
    ({"type": "string", "maxLength": 30}, "a few words"),
    ({"type": "integer", "minimum": 0, "maximum": 5000}, 42),
    ({"type": "string", "format": "date"}, "2024-02-29"),
    ({"type": "array", "items": {"enum": ["red", "green", "blue"]}, "uniqueItems": True}, ["blue", "red"]),
    ({"type": ["number", "null"]}, 2.5),
    ({"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}, "AB-1234"),
]


@dataclass
class Fixtures:
    """The server starts, and the tokenizer loads, on first use."""

    model: str
    directory: Path
    random: Random
    stack: ExitStack

    @cached_property
    def http(self) -> httpx.Client:
        server = self.stack.enter_context(start_server([self.model]))
        return self.stack.enter_context(httpx.Client(base_url=server.url, timeout=300))

    @cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_tokenizer(self.tokenizer)

    def make_words(self, count: int) -> str:
        return " ".join(self.random.choices(WORDS, k=count))

    def make_name(self) -> str:
        return f"{self.random.choice(WORDS)}_{self.random.randrange(10**6)}"

    def make_record(self, count: int) -> tuple[dict, str]:
        """Returns a schema with `count` required properties, and a valid document."""
        parts = {self.make_name(): self.random.choice(VALUE_SCHEMAS) for _ in range(count)}
        properties = {name: schema for name, (schema, _) in parts.items()}
        schema = {"type": "object", "properties": properties, "required": list(parts)}
        return schema | {"additionalProperties": False}, json.dumps({name: parts[name][1] for name in parts})

    def make_gbnf(self, rule_count: int) -> str:
        lines = [f'rule{n} ::= "{self.make_name()}(" ([0-9]+ | root) ")"' for n in range(rule_count)]
        return "\n".join(["root ::= " + " | ".join(f"rule{n}" for n in range(rule_count)), *lines])

    def make_json_text(self, kilobytes: int) -> str:
        return json.dumps(
            [
                {"name": self.make_words(12)[:60].ljust(60), "id": self.make_name().ljust(18)}
                for _ in range(10 * kilobytes)
            ]
        )

    def make_messages(self, word_count: int = 10) -> list[dict]:
        return [{"role": "user", "content": self.make_words(word_count)}]

    def write_file(self, text: str, suffix: str = ".txt") -> str:
        path = self.directory / (self.make_name() + suffix)
        path.write_text(text, "utf-8")
        return str(path)

    def prepare_post(self, path: str, **body: object) -> Callable[[], None]:
        http, content = self.http, json.dumps(body)

        def send_request() -> None:
            response = http.post(path, content=content)
            if response.is_error or '"error":{' in response.text or '"valid":false' in response.text:
                raise RuntimeError(response.text[-500:])

        return send_request

    def prepare_chat(self, token_count: int, **fields: object) -> Callable[[], None]:
        """Samples `token_count` tokens at a high temperature, because repetition favours drafts."""
        body = {
            "messages": self.make_messages(),
            "max_tokens": token_count,
            "min_tokens": token_count,
            "temperature": 1.5,
        }
        return self.prepare_post(CHAT, **body | {"seed": self.random.randrange(2**31)} | fields)

    def prepare_command(self, *arguments: object, expected_exit_code: int = 0) -> Callable[[], None]:
        def run_command() -> None:
            command = [sys.executable, "-m", "server", *map(str, arguments)]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != expected_exit_code:
                raise RuntimeError(result.stderr or result.stdout)

        return run_command

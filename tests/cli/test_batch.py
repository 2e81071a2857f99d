"""Batch processing, with a fake service. `tests/docs` runs a batch on a real model."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from server.chat.output.deltas import Delta
from server.cli.batch import read_lines, run_batch
from server.cli.spec_factory import SpecFactory
from server.constraints.specs import Constraint
from server.errors import ServiceError

SPEC_FACTORY = SpecFactory({"max_tokens": 9}, Constraint("regex", "[a-z]+", "regex"), None, is_raw=False)


class FakeEchoService:
    """Shorter prompts finish first."""

    open_generations = 0

    async def generate(self, spec):
        prompt = spec.prompts[0].messages[-1].content

        async def collect():
            for _ in prompt:
                await asyncio.sleep(0)
            if prompt == "crash":
                raise ServiceError("The engine has stopped.")
            reason = "stop" if spec.sampling.max_tokens > 1 else "length"
            return [Delta(0, f"{prompt} {spec.constraint.source}", [], reason, steered=len(prompt) > 1)]

        def close():
            self.open_generations -= 1

        self.open_generations += 1
        return SimpleNamespace(collect=collect, close=close)


@pytest.fixture
def run_batch_file(tmp_path, capsys):
    def run_file(data):
        path, service = tmp_path / "prompts é.jsonl", FakeEchoService()
        path.write_bytes(data)
        try:
            exit_code = asyncio.run(run_batch(service, SPEC_FACTORY, "file", read_lines(str(path))))
        finally:
            assert service.open_generations == 0
        output, errors = capsys.readouterr()
        return exit_code, [json.loads(line) for line in output.split("\n")[:-1]], errors

    return run_file


def test_steered_is_reported_with_finish_in_time(run_batch_file):
    lines = [{"prompt": prompt, "finish_in_time": True} for prompt in ("a", "ab")] + ["ab"]
    _, results, _ = run_batch_file("\n".join(map(json.dumps, lines)).encode())
    assert [result.get("steered") for result in results] == [False, True, None]


def test_results_are_in_input_order(run_batch_file):
    prompts = ["x" * (number * 7 % 30) for number in range(5000)]
    exit_code, results, _ = run_batch_file("".join(f'"{prompt}"\n' for prompt in prompts).encode())
    assert exit_code == 0 and [result["text"] for result in results] == [
        f"{prompt} [a-z]+" for prompt in prompts
    ]


def test_bom_crlf_blank_lines_and_overrides_are_accepted(run_batch_file):
    lines = ['"é\u2028"', "", "  ", '{"id": 7, "prompt": "b", "grammar": "G", "max_tokens": 1}']
    exit_code, results, errors = run_batch_file("\r\n".join(lines).encode("utf-8-sig"))
    assert results == [
        {"line": 1, "text": "é\u2028 [a-z]+", "finish_reason": "stop"},
        {"line": 4, "id": 7, "text": "b G", "finish_reason": "length"},
    ]
    assert exit_code == 3 and "1 were truncated" in errors


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        (b'{"prompt": "a"', "Not valid JSON: EOF while parsing an object at column 14"),
        (b'"caf\xe9"', "0xE9 is not UTF-8"),
        (b'"\\ud800"', "Not valid JSON"),
        (b"[1]", "a JSON string or object"),
        (b'{"question": "a"}', "`prompt`, as a string, or `messages`"),
        (b'{"prompt": "a", "top_p": 7}', "`top_p`"),
        (b'{"prompt": "a", "n": 2}', "one text"),
        (b'{"prompt": "a", "grammer": "G"}', "`grammer`"),
    ],
)
def test_invalid_line_is_reported_by_number_and_other_lines_succeed(run_batch_file, line, expected_error):
    exit_code, (first, invalid, last), errors = run_batch_file(b'"a"\n' + line + b'\n"c"')
    assert (exit_code, first["text"][0], last["text"][0]) == (1, "a", "c")
    assert expected_error in invalid["error"] and f"file:2: {invalid['error']}" in errors


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [('"a"\n"b"\n'.encode("utf-16"), "not UTF-8"), (b'{\n "prompt": "a"\n}', "one complete JSON")],
)
def test_file_without_a_valid_line_is_rejected(run_batch_file, data, expected_error):
    with pytest.raises(SystemExit, match=expected_error):
        run_batch_file(data)


def test_null_field_does_not_override_an_option():
    assert (
        SPEC_FACTORY.create_spec({"prompt": "a", "messages": None, "max_tokens": None}).sampling.max_tokens
        == 9
    )


def test_engine_error_aborts_the_batch_and_preserves_written_results(run_batch_file, capsys):
    with pytest.raises(ServiceError):
        run_batch_file(b'"a"\n"crash"\n"' + b"x" * 99 + b'"')
    assert json.loads(capsys.readouterr().out)["line"] == 1

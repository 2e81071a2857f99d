import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from server.cli import main

LIST_GRAMMAR = '# A list\nroot ::= item ("\\n" item)*\n\nitem ::= "- " [a-zé]+\n'
SCHEMA = json.dumps({"type": "object", "properties": {"é": {"enum": [1, 2]}}, "required": ["é"]}, indent=2)
FILE_ENCODERS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "all combined": lambda text: (text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.fixture
def run_gramserve(tmp_path, monkeypatch, capsys):
    """Returns the exit code, and stdout and stderr combined."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = main(arguments)
        except SystemExit as system_exit:
            code = system_exit.code
        printed = "".join(capsys.readouterr())
        return (1, printed + code) if isinstance(code, str) else (code, printed)

    return run_main


@pytest.mark.parametrize("encode_file", FILE_ENCODERS.values(), ids=FILE_ENCODERS)
def test_bom_and_line_endings_do_not_change_results(run_gramserve, encode_file):
    files = {
        "ma liste é.gbnf": LIST_GRAMMAR,
        "schéma.JSON": SCHEMA,
        "good.txt": "- thé\n- pain\n",
        "bad.txt": "- thé\n- pa1n\n",
        "bad.gbnf": LIST_GRAMMAR + "x ::= y\n",
        "bad.json": SCHEMA.replace('"object"', '"obj"'),
    }
    for name, text in files.items():
        Path(name).write_bytes(encode_file(text))
    code, printed = run_gramserve("check", "ma liste é.gbnf", "good.txt", "bad.txt")
    assert code == 3 and printed.startswith("good.txt: ok")
    assert printed.splitlines()[1:] == [
        "bad.txt:2:5: expected the end of the text, a line break, 'a' to 'z' or 'é', but found '1'",
        "  - pa1n",
        "      ^",
    ]
    assert run_gramserve("check", "schéma.JSON", "-", stdin=encode_file('{\n  "é": 2\n}\n'))[0] == 0
    assert run_gramserve("check", "bad.gbnf")[1].startswith("gramserve: bad.gbnf:5:7: the rule 'y'")
    assert run_gramserve("check", "bad.json")[1].startswith("gramserve: bad.json:2:11: type 'obj'")
    for name, flag, text in [("ma liste é.gbnf", "-g", LIST_GRAMMAR), ("schéma.JSON", "-s", SCHEMA)]:
        clean = run_gramserve("sample", flag, "-", "--seed", "1", stdin=text.encode())
        assert run_gramserve("sample", name, "--seed", "1") == clean and clean[0] == 0


@pytest.mark.parametrize(
    ("regex", "file_content", "options", "printed"),
    [
        ("a", b"a\n", [], "-: ok, without the final line break"),
        ("a\n", b"a", [], "-: ok, with one final line break"),
        ("(a\r\n)+", b"a\r\na\r\n", [], "-: ok\n"),
        ("a\r\nb", b"a\r\nb\r\n", [], "-: ok, without the final line break"),
        ("(a\n)+", b"a\r\na\r\n", [], "-: ok, reading CRLF as LF"),
        ("a", b"a\n", ["--exact"], "-:1:2: expected the end of the text, but found a line break"),
        ("a", b"\xef\xbb\xbfa", ["--exact"], "-:1:1: expected 'a', but found a byte-order mark"),
        ("a", "a".encode("utf-16"), [], "gramserve: -:1: The byte 0xFF is not UTF-8"),
        ("a", "a\né".encode("cp1252"), [], "gramserve: -:2: The byte 0xE9 is not UTF-8"),
    ],
)
def test_check_reports_line_ending_normalization(run_gramserve, regex, file_content, options, printed):
    assert run_gramserve("check", "--regex", regex, *options, "-", stdin=file_content)[1].startswith(printed)


def test_caret_is_aligned_and_control_characters_are_escaped(run_gramserve):
    _, printed = run_gramserve("check", "-r", "[^x]*", "-t", "a" * 99 + "日本\x1b[2Jx")
    assert printed.splitlines()[1:] == ["  ..." + "a" * 44 + "日本\\x1b[2Jx", " " * (5 + 44 + 4 + 7) + "^"]


@pytest.mark.parametrize(
    ("arguments", "code", "printed"),
    [
        (["check", "json"], 0, "json: ok"),
        (["check", "json", "-t", "[1]", "-t", "[1,]"], 3, "--text: ok\n--text:1:4: "),
        (["check", "jsno"], 1, "neither a file nor a shipped grammar (arithmetic, c,"),
        (["check", "json", "missing.txt"], 1, "missing.txt: No such file"),
        (["check", "-r", "a("], 1, "--regex: "),
        (["check", "-s", "-"], 1, "-:1:1: the schema is not valid JSON"),
        (["check"], 2, "name a GRAMMAR"),
        (["check", "-", "-"], 2, "only once"),
        (["sample", "json", "-r", "a"], 2, "only one grammar"),
        (["sample", "-r", "a\nb", "-n", "2", "--json"], 0, '"a\\nb"\n"a\\nb"\n'),
        (["sample", "-r", "a{9999999}"], 1, "longer than 1,000,000 characters"),
        (["generate"], 2, "PROMPT"),
        (["generate", "-m", "never-loaded", "-r", "a(", "Hi"], 1, "--regex: "),
        (["generate", "-m", "never-loaded", "--temperature", "-1", "Hi"], 1, "Invalid `temperature`"),
        (["generate", "-m", "never-loaded", "--batch", "-"], 1, "- has no prompts"),
    ],
)
def test_exit_codes(run_gramserve, arguments, code, printed):
    result = run_gramserve(*arguments)
    assert result[0] == code and printed in result[1]


def test_commands_without_a_model_avoid_slow_imports():
    program = """
import sys
from server.cli import main
assert main(["check", "--schema", "-", "--text", "1"]) == main(["sample", "json"]) == 0
assert not {"torch", "transformers", "fastapi", "pydantic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], input=b"{}", check=True)


def test_key_order_flag(run_gramserve):
    schema = json.dumps({"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}).encode()
    command = ("check", "--schema", "-", "--text", '{"b": 1, "a": 2}')
    assert run_gramserve(*command, stdin=schema)[0] == 3
    assert run_gramserve(*command, "--key-order", "any", stdin=schema)[0] == 0


def test_schema_file_with_an_envelope_is_rejected(run_gramserve):
    code, output = run_gramserve("convert", "-", stdin=f'{{"name": "x", "schema": {SCHEMA}}}'.encode())
    assert code == 1 and "'schema' is not a JSON Schema keyword" in output

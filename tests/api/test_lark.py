"""Lark grammars in custom tools, in the `grammar` fields and on the command line."""

import json

import pytest

from server.cli import main
from tests.support.fake_engine import format_tool_call
from tests.support.lark_grammars import PATCH, PATCH_GRAMMAR

MESSAGES = [{"role": "user", "content": "Edit the file."}]
SUM_GRAMMAR = 'start: start "+" start | "(" start ")" | INT\n%import common.INT\n%ignore "\\n"\n'


def format_call(text):
    return format_tool_call("edit", json.dumps({"input": text}, ensure_ascii=False))


def post_custom_tool(fake_engine, definition, syntax="lark"):
    tool_format = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "edit", "format": tool_format}]
    return fake_engine.http.post("/v1/responses", json={"input": MESSAGES, "tools": tools})


@pytest.mark.parametrize(("definition", "text"), [(PATCH_GRAMMAR, PATCH), (SUM_GRAMMAR, "(1+\n(2))")])
def test_custom_tool_input_follows_the_grammar(fake_engine, definition, text):
    fake_engine.texts = [format_call(text)] * 2
    response = post_custom_tool(fake_engine, definition).json()
    assert response["output"][0]["input"] == text
    assert response["tools"][0]["format"] == {"type": "grammar", "syntax": "lark", "definition": definition}
    assert not fake_engine.accepts_tokens(fake_engine.encode(format_call(text[:-2])))

    tool_format = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
    tools = [{"type": "custom", "custom": {"name": "edit", "format": tool_format}}]
    response = fake_engine.http.post(
        "/v1/chat/completions", json={"messages": MESSAGES, "tools": tools}
    ).json()
    assert response["choices"][0]["message"]["tool_calls"][0]["custom"]["input"] == text


def test_grammar_cache_distinguishes_lark_from_regex(fake_engine):
    definition = 'start: "a"'
    for syntax, text in (("lark", "a"), ("regex", definition)):
        fake_engine.texts = [format_call(text)]
        assert post_custom_tool(fake_engine, definition, syntax).json()["output"][0]["input"] == text


def test_custom_tool_error_has_param_line_and_column(fake_engine):
    error = post_custom_tool(fake_engine, "\nstart: A").json()["error"]
    assert error["param"] == "tools[0].format.definition"
    assert "line 2, column 8: 'A' is not defined" in error["message"]


def test_grammar_field_takes_lark(fake_engine):
    fake_engine.texts = ["1+2"]
    body = {"prompt": "Hi", "structured_outputs": {"grammar": SUM_GRAMMAR}}
    assert fake_engine.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "1+2"
    assert not fake_engine.accepts_tokens(fake_engine.encode("1-2"))


@pytest.mark.parametrize(
    ("grammar", "line", "message"),
    [
        ('start: "a"\nb: c', 2, "'c' is not defined"),
        ('start: "::=" c', 1, "'c' is not defined"),
        ('root: "a"', 1, "expected '::='"),
        ('root ::= start\nstart: "a"', 2, "expected '::='"),
    ],
)
def test_errors_are_those_of_the_detected_syntax(fake_engine, grammar, line, message):
    problem = fake_engine.http.post("/v1/grammars/check", json={"grammar": grammar}).json()["problem"]
    assert problem["line"] == line
    assert message in problem["message"]


def test_command_line_samples_and_checks_a_lark_file(tmp_path, capsys):
    path = tmp_path / "sum.lark"
    path.write_bytes(SUM_GRAMMAR.replace("\n", "\r\n").encode("utf-8-sig"))
    assert main(["sample", str(path), "--json", "-n", "1", "--seed", "0"]) == 0
    assert main(["check", str(path), f"--text={json.loads(capsys.readouterr().out)}"]) == 0
    assert main(["check", str(path), "--text=1+"]) == 3
    path.write_text('sum: "a"')
    with pytest.raises(SystemExit, match="must define the rule 'start'"):
        main(["check", str(path)])

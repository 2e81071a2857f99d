"""With `continue_final_message`, the grammar and the parser continue from the prefilled text."""

import pytest

from server.chat.generation_spec import Message
from server.constraints.specs import Constraint, Tool
from server.errors import RequestError
from tests.support.fake_models import (
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_function_tool,
    make_schema_constraint,
)

CITY = make_closed_object(city={"type": "string"})
CONTENT = '{"city": "San José"}'
CALL = f'{{"name": "weather", "arguments": {CONTENT}}}'
TOOLS = [make_function_tool("weather", CITY), Tool("run", "", is_custom=True)]


def make_spec(content, constraint=None, reasoning="", **options):
    messages = [Message("user", "Hi"), Message("assistant", content, reasoning=reasoning)]
    return make_chat_spec(constraint, messages=messages, continue_final_message=True, **options)


def generate_splits(text, markers=("<think>", "</think>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]")):
    """Yields about 16 prefixes with their suffixes. None ends inside a marker."""
    for offset in [*range(0, len(text), 1 + len(text) // 16), len(text)]:
        prefix, suffix = text[:offset], text[offset:]
        if all(prefix.count(marker) + suffix.count(marker) == text.count(marker) for marker in markers):
            yield prefix, suffix


@pytest.mark.parametrize("family", ["plain", "trims", "qwen", "always-reasons"])
def test_schema_continues_from_any_offset(family):
    for prefix, suffix in list(generate_splits(CONTENT))[1:]:
        spec = make_spec(prefix, make_schema_constraint(CITY))
        assert get_fake_model(family).render_prompt(spec).endswith(f"assistant\n{prefix}")
        assert get_fake_model(family).parse_output(spec, suffix).text == suffix
        assert not get_fake_model(family).allows(spec, CONTENT)


@pytest.mark.parametrize(
    ("family", "start_tag", "end_tag"),
    [
        ("qwen", "<think>", "</think>\n\n"),
        ("always-reasons", "<think>", "</think>\n"),
        ("mistral", "[THINK]", "[/THINK]"),
        ("granite", "<think>", "</think><response>"),
    ],
)
@pytest.mark.parametrize("max_reasoning_tokens", [None, 9])
def test_prefill_may_end_in_the_reasoning_or_in_the_content(family, start_tag, end_tag, max_reasoning_tokens):
    for prefix, suffix in generate_splits(f"So a{end_tag}{CONTENT}"):
        spec = make_spec(
            start_tag + prefix, make_schema_constraint(CITY), max_reasoning_tokens=max_reasoning_tokens
        )
        output = get_fake_model(family).parse_output(spec, suffix)
        assert (output.reasoning, output.text) == ("So a"[len(prefix) :], suffix[-len(CONTENT) :])
        assert not get_fake_model(family).allows(spec, suffix + "!")


@pytest.mark.parametrize(("family", "start_tag"), [("qwen", "<think>\n"), ("always-reasons", "<think>")])
def test_reasoning_field_is_prefilled(family, start_tag):
    spec = make_spec("", make_schema_constraint(CITY), reasoning="So")
    assert get_fake_model(family).render_prompt(spec).endswith(f"assistant\n{start_tag}So")
    output = get_fake_model(family).parse_output(spec, f" a</think>{CONTENT}")
    assert (output.reasoning, output.text) == (" a", CONTENT)
    spec = make_spec(CONTENT[:3], make_schema_constraint(CITY), reasoning="So")
    assert (
        get_fake_model(family)
        .render_prompt(spec)
        .endswith(f"assistant\n{start_tag}So\n</think>\n\n{CONTENT[:3]}")
    )
    assert get_fake_model(family).parse_output(spec, CONTENT[3:]).text == CONTENT[3:]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("plain", f"Wait. {CALL}"),
        ("qwen", f"Wait. <tool_call>\n{CALL}\n</tool_call>"),
        ("mistral", f"Wait. [TOOL_CALLS]weather[ARGS]{CONTENT}"),
    ],
)
def test_partly_prefilled_call_is_returned_complete(family, text):
    for prefix, suffix in generate_splits(text):
        output = get_fake_model(family).parse_output(make_spec(prefix, tools=TOOLS), suffix)
        assert (output.text, output.tool_calls) == ("Wait."[len(prefix) :], [("weather", CONTENT)])
        assert output.finish_reason == "tool_calls"


def test_prefilled_content_closes_reasoning_that_the_template_opened():
    spec = make_spec(CONTENT[:3], make_schema_constraint(CITY))
    assert get_fake_model("opens-last-turn").render_prompt(spec).endswith(f"<think></think>\n\n{CONTENT[:3]}")
    assert get_fake_model("opens-last-turn").parse_output(spec, CONTENT[3:]).text == CONTENT[3:]


def test_prefilled_special_marker_is_a_token_only_with_tools():
    mistral = get_fake_model("mistral")
    (marker,) = mistral.encode("[TOOL_CALLS]")
    for tools in (TOOLS, ()):
        mistral.start(make_spec("[TOOL_CALLS]", tools=tools))
        assert (marker in mistral.request.prompt_tokens) == bool(tools)


def test_buffered_prefill_is_not_repeated_and_offsets_start_after_it():
    output = get_fake_model("qwen").parse_output(make_spec("Use <", tools=TOOLS), "b>")
    assert output.text == "b>"
    assert [entry.text_offset for entry in output.logprob_entries if entry.is_content] == [0, 1]


def test_grammar_with_its_own_reasoning_tags_continues():
    spec = make_spec("<think>So", Constraint("gbnf", 'root ::= <think> [A-z]* </think> "yes"', "grammar"))
    assert get_fake_model("qwen").parse_output(spec, "</think>yes").text == "</think>yes"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            make_spec('{"town": ', make_schema_constraint(CITY)),
            "offset 2 of its content .*town.*expected .*city",
        ),
        (make_spec("Sure: ", make_schema_constraint(CITY), reasoning="So"), "offset 0 .*Sure"),
        (make_spec("Sure", tools=TOOLS, mode="required"), "offset 0"),
        (make_spec('<tool_call>\n{"name": "run", "arguments": {"input": "\\q', tools=TOOLS), "offset 53"),
    ],
)
def test_rejected_prefill_has_its_offset(spec, message):
    with pytest.raises(RequestError, match=message) as error:
        get_fake_model("qwen").start(spec)
    assert error.value.param == "messages"


def test_trailing_assistant_message_is_a_finished_turn_by_default():
    spec = make_chat_spec(
        make_schema_constraint(CITY), messages=[Message("user", "Hi"), Message("assistant", '{"city": ')]
    )
    assert get_fake_model("plain").parse_output(spec, CONTENT).text == CONTENT

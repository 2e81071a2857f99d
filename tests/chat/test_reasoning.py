"""Reasoning comes apart from the content, and the constraint starts after it."""

import pytest

from grammar_engine import Grammar
from server.chat.generation_spec import Message
from server.constraints.specs import Constraint
from tests.support.fake_models import (
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_function_tool,
    make_schema_constraint,
)

EMPTY_OBJECT = make_schema_constraint(make_closed_object())
REASONING_BLOCKS = {
    "qwen": "<think>\nSo {x}.\n</think>\n\n",
    "always-reasons": "So {x}.\n</think>\n",
    "granite": "<think>So {x}.</think><response>",
    "mistral": "[THINK]So {x}.[/THINK]",
}


@pytest.mark.parametrize(("family", "reasoning_block"), REASONING_BLOCKS.items())
@pytest.mark.parametrize("max_tokens", [None, 20])
def test_constraint_applies_after_reasoning(family, reasoning_block, max_tokens):
    spec = make_chat_spec(EMPTY_OBJECT, enable_reasoning=True, max_reasoning_tokens=max_tokens)
    output = get_fake_model(family).parse_output(spec, reasoning_block + "{}")
    assert (output.reasoning, output.text, output.finish_reason) == ("So {x}.", "{}", "stop")
    assert 7 <= output.usage.reasoning_tokens < output.usage.completion_tokens - 2
    assert [entry.text_offset for entry in output.logprob_entries if entry.is_content] == [0, 1]
    assert not get_fake_model(family).allows(spec, reasoning_block + "Hi")
    assert not get_fake_model(family).allows(spec, reasoning_block + reasoning_block + "{}")
    assert get_fake_model(family).allows(spec, "{}") == (family != "always-reasons")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen", {"enable_reasoning": False}),
        ("qwen", {"enable_reasoning": True, "template_kwargs": {"enable_thinking": False}}),
        ("qwen", {"template_kwargs": {"thinking": False}}),
        ("granite", {}),
        ("mistral", {"enable_reasoning": False}),
    ],
)
def test_with_reasoning_off_the_grammar_starts_at_once(family, options):
    assert get_fake_model(family).allows(make_chat_spec(EMPTY_OBJECT, **options), "{}")
    assert not get_fake_model(family).allows(
        make_chat_spec(EMPTY_OBJECT, **options), REASONING_BLOCKS[family] + "{}"
    )


@pytest.mark.parametrize(
    ("family", "block_format"),
    [("qwen", "<think>%s</think>"), ("mistral", "[THINK]%s[/THINK]"), ("granite", "<think>%s</think>")],
)
@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_reasoning_budget_counts_tokens(family, block_format, max_tokens):
    spec = make_chat_spec(enable_reasoning=True, max_reasoning_tokens=max_tokens)
    assert (
        get_fake_model(family).parse_output(spec, block_format % ("ab" * max_tokens) + "Hi").reasoning
        == "ab" * max_tokens
    )
    assert not get_fake_model(family).allows(spec, block_format % ("ab" * (max_tokens + 1)) + "Hi")


@pytest.mark.parametrize(
    ("family", "empty"), [("always-reasons", "</think>"), ("mistral", "[THINK][/THINK]")]
)
def test_thinking_that_the_template_cannot_turn_off_ends_at_once(family, empty):
    assert (
        get_fake_model(family).parse_output(make_chat_spec(enable_reasoning=False), f"{empty}Hi").text == "Hi"
    )
    assert not get_fake_model(family).allows(
        make_chat_spec(enable_reasoning=False), f"{REASONING_BLOCKS[family]}Hi"
    )


def test_end_tag_may_start_inside_a_token_under_a_budget():
    output = get_fake_model("granite").parse_output(
        make_chat_spec(enable_reasoning=True, max_reasoning_tokens=9), "<think>a</b.</think>Hi"
    )
    assert (output.reasoning, output.text) == ("a</b.", "Hi")


def test_response_tags_are_stripped_from_unconstrained_content():
    output = get_fake_model("granite").parse_output(
        make_chat_spec(enable_reasoning=True), REASONING_BLOCKS["granite"] + "a </b> c</response>"
    )
    assert (output.reasoning, output.text) == ("So {x}.", "a </b> c")


def test_line_breaks_that_the_constraint_needs_stay_in_the_content():
    spec = make_chat_spec(Constraint("regex", r"\n\d", "regex"))
    assert get_fake_model("qwen").parse_output(spec, "<think></think>\n\n\n1").text == "\n1"
    assert not get_fake_model("qwen").allows(spec, "<think></think>\n\n1")


def test_call_or_a_stop_string_in_reasoning_is_plain_text():
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    spec = make_chat_spec(tools=[make_function_tool("now")], spec_fields={"stop_strings": ("Hmm",)})
    output = get_fake_model("qwen").parse_output(spec, f"<think>Hmm {call}</think>\n\n{call}")
    assert (output.reasoning, output.text, output.tool_calls) == (f"Hmm {call}", "", [("now", "{}")])


def test_truncated_reasoning_gives_no_content():
    output = get_fake_model("always-reasons").parse_output(
        make_chat_spec(EMPTY_OBJECT), "So {} </th", "length"
    )
    assert (output.reasoning, output.text) == ("So {} </th", "")


def test_grammar_with_reasoning_tags_covers_the_entire_output():
    spec = make_chat_spec(Constraint("gbnf", 'root ::= <think> !</think>* </think> "yes"', "grammar"))
    assert get_fake_model("qwen").parse_output(spec, "<think>So</think>yes").text == "<think>So</think>yes"


@pytest.mark.parametrize(("prefill", "parts"), [("<think>So", (" a", "Hi")), ("Well", ("", " a</think>Hi"))])
def test_continued_message_may_be_reasoning(prefill, parts):
    spec = make_chat_spec(
        messages=[Message("user", "Hi"), Message("assistant", prefill)], continue_final_message=True
    )
    assert get_fake_model("qwen").render_prompt(spec).endswith(f"assistant\n{prefill}")
    output = get_fake_model("qwen").parse_output(spec, " a</think>Hi")
    assert (output.reasoning, output.text) == parts


@pytest.mark.parametrize(
    "source",
    [
        "root ::= " + " | ".join(f'"word{index}"' for index in range(8000)),
        "root ::= " + " | ".join(f'"<tag{index}>"' for index in range(8000)),
        'root ::= [ \\n]* word "."\nword ::= ' + " | ".join(f'"w" "{index}"' for index in range(8000)),
        "root ::= " + " | ".join(f'"\\n"? "word{index}"' for index in range(8000)),
    ],
    ids=["literals", "markup", "shared_whitespace", "whitespace_in_every_option"],
)
@pytest.mark.parametrize("tools", [(), [make_function_tool("now")]], ids=["no_tools", "tools"])
def test_reasoning_and_tools_add_a_bounded_size(source, tools):
    grammar, qwen = Grammar.from_gbnf(source), get_fake_model("qwen")
    sentence = next(grammar.sentences(0))
    assert (
        qwen.parse_output(
            make_chat_spec(Constraint("gbnf", source, ""), tools), REASONING_BLOCKS["qwen"] + sentence
        ).text
        == sentence
    )
    assert qwen.request.grammar.loading_cost < grammar.loading_cost + 15_000

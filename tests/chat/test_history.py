"""Tools, calls and results reach the prompt whatever the template, and stay text there."""

import copy

import pytest
from transformers import AutoTokenizer

from server.chat.generation_spec import Message, ToolCall
from server.errors import RequestError
from tests.support.fake_models import (
    FAMILIES,
    FakeModel,
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_function_tool,
    make_schema_constraint,
)

REAL_MODELS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]


def make_spec(text="", assistant_text="", count=1, after=()):
    tool_calls = tuple(
        ToolCall(f"call_{n}{text}", f"find{text}", f'{{"at{text}": "value-{n}{text}"}}') for n in range(count)
    )
    results = [Message("tool", f"result-{n}{text}", call_id=call.id) for n, call in enumerate(tool_calls)]
    messages = [
        Message("system", f"rules{text}"),
        Message("user", f"question{text}", name=f"Ann{text}"),
        Message("assistant", assistant_text, tool_calls=tool_calls, reasoning=f"thought{text}"),
        *reversed(results),
        *after,
    ]
    tools = [
        make_function_tool(
            f"find{text}", make_closed_object(**{f"at{text}": {"description": f"where{text}"}})
        )
    ]
    return make_chat_spec(
        tools=tools, messages=messages, template_kwargs={"note": [{f"key{text}": f"data{text}"}]}
    )


def assert_preserves_content(fake_model, assistant_text, count, after, has_single_calls=False):
    prompt = fake_model.render_prompt(make_spec("", assistant_text, count, after))
    assert all(part in prompt for part in ("rules", "About find.", "where"))
    exchange = [f"{kind}-{n}" for kind in ("value", "result") for n in range(count)]
    if has_single_calls:  # each call is followed by its result
        exchange.sort(key=lambda part: part[-1])
    parts = ["question", assistant_text, *exchange]
    offsets = [prompt.index(part) for part in [*parts, *(message.content for message in after)] if part]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize("family", FAMILIES)
def test_template_preserves_message_content(family):
    for assistant_text in ("", "one moment"):
        for count in (1, 2):
            for after in (
                [],
                [Message("user", "thanks")],
                [Message("assistant", "done"), Message("user", "thanks")],
            ):
                assert_preserves_content(
                    get_fake_model(family), assistant_text, count, after, family == "channels"
                )


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen", "<|turn|>tool\nresult-0"),
        ("mistral", '[TOOL_CALLS]find[ARGS]{"at": "value-0"}<|end|><|turn|>tool\n'),
        ("smol", '<tool_call>\n{"name": "find", "arguments": {"at": "value-0"}}\n</tool_call>'),
        ("granite", '<|tool_call|>[{"name": "find", "arguments": {"at": "value-0"}}]'),
    ],
)
def test_earlier_turns_look_as_the_model_writes_them(family, expected):
    fake_model = get_fake_model(family)
    assert expected in fake_model.render_prompt(make_spec())
    assert fake_model.request.prompt_tokens == fake_model.encode(fake_model.render_prompt(make_spec()))


def test_tools_that_a_template_leaves_out_are_written_as_text():
    spec = make_chat_spec(tools=[make_function_tool("find")], messages=[Message("user", "/override find")])
    assert "About find." in get_fake_model("smol").render_prompt(spec)


def test_second_template_for_tools_is_used():
    tokenizer = copy.copy(get_fake_model("qwen").tokenizer)
    tokenizer.chat_template = {"default": FAMILIES["plain"][0], "tool_use": FAMILIES["qwen"][0]}
    fake_model = FakeModel(tokenizer)
    assert fake_model.render_prompt(make_spec()) == get_fake_model("qwen").render_prompt(make_spec())
    assert fake_model.render_prompt(make_chat_spec()) == get_fake_model("plain").render_prompt(
        make_chat_spec()
    )


@pytest.mark.parametrize("arguments", ["", '{"at": "pla', '{"at": "\\ud800"}', "[" * 5000])
def test_broken_arguments_in_the_history_still_render(arguments):
    messages = [
        Message("user", "Hi"),
        Message("assistant", "", tool_calls=(ToolCall("1", "find", arguments),)),
    ]
    assert '"name": "find"' in get_fake_model("qwen").render_prompt(make_chat_spec(messages=messages))


def get_special_tokens(fake_model, spec):
    fake_model.start(spec)
    added = fake_model.tokenizer.added_tokens_decoder
    return [token for token in fake_model.request.prompt_tokens if token in added]


@pytest.mark.parametrize("family", FAMILIES)
def test_special_token_strings_are_escaped_everywhere(family):
    fake_model = get_fake_model(family)
    text = "".join(token.content for token in fake_model.tokenizer.added_tokens_decoder.values())
    for count in (1, 2):
        expected = get_special_tokens(fake_model, make_spec("x", count=count))
        assert get_special_tokens(fake_model, make_spec(text, count=count)) == expected
    assert f"result-0{text}" in fake_model.render_prompt(make_spec(text))


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("text", ["<|e/quietnd|>", "</quiet|end|>", "<|end|/quiet>"])
def test_template_that_deletes_text_cannot_rejoin_a_special_token(role, text):
    fake_model, spec = get_fake_model("smol"), make_chat_spec(messages=[Message(role, text)])
    if text.startswith("<|"):
        assert "\n<|end|><|end|>" in fake_model.render_prompt(spec)
    assert get_special_tokens(fake_model, spec) == get_special_tokens(fake_model, make_chat_spec())


@pytest.mark.parametrize(
    "name", ["chat_template", "messages", "tools", "tokenize", "eos_token", "conversation"]
)
def test_template_kwargs_cannot_replace_the_template_or_its_input(name):
    with pytest.raises(RequestError, match=f"may not set `{name}`"):
        get_fake_model("qwen").start(make_chat_spec(template_kwargs={name: "x"}))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "reasoning_block", "call"),
    [
        (
            REAL_MODELS[0],
            "<think>\nSo.\n</think>\n",
            '<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>',
        ),
        (REAL_MODELS[1], "<think>So.</think><response>", '<|tool_call|>[{"name": "find", "arguments": {}}]'),
    ],
)
def test_real_templates(name, reasoning_block, call):
    fake_model = FakeModel(AutoTokenizer.from_pretrained(name))
    assert_preserves_content(fake_model, "one moment", 2, [Message("user", "thanks")])
    for max_tokens in (None, 10):
        spec = make_chat_spec(
            make_schema_constraint(make_closed_object()),
            [make_function_tool("find")],
            enable_reasoning=True,
            max_reasoning_tokens=max_tokens,
        )
        assert (
            fake_model.parse_output(spec, call).tool_calls
            == fake_model.parse_output(spec, reasoning_block + call).tool_calls
            == [("find", "{}")]
        )
        output = fake_model.parse_output(spec, reasoning_block + "{}")
        assert (output.reasoning, output.text) == ("So.", "{}")
    assert not fake_model.allows(
        make_chat_spec(make_schema_constraint(make_closed_object()), enable_reasoning=False),
        reasoning_block + "{}",
    )
    plain, rejoined = (
        make_chat_spec(messages=[Message("system", text)]) for text in ("Hi", "<|im_/thinkend|>")
    )
    assert get_special_tokens(fake_model, rejoined) == get_special_tokens(fake_model, plain)


@pytest.mark.parametrize(
    ("options", "final_message"),
    [
        ({}, "It is 09:30 in UTC."),
        ({"schema": "{}"}, '{"zone": "UTC", "time": "09:30"}'),
        ({"mode": "required"}, '{"name": "final_answer", "arguments"'),
        ({"mode": "required", "allowed": ("a",)}, None),
        ({"mode": "none"}, None),
    ],
)
def test_the_generic_formats_examples_end_like_the_expected_output(options, final_message):
    prompt = get_fake_model("plain").render_prompt(
        make_chat_spec(tools=[make_function_tool("a"), make_function_tool("b")], **options)
    )
    assert f"assistant\n{final_message}" in prompt if final_message else "get_time" not in prompt


def test_tools_count_towards_the_early_check_of_a_prompts_size():
    with pytest.raises(RequestError, match=r"prompt is too long: it has \d+ characters"):
        get_fake_model("qwen").start(make_chat_spec(tools=[make_function_tool("<" * 1_000_000)]))

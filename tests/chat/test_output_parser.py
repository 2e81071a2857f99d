"""Random valid outputs parse identically for every grouping of their tokens."""

import json
import random
import re
from functools import cache

import pytest

from server.chat.formats.inference import create_prober, infer_formats
from server.constraints.specs import Constraint, Tool
from tests.support.fake_models import (
    FAMILIES,
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_function_tool,
    make_schema_constraint,
    read_output,
)

TEXT = {"type": "string", "maxLength": 4}
TOOLS = [
    make_function_tool("f", make_closed_object(a=TEXT)),
    make_function_tool("f2"),
    Tool("run", "", is_custom=True, pattern="(?s).{0,3}"),
]
CONTENT_CHECKS = {
    None: lambda text: True,
    make_schema_constraint(make_closed_object(name=TEXT)): lambda text: list(json.loads(text)) == ["name"],
    Constraint("regex", r"[\s\S]{1,12}", "regex"): lambda text: 1 <= len(text) <= 12,
}
PHRASES = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<response>", "</response>", "\n", "\n\n", " a", "é<"),
    *("\\ud83d\\ude42", '\\"', "\\\\", "}", '"'),
]


@cache
def get_phrases(family):
    tokenizer = get_fake_model(family).tokenizer
    formats = infer_formats(create_prober(tokenizer, tokenizer.chat_template))
    call_format, reasoning_format = formats.calls, formats.reasoning.format
    headers = [
        prefix + tool.name + call_format.arguments_prefixes[0]
        for prefix in (*call_format.start_tags, call_format.call_separator or "")
        for tool in TOOLS
    ]
    markup = [*(call_format.parameter_syntax.markup if call_format.parameter_syntax else ())]
    if reasoning_format:
        markup += reasoning_format.start_tag, reasoning_format.end_tag
    return PHRASES + headers[:3] + headers[-6:] + [*filter(None, markup)]


def group_randomly(rng, tokens):
    cuts = sorted(rng.sample(range(1, len(tokens)), rng.randrange(len(tokens))))
    return [tokens[start:end] for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_grouping_gives_the_same_valid_output(family):
    rng, fake_model, finish_reasons = random.Random(family), get_fake_model(family), set()
    for _ in range(12):
        constraint = rng.choice(list(CONTENT_CHECKS))
        stops = rng.choice([(), (), ("a\n", "é")])
        spec = make_chat_spec(
            constraint,
            rng.choice([TOOLS, TOOLS, ()]),
            rng.choice(["auto", "auto", "required", "none"]),
            spec_fields={"stop_strings": stops},
            enable_reasoning=True,
            max_reasoning_tokens=rng.choice([None, 3]),
        )
        detokenizers = iter(fake_model.start_choices(spec, 45))
        for _ in range(15):
            tokens = fake_model.sample_tokens(rng, get_phrases(family), rng.choice([10, 200]))
            reason = "stop" if tokens[-1] == fake_model.eos_token else "length"
            ungrouped = read_output(next(detokenizers), [tokens], reason)
            assert read_output(next(detokenizers), group_randomly(rng, tokens), reason) == ungrouped
            assert read_output(next(detokenizers), [[token] for token in tokens], reason) == ungrouped
            finish_reasons.add(ungrouped.finish_reason)

            assert not any(stop in ungrouped.text for stop in stops)
            assert not re.search("[\ud800-\udfff]", ungrouped.text + ungrouped.reasoning)
            if ungrouped.stopped_by not in stops:
                assert [entry.token for entry in ungrouped.logprob_entries] == tokens[
                    : -1 if reason == "stop" else None
                ]
            if ungrouped.finish_reason == "stop":
                assert not ungrouped.tool_calls and CONTENT_CHECKS[constraint](ungrouped.text)
            if ungrouped.finish_reason == "tool_calls":
                assert ungrouped.tool_calls and not (constraint and ungrouped.text)
                for name, arguments in ungrouped.tool_calls:
                    if name == "run":
                        assert len(arguments) <= 3
                    else:
                        assert list(json.loads(arguments)) == (["a"] if name == "f" else [])
    assert finish_reasons == {"stop", "length", "tool_calls"}

"""Infers the reasoning markup from a template's renderings."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from server.chat.formats.builtin import REASONING_WITH_RESPONSE_TAGS, RESPONSE_TAGS
from server.chat.formats.probes import ANSWER, NAMES, REASONING, TemplateProber, build_call_turn
from server.constraints.markup import ReasoningFormat

CONTENT_PARTS = "content"  # as a reasoning field: the content is a list with a `thinking` part
_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan", CONTENT_PARTS)
_REASONING_TAG = re.compile(r"([<\[◁])/?((?:\w+:)?(?:think|thinking|thought|reasoning|THINK)[>\]▷])")


class InferredReasoning(NamedTuple):
    format: ReasoningFormat | None = None
    field: str = _FIELDS[0]  # the key of an assistant message from which the template reads reasoning


def add_reasoning(turn: dict[str, Any], field: str, reasoning: str) -> dict[str, Any]:
    if field != CONTENT_PARTS:
        return turn | {field: reasoning}
    text_parts = [{"type": "text", "text": turn["content"]}] if turn["content"] else []
    return turn | {"content": [{"type": "thinking", "thinking": reasoning}, *text_parts]}


def infer_reasoning(prober: TemplateProber) -> InferredReasoning:
    inferred = _infer_from_history(prober) or InferredReasoning(_infer_from_prompts(prober))
    if (found := inferred.format) is None:
        return inferred
    markers = prober.find_markers(found.start_tag, found.end_tag, *found.separators, found.content_prefix)
    return inferred._replace(format=replace(found, markers=markers))


def _infer_from_history(prober: TemplateProber) -> InferredReasoning | None:
    """Some templates render reasoning only before a tool call."""
    prompt = prober.render_reply(reasoning=True)
    for turn in ({"role": "assistant", "content": ANSWER}, build_call_turn({})):
        for field in _FIELDS:
            reply = prober.render_reply(add_reasoning(turn, field, REASONING), reasoning=True)
            before, found, after = reply.partition(REASONING)
            between = re.split(f"{ANSWER}|{NAMES[0]}", after)[0]
            start_tags, end_tags = prober.find_tags(before), prober.find_tags(between)
            # A template without support for content parts prints the list.
            if not (found and start_tags and end_tags and between.lstrip().startswith(end_tags[0])):
                continue
            start = before.removeprefix(prompt) if before.startswith(prompt) else ""
            start = start.rstrip() or before[before.rindex(start_tags[-1]) :].rstrip()
            start_tag = start.lstrip("\n")
            reasoning_format = ReasoningFormat(start_tag, end_tags[0], padding=start.removesuffix(start_tag))
            separator = between.partition(end_tags[0])[2] if turn["content"] else ""
            if not separator.strip():
                return InferredReasoning(reasoning_format, field)
            prefix = prober.render_reply(turn, reasoning=True).removeprefix(prompt).partition(ANSWER)[0]
            if prefix.strip() and separator.endswith(prefix):
                separators: tuple[str, ...] = (separator.removesuffix(prefix),)
                reasoning_format = replace(reasoning_format, separators=separators, content_prefix=prefix)
                return InferredReasoning(reasoning_format, field)
            separators = (separator, *reasoning_format.separators)
            return InferredReasoning(replace(reasoning_format, separators=separators), field)
    return None


def _infer_from_prompts(prober: TemplateProber) -> ReasoningFormat | None:
    """For a template that never renders reasoning, but opens, closes, describes or deletes its block."""
    answer = {"role": "assistant", "content": ANSWER}
    rendered = "".join(
        prober.render_conversation(*turns, reasoning=is_enabled, has_tools=has_tools)
        for has_tools in (False, True)
        for is_enabled in (True, False)
        for turns in ((), (answer,))
    )
    if RESPONSE_TAGS in rendered:
        return REASONING_WITH_RESPONSE_TAGS
    for bracket, rest in _REASONING_TAG.findall(rendered):
        return ReasoningFormat(bracket + rest, f"{bracket}/{rest}")
    for bracket, rest in _REASONING_TAG.findall("".join(["<think>", *sorted(prober.added_tokens)])):
        start_tag, end_tag = bracket + rest, f"{bracket}/{rest}"
        earlier = answer | {"content": start_tag + REASONING + end_tag + ANSWER}
        history = prober.render_reply(earlier, {"role": "user", "content": "Next."}, answer)
        if history and REASONING not in history:
            return ReasoningFormat(start_tag, end_tag)
    return None

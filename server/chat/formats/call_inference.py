"""Infers the tool call markup from the differences between a template's renderings of probe calls."""

import json
import re
from dataclasses import replace
from typing import Any

from schema_converter import ParameterSyntax
from server.chat.formats.builtin import NAMED_ID_TEMPLATE
from server.chat.formats.probes import ANSWER, CALL_IDS, NAMES, TemplateProber, build_call_turn
from server.constraints.markup import ID_FIELD, INDEX_FIELD, NAME_FIELD, ReasoningFormat, ToolCallFormat

_KEY, _OTHER_KEY, _TEXT, _NUMBER = "probe_key_a", "probe_key_b", "ProbeText", 73915
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}":\s*"{_TEXT}"\s*\}}')


class InferenceError(Exception):
    """The template renders calls in a way that `ToolCallFormat` cannot describe."""


class CallRenderer:
    """Renders calls as the model would generate them: after the prompt and reasoning, and before EOS."""

    def __init__(self, prober: TemplateProber, reasoning_format: ReasoningFormat | None) -> None:
        self.prober = prober
        tags = (reasoning_format.start_tag, reasoning_format.end_tag) if reasoning_format else ()
        empty_block = "".join(rf"(?:\s*{re.escape(tag)})?" for tag in tags)
        self._empty_block = re.compile(empty_block)
        self._header = re.sub(rf"{empty_block}\s*\Z", "", prompt := prober.render_reply(), count=1)
        self._header += re.findall(r"\A\s*", prompt[len(self._header) :])[0]
        text_end = prober.render_reply({"role": "assistant", "content": ANSWER}).partition(ANSWER)[2]
        self._turn_ends = prober.find_tags(text_end) or text_end.split()
        # Some templates concatenate the arguments to a string.
        self.arguments_as_text, self.id_template = False, ""
        self.arguments_as_text = _TEXT not in self.render_calls({_KEY: _TEXT})
        if NAMES[0] not in self.render_calls({_KEY: _TEXT}):
            self.id_template = NAMED_ID_TEMPLATE

    def render_calls(self, *arguments: Any, call_ids: tuple[str, ...] = CALL_IDS) -> str:
        if self.id_template:
            call_ids = tuple(self.id_template.format(name=name, index=n) for n, name in enumerate(NAMES))
        values = [json.dumps(value, ensure_ascii=False) for value in arguments]
        turn = build_call_turn(*(values if self.arguments_as_text else arguments), call_ids=call_ids)
        reply = self.prober.render_reply(turn)
        reply = reply[len(self.prober.find_common_prefix(reply, self._header)) :]
        return self._remove_turn_end(self._empty_block.sub("", reply, count=1))

    def _remove_turn_end(self, reply: str) -> str:
        offsets = [reply.index(end) for end in (*self._turn_ends, *self.prober.eos_tokens) if end in reply]
        if offsets:
            return reply[: min(offsets)].rstrip()
        # A turn that waits for a result may end with another EOS token than a turn with text.
        pieces = self.prober.split_tags(reply.rstrip())
        return "".join(pieces[:-1] if self._turn_ends and pieces and len(pieces[-1]) > 1 else pieces)


def infer_call_format(renderer: CallRenderer) -> ToolCallFormat | None:
    """Returns None if the template does not render calls. Raises InferenceError."""
    single = renderer.render_calls({_KEY: _TEXT})
    if not _is_complete(single):
        return None
    start, rest = _split_at(single.replace(CALL_IDS[0], ID_FIELD), NAMES[0])
    syntax = None
    if arguments := _JSON_ARGUMENTS.search(rest):
        prefix, tail = rest[: arguments.start()], rest[arguments.end() :]
    else:
        prefix, syntax, tail = _infer_parameter_syntax(renderer)
    start_tag = start.lstrip("\n")
    start_tag = start_tag.lstrip() if start_tag.lstrip().startswith(("<", "[", "{")) else start_tag
    unsorted = renderer.render_calls({_OTHER_KEY: _TEXT, _KEY: _TEXT})
    accepts_long_id = _is_complete(renderer.render_calls({_KEY: _TEXT}, call_ids=("call_" + "a" * 24,)))
    call_format = ToolCallFormat(
        _describe_syntax(syntax),
        (start_tag,),
        (prefix.replace(NAMES[0], NAME_FIELD),),
        (tail.replace(NAMES[0], NAME_FIELD),),
        call_separator=None,
        trigger=_find_trigger(renderer.prober, start_tag),
        padding=start.removesuffix(start_tag),
        parameter_syntax=syntax,
        sorts_keys=unsorted.find(_KEY) < unsorted.find(_OTHER_KEY),
        id_template=renderer.id_template,
        id_length=None if accepts_long_id else len(CALL_IDS[0]),
    )
    if not start_tag or not (call_format.trigger or prefix) or NAMES[0] in tail:
        raise InferenceError("a call has no start tag, or repeats its name after the arguments")
    if start_tag.endswith('"name": "') and not call_format.trigger:
        pattern = rf'"name":\s*"(?:[^"\\]|\\.)*",\s*"{prefix.strip(chr(34) + ",: ")}":'
        is_standard = re.fullmatch(r'", "\w+": ', prefix)
        call_format = replace(call_format, unmarked_call_pattern=pattern if is_standard else None)
    call_format = _infer_separator(renderer, call_format)
    # Models often omit an id that follows the arguments.
    without_id = re.sub(rf', "\w+": "{ID_FIELD}"', "", call_format.end_tags[0])
    return replace(call_format, end_tags=tuple(dict.fromkeys((*call_format.end_tags, without_id))))


def _is_complete(rendered: str) -> bool:
    return NAMES[0] in rendered and _TEXT in rendered


def _split_at(text: str, *separators: str) -> list[str]:
    """Splits `text` at the first occurrence of each of `separators` in turn."""
    parts = []
    for separator in separators:
        part, found, text = text.partition(separator)
        if not found:
            raise InferenceError("a call omits or reorders its name, a key or a value")
        parts.append(part)
    return [*parts, text]


def _describe_syntax(syntax: ParameterSyntax | None) -> str:
    if syntax is None:
        return "JSON"
    if syntax.literals == "delimited":
        return "delimited-string"
    return "XML-like" if syntax.has_raw_strings else "Python-style"


def _find_trigger(prober: TemplateProber, start_tag: str) -> str:
    """Returns "" if ordinary text may contain the start tag, as it may `{"name": "`."""
    first = prober.split_tags(start_tag)[:1]
    if first and len(first[0]) > 1:
        return first[0]
    return start_tag.partition(ID_FIELD)[0] if re.match(r"<\S{3}", start_tag) else ""


def _infer_separator(renderer: CallRenderer, call_format: ToolCallFormat) -> ToolCallFormat:
    """Splits the text after the arguments into the end tag and the terminator, and finds call indices."""
    double = renderer.render_calls({_KEY: _TEXT}, {_KEY: _TEXT})
    if NAMES[1] not in double:
        return call_format
    double = double.replace(CALL_IDS[0], ID_FIELD).replace(CALL_IDS[1], ID_FIELD)
    _, _, between, second = _split_at(double, NAMES[0], _TEXT, NAMES[1])
    (start_tag,), (prefix,), (tail,) = (
        call_format.start_tags,
        call_format.arguments_prefixes,
        call_format.end_tags,
    )
    _, _, after_value = _split_at(renderer.render_calls({_KEY: _TEXT}), NAMES[0], _TEXT)
    between = between[len(after_value.replace(CALL_IDS[0], ID_FIELD)) - len(tail) :]
    end_tag = renderer.prober.find_common_prefix(tail, between)
    separator = between.removeprefix(end_tag)
    start_tag, separator = _mark_index(start_tag, separator)
    prefix = _mark_index(prefix, second.replace(NAMES[1], NAME_FIELD)[: len(prefix)])[0]
    return replace(
        call_format,
        start_tags=(start_tag,),
        arguments_prefixes=(prefix,),
        end_tags=(end_tag,),
        call_separator=separator,
        terminator=tail.removeprefix(end_tag),
    )


def _mark_index(first: str, second: str) -> tuple[str, str]:
    """Replaces a number that increases from the first call's markup to the second's with a placeholder."""
    numbers = [re.findall("[0-9]+", text) for text in (first, second)]
    if [*map(len, numbers)] != [1, 1] or int(numbers[0][0]) + 1 != int(numbers[1][0]):
        return first, second
    return re.sub("[0-9]+", INDEX_FIELD, first), re.sub("[0-9]+", INDEX_FIELD, second)


def _infer_parameter_syntax(renderer: CallRenderer) -> tuple[str, ParameterSyntax, str]:
    """Returns the text between the name and the parameters, their syntax, and the text after them."""

    def render_parts(arguments: dict[str, Any], *separators: str) -> list[str]:
        rendered = renderer.render_calls(arguments).replace(CALL_IDS[0], ID_FIELD)
        return _split_at(rendered, NAMES[0], *separators)[1:]

    (empty,) = render_parts({})
    opening, string_start, string_tail = render_parts({_KEY: _TEXT}, _KEY, _TEXT)
    _, value_start, value_tail = render_parts({_KEY: _NUMBER}, _KEY, str(_NUMBER))
    _, between, _ = render_parts({_KEY: _TEXT, _OTHER_KEY: _TEXT}, _TEXT, _OTHER_KEY)
    _, nested = render_parts({_KEY: [_TEXT]}, _KEY)
    _, constants = render_parts({_KEY: True, _OTHER_KEY: None}, _KEY)

    prefix = renderer.prober.find_common_prefix(opening, empty)
    tail = empty.removeprefix(prefix)
    if not string_tail.endswith(tail) and string_tail.endswith(tail.lstrip()):
        tail = tail.lstrip()
    if not (string_tail.endswith(tail) and value_tail.endswith(tail)):
        raise InferenceError("calls with and without arguments end differently")
    string_end, value_end = string_tail.removesuffix(tail), value_tail.removesuffix(tail)
    if not between.startswith(string_end) or not value_start or string_start[:1] != value_start[0]:
        raise InferenceError("the parameters have no uniform delimiters")
    syntax = ParameterSyntax(
        opening.removeprefix(prefix),
        between.removeprefix(string_end),
        string_start,
        string_end,
        value_start,
        value_end,
        literals="python" if f"'{_TEXT}'" in nested else "json",
        has_python_constants="True" in constants or "None" in constants,
    )
    if not string_end or not syntax.separator:
        raise InferenceError("a parameter has no delimiter")
    if string_end in (f'"{value_end}', f"'{value_end}") and string_start == value_start + string_end[0]:
        syntax = replace(syntax, string_start=value_start, string_end="", literals="python")
        syntax = replace(syntax, has_python_constants=True)
    elif f"[{string_end}{_TEXT}{string_end}]" in nested:
        syntax = replace(syntax, literals="delimited")
    return prefix, syntax, tail

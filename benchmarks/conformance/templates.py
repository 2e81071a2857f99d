"""Checks the formats that are inferred from a directory of chat templates, without model weights.

    python -m benchmarks.conformance.templates DIRECTORY

Each `*.jinja` template gets a byte-level tokenizer, in which the tags of its replies are special tokens.
For each template that renders tool calls, the columns are:

  prompt   the prompt of a tool loop equals `apply_chat_template`'s ("-": the template omits a part of it)
  grammar  the grammar accepts the template's own rendering of calls
  whole    parsing that rendering at once returns the arguments
  splits   so does parsing it in two parts at every offset, and one character at a time
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grammar_engine import Matcher, Vocabulary
from grammar_engine.tokenizers import read_token_table
from server.chat.formats.call_inference import CallRenderer
from server.chat.formats.inference import TemplateFormats, apply_template, create_prober, infer_formats
from server.chat.formats.probes import CALL_IDS, NAMES, build_call_turn
from server.chat.formats.reasoning_inference import add_reasoning
from server.chat.formats.selection import OutputFormatSelector
from server.chat.generation_spec import Conversation, Message, ToolCall, ToolUse
from server.chat.output.parser import OutputParser, ParserTables
from server.chat.prompt.encoder import PromptEncoder
from server.constraints.builders import build_grammar
from server.constraints.specs import Tool
from server.engine.protocol import ModelInfo

_SPECIAL_TOKEN = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]")
_VALUES: dict[str, tuple[Any, Any]] = {
    "text": ("string", "line 1\n\"two\" 'é' <b> \\ {[,"),
    "digits": ("string", "007"),
    "number_text": ("string", "12"),
    "count": ("integer", -3),
    "flag": ("boolean", True),
    "items": ("array", ["a b", 1.5, {"key": False}]),
    "options": ("object", {"depth": 2, "mode": "x"}),
}
_PROPERTIES = {key: {"type": name, "description": "A value."} for key, (name, _) in _VALUES.items()}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["text", "count"]}
_ARGUMENTS = [{key: value for key, (_, value) in _VALUES.items()}, {"text": "", "count": 0}]
_TOOL_USE = ToolUse(tuple(Tool(name, "tools", "A tool.", json.dumps(_SCHEMA)) for name in NAMES), "auto")
_QUESTION = Message("user", "Call the tool.")
_COLUMNS = ("prompt", "grammar", "whole", "splits")


def build_tokenizer(source: str) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_SPECIAL_TOKEN.findall(source))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def check_prompt(
    tokenizer: PreTrainedTokenizerFast, encoder: PromptEncoder, formats: TemplateFormats
) -> bool | None:
    """Returns None if the template omits the tools or the result."""
    arguments = json.dumps(_ARGUMENTS[0], ensure_ascii=False)
    call = ToolCall(CALL_IDS[0], NAMES[0], arguments)
    messages = [
        _QUESTION,
        Message("assistant", "", tool_calls=(call,), reasoning="A plan."),
        Message("tool", "A result.", call_id=call.id),
    ]
    call_turn = build_call_turn(arguments if formats.arguments_as_text else _ARGUMENTS[0])
    turns = [
        {"role": "user", "content": _QUESTION.content},
        add_reasoning(call_turn, formats.reasoning.field, "A plan."),
        {"role": "tool", "content": "A result.", "name": call.name, "tool_call_id": call.id},
    ]
    tools = [
        {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _SCHEMA}}
        for name in NAMES
    ]
    expected = apply_template(
        tokenizer, tokenizer.chat_template, turns, tools, {"add_generation_prompt": True}
    )
    if NAMES[1] not in expected or "A result." not in expected:
        return None
    tokens = encoder.encode(Conversation(messages, tool_use=_TOOL_USE)).tokens
    return tokens == tokenizer.encode(expected, add_special_tokens=False)


def parse_calls(tables: ParserTables, pieces: list[str]) -> list[tuple[str, Any]]:
    parser = OutputParser(tables)
    for piece in pieces:
        parser.feed(piece)
    parser.finish()
    try:
        return [(call.name, json.loads(call.arguments)) for call in parser.pop_output()[1]]
    except ValueError:
        return []


def check_template(source: str) -> tuple[TemplateFormats, dict[str, bool | None]]:
    """The results are empty if the template renders no calls."""
    tokenizer = build_tokenizer(source)
    prober = create_prober(tokenizer, source)
    formats = infer_formats(prober)
    arguments = _ARGUMENTS[: 1 if formats.calls.call_separator is None else 2]
    renderer = CallRenderer(prober, formats.reasoning.format)
    rendered = renderer.render_calls(*arguments)
    if NAMES[0] not in rendered:  # it may allow only one call in a turn
        arguments = arguments[:1]
        if NAMES[0] not in (rendered := renderer.render_calls(*arguments)):
            return formats, {}

    eos_tokens = (tokenizer.eos_token_id,)
    encoder = PromptEncoder(tokenizer, ModelInfo("cpu", "float32", 10**6, len(tokenizer), eos_tokens), True)
    conversation = Conversation([_QUESTION], tool_use=_TOOL_USE)
    start = encoder.encode(conversation).output_start
    assert start
    if start.reasoning_format and start.is_in_reasoning:
        rendered = f"A plan.{start.reasoning_format.end_tag}{rendered}"
    selector = OutputFormatSelector(read_token_table(tokenizer), eos_tokens)
    output_format = selector.select_chat_format(None, conversation, start)
    matcher = Matcher(build_grammar(output_format), Vocabulary.from_tokenizer(tokenizer))
    tokens = [*tokenizer.encode(rendered, add_special_tokens=False), *eos_tokens]

    tables = ParserTables(output_format)
    text, expected = tables.encode_markers(rendered), list(zip(NAMES, arguments, strict=False))
    splits = [[*text], *([text[:offset], text[offset:]] for offset in range(len(text)))]
    return formats, {
        "prompt": check_prompt(tokenizer, encoder, formats),
        "grammar": all(map(matcher.advance, tokens)),
        "whole": parse_calls(tables, [text]) == expected,
        "splits": all(parse_calls(tables, pieces) == expected for pieces in splits),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    paths = sorted(parser.parse_args().directory.glob("*.jinja"))
    if not paths:
        parser.error("directory has no *.jinja files")
    width = max(len(path.stem) for path in paths)
    print(f"{'template':{width}}  {'calls':16}  {'  '.join(f'{name:7}' for name in _COLUMNS)}  reasoning")
    checked_count = failed_count = 0
    for path in paths:
        formats, results = check_template(path.read_text(encoding="utf-8-sig"))
        cells = "  ".join(
            f"{ {True: 'ok', False: 'FAILED', None: '-'}[results.get(name)]:7}" for name in _COLUMNS
        )
        reasoning = formats.reasoning.format.start_tag.strip() if formats.reasoning.format else "-"
        print(f"{path.stem:{width}}  {formats.calls.name:16}  {cells}  {reasoning}")
        checked_count += bool(results)
        failed_count += False in results.values()
    print(f"{checked_count} of {len(paths)} templates render calls; {failed_count} failed.")
    return int(failed_count > 0)


if __name__ == "__main__":
    sys.exit(main())

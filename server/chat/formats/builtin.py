"""The markup that cannot be inferred, because templates do not render it.

Markers are given by name, whether or not the model has a special token for them.
"""

from dataclasses import replace

from schema_converter import ParameterSyntax
from server.constraints.markup import ReasoningFormat, ToolCallFormat

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

# The fallback for a template without a format. Few-shot examples in the prompt demonstrate it.
GENERIC = ToolCallFormat(
    "generic",
    (_NAME, f"<tool_call>{_NAME}"),
    (_ARGUMENTS,),
    ("}",),
    call_separator=f"\n{_NAME}",
    trigger="<tool_call>",
    markers=("<tool_call>",),
    unmarked_call_pattern=r'"name":\s*"(?:[^"\\]|\\.)*",\s*"arguments":',
)

# For templates that list tools but render no calls. The key is a part of their instructions, or a token.
DESCRIBED_FORMATS = {
    '<tool_call>\n{"name": ': ToolCallFormat(  # SmolLM3
        "JSON",
        (f"<tool_call>\n{_NAME}",),
        (_ARGUMENTS,),
        ("}\n</tool_call>",),
        call_separator=f"\n<tool_call>\n{_NAME}",
        trigger="<tool_call>",
    ),
    "<|tool_call|>": ToolCallFormat(  # Granite 3
        "JSON",
        (f"<|tool_call|>[{_NAME}",),
        (_ARGUMENTS,),
        ("}",),
        call_separator=f", {_NAME}",
        terminator="]",
        trigger="<|tool_call|>",
    ),
    "<|tool_call_start|>": ToolCallFormat(  # LFM2
        "Python-style",
        ("<|tool_call_start|>[",),
        ("(",),
        (")",),
        call_separator=", ",
        terminator="]<|tool_call_end|>",
        trigger="<|tool_call_start|>",
        parameter_syntax=ParameterSyntax("", ", ", "=", "", "=", "", "python", has_python_constants=True),
    ),
}

# Granite 3's instructions describe it, and only if reasoning is enabled.
RESPONSE_TAGS = "<response></response>"
REASONING_WITH_RESPONSE_TAGS = ReasoningFormat(
    "<think>",
    "</think>",
    separators=("\n\n<response>", "\n<response>", "<response>", "\n\n", "\n", ""),
    content_suffix="</response>",
    is_enabled_by_default=False,
)
# Kimi K2's call ids, which are its only mention of the tool's name.
NAMED_ID_TEMPLATE = "functions.{name}:{index}"
# The variables with which templates turn reasoning on and off.
REASONING_VARIABLES = ("enable_thinking", "thinking")


def add_unrendered_variants(call_format: ToolCallFormat) -> ToolCallFormat:
    """Adds the forms that models generate although their templates render another."""
    start_tag, prefix = call_format.start_tags[0], call_format.arguments_prefixes[0]
    if (start_tag, prefix) == (_NAME, '", "parameters": '):  # Llama 3
        bare = (_NAME, '{"type": "function", "name": "')
        return replace(
            call_format,
            start_tags=(*bare, *(f"<|python_tag|>{tag}" for tag in bare)),
            call_separator=call_format.call_separator or f"; {_NAME}",
            trigger="<|python_tag|>",
        )
    if start_tag == f"[TOOL_CALLS][{_NAME}":  # SentencePiece adds a space after a special token
        return replace(call_format, start_tags=(start_tag, f"[TOOL_CALLS] [{_NAME}"))
    if prefix.startswith("<|channel|>commentary"):  # harmony's recipient may also follow the channel
        return replace(
            call_format,
            start_tags=(start_tag, f"<|channel|>commentary{start_tag}"),
            arguments_prefixes=(
                prefix,
                "<|channel|>commentary <|constrain|>json<|message|>",
                *(f"{content_type}<|message|>" for content_type in (" <|constrain|>json", " json", "")),
            ),
        )
    return call_format

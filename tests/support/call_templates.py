"""Chat templates with each argument syntax. No model uses their markers, except harmony's channels."""

_LISTING = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_NAME = "{{ c.function.name }}"
_RAW_OR_JSON = "{{ v if v is string else v | tojson }}"
_DELIMITED_VALUE = (
    "{% macro write(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}"
    "{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ write(x) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ write(x) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _loop(header, body, separator=""):
    return f"{{% for {header} %}}{{{{ {separator!r} if not loop.first }}}}{body}{{% endfor %}}"


def _loop_over_arguments(body, separator=""):
    return _loop("k, v in c.function.arguments.items()", body, separator)


def build_template(call, separator="", start="", end="", reasoning=""):
    calls = "{% if m.tool_calls %}{{ '' }}" + start + _loop("c in m.tool_calls", call, separator) + end
    block = "{% if m.reasoning_content %}{{ '' }}" + reasoning + "{% endif %}"
    turn = "<|turn|>{{ m.role }}\n{{ '' }}" + block + "{{ m.content }}" + calls + "{% endif %}<|end|>"
    return _LISTING + _loop("m in messages", turn) + _PROMPT


_CHANNELS = (
    _LISTING + "{% for m in messages %}<|turn|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|next|><|turn|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{{ ' to=functions.' }}" + _NAME + "<|channel|>"
    "commentary json<|message|>{{ c.function.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% else %}<|message|>{{ m.content }}<|next|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{% endif %}"
)

# The template, the special tokens, and the added tokens that have text.
CALL_FAMILIES = {
    "json-with-id": (
        build_template(
            "[RUN]" + _NAME + ":{{ loop.index0 }}[REF]{{ c.id }}[WITH]{{ c.function.arguments | tojson }}",
            reasoning="\n<my:think>{{ m.reasoning_content }}</my:think>",
        ),
        ["[RUN]", "[REF]", "[WITH]"],
        [],
    ),
    "xml": (
        build_template(
            f"<run={_NAME}>\n"
            + "{{ '' }}"
            + _loop_over_arguments(
                "<in={{ k }}>\n{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
                "\n</in>\n"
            )
            + "</run>",
            "\n",
            "\n<runs>\n",
            "{{ '\n' }}</runs>",
        ),
        [],
        ["<runs>", "</runs>"],
    ),
    "xml-tokens": (
        build_template(
            f"<run>{_NAME}" + _loop_over_arguments(f"<k>{{{{ k }}}}</k><v>{_RAW_OR_JSON}</v>") + "</run>"
        ),
        ["<run>", "</run>", "<k>", "<v>", "</v>"],
        ["</k>"],
    ),
    "xml-typed": (
        build_template(
            f'<run tool="{_NAME}">'
            + _loop_over_arguments(f'<in key="{{{{ k }}}}" raw="{{{{ v is string }}}}">{_RAW_OR_JSON}</in>')
            + "</run>"
        ),
        [],
        [],
    ),
    "delimited": (
        _DELIMITED_VALUE
        + build_template(
            "<|run>do:" + _NAME + "{{ write(c.function.arguments) }}<run|>",
            reasoning="<|aside>plan\n{{ m.reasoning_content }}\n<aside|>",
        ),
        ["<|run>", "<run|>", "<|q|>", "<|aside>", "<aside|>"],
        [],
    ),
    "python": (
        build_template(
            _NAME + "(" + _loop_over_arguments("{{ k }}={{ v | tojson if v is string else v }}", ", ") + ")",
            ", ",
            "<|runs|>[",
            "]<|ran|>",
        ),
        ["<|runs|>", "<|ran|>"],
        [],
    ),
    "channels": (_CHANNELS, ["<|channel|>", "<|message|>", "<|next|>", "<|call|>", "<|constrain|>"], []),
}

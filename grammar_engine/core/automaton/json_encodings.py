"""All encodings of a JSON value, given one: they differ in escapes, whitespace and trailing zeros.

The used values of a series form a persistent trie whose edges are such encodings.
"""

from grammar_engine.core.arena.interning import get_cache_entry, get_list_length
from grammar_engine.core.arena.layout import (
    CHARACTER_ENCODINGS,
    CHOICE,
    CONCAT,
    EMPTY,
    ENDED,
    FAIL,
    FIRST_BYTE_NODE,
    UNBOUNDED,
    Arena,
    push_word,
    record_work,
)
from grammar_engine.core.arena.nodes import (
    make_any_bytes,
    make_binary_choice,
    make_choice,
    make_concat,
    make_repeat,
)
from grammar_engine.core.arena.utf8 import push_code_points
from grammar_engine.core.jit import inlined, kernel

_QUOTE, _BACKSLASH, _MINUS, _POINT, _ZERO, _NINE, _U = b'"\\-.09u'
_WHITESPACE = tuple(b" \t\n\r")
_PUNCTUATION = tuple(b"{}[],:")
_ESCAPE_LETTERS, _ESCAPED = tuple(b'"\\/bfnrt'), tuple(b'"\\/\b\f\n\r\t')
_LOWER_HEX, _UPPER_HEX = tuple(b"0123456789abcdef"), tuple(b"0123456789ABCDEF")
_HIGH_SURROGATES, _LOW_SURROGATES, _ASTRAL = 0xD800, 0xDC00, 0x10000
_MAX_ESCAPE_LENGTH = 12  # a surrogate pair


@inlined
def _get_byte_node(byte: int) -> int:
    return FIRST_BYTE_NODE + byte


@kernel
def _make_unicode_escape(arena: Arena, unit: int, rest: int) -> int:
    for shift in range(0, 16, 4):
        digit = unit >> shift & 15
        rest = make_concat(
            arena,
            make_binary_choice(arena, _get_byte_node(_LOWER_HEX[digit]), _get_byte_node(_UPPER_HEX[digit])),
            rest,
        )
    return make_concat(arena, _get_byte_node(_BACKSLASH), make_concat(arena, _get_byte_node(_U), rest))


@kernel
def _make_character(arena: Arena, code: int) -> int:
    key = arena.nodes[get_cache_entry(arena, CHARACTER_ENCODINGS, code, 0)]
    if key.cached_value == 0:
        start = arena.stack_top
        if code < _ASTRAL:
            push_word(arena, _make_unicode_escape(arena, code, EMPTY))
        else:
            second = _make_unicode_escape(arena, _LOW_SURROGATES + (code & 0x3FF), EMPTY)
            push_word(arena, _make_unicode_escape(arena, _HIGH_SURROGATES + ((code - _ASTRAL) >> 10), second))
        for index in range(len(_ESCAPED)):
            if _ESCAPED[index] == code:
                push_word(
                    arena,
                    make_concat(arena, _get_byte_node(_BACKSLASH), _get_byte_node(_ESCAPE_LETTERS[index])),
                )
        if code != _QUOTE and code != _BACKSLASH:
            push_code_points(arena, code, code)
        key.cached_value = make_choice(arena, start)
    return key.cached_value


@kernel
def _read_hex(arena: Arena, position: int) -> int:
    unit = 0
    for digit in arena.stack[position : position + 4]:
        unit = 16 * unit + (digit & 15) + 9 * (digit > _NINE)
    return unit


@kernel
def _push_character(arena: Arena, position: int) -> int:
    """Pushes the encodings of the character at stack index `position`. Returns the index after it."""
    code, length = arena.stack[position], 1
    if code == _BACKSLASH and arena.stack[position + 1] == _U:
        code, length = _read_hex(arena, position + 2), 6
        if _HIGH_SURROGATES <= code < _LOW_SURROGATES and arena.stack[position + 6] == _BACKSLASH:
            code, length = _ASTRAL + ((code & 0x3FF) << 10 | _read_hex(arena, position + 8) & 0x3FF), 12
    elif code == _BACKSLASH:
        length = 2
        for index in range(len(_ESCAPED)):
            if _ESCAPE_LETTERS[index] == arena.stack[position + 1]:
                code = _ESCAPED[index]
    elif code >= 0x80:
        length = 2 + (code >= 0xE0) + (code >= 0xF0)
        code &= 0x7F >> length
        for continuation in arena.stack[position + 1 : position + length]:
            code = code << 6 | continuation & 0x3F
    push_word(arena, _make_character(arena, code))
    return position + length


@kernel
def _push_number(arena: Arena, start: int, text_end: int) -> int:
    end, point = start + 1, -1
    while end < text_end and (_ZERO <= arena.stack[end] <= _NINE or arena.stack[end] == _POINT):
        point = end if arena.stack[end] == _POINT else point
        end += 1
    last = end - 1  # the last significant digit
    while last >= point >= 0 and (arena.stack[last] == _ZERO or last == point):
        last -= 1
    if arena.stack[last] == _ZERO and last == start + (arena.stack[start] == _MINUS):
        push_word(arena, make_repeat(arena, _get_byte_node(_MINUS), 0, 1))
        start = last
    for position in range(start, last + 1):
        push_word(arena, _get_byte_node(arena.stack[position]))
    zeros = make_repeat(arena, _get_byte_node(_ZERO), 0, UNBOUNDED)
    push_word(
        arena,
        zeros
        if last > point >= 0
        else make_repeat(arena, make_concat(arena, _get_byte_node(_POINT), zeros), 0, 1),
    )
    return end


@kernel
def _make_punctuation(arena: Arena, byte: int) -> int:
    start = arena.stack_top
    for space in _WHITESPACE:
        push_word(arena, _get_byte_node(space))
    spaces = make_repeat(arena, make_choice(arena, start), 0, UNBOUNDED)
    return make_concat(arena, spaces, make_concat(arena, _get_byte_node(byte), spaces))


@kernel
def _push_encodings(arena: Arena, position: int, is_complete: bool) -> None:
    """Unless `is_complete`, omits the last character or number if it may be a prefix of a longer one."""
    text_end, in_string = arena.stack_top, False
    while position < text_end:
        byte, labels_end = arena.stack[position], arena.stack_top
        if in_string and byte != _QUOTE:
            max_length = _MAX_ESCAPE_LENGTH if byte == _BACKSLASH else 4 if byte >= 0x80 else 1
            if not is_complete and position + max_length > text_end:
                break
            position = _push_character(arena, position)
        elif not in_string and (byte == _MINUS or _ZERO <= byte <= _NINE):
            position = _push_number(arena, position, text_end)
            if not is_complete and position == text_end:
                arena.stack_top = labels_end
        else:
            in_string ^= byte == _QUOTE
            if byte not in _WHITESPACE:
                push_word(
                    arena, _make_punctuation(arena, byte) if byte in _PUNCTUATION else _get_byte_node(byte)
                )
            position += 1


@kernel
def _push_edges_except(arena: Arena, trie: int, label: int) -> int:
    """Pushes the other edges of the node `trie`, and returns the subtrie under `label`."""
    subtrie, is_choice = FAIL, arena.nodes[trie].kind == CHOICE
    for index in range(get_list_length(arena, trie) if is_choice else 1):
        edge = arena.lists[arena.nodes[trie].left + index] if is_choice else trie
        if arena.nodes[edge].kind == CONCAT and arena.nodes[edge].left == label:
            subtrie = arena.nodes[edge].right
        else:
            push_word(arena, edge)
    return subtrie


@kernel
def add_value_encodings(arena: Arena, seen: int, text: int, is_complete: bool) -> int:
    """Returns the trie `seen` plus all encodings of the value `text`.

    Unless `is_complete`, it adds all values that start with `text`.
    """
    start = arena.stack_top
    while text != EMPTY:
        push_word(arena, arena.nodes[text].right)
        text = arena.nodes[text].left
    labels = arena.stack_top
    for offset in range((labels - start) // 2):
        left, right = start + offset, labels - 1 - offset
        arena.stack[left], arena.stack[right] = arena.stack[right], arena.stack[left]
    _push_encodings(arena, start, is_complete)

    labels_end = arena.stack_top
    for position in range(labels, labels_end):
        edges = arena.stack_top
        seen = _push_edges_except(arena, seen, arena.stack[position])
        record_work(arena, arena.stack_top - edges)
        push_word(arena, edges)
    # A leaf is ENDED: concatenation would drop EMPTY, and the edge's label would be ambiguous.
    seen = make_binary_choice(arena, seen, ENDED) if is_complete else make_any_bytes(arena)
    for position in range(labels_end - 1, labels - 1, -1):
        edges = arena.stack[arena.stack_top - 1]
        arena.stack[arena.stack_top - 1] = make_concat(arena, arena.stack[position], seen)
        seen = make_choice(arena, edges)
    arena.stack_top = start
    return seen

"""Builds the expression for a structural tag's formats."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from grammar_engine import GrammarError
from grammar_engine.expressions import Concat, Expr, Literal, Repeat, make_choice, make_optional
from grammar_engine.regex import ANY_TEXT
from server.constraints.builders.free_text import find_overlaps, match_any_of, match_preceding_text
from server.constraints.builders.subgrammars import attribute_errors, build_source_expression
from server.constraints.specs import (
    AnyText,
    ComposedFormat,
    Constraint,
    Format,
    FormatChoice,
    FormatRepetition,
    FormatSequence,
    JsonStyle,
    OneOf,
    StructuralTags,
    StyledSchema,
    Tag,
)


def build_tags_expression(source: StructuralTags | ComposedFormat, style: JsonStyle) -> Expr:
    return _build_format(source.root if isinstance(source, ComposedFormat) else source, style, None)


def _build_format(source: Format, style: JsonStyle, enclosing_tag: Tag | None) -> Expr:
    """Free text must not contain an end string of `enclosing_tag`, the innermost tag around `source`."""
    match source:
        case Constraint():
            owner = f" of the tag {enclosing_tag.begin!r}" if enclosing_tag else ""
            with attribute_errors(source.param, owner):
                return build_source_expression(source, style)
        case StyledSchema():
            return _build_format(source.schema, source.restrict_style(style), enclosing_tag)
        case OneOf(texts):
            return make_choice(map(Literal, texts))
        case AnyText(excludes, max_length):
            return _match_free_text((*excludes, *_get_end_strings(enclosing_tag)), (), max_length)
        case FormatSequence(elements):
            return Concat([_build_format(element, style, enclosing_tag) for element in elements])
        case FormatChoice(elements):
            return make_choice(_build_format(element, style, enclosing_tag) for element in elements)
        case FormatRepetition(content, minimum, maximum, separator):
            item = _build_format(content, style, enclosing_tag)
            if not separator:
                return Repeat(item, minimum, maximum)
            rest = Repeat(Concat((Literal(separator), item)), max(minimum - 1, 0), maximum and maximum - 1)
            return Concat((item, rest)) if minimum else make_optional(Concat((item, rest)))
        case Tag():
            return _build_tag(source, style, enclosing_tag)
        case StructuralTags():
            with attribute_errors(source.param):
                return _build_triggered_tags(source, style, enclosing_tag)


def _get_end_strings(tag: Tag | None) -> tuple[str, ...]:
    return tuple(filter(None, tag.ends)) if tag else ()


def _match_free_text(
    excludes: Collection[str], excluded_endings: Collection[str], max_length: int | None = None
) -> Expr:
    if not excludes:
        return ANY_TEXT if max_length is None else replace(ANY_TEXT, maximum=max_length)
    return replace(match_preceding_text(match_any_of(excludes), excluded_endings), maximum=max_length)


def _build_tag(tag: Tag, style: JsonStyle, enclosing_tag: Tag | None) -> Expr:
    begin = Literal(tag.begin)
    if not tag.ends:
        return Concat((begin, _build_format(tag.content, style, enclosing_tag)))
    if not isinstance(tag.content, AnyText):
        return Concat((begin, _build_format(tag.content, style, tag), make_choice(map(Literal, tag.ends))))
    # The tag closes at the first end string, so none may start in the text and finish after it.
    end_strings = _get_end_strings(tag)
    ends_by_overlaps = defaultdict(list)
    for end in tag.ends:
        ends_by_overlaps[find_overlaps(end_strings, end) if end else frozenset()].append(Literal(end))
    excludes = (*tag.content.excludes, *end_strings)
    text_and_end = make_choice(
        Concat((_match_free_text(excludes, overlaps, tag.content.max_length), make_choice(ends)))
        for overlaps, ends in ends_by_overlaps.items()
    )
    return Concat((begin, text_and_end))


def _build_triggered_tags(source: StructuralTags, style: JsonStyle, enclosing_tag: Tag | None) -> Expr:
    if not source.tags or not source.triggers or "" in source.triggers:
        raise GrammarError("it needs at least one tag and one trigger, and no trigger may be empty")
    by_endings = defaultdict(list)  # nearly always one group, so the text before a tag is one automaton
    for tag in source.tags:
        if not tag.begin.startswith(source.triggers):
            raise GrammarError(f"the tag that begins with {tag.begin!r} does not start with a trigger")
        by_endings[find_overlaps(source.triggers, tag.begin)].append(_build_tag(tag, style, enclosing_tag))

    end_strings = _get_end_strings(enclosing_tag) if source.excludes_enclosing_ends else ()
    excludes = (*source.triggers, *source.excludes, *end_strings)
    untriggered = _match_free_text(excludes, ())
    any_tag = make_choice(tag for tags in by_endings.values() for tag in tags)
    text_and_tag = make_choice(
        Concat((_match_free_text(excludes, endings), make_choice(tags)))
        for endings, tags in by_endings.items()
    )
    if source.stop_after_first:
        return any_tag if source.at_least_one else make_choice([untriggered, text_and_tag])
    rest = Concat((Repeat(text_and_tag), untriggered))
    return Concat((any_tag, rest)) if source.at_least_one else rest

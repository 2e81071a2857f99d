"""Lazy grammars: free text up to a trigger, and a sentence from there."""

import re
from typing import NamedTuple

from grammar_engine import GrammarError
from grammar_engine.expressions import EMPTY, NOTHING, Concat, Expr, Literal, TokenTerminal, make_choice
from grammar_engine.regex import ANY_TEXT, make_full_match, parse_regex, subtract_expression
from grammar_engine.restriction import remove_prefix, require_prefix
from server.constraints.builders.free_text import find_overlaps, match_any_of, match_containing
from server.constraints.builders.subgrammars import build_source_expression
from server.constraints.specs import Constraint, LazyGrammar, Trigger

_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\((?:\?[:=!]|\?<[=!])?|.", re.DOTALL)


class _Match(NamedTuple):
    """A pattern match that activates the grammar."""

    before: Expr  # all the output up to where the grammar starts
    start: Expr


def build_lazy_expression(source: LazyGrammar) -> Expr:
    if not source.triggers or any(trigger.value == "" for trigger in source.triggers):
        raise GrammarError("a lazy grammar needs at least one trigger, and none may be empty")
    grammar = build_source_expression(Constraint("gbnf", source.gbnf, source.param))
    token_texts = {
        trigger.token: str(trigger.value) for trigger in source.triggers if trigger.token is not None
    }
    words = [str(trigger.value) for trigger in source.triggers if trigger.kind in ("word", "token")]
    patterns = {
        trigger: _split_pattern(trigger)
        for trigger in source.triggers
        if trigger.kind not in ("word", "token")
    }
    matches = [match for alternatives in patterns.values() for match in alternatives]
    triggered = make_choice(
        [match_containing(match_any_of(words)), *(Concat((*match, ANY_TEXT)) for match in matches)]
    )
    untriggered = subtract_expression(ANY_TEXT, triggered)

    options: list[Expr] = [untriggered]
    for trigger in source.triggers:
        text = str(trigger.value)
        branches: list[tuple[Expr, Expr]]
        if trigger.kind == "token":
            branches = [
                (
                    Concat((untriggered, TokenTerminal(f"<[{trigger.token}]>"))),
                    remove_prefix(grammar, text, token_texts),
                )
            ]
        elif trigger.kind == "word":
            endings = Concat((ANY_TEXT, match_any_of(find_overlaps(words, text))))
            leading = subtract_expression(ANY_TEXT, make_choice([triggered, endings]))
            branches = [(Concat((leading, Literal(text))), remove_prefix(grammar, text, token_texts))]
        else:
            branches = [
                (subtract_expression(before, triggered), require_prefix(grammar, start, token_texts))
                for before, start in patterns[trigger]
            ]
        if all(sentence is NOTHING for _, sentence in branches):
            raise GrammarError(f"no sentence of the grammar starts with the trigger {text!r}")
        options += map(Concat, branches)
    return make_choice(options)


def _split_pattern(trigger: Trigger) -> list[_Match]:
    """One for each alternative. The grammar starts at its first capturing group, or else at its start."""
    pattern = str(trigger.value)
    try:
        parse_regex(pattern)
    except GrammarError as error:
        raise GrammarError(f"in the trigger {pattern!r}: {error}") from None
    matches = []
    begin, group, depth = 0, None, 0
    for piece in _PATTERN_PIECE.finditer(f"{pattern}|"):
        if piece[0] == "(" and group is None:
            if depth or pattern.startswith("?", piece.end()):
                raise GrammarError(
                    f"in the trigger {pattern!r}, the first capturing group is named or inside another"
                )
            group = piece.start()
        depth += piece[0].startswith("(") - (piece[0] == ")")
        if piece[0] == "|" and not depth:
            split_offset = begin if group is None else group
            is_anchored = trigger.kind == "anchored_pattern" or pattern.startswith("^", begin)
            before, start = (
                make_full_match(parse_regex(part))
                for part in (pattern[begin:split_offset], pattern[split_offset : piece.start()])
            )
            matches.append(_Match(Concat((EMPTY if is_anchored else ANY_TEXT, before)), start))
            begin, group = piece.end(), None
    return matches

"""Sets of decoded strings: those of a pattern, a format or a list."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from math import inf

from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Automaton, Choice, Expr, Literal
from grammar_engine.regex.assertions import ANY_TEXT, make_full_match, make_search
from grammar_engine.regex.dfa import Dfa, build_dfa, has_common_text, intersect_automata
from grammar_engine.regex.lengths import find_count_thresholds, get_max_length, remove_counts
from grammar_engine.regex.parser import parse_regex
from grammar_engine.transforms.automaton_tables import compute_shortest_paths
from schema_converter.caches import record_automaton, record_cache_size, shared_cache
from schema_converter.formats import FIRST_DRAFTS, FORMATS
from schema_converter.limits import MAX_REDUCED_LENGTH_ATTEMPTS, MIN_REDUCED_LENGTH


@dataclass(slots=True, eq=False)
class Language:
    """Validators differ on formats and on `\\s`, so a language has two forms. Both match full strings."""

    # Every validator accepts these strings, up to `max_length`. They may be generated.
    under_approximation: Expr
    # No validator accepts a string outside these. The complement may be generated under a negation.
    over_approximation: Expr
    max_length: int | None = None
    # The name of its rule.
    name: str = "pattern"


@shared_cache
def build_pattern_language(pattern: str) -> Language:
    record_cache_size(len(pattern))
    if "\\s" in pattern.lower():
        return Language(make_search(parse_regex(pattern, False)), make_search(parse_regex(pattern, True)))
    expression = make_search(parse_regex(pattern))
    return Language(expression, expression)


def get_format_language(name: str, draft: int) -> Language:
    return _build_format_language(name, name in FIRST_DRAFTS and FIRST_DRAFTS[name] <= draft)


@cache
def _build_format_language(name: str, is_defined: bool) -> Language:
    """A validator accepts any string for a format that its draft does not define."""
    under_approximation, over_approximation, max_length = FORMATS[name]
    accepted = make_full_match(parse_regex(over_approximation)) if is_defined else ANY_TEXT
    return Language(make_full_match(parse_regex(under_approximation)), accepted, max_length, name)


def build_finite_language(texts: Collection[str]) -> Language:
    record_cache_size(sum(map(len, texts)))
    expression = Choice([Literal(text) for text in texts])
    return Language(expression, expression)


def has_lone_surrogate(text: str) -> bool:
    return any("\ud800" <= character <= "\udfff" for character in text)


@shared_cache
def build_valid_automaton(
    required: tuple[Language, ...], forbidden: tuple[Language, ...], max_length: int | None
) -> Automaton:
    """Strings that every validator finds in all of `required` and none of `forbidden`.

    The result's `maximum` is at most `max_length`. If the exact automaton exceeds a limit, `maximum` is
    reduced until the largest repetition counts are unreachable, which omits only longer strings.
    """
    included = [entry.under_approximation for entry in required]
    excluded = [entry.over_approximation for entry in forbidden]
    bounds = [bound for bound in (max_length, *map(get_max_length, included)) if bound is not None]
    length_bound = min(bounds, default=None)
    try:
        return _build_bounded_automaton(included, excluded, length_bound, max_length)
    except GrammarError:
        thresholds = {length for entry in included + excluded for length in find_count_thresholds(entry)}
        lengths = [length for length in thresholds if MIN_REDUCED_LENGTH <= length < (length_bound or inf)]
        for length in sorted(lengths, reverse=True)[:MAX_REDUCED_LENGTH_ATTEMPTS]:
            with suppress(GrammarError):
                automaton = _build_bounded_automaton(included, excluded, length, length)
                if compute_shortest_paths(automaton)[0, 0] <= length:
                    return automaton
        raise


def _build_bounded_automaton(
    included: list[Expr], excluded: list[Expr], length_bound: int | None, max_length: int | None
) -> Automaton:
    """`length_bound` is `max_length`, or a lower bound that the counts of `included` imply."""
    if length_bound is not None:
        original = included + excluded
        included = [_remove_counts(expression, length_bound) for expression in included]
        excluded = [_remove_counts(expression, length_bound) for expression in excluded]
        if included + excluded != original:
            max_length = length_bound
    return replace(_intersect_expressions(tuple(included), tuple(excluded)), maximum=max_length)


_remove_counts = shared_cache(remove_counts)


def may_have_string(required: Sequence[Language], forbidden: Sequence[Language]) -> bool:
    """Whether some validator may find a string in all of `required` and none of `forbidden`."""
    excluded = tuple(entry.under_approximation for entry in forbidden if entry.max_length is None)
    if not all(may_overlap(*pair) for pair in combinations(required, 2)):
        return False
    is_decided_pairwise = not required or (len(required) <= 2 and not excluded)
    return is_decided_pairwise or _may_intersect(
        tuple(entry.over_approximation for entry in required), excluded
    )


@shared_cache
def _may_intersect(required: tuple[Expr, ...], forbidden: tuple[Expr, ...]) -> bool:
    try:
        return bool(_intersect_expressions(required, forbidden).accepting)
    except GrammarError:
        return True  # `build_valid_automaton` decides, with the length bounds of the whole constraint.


@shared_cache
def may_overlap(first: Language, second: Language) -> bool:
    try:
        return has_common_text(_get_dfa(first.over_approximation), _get_dfa(second.over_approximation))
    except GrammarError:
        return True


@shared_cache
def _intersect_expressions(required: tuple[Expr, ...], forbidden: tuple[Expr, ...]) -> Dfa:
    return record_automaton(intersect_automata([*map(_get_dfa, required)], [*map(_get_dfa, forbidden)]))


def _get_dfa(expression: Expr) -> Dfa:
    result = _try_build_dfa(expression)
    if isinstance(result, str):
        raise GrammarError(result)
    return result


@shared_cache
def _try_build_dfa(expression: Expr) -> Dfa | str:
    """The automaton or an error message. Failures are cached too, because reaching a limit takes a second."""
    try:
        return record_automaton(build_dfa(expression))
    except GrammarError as error:
        return str(error)

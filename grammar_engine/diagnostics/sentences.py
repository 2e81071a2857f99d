"""Generates random sentences from a grammar's rules.

Each expression has a cost, which approximates the length of its shortest sentence. A choice or an extra
repetition consumes its additional cost from a budget. With the budget exhausted, only the cheapest
derivation is taken, so every derivation terminates.
"""

import string
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from random import Random

from grammar_engine import expressions as ex
from grammar_engine import limits
from grammar_engine.charsets import CharSet
from grammar_engine.diagnostics.rule_statistics import (
    STEP_COST,
    RuleStatistics,
    compute_rule_statistics,
    get_member_cost,
)
from grammar_engine.errors import GrammarError
from grammar_engine.matcher import Matcher
from grammar_engine.transforms.automaton_tables import compute_shortest_paths
from grammar_engine.transforms.flattening import Program
from grammar_engine.transforms.member_lists import get_member_list

_EXTRA_COST = 2000  # added to ten times the shortest sentence to give the maximum cost
_MAX_DISTINCT_ATTEMPTS = 8
_SMALL_SET = 25  # such as hexadecimal digits, which are sampled uniformly
_VOWELS = "aeiou"
_CATEGORY_WEIGHTS = {
    _VOWELS: 100,
    "bcdfghklmnprstvz": 100,
    "jqwxy": 4,
    string.digits: 0.7,
    string.ascii_uppercase: 1,
    " ": 2.5,
    "\n": 0.02,
    string.punctuation: 0.4,
}


@dataclass(slots=True, eq=False)
class _Slot:
    """A node of the linked list that holds the sentential form."""

    content: ex.Expr | str
    next_slot: "_Slot | None"


class SentenceGenerator:
    def __init__(
        self, program: Program, create_matcher: Callable[[ex.Expr], Matcher], random: Random, readable: bool
    ) -> None:
        """`create_matcher` returns a matcher of an expression on the byte vocabulary."""
        self._root, self._statistics = compute_rule_statistics(program)
        if self._statistics[self._root].cost > limits.MAX_SAMPLE_CHARACTERS:
            raise GrammarError(f"every sentence is longer than {limits.MAX_SAMPLE_CHARACTERS:,} characters")
        self._create_matcher = lru_cache(None)(create_matcher)
        self._shortest_paths = lru_cache(None)(compute_shortest_paths)
        self._value_lists = lru_cache(None)(_make_value_list)
        self._random = random
        self._readable = readable
        self._used_cost = self._max_cost = 0.0

    def generate_sentence(self) -> str:
        self._used_cost, self._max_cost = 0.0, 9 * self._statistics[self._root].cost + _EXTRA_COST
        return self._derive_text(self._root, 10 ** self._random.uniform(1, 2.5))

    def _derive_text(self, root: ex.Expr, budget: float) -> str:
        """Expands parts in random order, so that any of them can receive most of the budget."""
        first = _Slot(root, None)
        pending = [(first, root, self._used_cost + budget)]
        while pending:
            slot, rule, cost_limit = pending.pop()
            assert isinstance(rule, ex.Rule)
            if isinstance(rule.body, ex.Literal | ex.Chars):
                slot.content = rule.body.text if isinstance(rule.body, ex.Literal) else rule.body
                continue
            statistics = self._statistics[rule]
            self._used_cost += STEP_COST
            if statistics.closes_cycle:
                cost_limit -= max(cost_limit - self._used_cost, 0) * self._random.uniform(0, 0.6)
            slot.content, new_slots = "", []
            if statistics.cost or self._used_cost < (
                cost_limit if statistics.is_recursive else self._max_cost
            ):
                for part in self._expand_rule(rule.body, may_grow=self._used_cost < cost_limit):
                    slot.next_slot = _Slot(part, slot.next_slot)
                    slot = slot.next_slot
                    if not isinstance(part, str):
                        new_slots.append((slot, part, cost_limit))
            self._random.shuffle(new_slots)
            pending += new_slots
        return self._join_slots(first)

    def _expand_rule(self, body: ex.Expr, may_grow: bool) -> Sequence[ex.Expr | str]:
        match body:
            case ex.Concat(items):
                return items
            case ex.Choice(options):
                return [self._sample_option(options, may_grow)]
            case ex.Repeat(item, minimum, maximum):
                statistics = self._statistics[item]
                return [item] * self._sample_count(
                    statistics, minimum if statistics.cost else 0, maximum, may_grow
                )
            case ex.Lexeme(item):
                return [item]
            case ex.Automaton():
                return list(self._sample_path(body))
            case ex.Distinct():
                return list(self._sample_series(body, may_grow))
            case ex.Unordered():
                return self._sample_unordered(body, may_grow)
        return [body]

    def _sample_unordered(self, unordered: ex.Unordered, may_grow: bool) -> list[ex.Expr | str]:
        """Readable sentences keep the declared order. A series of extra members stays contiguous."""
        blocks: list[tuple[float, bool, list[ex.Expr | str]]] = []  # position, is_ordered, parts
        pending: list[ex.Expr | str] = [unordered.body]
        while pending:
            rule = pending.pop()
            assert isinstance(rule, ex.Rule)
            if isinstance(rule.body, ex.Subset):
                is_ordered = get_member_list(rule.body).is_ordered
                for member in self._sample_subset(rule.body, may_grow):
                    key = min(member.keys, key=len) if self._readable else self._random.choice(member.keys)
                    blocks.append((member.position, is_ordered, [key, member.value]))
            elif isinstance(rule.body, ex.Distinct):
                blocks.append((inf, False, list(self._sample_series(rule.body, may_grow))))
            else:
                pending += self._expand_rule(rule.body, may_grow)
        blocks.sort(key=lambda block: block[0])
        if not self._readable:
            ordered_blocks = iter([block for block in blocks if block[1]])
            self._random.shuffle(blocks)
            blocks = [next(ordered_blocks) if block[1] else block for block in blocks]
        parts = [part for _, _, block_parts in blocks for part in (unordered.separator, *block_parts)]
        return [*parts[1:], unordered.terminator] if parts else []

    def _sample_subset(self, subset: ex.Subset, may_grow: bool) -> list[ex.Member]:
        """Selects the cheapest members that `subset` requires, and random others within the budget."""
        costs = [
            (get_member_cost(member, self._statistics), member) for member in get_member_list(subset).members
        ]
        self._random.shuffle(costs)
        costs.sort(key=lambda pair: pair[0])
        selected, others = costs[: subset.minimum], costs[subset.minimum :]
        self._random.shuffle(others)
        for cost, member in others if may_grow else ():
            if self._used_cost + cost > self._max_cost or self._random.random() < 0.4:
                continue
            self._used_cost += cost
            selected.append((cost, member))
        self._random.shuffle(selected)
        return [member for _, member in selected[: subset.maximum]]

    def _get_weight(self, statistics: RuleStatistics) -> float:
        return statistics.readability if self._readable else 1

    def _sample_option(self, options: Sequence[ex.Expr], may_grow: bool) -> ex.Expr:
        min_cost = min(self._statistics[option].cost for option in options)
        max_cost = min_cost + max(self._max_cost - self._used_cost, 0)
        weights = [
            self._get_weight(statistics)
            * (statistics.cost <= (max_cost if may_grow or not statistics.is_recursive else min_cost))
            for statistics in map(self._statistics.__getitem__, options)
        ]
        (option,) = self._random.choices(options, weights)
        self._used_cost += self._statistics[option].cost - min_cost
        return option

    def _sample_count(self, item: RuleStatistics, minimum: int, maximum: int | None, may_grow: bool) -> int:
        """Word lengths ignore the remaining budget. Otherwise most strings would be empty."""
        is_detail = item.cost < 4 and not item.is_recursive  # such as a sign or an exponent
        if item.has_letters and maximum != 1:
            extra = max(self._random.randint(3 if self._readable else 0, 8) - minimum, 0)
        elif may_grow and self._random.random() < self._get_weight(item) * (0.4 if is_detail else 0.85):
            extra = self._random.choice([1, 1, 2, 3]) if self._get_weight(item) == 1 else 1
        else:
            extra = 0
        if maximum is not None:
            extra = min(extra, maximum - minimum)
        if not extra or self._used_cost + extra * item.cost > self._max_cost:
            return minimum
        self._used_cost += extra * item.cost
        return minimum + extra

    def _sample_path(self, automaton: ex.Automaton) -> Iterator[ex.Expr]:
        """Follows a few random edges, then a shortest path to an accepting state."""
        shortest, state = self._shortest_paths(automaton), 0
        min_edges, max_edges = automaton.minimum, inf if automaton.maximum is None else automaton.maximum
        max_edges = min(max_edges, shortest[min_edges, state] + 100)
        random_edge_count = self._random.randint(0, 12)
        while random_edge_count > 0 or shortest[min_edges, state]:
            capacity = max_edges if random_edge_count > 0 else shortest[min_edges, state]
            min_edges = max(min_edges - 1, 0)
            max_edges -= 1
            random_edge_count -= 1
            edges = [edge for edge in automaton.edges[state] if shortest[min_edges, edge[1]] < capacity]
            if not edges:
                return
            labels = [self._statistics[label] for label, _ in edges]
            weights = [
                self._get_weight(statistics) * (4 if statistics.has_letters else 1) for statistics in labels
            ]
            ((label, state),) = self._random.choices(edges, weights)
            yield label

    def _sample_series(self, series: ex.Distinct, may_grow: bool) -> Iterator[ex.Expr | str]:
        """A separate matcher over the items alone decides which values are equal."""
        values = self._create_matcher(self._value_lists(series)).fork()
        item = self._statistics[series.item]
        entry = RuleStatistics(item.cost + self._statistics[series.after].cost + 1, self._get_weight(item))
        for index in range(self._sample_count(entry, series.minimum, series.maximum, may_grow)):
            if index:
                if not values.advance_bytes(b","):
                    return
                yield series.separator
            yield self._sample_unused_value(series.item, values)
            yield series.after

    def _sample_unused_value(self, item: ex.Expr, values: Matcher) -> str:
        for attempt in range(1, _MAX_DISTINCT_ATTEMPTS + 1):
            text = self._derive_text(item, 20 * attempt)
            if values.advance_bytes(text.encode()):
                if values.is_complete:
                    return text
                values.rollback(1)
        # Few values remain, so take the matcher's shortest ending.
        ending = values.shortest_ending(limits.MAX_ENDING_BYTES)
        if ending is None:
            raise GrammarError("no unused item is short enough to be found by the sentence generator")
        values.advance_bytes(bytes(ending))
        return bytes(ending).decode()

    def _join_slots(self, slot: _Slot | None) -> str:
        pieces = [" "]
        while slot:
            if isinstance(slot.content, ex.Chars):
                pieces.append(self._sample_character(slot.content.charset, pieces[-1][-1]))
            elif slot.content:
                pieces.append(str(slot.content))
            slot = slot.next_slot
        return "".join(pieces[1:])

    def _sample_character(self, charset: CharSet, previous: str) -> str:
        """Alternates vowels and consonants, which makes words pronounceable."""
        random = self._random
        if self._readable and (categories := _list_categories(charset)):
            weights = [
                weight / 50 if _classify_letter(text[0]) == _classify_letter(previous) != "" else weight
                for text, weight in categories
            ]
            return random.choice(random.choices(categories, weights)[0][0])
        for _ in range(10):
            low, high = random.choice(charset)
            inside = random.randint(low, high)
            character = chr(inside if self._readable else random.choice([low, high, inside]))
            if character.isprintable() or not self._readable:
                break
        return character


def _classify_letter(character: str) -> str:
    return "vowel" if character in _VOWELS else "consonant" if character.islower() else ""


def _make_value_list(series: ex.Distinct) -> ex.Expr:
    return ex.Distinct(series.item, separator=ex.Literal(","), excluded=series.excluded)


@lru_cache(1024)
def _list_categories(charset: CharSet) -> list[tuple[str, float]]:
    """Returns the common ASCII characters of `charset` by category, or [] if it is mostly another script."""

    def is_member(character: str) -> bool:
        index = bisect_right(charset, (ord(character), inf))
        return index > 0 and charset[index - 1][1] >= ord(character)

    categories = [
        (text, weight)
        for category, weight in _CATEGORY_WEIGHTS.items()
        if (text := "".join(filter(is_member, category)))
    ]
    size = sum(high - low + 1 for low, high in charset)
    if size > _SMALL_SET and charset[-1][1] > 0xFF and not any(text.islower() for text, _ in categories):
        return []
    return [
        (text, len(text) if size <= _SMALL_SET and not text.isspace() else weight)
        for text, weight in categories
    ]

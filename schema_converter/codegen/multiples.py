"""Automata that decide whether a decimal numeral is a multiple of a divisor."""

from collections.abc import Hashable, Iterator
from fractions import Fraction

from grammar_engine import charsets
from grammar_engine.regex.alphabet import Alphabet
from grammar_engine.regex.dfa import Dfa, explore_states
from schema_converter.caches import record_automaton, shared_cache

_ALPHABET = Alphabet([charsets.collect_characters(character) for character in "0123456789-."])

# The remainder of the digits so far, and how many of them follow the point, if there is one.
_State = tuple[int, int | None]


def count_fraction_digits(number: Fraction) -> int:
    fraction_digits = 0
    while 10**fraction_digits % number.denominator:
        fraction_digits += 1
    return fraction_digits


@shared_cache
def build_multiples_automaton(divisor: Fraction) -> Dfa:
    """Exact for decimal numerals without an exponent. The result for other texts is unspecified."""
    fraction_digits = count_fraction_digits(divisor)
    modulus = int(divisor * 10**fraction_digits)
    representatives: dict[Hashable, int] = {}

    def canonicalize_remainder(remainder: int) -> int:
        """Merges the remainders that the same digit suffixes reduce to zero. A power of ten has few."""
        digits = 0
        while -remainder * 10**digits % modulus >= 10**digits:
            digits += 1
        return representatives.setdefault((digits, remainder * 10**digits % modulus), remainder % modulus)

    def get_transitions(state: _State) -> Iterator[tuple[int, _State]]:
        remainder, consumed_digits = state
        if consumed_digits == fraction_digits:
            yield _ALPHABET.get_symbol("0"), state
            return
        if consumed_digits is None:
            yield _ALPHABET.get_symbol("-"), state
            yield _ALPHABET.get_symbol("."), (remainder, 0)
        after = None if consumed_digits is None else consumed_digits + 1
        for digit in range(10):
            yield _ALPHABET.get_symbol(str(digit)), (canonicalize_remainder(remainder * 10 + digit), after)

    def accepts(state: _State) -> bool:
        remainder, consumed_digits = state
        return remainder * 10 ** (fraction_digits - (consumed_digits or 0)) % modulus == 0

    start: _State = (canonicalize_remainder(0), None)
    return record_automaton(explore_states(start, get_transitions, accepts, _ALPHABET))

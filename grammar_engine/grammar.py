"""A compiled grammar."""

from collections.abc import Iterator
from random import Random

from grammar_engine.compiled_grammar import CompiledGrammar
from grammar_engine.diagnostics.mismatches import Mismatch, find_mismatch
from grammar_engine.errors import GrammarError, NoSentenceError
from grammar_engine.gbnf.parser import GbnfParser
from grammar_engine.gc_pause import pause_gc
from grammar_engine.matcher import Matcher
from grammar_engine.vocabulary import get_byte_vocabulary


class Grammar(CompiledGrammar):
    """A set of texts. Immutable, independent of any tokenizer, cheap to pickle, and equal by content."""

    @classmethod
    @pause_gc()
    def from_gbnf(cls, text: str) -> "Grammar":
        parser = GbnfParser(text)
        try:
            return cls(parser.parse())
        except NoSentenceError as error:
            reason = f"{error}: every alternative of 'root' recurses forever or matches nothing"
        parser.raise_error(reason, parser.defined_at["root"])

    @classmethod
    @pause_gc()
    def from_lark(cls, text: str) -> "Grammar":
        """The sentences of the rule `start`. `docs/guides/lark.md` defines the supported subset of Lark."""
        from grammar_engine.lark.parser import LarkParser

        parser = LarkParser(text)
        try:
            return cls(parser.parse())
        except NoSentenceError as error:
            reason = f"{error}: every alternative of 'start' recurses forever or matches nothing"
        parser.raise_error(reason, parser.definition_offsets["start"])

    @classmethod
    @pause_gc()
    def from_regex(cls, pattern: str) -> "Grammar":
        """The texts that an ECMA-262 regular expression matches from their start to their end."""
        from grammar_engine.regex import regex_to_expression

        return cls(regex_to_expression(pattern))

    @pause_gc()
    def to_gbnf(self) -> str:
        from grammar_engine.gbnf.printer import print_gbnf

        return print_gbnf(self._source)

    def accepts(self, text: str) -> bool:
        matcher = self._create_byte_matcher()
        return matcher.advance_bytes(text.encode(errors="surrogatepass")) and matcher.is_complete

    def mismatch(self, text: str) -> Mismatch | None:
        """The first invalid character of `text` and what was expected there, or None for a sentence."""
        return find_mismatch(self._source, self._create_byte_matcher(), text)

    def sentences(self, seed: int | None = None, readable: bool = True) -> Iterator[str]:
        """Infinitely many random sentences. Unless `readable`, escapes and rare characters are common."""
        from grammar_engine.diagnostics.sentences import SentenceGenerator

        self._reject_token_terminals()
        generator = SentenceGenerator(
            self._source, lambda part: Grammar(part)._create_byte_matcher(), Random(seed), readable
        )
        return iter(generator.generate_sentence, None)

    def _create_byte_matcher(self) -> Matcher:
        self._reject_token_terminals()
        return Matcher(self, get_byte_vocabulary())

    def _reject_token_terminals(self) -> None:
        if self._has_token_terminals:
            raise GrammarError("this grammar names tokens, so only a Matcher with a vocabulary can check it")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grammar) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

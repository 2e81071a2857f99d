"""Tokens to text, against a plain oracle that looks at the full output."""

import random

import pytest

from server.chat.output.detokenizer import DetokenizerConfig, IncrementalDetokenizer
from server.chat.output.echo import Echo
from server.engine.protocol import Output, TokenLogprobs

EOS = 0
TOKENS = [b"", b"a", b"b", b"ab", b" ", b" a", b"aab", "é".encode(), b"\xc3", b"\xa9", b"\xa9a", b""]


def decode_complete_characters(tokens):
    return b"".join(TOKENS[token] for token in tokens).removesuffix(b"\xc3").decode(errors="replace")


def compute_expected(tokens, stops, min_tokens):
    """The text, the finish reason and the number of tokens used."""
    for count in range(min_tokens + 1, len(tokens) + 1):
        before, text = (
            decode_complete_characters(tokens[: count - 1]),
            decode_complete_characters(tokens[:count]),
        )
        for start in range(len(text)):
            if any(text.startswith(stop, start) and start + len(stop) > len(before) for stop in stops):
                return text[:start], "stop", count
    return decode_complete_characters(tokens), "length", len(tokens)


def detokenize(config, groups, finish_reason="length"):
    """Returns the choice and its delta after each group of tokens."""
    choice, deltas = IncrementalDetokenizer(0, config), []
    for index, tokens in enumerate(groups, 1):
        logprobs = [TokenLogprobs(-1.0, [])] * len(tokens)
        choice.add_output(Output(0, tokens, logprobs, finish_reason if index == len(groups) else None))
        deltas.append(choice.pop_delta())
        if choice.finish_reason:
            break
    return choice, deltas


def test_any_grouping_of_tokens_gives_the_oracles_text():
    rng = random.Random(0)
    for _ in range(5000):
        tokens = rng.choices(range(1, len(TOKENS)), k=rng.randint(1, 12))
        stops = tuple("".join(rng.choices("ab é", k=rng.randint(1, 4))) for _ in range(rng.randint(0, 3)))
        min_tokens = rng.choice([0, 0, 2, 5])
        config = DetokenizerConfig(TOKENS, frozenset([EOS]), stops, min_tokens)
        size = rng.randint(1, 3)
        choice, deltas = detokenize(
            config, [tokens[start : start + size] for start in range(0, len(tokens), size)]
        )
        text = "".join(delta.text for delta in deltas)
        assert (text, choice.finish_reason, choice.token_count) == compute_expected(tokens, stops, min_tokens)
        _, (ungrouped,) = detokenize(config, [tokens])
        assert [entry for delta in deltas for entry in delta.logprob_entries] == ungrouped.logprob_entries


def test_only_a_stop_string_prefix_is_buffered():
    _, deltas = detokenize(DetokenizerConfig(TOKENS, frozenset([EOS]), ("ab ",)), [[2], [5], [2], [2], [1]])
    assert [delta.text for delta in deltas] == ["b", " ", "", "abb", "a"]


def test_tokens_inside_the_stop_string_have_no_logprobs():
    _, (delta,) = detokenize(DetokenizerConfig(TOKENS, frozenset([EOS]), ("ab",)), [[2, 5, 2]])
    assert (delta.text, [entry.token for entry in delta.logprob_entries]) == ("b ", [2, 5])


def test_eos_token_with_bytes_adds_no_text():
    choice, (delta,) = detokenize(DetokenizerConfig(TOKENS, frozenset([2])), [[1, 2]], "stop")
    assert (delta.text, len(delta.logprob_entries), choice.token_count) == ("a", 1, 2)


@pytest.mark.parametrize(("include_stop", "texts"), [(False, ["a ", "a"]), (True, ["a ab", "a a"])])
def test_stop_string_or_token_is_named_and_may_be_kept(include_stop, texts):
    for stops, cause, text in zip(
        [{"stop_strings": ("ab",)}, {"stop_tokens": {5}}], ["ab", 5], texts, strict=True
    ):
        _, deltas = detokenize(
            DetokenizerConfig(TOKENS, frozenset([EOS]), include_stop=include_stop, **stops), [[1, 5, 2, 1]]
        )
        assert (deltas[0].text, deltas[0].stopped_by, deltas[0].finish_reason) == (text, cause, "stop")
        assert deltas[0].tokens == [1, 5, 2][: deltas[0].usage.completion_tokens]


@pytest.mark.parametrize(("stop", "expected"), [("b a", (2, 5)), ("b ", (2, b" "))])
def test_kept_stop_string_under_a_grammar_reports_the_output_through_it(stop, expected):
    choice, _ = detokenize(
        DetokenizerConfig(TOKENS, frozenset([EOS]), (stop,), constrained=True, include_stop=True), [[2, 5, 1]]
    )
    assert (choice.finish_reason, choice.unverified_output) == ("length", expected)


def test_echo_comes_first_and_is_not_searched_for_stop_strings():
    echo = Echo.from_prompt("éab", [0, 8, 10, 2], lambda token: TOKENS[token] or b"<s>")
    choice = IncrementalDetokenizer(0, DetokenizerConfig(TOKENS, frozenset([EOS]), ("ab",)), 4, echo)
    logprobs = TokenLogprobs(-1.0, [])
    for piece_length in (1, 2):
        choice.add_output(Output(0, [], [], prompt_logprobs=[logprobs] * piece_length))
    choice.add_output(Output(0, [2, 1], [logprobs] * 2, "length", steered=True))
    delta = choice.pop_delta()
    assert (delta.text, delta.steered) == ("éabba", True)
    assert [entry.text_offset for entry in delta.logprob_entries] == [0, 0, 0, 2, 3, 4]
    assert [entry.logprobs for entry in delta.logprob_entries] == [None, *[logprobs] * 5]

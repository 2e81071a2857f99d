"""Builds the expression for reasoning: any text up to the end tag, within a token budget."""

from grammar_engine.expressions import Automaton, Concat, Expr, Literal, Repeat, TokenTerminal
from grammar_engine.regex import ANY_TEXT
from server.constraints.builders.free_text import match_through
from server.constraints.builders.tool_calls import build_markup_expression
from server.constraints.output_format import OutputFormat, ReasoningSpec


def build_reasoning_expression(reasoning: ReasoningSpec, output_format: OutputFormat) -> Expr:
    end_tag = reasoning.format.end_tag
    (marker,) = output_format.split(end_tag)
    if isinstance(marker, str):
        return (
            match_through(end_tag)
            if reasoning.max_tokens is None
            else _build_counting_automaton(reasoning, reasoning.max_tokens)
        )
    if reasoning.max_tokens is None:
        return Concat((ANY_TEXT, build_markup_expression(end_tag, output_format)))
    return Concat(
        (
            Repeat(TokenTerminal(f"!<[{marker.token}]>"), 0, reasoning.max_tokens),
            build_markup_expression(end_tag, output_format),
        )
    )


def _build_counting_automaton(reasoning: ReasoningSpec, max_tokens: int) -> Expr:
    """Each edge is a token, and each state is the matched length of the end tag."""
    end_tag = reasoning.format.end_tag
    final_state = len(end_tag)
    overlapping_tokens = {
        token
        for transitions in reasoning.end_tag_transitions
        for _, tokens in transitions
        for token in tokens
    }
    other_tokens = TokenTerminal(f"!{_format_token_set(overlapping_tokens)}")
    edges: list[list[tuple[Expr, int]]] = []
    for matched, transitions in enumerate(reasoning.end_tag_transitions):
        edges.append(
            [(other_tokens, 0), (Literal(end_tag), final_state), (Literal(end_tag[matched:]), final_state)]
        )
        by_target = {0: overlapping_tokens.difference(*(tokens for _, tokens in transitions))} | {
            target: set(tokens) for target, tokens in transitions if target != final_state
        }
        edges[-1] += [
            (TokenTerminal(_format_token_set(tokens)), target)
            for target, tokens in by_target.items()
            if tokens
        ]
    return Automaton([*edges, []], {final_state}, 0, max_tokens + 1)


def _format_token_set(tokens: set[int]) -> str:
    return f"<[{','.join(map(str, sorted(tokens)))}]>"

"""The work behind the routes under `/v1/grammars`. The server runs it in the compiler's workers."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from grammar_engine import GrammarError
from server import limits
from server.constraints.sources import compile_source
from server.constraints.specs import Constraint, JsonStyle
from server.workbench.source_location import locate_error


def check_grammar(
    constraint: Constraint, style: JsonStyle, text: str | None, has_lines: bool
) -> dict[str, Any]:
    """An invalid grammar is a result, not an error. `has_lines`: the source is the caller's own text."""
    try:
        grammar = compile_source(constraint, style)
    except GrammarError as error:
        diagnostic = locate_error(error, constraint.source)
        if not has_lines:
            diagnostic = replace(diagnostic, line=None, column=None)
        return {"valid": False, "problem": asdict(diagnostic), "mismatch": None}
    mismatch = None if text is None else grammar.mismatch(text)
    mismatch_json = mismatch and {"message": mismatch.reason, **asdict(mismatch)}
    return {"valid": mismatch is None, "problem": None, "mismatch": mismatch_json}


def convert_to_gbnf(constraint: Constraint, style: JsonStyle) -> dict[str, Any]:
    return {"grammar": compile_source(constraint, style).to_gbnf()}


def sample_sentences(
    constraint: Constraint, style: JsonStyle, count: int, seed: int | None
) -> dict[str, Any]:
    texts, size = [], 0
    for text in islice(compile_source(constraint, style).sentences(seed), count):
        texts.append(text)
        if (size := size + len(text)) > limits.MAX_SAMPLED_CHARACTERS:
            raise GrammarError(
                f"{count} sentences are longer than {limits.MAX_SAMPLED_CHARACTERS:,} characters"
            )
    return {"texts": texts}

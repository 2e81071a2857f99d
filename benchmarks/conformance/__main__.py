"""Counts where schema grammars differ from JSON Schema, in both directions.

    python -m benchmarks.conformance maskbench.jsonl.xz json-schema-test-suite.jsonl.xz

Each line of a file is `{"name", "schema", "tests": [{"valid", "data"}]}`, with `"draft"` in the official
suite. Instances are tokenized and fed through token masks. Random walks through the masks of a byte
vocabulary then give documents, which `jsonschema` validates with format checks.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import regex
from referencing.exceptions import Unresolvable

from benchmarks.cases import read_cases, serialize_instance
from benchmarks.conformance.validation import find_document_error
from benchmarks.conformance.walks import DeadEndError, generate_document
from grammar_engine import Grammar, Matcher, Vocabulary, WorkLimitError
from schema_converter import KEY_ORDERS, SchemaError, schema_to_grammar


def _passes_masks(grammar: Grammar, vocabulary: Vocabulary, tokens: list[int]) -> bool:
    matcher, row = Matcher(grammar, vocabulary), vocabulary.new_bitmask()
    for token in [*tokens, min(vocabulary.end_tokens)]:
        matcher.fill_bitmask(row)
        if not row[token // 32] >> (token % 32) & 1:
            return False
        matcher.advance(token)
    return True


def _load_cases(path: Path) -> Iterator[dict]:
    for case in read_cases(path):
        if case.get("draft") == "draft7" and isinstance(case["schema"], dict):
            case["schema"].setdefault("$schema", "http://json-schema.org/draft-07/schema#")
        yield case


def _check_case(
    case: dict, tokenizer, vocabulary: Vocabulary, walks: int, key_order: str
) -> Iterator[tuple[str, str]]:
    """Yields an outcome and a detail for each instance and each walk, or one for a rejected schema."""
    try:
        grammar = schema_to_grammar(case["schema"], key_order=key_order)
    except SchemaError as error:
        yield "rejected schemas", str(error)
        return
    for test in case["tests"]:
        text = serialize_instance(test["data"])
        tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        accepted = _passes_masks(grammar, vocabulary, tokens)
        correctness = "right" if accepted == test["valid"] else "wrong"
        yield f"{correctness} {'acceptances' if accepted else 'rejections'}", text
    generator = random.Random(case["name"])
    for _ in range(walks):
        try:
            document = generate_document(grammar, generator)
            error_message = document and find_document_error(case["schema"], document)
        except DeadEndError as error:
            yield "walks into a dead end", str(error)
        except (Unresolvable, regex.error) as error:
            yield "walks that jsonschema cannot check", str(error)
        else:
            kind = "unfinished" if document is None else "invalid" if error_message else "valid"
            yield f"{kind} walks", error_message or ""


def main() -> int:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, help=".jsonl or .jsonl.xz files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--walks", type=int, default=2, help="random documents for each schema")
    parser.add_argument("--key-order", choices=KEY_ORDERS, default=KEY_ORDERS[0])
    parser.add_argument("--every", type=int, default=1, help="take only every nth schema")
    parser.add_argument(
        "--verbose", action="store_true", help="list rejected schemas and wrong rejections too"
    )
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)

    fatal_outcomes = {"wrong acceptances", "invalid walks", "walks into a dead end", "work limits"}
    failures = {"rejected schemas", "wrong rejections", "wrong acceptances", "work limits"}
    has_fatal_outcome = False
    for path in options.paths:
        counts: Counter[str] = Counter(dict.fromkeys(sorted(fatal_outcomes | failures), 0))
        schemas = passed = valid_instances = 0
        for case in islice(_load_cases(path), 0, None, options.every):
            try:
                outcomes = list(_check_case(case, tokenizer, vocabulary, options.walks, options.key_order))
            except WorkLimitError as error:
                outcomes = [("work limits", str(error))]
            for outcome, detail in outcomes:
                counts[outcome] += 1
                if outcome in fatal_outcomes or (
                    options.verbose and not outcome.startswith(("right", "valid"))
                ):
                    print(f"{outcome}: {case['name']}: {detail[:300]!a}")
            schemas += 1
            passed += failures.isdisjoint(outcome for outcome, _ in outcomes)
            valid_instances += sum(test["valid"] for test in case["tests"])
        accepted = counts["right acceptances"]
        print(f"{path.name}: {passed} of {schemas} schemas pass ({passed / schemas:.2%})")
        print(
            f"  {accepted} of {valid_instances} valid instances accepted ({accepted / valid_instances:.2%})"
        )
        for outcome, count in sorted(counts.items()):
            print(f"  {outcome}: {count}")
        has_fatal_outcome |= any(counts[fatal] for fatal in fatal_outcomes)
    return int(has_fatal_outcome)


if __name__ == "__main__":
    sys.exit(main())

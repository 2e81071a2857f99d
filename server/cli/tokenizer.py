"""Inspect a tokenizer, or convert between tokenizer.json and tiktoken's format."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from grammar_engine.tokenizers import RankedTokens, TokenTable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    inspect = actions.add_parser("inspect", help="describe a tokenizer's vocabulary")
    convert = actions.add_parser("convert", help="write a tokenizer in the other format")
    for action in (inspect, convert):
        action.add_argument(
            "source",
            metavar="SOURCE",
            help="a Hugging Face name, a model directory, a .json file or a tiktoken rank file",
        )
        action.add_argument("--pattern", help="a rank file's split pattern")
        action.add_argument(
            "--special",
            action="append",
            type=_parse_special_token,
            metavar="NAME=ID",
            help="a rank file's special token; may be repeated",
        )
    inspect.add_argument("--text", help="also list the tokens of TEXT, with their bytes")
    inspect.set_defaults(action=_inspect_tokenizer)
    convert.add_argument("output", type=Path, metavar="OUTPUT", help="the file to write")
    convert.add_argument("--sample", type=Path, metavar="FILE", help="also check the result on this text")
    convert.add_argument("--force", action="store_true", help="replace files that exist")
    convert.set_defaults(action=_convert_tokenizer)


def _parse_special_token(argument: str) -> tuple[str, int]:
    name, _, token = argument.rpartition("=")
    if not name or not token.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=ID, such as '<|endoftext|>=50256', not {argument!r}")
    return name, int(token)


def run_command(arguments: argparse.Namespace) -> int:
    from grammar_engine.tokenizers.tiktoken_conversion import ConversionError

    try:
        arguments.action(arguments)
    except ConversionError as error:
        sys.exit(f"gramserve: cannot convert {arguments.source}: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"gramserve: {error}")
    return 0


def _load_source(arguments: argparse.Namespace, needs_pattern: bool) -> "Tokenizer | RankedTokens":
    from grammar_engine.tokenizers import get_settings_path, read_rank_file

    path = Path(arguments.source)
    if path.is_file() and path.suffix != ".json":
        ranked = read_rank_file(path, arguments.special and dict(arguments.special), arguments.pattern)
        if needs_pattern and not ranked.pattern:
            raise ValueError(
                f"a rank file has no split pattern: give --pattern, or {get_settings_path(path)}"
            )
        return ranked
    if arguments.pattern or arguments.special:
        raise ValueError(f"--pattern and --special are for rank files, and {path} is not one")
    return _load_tokenizer(arguments.source)


def _load_tokenizer(source: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    path = Path(source, "tokenizer.json") if Path(source).is_dir() else Path(source)
    is_local = path.suffix in (".json", ".tiktoken") or source.startswith((".", "/"))
    try:
        if is_local:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        else:
            tokenizer = Tokenizer.from_pretrained(source)
    except Exception as error:  # tokenizers raises plain Exceptions
        location = source if is_local else f"Hugging Face, and there is no file or directory {source}"
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load a tokenizer from {location}: {cause}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _inspect_tokenizer(arguments: argparse.Namespace) -> None:
    from grammar_engine.tokenizers import RankedTokens, list_steps, read_token_table
    from grammar_engine.tokenizers.tiktoken_conversion import create_tiktoken_encoding

    text = arguments.text
    source = _load_source(arguments, needs_pattern=bool(text))
    if isinstance(source, RankedTokens):
        table = source.build_token_table()
        properties = {"model": "tiktoken ranks", "split pattern": source.pattern or "not known"}
        tokens = create_tiktoken_encoding(source).encode(text, allowed_special="all") if text else []
    else:
        table = read_token_table(source)
        properties = {"model": type(source.model).__name__}
        for stage in ("normalizer", "pre_tokenizer", "decoder"):
            step_types = [step["type"] for step in list_steps(getattr(source, stage))]
            properties[stage.replace("_", "-")] = ", ".join(step_types) or "none"
        tokens = source.encode(text, add_special_tokens=False).ids if text else []
    for label, value in (properties | _describe_token_table(table)).items():
        print(f"{label + ':':<28}{value}")
    names = {token: name for name, token in table.added_tokens.items()}
    for token in tokens:
        token_bytes = table.token_bytes[token]
        print(f"{token:>8}  {_quote_bytes(token_bytes) if token_bytes else names.get(token, '(unknown)')}")


def _quote_bytes(text: bytes) -> str:
    try:
        return repr(text.decode())
    except UnicodeDecodeError:
        return repr(text)


def _describe_token_table(table: "TokenTable") -> dict[str, str]:
    from grammar_engine.tokenizers import find_default_end_tokens, find_missing_bytes

    counts = Counter(filter(None, table.token_bytes))
    missing = find_missing_bytes(counts)
    eos_tokens = find_default_end_tokens(table)
    return {
        "ids": f"{len(table.token_bytes):,}",
        "ids that match text": f"{counts.total():,}",
        "ids that share their bytes": f"{sum(count for count in counts.values() if count > 1):,}",
        "added tokens": f"{len(table.added_tokens):,}",
        "longest token": f"{max(map(len, counts), default=0)} bytes",
        "bytes with no token": bytes(missing[:16]).hex(" ") + " ..." * (len(missing) > 16) or "none",
        "strips a leading space": "yes" if table.strips_leading_space else "no",
        "usual end tokens": ", ".join(f"{name} ({token})" for name, token in eos_tokens.items()) or "none",
    }


def _convert_tokenizer(arguments: argparse.Namespace) -> None:
    from grammar_engine.tokenizers import RankedTokens, get_settings_path, write_rank_file
    from grammar_engine.tokenizers.tiktoken_conversion import convert_to_ranks, convert_to_tokenizer

    source = _load_source(arguments, needs_pattern=True)
    output = arguments.output
    writes_json = isinstance(source, RankedTokens)
    if writes_json != (output.suffix == ".json"):
        example = "tokenizer.json" if writes_json else "model.tiktoken"
        raise ValueError(f"the output is in the other format, so name it like {example}, not {output.name}")
    outputs = [output] if writes_json else [output, get_settings_path(output)]
    for path in outputs:
        if path.resolve() == Path(arguments.source).resolve():
            raise ValueError(f"{path} would be written, and it is the source; choose another name")
        if path.exists() and not arguments.force:
            raise ValueError(f"{path} exists; --force replaces it")
    samples = [arguments.sample.read_bytes().decode(errors="replace")] if arguments.sample else []

    if isinstance(source, RankedTokens):
        output.write_text(convert_to_tokenizer(source, samples).to_str(), "utf-8")
    else:
        write_rank_file(convert_to_ranks(source, samples), output)
        if template_tokens := source.encode("").tokens:
            print(f"tiktoken will not add {' '.join(template_tokens)} to each text, as the source does.")
    print(f"Wrote {' and '.join(map(str, outputs))}. Both formats encode the sample texts identically.")

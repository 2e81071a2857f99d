"""Run a model without a server, on one prompt or on a JSON Lines file of them.

examples:
  gramserve generate --grammar json 'Describe a cat as JSON.'
  gramserve generate --schema person.json --batch prompts.jsonl > people.jsonl

Each line of a batch is a JSON string, or an object with "prompt" or "messages", an
optional "id", and chat request fields that override the options. It produces one line
of output, in input order, with "text" and "finish_reason", or with "error". With
finish_in_time, "steered" says whether the token budget restricted sampling.

A model option's environment variable is shown in brackets. The flag takes precedence.

exit codes:
  0  every output is complete, and so matches the grammar
  1  error in the grammar, the model, a file or a line of the batch
  2  usage error
  3  an output was truncated
"""

import argparse
import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

from server.cli.grammar_options import (
    add_grammar_options,
    compile_or_exit,
    read_grammar_options,
    read_style_options,
)
from server.cli.terminal import (
    EXIT_CODE_NOT_A_SENTENCE,
    exit_with_error,
    print_warning,
    read_text,
    write_output,
)

if TYPE_CHECKING:
    from server.chat.generation_spec import GenerationSpec
    from server.chat.service import Service

_REQUEST_FIELDS = ("max_tokens", "finish_in_time", "temperature", "top_p", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from server.cli.settings_options import add_settings_options
    from server.config import ModelSettings

    prompt_group = parser.add_mutually_exclusive_group(required=True)
    prompt_group.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the user's message, or - for standard input"
    )
    prompt_group.add_argument(
        "--batch", metavar="FILE", help="a JSON Lines file of prompts, or - for standard input"
    )
    template_group = parser.add_mutually_exclusive_group()
    template_group.add_argument("--system", metavar="TEXT", help="a system message to prepend to each prompt")
    template_group.add_argument(
        "--raw", action="store_true", help="continue the prompt verbatim, with no chat template"
    )
    add_grammar_options(parser, default_whitespace="single_line")
    group = parser.add_argument_group("sampling")
    group.add_argument("--max-tokens", type=int, metavar="N", help="default: the rest of the context")
    group.add_argument(
        "--finish-in-time", action="store_true", help="steer to a valid end within --max-tokens"
    )
    group.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy (default: the model's, or 1)"
    )
    group.add_argument("--top-p", type=float, metavar="P", help="0 to 1 (default: the model's, or 1)")
    group.add_argument("--seed", type=int, help="default: random")
    add_settings_options(parser, ModelSettings, "-m", "--model")


def run_command(arguments: argparse.Namespace) -> int:
    """Validates every input that does not depend on the model before loading the model."""
    from server.cli.settings_options import read_settings
    from server.config import ModelSettings

    settings = read_settings(arguments, ModelSettings)
    if [arguments.prompt, arguments.batch, arguments.grammar, arguments.schema].count("-") > 1:
        arguments.parser.error("standard input can be read only once")
    source = read_grammar_options(arguments)
    if source:
        with compile_or_exit(source):
            pass

    import uvloop

    from server.chat.service import open_service
    from server.cli.batch import read_lines, run_batch
    from server.cli.spec_factory import SpecFactory
    from server.engine.protocol import EngineError
    from server.errors import RequestError, ServiceError, SettingsError

    fields: dict[str, Any] = {name: getattr(arguments, name) for name in _REQUEST_FIELDS}
    spec_factory = SpecFactory(fields, source and source.constraint, arguments.system, arguments.raw)
    lines = None if arguments.batch is None else read_lines(arguments.batch)

    async def generate_outputs() -> int:
        prompt = read_text("-") if arguments.prompt == "-" else arguments.prompt
        spec = spec_factory.create_spec(
            {"prompt": prompt or ""}
        )  # for a batch, this only validates the options
        if sys.stderr.isatty():
            print(f"Loading {settings.model}", file=sys.stderr)
        else:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        async with open_service(
            settings.to_engine_config(), True, read_style_options(arguments), settings.chat_template
        ) as service:
            if lines is None:
                return await _stream_output(service, spec)
            return await run_batch(service, spec_factory, arguments.batch, lines)

    try:
        return uvloop.run(generate_outputs())
    except (EngineError, RequestError, ServiceError, SettingsError) as error:
        exit_with_error(str(error))


async def _stream_output(service: "Service", spec: "GenerationSpec") -> int:
    """Writes the content to standard output, and omits the model's reasoning."""
    last_text, finish_reason = "", None
    with closing(await service.generate(spec)) as generation:
        async for (delta,) in generation.stream():
            write_output(delta.text)
            last_text, finish_reason = delta.text or last_text, delta.finish_reason
    if not last_text.endswith("\n"):
        write_output("\n")
    if finish_reason == "length":
        print_warning("the output was truncated; see --max-tokens and --finish-in-time")
        return EXIT_CODE_NOT_A_SENTENCE
    return 0

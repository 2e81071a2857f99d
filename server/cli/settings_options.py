"""Derives flags from the fields of a settings model. Imports pydantic, so import it inside a function."""

import argparse
from typing import Any, get_origin

from pydantic import PositiveInt

from server.cli.grammar_options import STYLE_OPTIONS
from server.config import ModelSettings, get_flag_name, get_variable_name
from server.errors import SettingsError


def add_settings_options(
    parser: argparse.ArgumentParser, settings_type: type[ModelSettings], *model_flags: str
) -> None:
    """`model_flags` are the flags of the `model` field. Without any, it is a positional argument."""
    server_group, model_group = parser.add_argument_group("server"), parser.add_argument_group("model")
    for name, field in settings_type.model_fields.items():
        options: dict[str, Any] = {"help": field.description} | STYLE_OPTIONS.get(name, {})
        if not options["help"]:
            continue
        if field.annotation is bool:
            options |= {"action": "store_const", "const": True}
        elif "choices" not in options:
            is_integer = field.annotation in (int, PositiveInt | None)
            options["metavar"] = "N" if is_integer else name.rpartition("_")[2].upper()
            options["action"] = "append" if get_origin(field.annotation) is list else "store"
        options["help"] += f" (default: {field.default})" * bool(field.default)
        options["help"] += f" [{get_variable_name(name)}]"
        group = model_group if name in ModelSettings.model_fields else server_group
        if name != "model":
            group.add_argument(get_flag_name(name), **options)
        elif model_flags:
            group.add_argument(*model_flags, **options)
        else:
            parser.add_argument(name, nargs="?", **options)


def read_settings[Settings: ModelSettings](
    arguments: argparse.Namespace, settings_type: type[Settings]
) -> Settings:
    """Exits with a usage error if a flag or an environment variable is invalid."""
    values = {name: getattr(arguments, name, None) for name in settings_type.model_fields}
    try:
        return settings_type.load(**{name: value for name, value in values.items() if value is not None})
    except SettingsError as error:
        parser: argparse.ArgumentParser = arguments.parser
        parser.error(str(error))

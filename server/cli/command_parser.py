"""The argument parser of `gramserve` and of each subcommand."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn


class CommandParser(argparse.ArgumentParser):
    """Calls `add_arguments` only when it parses, so a subcommand does not import another's dependencies."""

    def __init__(
        self, add_arguments: Callable[[argparse.ArgumentParser], None] | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._deferred_add_arguments = add_arguments
        self._api_keys: list[str] = []

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if self._deferred_add_arguments:
            self._deferred_add_arguments(self)
            self._deferred_add_arguments = None
        args = list(sys.argv[1:] if args is None else args)
        self._api_keys = _find_api_keys(args)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        """Redacts API keys, which argparse would quote after a misspelled or misplaced flag."""
        for key in sorted(self._api_keys, key=len, reverse=True):
            message = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", "***", message)
        super().error(message)


def _find_api_keys(arguments: list[str]) -> list[str]:
    """Returns the values between each flag that starts with `--api` and the next flag."""
    keys, flag = [], ""
    for value in arguments:
        if value.startswith("--"):
            flag, _, value = value.partition("=")
        if value and flag.lower().startswith("--api"):
            keys.append(value)
    return keys

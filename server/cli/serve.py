"""Serve a model over the OpenAI API.

Every flag has an environment variable, shown in brackets. The flag takes precedence.
"""

import argparse
import socket
import sys

from server.cli.terminal import exit_with_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from server.cli.settings_options import add_settings_options
    from server.config import ServerSettings

    add_settings_options(parser, ServerSettings)


def run_command(arguments: argparse.Namespace) -> int:
    from server.cli.settings_options import read_settings
    from server.config import ServerSettings

    settings = read_settings(arguments, ServerSettings)
    # Before the slow imports, so that a port conflict is reported immediately.
    listener = _create_listener(settings.host, settings.port)
    print(f"Loading {settings.model}", file=sys.stderr)

    import uvloop

    from server.api.run import run_server
    from server.engine.protocol import EngineError
    from server.errors import SettingsError

    try:
        uvloop.run(run_server(listener, settings))
    except (EngineError, SettingsError) as error:
        exit_with_error(str(error))
    return 0


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        exit_with_error(f"cannot listen on {host}:{port}: {error}. Choose another --host or --port.")

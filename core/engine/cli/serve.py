"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import os

from engine._settings import Settings
from engine.cli.config_file import fill_from_file
from engine.cli.flags import add_engine_flags, add_setting_flags, engine_settings, given_settings
from engine.cli.vllm_flags import add_vllm_flags
from engine.server.settings import ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; the command line wins")
    _add_configurable_flags(parser)


def _add_configurable_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Those that a --config file may set too."""
    server = add_setting_flags(parser, "server", ServerSettings)
    own = {action.dest for action in server}
    return [*server, *add_engine_flags(parser), *add_vllm_flags(parser, own)]


def run(arguments: argparse.Namespace) -> int:
    engine, server = settings_of(arguments)
    if server.log_level:
        os.environ["VLLM_LOGGING_LEVEL"] = server.log_level  # Workers inherit it.

    from engine.server.run import serve

    serve(engine, server)
    return 0


def settings_of(arguments: argparse.Namespace) -> tuple[Settings, ServerSettings]:
    if arguments.config is not None:
        fill_from_file(arguments, _add_configurable_flags)
    if arguments.api_key is None and (key := os.environ.get("VLLM_API_KEY")):
        arguments.api_key = [key]
    server = ServerSettings(**given_settings(arguments, ServerSettings))
    # In its own process, the worker does not share the GIL with the HTTP server.
    return engine_settings(arguments, distributed_executor_backend="mp"), server

"""Serve a model over HTTP, with OpenAI's API."""

import argparse

from engine.cli.flags import add_engine_flags, engine_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="the address (default: 127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, help="the port (default: 8000)")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call the model"
    )
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from engine.server.run import serve

    # In its own process, the worker shares no interpreter lock with HTTP.
    settings = engine_settings(arguments, distributed_executor_backend="mp")
    serve(settings, arguments.host, arguments.port, arguments.served_model_name or [settings.model])
    return 0

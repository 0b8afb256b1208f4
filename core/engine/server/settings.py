"""The server's own settings. Each is a flag of `engine serve`. Importing this loads no HTTP."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine._errors import ConfigError
from engine._settings import flag_name, parse_size, setting
from engine.text.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS

LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_TLS_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "the address to listen on")
    port: int = setting(8000, "the port; 0 takes a free one", type=int)
    served_model_name: Sequence[str] | None = setting(
        None, "what clients call the model (default: MODEL)", nargs="+", metavar="NAME"
    )
    api_key: Sequence[str] | None = setting(
        None,
        "keys, one of which clients must send (default: VLLM_API_KEY)",
        nargs="+",
        metavar="KEY",
    )
    allowed_origins: Sequence[str] | None = setting(
        None,
        "the origins whose pages may call, or a JSON list of them",
        nargs="+",
        metavar="ORIGIN",
    )
    root_path: str | None = setting(None, "the path under which a proxy offers this server")
    disable_fastapi_docs: bool = setting(False, "serve no /openapi.json")

    ssl_certfile: str | None = setting(None, "serve HTTPS with this certificate chain, in PEM")
    ssl_keyfile: str | None = setting(None, "its private key, unless that file holds it too")
    ssl_ca_certs: str | None = setting(None, "the CA certificates that sign clients' certificates")
    ssl_cert_reqs: int = setting(
        0, "a client's certificate is 0: not asked for, 1: optional, 2: required", type=int
    )
    ssl_ciphers: str | None = setting(None, "the ciphers for TLS 1.2, as OpenSSL lists them")

    log_level: str | None = setting(
        None,
        "the lowest level that is logged (default: VLLM_LOGGING_LEVEL, or INFO)",
        type=str.upper,
        choices=LOG_LEVELS,
    )
    uvicorn_log_level: str = setting(
        "info",
        "the same for HTTP alone; above info there is no line for each request",
        choices=("trace", *map(str.lower, LOG_LEVELS)),
    )
    disable_uvicorn_access_log: bool = setting(False, "log no line for each request")
    disable_log_stats: bool = setting(False, "log no periodic line of throughput and cache use")

    enable_auto_tool_choice: bool = setting(False, "let the model decide whether to call a tool")
    tool_call_parser: str | None = setting(
        None,
        "the format of the model's tool calls; auto picks it from the chat template",
        choices=TOOL_CALL_PARSERS,
        metavar="NAME",
    )
    reasoning_parser: str | None = setting(
        None,
        "the format of the model's reasoning; auto picks it from the chat template",
        choices=REASONING_PARSERS,
        metavar="NAME",
    )

    max_body_bytes: int = setting(16 * 2**20, "the largest request body", type=parse_size)
    max_num_queued_reqs: int = setting(
        4096, "the most requests that run or wait; more get 429", type=int
    )
    client_timeout: float = setting(
        60, "the seconds after which a client that has stalled is dropped", type=float
    )
    step_timeout: float = setting(
        600, "the seconds that a step may take before the worker counts as hung", type=float
    )
    shutdown_timeout: float = setting(
        20, "the seconds that open requests get to finish after SIGTERM", type=float
    )

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise ConfigError(f"{flag_name(name)} must be {wanted}, not {value}.")
        for name in ("host", "served_model_name", "api_key", *_TLS_FILES):
            value = getattr(self, name)
            if not all(word.strip() for word in ([value] if type(value) is str else value or ())):
                raise ConfigError(f"{flag_name(name)} is empty. Give it a value, or leave it out.")
        self._check_tls()
        for name in _TLS_FILES:
            if path := getattr(self, name):
                object.__setattr__(self, name, os.path.expanduser(path))
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            object.__setattr__(self, "tool_call_parser", "auto")
        if self.uvicorn_log_level in ("warning", "error", "critical"):
            object.__setattr__(self, "disable_uvicorn_access_log", True)
        root = (self.root_path or "").strip("/")
        object.__setattr__(self, "root_path", f"/{root}" if root else None)
        object.__setattr__(self, "allowed_origins", _origins(self.allowed_origins or ()))

    def _check_tls(self) -> None:
        """An incomplete TLS setup must not leave the server less protected than intended."""
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise ConfigError(f"{flag_name(name)} needs --ssl-certfile. Give that too.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError(
                "--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against."
            )


_RANGES = {
    "ssl_cert_reqs": (0, 2),
    "max_body_bytes": (1, math.inf),
    "max_num_queued_reqs": (1, math.inf),
    "client_timeout": (1, 32767),  # The most that TCP's keepalive takes.
    "step_timeout": (1, math.inf),
    "shutdown_timeout": (0, math.inf),
}


def _origins(words: Sequence[str]) -> list[str]:
    origins: list[str] = []
    for word in words:
        try:
            origins += json.loads(word) if word.lstrip().startswith("[") else [word]
        except ValueError:
            origins.append(word)
    for origin in origins:
        if origin != "*" and not re.fullmatch(r"[\w+.-]+://[^/,\s]+/?", str(origin)):
            raise ConfigError(
                f"--allowed-origins has {origin!r}. Give origins such as https://example.com, or *."
            )
    return [origin.rstrip("/") for origin in origins]

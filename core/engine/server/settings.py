"""The server's own settings. Each is a flag of `engine serve`. Importing this loads no HTTP."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine._errors import ConfigError
from engine._settings import flag_name, setting, size_in_units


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
    disable_uvicorn_access_log: bool = setting(False, "log no line for each request")

    enable_auto_tool_choice: bool = setting(False, "let the model decide whether to call a tool")
    tool_call_parser: str | None = setting(
        None, "the format of the model's tool calls", choices=("hermes", "llama3_json")
    )
    reasoning_parser: str | None = setting(
        None, "the format of the model's reasoning", choices=("deepseek_r1", "qwen3")
    )

    max_body_bytes: int = setting(16 * 2**20, "the largest request body", type=size_in_units)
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
        for name, (least, most) in _RANGES.items():
            if not least <= (value := getattr(self, name)) <= most:
                wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise ConfigError(f"{flag_name(name)} must be {wanted}, not {value}.")
        for name in ("host", "served_model_name", "api_key"):
            value = getattr(self, name)
            if value == "" or not all(word.strip() for word in value or ()):
                raise ConfigError(f"{flag_name(name)} is empty. Give it a value, or leave it out.")
        if self.enable_auto_tool_choice != bool(self.tool_call_parser):
            raise ConfigError(
                "--enable-auto-tool-choice and --tool-call-parser need each other. Give both."
            )
        root = (self.root_path or "").strip("/")
        object.__setattr__(self, "root_path", f"/{root}" if root else None)
        object.__setattr__(self, "allowed_origins", _origins(self.allowed_origins or ()))


_RANGES = {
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

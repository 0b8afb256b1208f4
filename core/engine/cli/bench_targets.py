"""The two things that `engine bench` can measure."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from engine._errors import ConfigError
from engine._params import SamplingParams
from engine.contract import EngineError
from engine.runtime.blocking import updates

if TYPE_CHECKING:
    from engine.runtime.engine import Engine

Generate = Callable[[list[int], int], Iterator[int]]
"""Given a prompt and a number of tokens, yields how many have come each time that some do."""

_SILENCE_SECONDS = 600


def in_process(engine: "Engine") -> Generate:
    def generate(prompt: list[int], tokens: int) -> Iterator[int]:
        if len(prompt) + tokens > engine.intake.max_model_len:
            raise ConfigError(
                f"{len(prompt)} tokens in and {tokens} out are more than the context of "
                f"{engine.intake.max_model_len}. Lower --input-len or --output-len."
            )
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        for _, update in updates(engine.loop, [engine.intake.request(prompt, params)]):
            yield len(update.token_ids)

    return generate


def over_http(base_url: str, model: str | None, api_key: str | None) -> Generate:
    url = urlsplit(base_url)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ConfigError(f"--base-url {base_url!r} is no URL. Write it as http://127.0.0.1:8000.")
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    path = url.path.rstrip("/").removesuffix("/v1") + "/v1/completions"
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    usage = {"include_usage": True, "continuous_usage_stats": True}
    fixed = {
        "model": model,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": usage,
    }

    def events(prompt: list[int], tokens: int) -> Iterator[bytes]:
        with closing(connect(url.netloc, timeout=_SILENCE_SECONDS)) as connection:
            body = json.dumps({**fixed, "prompt": prompt, "max_tokens": tokens})
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            if response.status != 200:
                answer = response.read(500).decode(errors="replace")
                raise EngineError(f"The server answered {response.status}: {answer}")
            yield from (line[5:] for line in response if line.startswith(b"data: {"))

    def generate(prompt: list[int], tokens: int) -> Iterator[int]:
        seen = 0
        try:
            for event in map(json.loads, events(prompt, tokens)):
                if "error" in event:
                    raise EngineError(f"The server failed: {event['error']}")
                # A server that counts only at the end is taken to send a token an event.
                total = (event.get("usage") or {}).get("completion_tokens", seen + 1)
                yield total - seen
                seen = total
        except (OSError, HTTPException) as error:
            raise EngineError(f"Cannot use {base_url}: {error}. Check that it serves.") from error
        if not seen:
            raise EngineError(f"{base_url} sent no tokens. Check that it has OpenAI's API.")

    return generate

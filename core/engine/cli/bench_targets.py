"""What `engine bench` measures: a model in this process, or a running server."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from engine._errors import ConfigError
from engine._params import SamplingParams
from engine.cli.client import Client
from engine.contract import EngineError
from engine.runtime.clients.blocking import updates

if TYPE_CHECKING:
    from engine.runtime.engine import Engine

Generate = Callable[[list[int], int], Iterator[int]]
"""Given a prompt and a number of tokens, yields the count of new tokens at each update."""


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


def over_http(client: Client, model: str | None) -> Generate:
    usage = {"include_usage": True, "continuous_usage_stats": True}
    fixed = {"model": model, "temperature": 0, "ignore_eos": True, "stream_options": usage}

    def generate(prompt: list[int], tokens: int) -> Iterator[int]:
        body, seen = {**fixed, "prompt": prompt, "max_tokens": tokens}, 0
        for event in client.stream("/v1/completions", body):
            # Without usage in each event, assume a token an event.
            total = (event.get("usage") or {}).get("completion_tokens", seen + 1)
            yield total - seen
            seen = total
        if not seen:
            raise EngineError(f"{client.url} sent no tokens. Check that it has OpenAI's API.")

    return generate

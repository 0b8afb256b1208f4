"""The soak's second part: one kind of heavy client at a time, beside a bystander who streams."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from typing import Any

import httpx

SILENT_CONNECTIONS = 1100
_JSON = {"Content-Type": "application/json"}
_LONG = {"ignore_eos": True, "max_tokens": 200}


@dataclass
class Heavy:
    """Each method returns whether the server answered as it should."""

    http: httpx.AsyncClient
    context: int
    prompt_tokens: int

    async def post(self, body: dict[str, Any] | bytes, path: str = "/v1/completions") -> int:
        """The status, or 0 if a 200's body is not whole. It is not parsed, to spare the CPU."""
        content, tail = body if isinstance(body, bytes) else json.dumps(body).encode(), b""
        async with self.http.stream("POST", path, content=content, headers=_JSON) as response:
            async for part in response.aiter_bytes():
                tail = (tail + part)[-400:]
        whole = b'"usage"' in tail and tail.endswith((b"}", b"[DONE]\n\n"))
        return response.status_code if whole or response.status_code != 200 else 0

    async def hang_up(self, bodies: list[dict[str, Any]]) -> Counter[int]:
        async with AsyncExitStack() as stack:
            streams = [
                self.http.stream("POST", "/v1/completions", json={**body, "stream": True})
                for body in bodies
            ]
            responses = await asyncio.gather(*map(stack.enter_async_context, streams))
            await asyncio.sleep(3)
        return Counter(response.status_code for response in responses)

    async def nobody(self) -> bool:
        await asyncio.sleep(2)
        return True

    async def long_prompt(self) -> bool:
        prompt = [10 + n % 199 for n in range(min(self.prompt_tokens, self.context - 1))]
        return await self.post({"prompt": prompt, "max_tokens": 1}) == 200

    async def full_queue(self) -> bool:
        body = {**_LONG, "prompt": [f"Prompt {n}" for n in range(16)], "n": 128}
        statuses = await self.hang_up([body] * 12)
        return statuses.keys() == {200, 429} and statuses[200] <= 2

    async def logprobs(self, **more: Any) -> bool:
        body = {**_LONG, "messages": [{"role": "user", "content": "Hi"}], "n": 128, **more}
        body |= {"logprobs": True, "top_logprobs": 20}
        return await self.post(body, "/v1/chat/completions") == 200

    async def streamed_logprobs(self) -> bool:
        return await self.logprobs(stream=True, stream_options={"include_usage": True})

    async def silent_connections(self) -> bool:
        url = self.http.base_url
        async with AsyncExitStack() as stack:
            for _ in range(SILENT_CONNECTIONS):
                _, writer = await asyncio.open_connection(url.host, url.port)
                stack.enter_context(closing(writer))
            await asyncio.sleep(2)
            return await self.post({"prompt": "Hi", "max_tokens": 1}) == 200

    async def many_values(self) -> bool:
        start = b'{"prompt": "Hi", "max_tokens": 1, "unknown": ['
        items = b"[]," * 5_000_000, b"1000," * 2_900_000
        statuses = await asyncio.gather(*(self.post(start + item + b"0]}") for item in items))
        return statuses == [413, 200]

    async def long_texts(self) -> bool:
        text = "a b " * min(2_000_000, 15 * self.context)
        chat = self.post({"messages": [{"role": "user", "content": text}]}, "/v1/chat/completions")
        return await asyncio.gather(self.post({"prompt": text}), chat) == [400, 400]

    async def grammar(self) -> bool:
        # Each token moves a counter, so that no mask can be reused. It may prove too slow.
        body = {"prompt": "Hi", "n": 128, "max_tokens": 16, "guided_regex": r"(.{1,40}\s){300}"}
        return await self.post(body) in (200, 400)

    async def every_seat(self) -> bool:
        many = asyncio.create_task(self.hang_up([{**_LONG, "prompt": ["Hi"] * 4, "n": 128}]))
        await asyncio.sleep(1)
        status = await self.post({"prompt": "Hi", "max_tokens": 1})
        return (status, await many) == (200, {200: 1})


CLIENTS: dict[str, Callable[[Heavy], Awaitable[bool]]] = {
    "Nobody": Heavy.nobody,
    "A long prompt": Heavy.long_prompt,
    "12 requests of 2,048 choices, which hang up": Heavy.full_queue,
    "128 choices with 20 logprobs a token": Heavy.logprobs,
    "The same, streamed": Heavy.streamed_logprobs,
    f"{SILENT_CONNECTIONS:,} silent connections": Heavy.silent_connections,
    "Bodies of millions of JSON values": Heavy.many_values,
    "Texts far past the context": Heavy.long_texts,
    "A grammar for 128 choices": Heavy.grammar,
    "512 choices": Heavy.every_seat,
}


class Bystander:
    """Streams one short answer after another, and asks for /health, until `done` is set."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http
        self.done, self.lost = False, 0
        self.longest_gap = self.slowest_health = 0.0
        """The wait for a stream's first token counts as a gap."""

    async def run(self) -> None:
        await asyncio.gather(self._repeat(self._stream), self._repeat(self._probe))

    async def _repeat(self, ask: Callable[[], Awaitable[bool]]) -> None:
        while not self.done:
            try:
                answered = await ask()
            except httpx.TransportError:
                answered = False
            self.lost += not answered
            await asyncio.sleep(0.05)

    async def _stream(self) -> bool:
        body = {"prompt": "Once", "max_tokens": 16, "ignore_eos": True, "stream": True}
        last, tokens = time.monotonic(), 0
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.aiter_lines():
                tokens += '"choices"' in line
                self.longest_gap = max(self.longest_gap, time.monotonic() - last)
                last = time.monotonic()
        return tokens == 16

    async def _probe(self) -> bool:
        start = time.monotonic()
        response = await self._http.get("/health", headers={"Connection": "close"})
        self.slowest_health = max(self.slowest_health, time.monotonic() - start)
        return response.status_code == 200

"""The engine as a Python object for asyncio."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

from engine._errors import EngineDeadError, RequestError
from engine._lora_request import LoRARequest
from engine._outputs import RequestOutput
from engine._params import RequestOutputKind, SamplingParams
from engine._prompts import Prompt
from engine._settings import Settings
from engine.runtime.clients.library import LibraryEngine
from engine.runtime.clients.results import Results
from engine.runtime.clients.streaming import UpdateStream
from engine.runtime.router import checked_replica


class AsyncEngineArgs(SimpleNamespace):
    """The keywords of `AsyncLLM`, for `from_engine_args`, which checks them."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model=model, **settings)


class AsyncLLM:
    """A loaded model that streams. Keywords are those of `LLM`, and loading blocks as it does.

    Call `shutdown` to release the device before the program ends.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        given = Settings.from_keywords(model=model, **settings)
        # In its own process, the worker does not share the GIL with the event loop.
        backend = given.distributed_executor_backend or "mp"
        self._engine = LibraryEngine(replace(given, distributed_executor_backend=backend))
        self._streams: dict[str, set[UpdateStream]] = {}
        # Requests with images block on the image process, and would fill asyncio's default pool.
        self._image_threads = ThreadPoolExecutor(4, "engine-image-intake")

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Results as tokens come, in the form that `sampling_params.output_kind` asks for.

        Closing the generator, or cancelling the task that waits on it, ends the request.
        """
        self._engine.check_process()
        if not isinstance(sampling_params, SamplingParams):
            kind = type(sampling_params).__name__
            raise RequestError(f"sampling_params must be a SamplingParams, not {kind}.")
        replica = checked_replica(data_parallel_rank, self._engine.replica_count)
        engine = self._engine
        has_images = isinstance(prompt, Mapping) and prompt.get("multi_modal_data") is not None
        with self._open_stream(request_id) as stream:
            # On a thread, so that a long prompt or a grammar holds up no other stream.
            request = await asyncio.get_running_loop().run_in_executor(
                self._image_threads if has_images else None,
                lambda: engine.request(
                    prompt, sampling_params, priority, engine.adapter(lora_request)
                ),
            )
            request.pinned_replica = replica
            results, params = Results(request, request_id), request.params
            awaits_prompt_logprobs = params.prompt_logprobs is not None
            stream.submit([request])
            while stream.unfinished:
                if not (updates := await stream.read()):
                    continue
                for _, update in updates:
                    results.add(update)
                if awaits_prompt_logprobs:
                    await asyncio.to_thread(results.unpack_prompt_logprobs)
                    awaits_prompt_logprobs = False
                if stream.unfinished and params.output_kind is not RequestOutputKind.FINAL_ONLY:
                    yield results.take()
        results.abort()  # Whatever has not finished by now was aborted.
        yield results.take()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the requests with these ids, if any. Each gets a last result, which says `abort`."""
        for one in [request_id] if isinstance(request_id, str) else request_id:
            for stream in list(self._streams.get(one, ())):
                stream.close()

    async def check_health(self) -> None:
        """Raises `EngineDeadError` once the engine has failed or is shut down."""
        if death := self._engine.loop.death:
            raise EngineDeadError(str(death))

    def get_tokenizer(self) -> Any:
        """A copy of the tokenizer, as transformers loaded it."""
        return self._engine.users_tokenizer

    def shutdown(self) -> None:
        """Open requests raise `EngineDeadError`."""
        self._engine.close()

    @contextmanager
    def _open_stream(self, request_id: str) -> Iterator[UpdateStream]:
        stream = UpdateStream(self._engine.loop)
        same_id = self._streams.setdefault(request_id, set())
        same_id.add(stream)
        try:
            yield stream
        finally:
            stream.close()
            same_id.remove(stream)
            if not same_id:
                del self._streams[request_id]


AsyncLLMEngine = AsyncLLM
"""The name under which vLLM's top package exports it."""

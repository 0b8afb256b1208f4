"""The engine as a Python object for asyncio."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self

from engine._errors import EngineDeadError, RequestError
from engine._lora_request import LoRARequest
from engine._outputs import RequestOutput
from engine._params import RequestOutputKind, SamplingParams
from engine._prompts import Prompt
from engine._settings import Settings
from engine.runtime.embedded import EmbeddedEngine
from engine.runtime.relay import UpdateStream
from engine.runtime.results import Results


class AsyncEngineArgs(SimpleNamespace):
    """The keywords of `AsyncLLM`, for `from_engine_args`, which checks them."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model=model, **settings)


class AsyncLLM:
    """A loaded model that streams. Keywords are those of `LLM`, and loading blocks as it does.

    Call `shutdown` to release the device before the program ends.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        # In its own process, the worker shares no interpreter lock with the event loop.
        settings.setdefault("distributed_executor_backend", "mp")
        self._engine = EmbeddedEngine(Settings.from_keywords(model=model, **settings))
        self._streams: dict[str, set[UpdateStream]] = {}
        # Images wait their turn at the image process, and would fill asyncio's own threads.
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
        if data_parallel_rank not in (None, *range(count := self._engine.replica_count)):
            raise RequestError(
                f"data_parallel_rank must be from 0 to {count - 1}, not {data_parallel_rank!r}."
            )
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
            request.pinned_replica = data_parallel_rank
            results, params = Results(request, request_id), request.params
            lacks_prompt_logprobs = params.prompt_logprobs is not None
            stream.submit([request])
            while stream.unfinished:
                if not (burst := await stream.read()):
                    continue
                for _, update in burst:
                    results.add(update)
                if lacks_prompt_logprobs:
                    await asyncio.to_thread(results.unpack_prompt_logprobs)
                    lacks_prompt_logprobs = False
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
        stream, namesakes = (
            UpdateStream(self._engine.loop),
            self._streams.setdefault(request_id, set()),
        )
        namesakes.add(stream)
        try:
            yield stream
        finally:
            stream.close()
            namesakes.remove(stream)
            if not namesakes:
                del self._streams[request_id]


AsyncLLMEngine = AsyncLLM
"""The name under which vLLM's top package exports it."""

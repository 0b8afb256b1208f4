"""Runs a JSON Lines file of prompts, and writes each result as it finishes."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TextIO

from tqdm import tqdm

from engine._errors import EngineDeadError, RequestError
from engine._params import SamplingParams
from engine.cli.batch_files import COPIED_KEYS, Record, input_hash, parse_line
from engine.contract import EngineError
from engine.runtime.request import Request, Update
from engine.text.chat import render_chat_with_images
from engine.text.output import NEW_MESSAGE

if TYPE_CHECKING:
    from engine.runtime.engine import Engine
    from engine.scheduling.prompt import Adapter

logger = logging.getLogger(__name__)

# Enough to keep every step full, and few enough that a huge file takes little memory.
_MAX_OPEN_CHOICES, _MAX_OPEN_PROMPT_TOKENS = 2048, 2_000_000
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_SAMPLING_KEYS = {item.name for item in fields(SamplingParams)} - {"output_kind"}


class BatchRun:
    def __init__(self, engine: "Engine", sampling: Mapping[str, Any], out: TextIO) -> None:
        self._engine, self._sampling, self._out = engine, sampling, out
        self._open: dict[Request, Record] = {}
        self._open_choices = self._open_tokens = 0
        self._finished_choices: Counter[Request] = Counter()
        self._ended: SimpleQueue[tuple[Request, EngineError | None]] = SimpleQueue()
        self.failures = 0

    def run(self, lines: Iterable[tuple[int, str]], total: int, done: int = 0) -> None:
        """`lines` are those that are left of `total`, after the `done` of an earlier run."""
        bar = tqdm(total=total, initial=done, desc="Generating", unit="prompt", disable=None)
        with bar as self._progress:
            try:
                for number, line in lines:
                    self._submit(number, line)
                    while self._is_full() or not self._ended.empty():
                        self._write_next()
                while self._open:
                    self._write_next()
            finally:  # Whatever stops the run, what was done is kept.
                while not self._ended.empty():
                    self._write_next()

    def _is_full(self) -> bool:
        return (
            self._open_choices >= _MAX_OPEN_CHOICES or self._open_tokens >= _MAX_OPEN_PROMPT_TOKENS
        )

    def _submit(self, number: int, line: str) -> None:
        record: Record = {"line": number}
        try:
            given = parse_line(line)
            record["input_hash"] = input_hash(given)
            record |= {key: given.pop(key) for key in COPIED_KEYS if key in given}
            request = self._request(given)
        except RequestError as error:
            self._write(record, error)
        except Exception as error:  # A bug that one line triggers must not end hours of work.
            logger.exception("Line %d has failed.", number)
            self._write(record, EngineError(f"It failed with {type(error).__name__}. See the log."))
        else:
            self._open[request] = record
            self._open_choices += len(request.choices)
            self._open_tokens += len(request.output.prompt_token_ids)
            self._engine.loop.submit([request], self._listen)

    def _request(self, given: Record) -> Request:
        intake = self._engine.intake
        prompts = [(key, given.pop(key)) for key in _PROMPT_KEYS if key in given]
        priority = given.pop("priority", None) or 0
        adapter = self._adapter(given.pop("model")) if "model" in given else None
        if unknown := given.keys() - _SAMPLING_KEYS:
            raise RequestError(
                f"The key {min(unknown)!r} is not known. A line has one of "
                f"{', '.join(_PROMPT_KEYS)}, sampling parameters, and your own data under metadata."
            )
        params = intake.params(**{**self._sampling, **given})
        match prompts:
            case [("prompt", str(prompt)) | ("prompt" | "prompt_token_ids", list(prompt))]:
                return intake.request(prompt, params, priority=priority, adapter=adapter)
            case [("messages", list(messages))]:
                text, images = render_chat_with_images(
                    intake.tokenizer, messages, intake.images.placeholder
                )
                return intake.request(
                    text,
                    params,
                    add_special_tokens=False,
                    form=NEW_MESSAGE,
                    priority=priority,
                    adapter=adapter,
                    images=images,
                )
        raise RequestError(
            "A line needs one of: prompt (text), prompt_token_ids or messages (lists)."
        )

    def _adapter(self, model: object) -> "Adapter | None":
        if model == self._engine.model:
            return None
        adapters = self._engine.intake.adapters
        if isinstance(model, str) and (adapter := adapters.named(model)):
            return adapter
        raise RequestError(
            f"The model {model!r:.200} does not exist here. Add it to --lora-modules, "
            f"or use one of: {', '.join([self._engine.model, *adapters.names])}."
        )

    def _listen(self, request: Request, update: Update) -> None:
        if isinstance(update, EngineError):
            self._ended.put((request, update))
        elif update.finish_reason:
            self._finished_choices[request] += 1
            if self._finished_choices[request] == len(request.choices):
                del self._finished_choices[request]
                self._ended.put((request, None))

    def _write_next(self) -> None:
        request, error = self._ended.get()
        if isinstance(error, EngineDeadError):
            raise error
        record = self._open.pop(request)
        self._open_choices -= len(request.choices)
        self._open_tokens -= len(request.output.prompt_token_ids)
        self._write(record if error else record | _result(request), error)

    def _write(self, record: Record, error: EngineError | None) -> None:
        if error is not None:
            self.failures += 1
            record = {**record, "error": str(error)}
            self._progress.write(f"engine: line {record['line']}: {error}", file=sys.stderr)
        print(json.dumps(record, default=vars), file=self._out, flush=True)
        self._progress.update()


def _result(request: Request) -> Record:
    request.unpack_logprobs()
    result = request.output
    record: Record = {"prompt": result.prompt, "text": result.outputs[0].text}
    record["outputs"] = result.outputs
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = result.prompt_logprobs
    return record

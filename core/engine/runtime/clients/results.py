"""Turns a request's updates into the results that `AsyncLLM.generate` yields."""

from dataclasses import replace

from engine._outputs import CompletionOutput, Logprobs, RequestOutput
from engine._params import RequestOutputKind
from engine.runtime.logprobs import chosen_logprob, unpack
from engine.runtime.request import Delta, Request


class Results:
    """The step loop runs ahead of the reader, so this keeps its own copy of the output."""

    def __init__(self, request: Request, request_id: str) -> None:
        self._request, self._request_id = request, request_id
        self._is_delta = request.params.output_kind is RequestOutputKind.DELTA
        self._outputs = [CompletionOutput(index=index) for index in range(len(request.choices))]
        self._new_text: list[list[str]] = [[] for _ in self._outputs]
        self._prompt_logprobs: list[Logprobs | None] | None = None
        for choice, output in zip(request.choices, self._outputs, strict=True):
            choice.streamed = True
            if request.params.logprobs is not None:
                output.logprobs, output.cumulative_logprob = [], 0.0
        self._listed = list(self._outputs)

    def unpack_prompt_logprobs(self) -> None:
        """Once an update has come."""
        request = self._request
        entries = (unpack(packed, request.tokenizer) for packed in request.prompt_logprobs)
        self._prompt_logprobs = [None, *entries]

    def add(self, update: Delta) -> None:
        output = self._outputs[update.index]
        self._new_text[update.index].append(update.text)
        output.token_ids += update.token_ids
        output.finish_reason, output.stop_reason = update.finish_reason, update.stop_reason
        if output.logprobs is not None and (new := update.logprobs):
            output.logprobs += (unpack(packed, self._request.tokenizer) for packed in new)
            output.cumulative_logprob = sum(
                map(chosen_logprob, new), output.cumulative_logprob or 0
            )

    def abort(self) -> None:
        for output in self._outputs:
            output.finish_reason = output.finish_reason or "abort"

    def take(self) -> RequestOutput:
        """A result that later updates do not change."""
        for output, pieces in zip(self._outputs, self._new_text, strict=True):
            output.text += "".join(pieces)
            pieces.clear()
        result = replace(
            self._request.output,
            request_id=self._request_id,
            outputs=list(map(_copy, self._listed)),
            prompt_logprobs=self._prompt_logprobs,
        )
        if self._is_delta:
            # A choice is listed up to its end and no longer, so `finished` holds only at the last.
            self._listed = [output for output in self._listed if not output.finished()]
            self._prompt_logprobs = None
            for output in self._listed:
                output.text, output.token_ids = "", []
                output.logprobs = None if output.logprobs is None else []
        return result


def _copy(output: CompletionOutput) -> CompletionOutput:
    logprobs = None if output.logprobs is None else list(output.logprobs)
    return replace(output, token_ids=list(output.token_ids), logprobs=logprobs)

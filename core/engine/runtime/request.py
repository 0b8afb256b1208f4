"""A request on its way through the engine, and its output as that grows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine._outputs import CompletionOutput, FinishReason, RequestOutput
from engine._params import SamplingParams
from engine.contract import EngineError, StepResult
from engine.runtime.logprobs import Packed, chosen_logprob, pack, unpack
from engine.scheduling.scheduler import Progress
from engine.scheduling.sequence import Sequence
from engine.text.grammar import Constraint
from engine.text.output import CONTINUATION, OutputFormat, OutputText
from engine.text.token_filter import TokenFilter
from engine.text.tokenizer import Tokenizer


@dataclass(eq=False)
class Request:
    params: SamplingParams
    output: RequestOutput
    """The step loop writes it. Its prompt fields are final by the first update, a choice's text by
    its last, and the logprobs are there after `unpack_logprobs`."""
    tokenizer: Tokenizer | None
    choices: list["OutputProcessor"] = field(default_factory=list)
    prompt_logprobs: list[Packed] = field(default_factory=list)
    """From the prompt's second token on."""
    unenforced: list[str] = field(default_factory=list)
    """JSON pointers to what its schema asks and its grammar does not."""
    replica: int = 0
    """The data parallel rank that serves it."""
    pinned_replica: int | None = None
    """The replica that its client has asked for, from `checked_replica`."""
    pooled: NDArray[np.float32] | None = None
    """The result of a pooling model, once it has finished."""

    @property
    def scheduled_at(self) -> float | None:
        """`time.monotonic()` when a choice first left the queue, or None while all wait."""
        times = (choice.sequence.scheduled_at for choice in self.choices)
        return min((time for time in times if time is not None), default=None)

    def unpack_logprobs(self) -> None:
        """Once it has finished."""
        if self.params.prompt_logprobs is not None:
            entries = (unpack(packed, self.tokenizer) for packed in self.prompt_logprobs)
            self.output.prompt_logprobs = [None, *entries]
        if self.params.logprobs is not None:
            for choice, output in zip(self.choices, self.output.outputs, strict=True):
                output.logprobs = [unpack(packed, self.tokenizer) for packed in choice.logprobs]
                output.cumulative_logprob = sum(map(chosen_logprob, choice.logprobs), 0.0)


@dataclass(slots=True)
class Delta:
    """What one choice gained in a step, or in all its steps."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Packed] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    reasoning: str = ""
    """With `OutputFormat.thinking`. `text` is then the answer alone."""


Update = Delta | EngineError
"""An error ends the whole request."""
Listener = Callable[[Request, Update], None]
"""Called on the step loop's thread, so it must not block."""


class OutputProcessor:
    """Turns the tokens of one sequence into text and logprobs."""

    def __init__(
        self,
        request: Request,
        sequence: Sequence,
        constraint: Constraint | None = None,
        form: OutputFormat = CONTINUATION,
        token_filter: TokenFilter | None = None,
    ) -> None:
        params = request.params
        self.sequence, self._constraint, self._filter = sequence, constraint, token_filter
        self.streamed = False
        """If so, it keeps no text or logprobs that it has handed out."""
        self.logprobs: list[Packed] = []
        self._params, self._request_output = params, request.output
        self._prompt_logprobs, self._scored = request.prompt_logprobs, 0
        self._output = CompletionOutput(index=len(request.output.outputs))
        request.output.outputs.append(self._output)
        self._pieces: list[str] = []
        self._reasoning: list[str] = []
        self._text = None
        if request.tokenizer and params.detokenize:
            self._text = OutputText(request.tokenizer, sequence.prompt.tokens, params, form)
        self._update_mask()

    def whole(self) -> Delta:
        """Once it has finished."""
        output, logprobs = self._output, None if self._params.logprobs is None else self.logprobs
        ending = output.finish_reason, output.stop_reason
        reasoning = "".join(self._reasoning)
        return Delta(output.index, output.text, output.token_ids, logprobs, *ending, reasoning)

    def advance(self, progress: Progress, result: StepResult) -> Delta | None:
        """Take in a step's result. Returns what is new, or None while still in the prompt."""
        sequence, prompt_rows, token_rows, token_ids = progress
        params, output = self._params, self._output
        for row in prompt_rows:
            if len(self._prompt_logprobs) == self._scored:  # Else another choice was here first.
                self._prompt_logprobs.append(pack(result, row, params.prompt_logprobs or 0))
            self._scored += 1
        if not token_ids and not sequence.finish_reason:
            return None
        if not output.token_ids:
            self._finish_prompt()

        new, text = Delta(output.index, "", []), self._text
        for token_id in token_ids:
            new.token_ids.append(token_id)
            output.token_ids.append(token_id)
            shown = token_id not in sequence.stop_ids or params.include_stop_str_in_output
            if text and shown:
                reasoning, answer = text.push(token_id, len(output.token_ids) > params.min_tokens)
                new.reasoning += reasoning
                new.text += answer
            if (text and text.stop) or (self._constraint and self._completes_structure(token_id)):
                new.finish_reason = "stop"
                break
        else:
            new.finish_reason = sequence.finish_reason
            if new.finish_reason == "stop" and token_ids[-1] in (params.stop_token_ids or ()):
                new.stop_reason = token_ids[-1]
        if new.finish_reason and text:
            may_stop = len(output.token_ids) > params.min_tokens
            reasoning, answer = text.flush(new.finish_reason == "length", may_stop)
            new.reasoning += reasoning
            new.text += answer
            if text.stop:
                new.finish_reason, new.stop_reason = "stop", text.stop
        if params.logprobs is not None:
            rows = token_rows[: len(new.token_ids)]
            new.logprobs = [pack(result, row, params.logprobs) for row in rows]

        if not self.streamed:
            self._pieces.append(new.text)
            if new.reasoning:
                self._reasoning.append(new.reasoning)
            self.logprobs += new.logprobs or ()
        if new.finish_reason:
            output.text, self._pieces, self._constraint = "".join(self._pieces), [], None
            output.finish_reason, output.stop_reason = new.finish_reason, new.stop_reason
        elif self._constraint or params.bad_words:
            self._update_mask()
        return new

    def _update_mask(self) -> None:
        sequence = self.sequence
        allowed = self._constraint.allowed if self._constraint else None
        if self._filter:
            too_short = len(sequence.output) < self._params.min_tokens
            too_early = sequence.stop_ids if too_short else frozenset()
            allowed = self._filter.allowed(sequence.output, allowed, too_early)
        sequence.allowed = allowed

    def _completes_structure(self, token_id: int) -> bool:
        if self._constraint is None or self.sequence.finish_reason == "stop":
            return False
        self._constraint.accept(token_id, self._text is not None and self._text.is_reasoning)
        return self._constraint.is_complete

    def _finish_prompt(self) -> None:
        whole = self._request_output
        if not any(output.token_ids or output.finish_reason for output in whole.outputs):
            whole.num_cached_tokens = self.sequence.cached_tokens or 0

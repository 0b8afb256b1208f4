"""A request on its way through the engine, and its output as that grows."""

from collections.abc import Callable
from dataclasses import dataclass, field

from engine._outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from engine._params import SamplingParams
from engine.contract import EngineError, StepResult
from engine.scheduling.scheduler import Progress
from engine.scheduling.sequence import Sequence
from engine.text.detokenizer import Detokenizer
from engine.text.grammar import Constraint
from engine.text.stops import StopStrings
from engine.text.tokenizer import Tokenizer

# JSON has no infinity.
_LEAST_LOGPROB = -9999.0


@dataclass(eq=False)
class Request:
    params: SamplingParams
    output: RequestOutput
    """The step loop writes it. Its prompt fields are final by the first update."""
    choices: list["Choice"] = field(default_factory=list)


Update = CompletionOutput | EngineError
"""What one choice gained in a step; or the error that ends the whole request."""
Listener = Callable[[Request, Update], None]
"""Called on the step loop's thread, so it must not block."""


class Choice:
    """Turns the tokens of one sequence into text and logprobs."""

    def __init__(
        self,
        request: Request,
        sequence: Sequence,
        tokenizer: Tokenizer | None,
        constraint: Constraint | None = None,
    ) -> None:
        params = request.params
        self.sequence, self._constraint = sequence, constraint
        sequence.allowed = constraint.allowed if constraint else None
        self._params, self._request_output, self._tokenizer = params, request.output, tokenizer
        self._output = CompletionOutput(index=len(request.output.outputs))
        if params.logprobs is not None:
            self._output.logprobs, self._output.cumulative_logprob = [], 0.0
        request.output.outputs.append(self._output)
        self._scored = 0
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, sequence.tokens, params.skip_special_tokens)

    def advance(self, progress: Progress, result: StepResult) -> CompletionOutput | None:
        """Take in a step's result. Returns what is new, or None while still in the prompt."""
        params, output = self._params, self._output
        for row in progress.prompt_rows:
            self._scored += 1
            entries = self._request_output.prompt_logprobs
            if entries and len(entries) == self._scored:  # Else another choice was here first.
                entries.append(self._logprobs(result, row, params.prompt_logprobs or 0))
        if not progress.token_rows and not self.sequence.finish_reason:
            return None
        if not output.token_ids:
            self._finish_prompt()

        new = CompletionOutput(index=output.index, logprobs=None if params.logprobs is None else [])
        for row in progress.token_rows:
            self._add_token(new, result, row)
            if self._stops.matched:
                new.finish_reason, new.stop_reason = "stop", self._stops.matched
                break
            if self._completes_structure(new.token_ids[-1]):
                new.finish_reason = "stop"
                break
        else:
            new.finish_reason = self.sequence.finish_reason
            if new.finish_reason == "stop" and new.token_ids[-1] in (params.stop_token_ids or ()):
                new.stop_reason = new.token_ids[-1]
        if new.finish_reason:
            new.text += self._stops.flush()

        output.text += new.text
        output.finish_reason, output.stop_reason = new.finish_reason, new.stop_reason
        return new

    def _completes_structure(self, token_id: int) -> bool:
        if self._constraint is None or self.sequence.finish_reason == "stop":
            return False
        self._constraint.accept(token_id)
        self.sequence.allowed = self._constraint.allowed
        return self._constraint.is_complete

    def _finish_prompt(self) -> None:
        whole = self._request_output
        if not any(output.token_ids or output.finish_reason for output in whole.outputs):
            whole.num_cached_tokens = self.sequence.cached_tokens or 0

    def _add_token(self, new: CompletionOutput, result: StepResult, row: int) -> None:
        params, output, token_id = self._params, self._output, int(result.token_ids[row])
        new.token_ids.append(token_id)
        output.token_ids.append(token_id)
        if new.logprobs is not None and output.logprobs is not None:
            logprobs = self._logprobs(result, row, params.logprobs or 0)
            new.logprobs.append(logprobs)
            output.logprobs.append(logprobs)
            output.cumulative_logprob = (output.cumulative_logprob or 0) + logprobs[
                token_id
            ].logprob
        shown = token_id not in self.sequence.stop_ids or params.include_stop_str_in_output
        if self._detokenizer and shown:
            may_stop = len(output.token_ids) > params.min_tokens
            new.text += self._stops.push(self._detokenizer.push(token_id), may_stop)

    def _logprobs(self, result: StepResult, row: int, top: int) -> Logprobs:
        assert result.logprobs is not None and result.ranks is not None
        assert result.top_ids is not None and result.top_logprobs is not None
        chosen = int(result.token_ids[row]), float(result.logprobs[row]), int(result.ranks[row])
        ids, values = result.top_ids[row, :top].tolist(), result.top_logprobs[row, :top].tolist()
        logprobs: Logprobs = {}
        for token_id, value, rank in [chosen, *zip(ids, values, range(1, top + 1), strict=False)]:
            text = self._tokenizer.token_text(token_id) if self._tokenizer else None
            logprobs[token_id] = Logprob(max(_LEAST_LOGPROB, value), rank, text)
        return logprobs

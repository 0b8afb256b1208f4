"""Detokenizes one output, splits reasoning from the answer, and applies stop strings."""

from dataclasses import dataclass

from engine._params import SamplingParams
from engine.text.calls.formats import CallFormat
from engine.text.detokenizer import detokenizer_for
from engine.text.reasoning import ReasoningStart
from engine.text.stops import StopStrings
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    new_message: bool = False
    """Whether the output is a text of its own, and does not continue the prompt's."""
    thinking: ReasoningStart | None = None
    calls: CallFormat | None = None
    """The tool calls that the model may write. Their tags stay in the answer, for its parser."""


CONTINUATION, NEW_MESSAGE = OutputFormat(), OutputFormat(new_message=True)


class OutputText:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, form: OutputFormat
    ) -> None:
        self._tokenizer, self._form = tokenizer, form
        self._hidden = tokenizer.special_ids if params.skip_special_tokens else ()
        # SentencePiece drops the space that a text begins with. A grammar's is there on purpose.
        alone = form.new_message and not params.structured_outputs
        context = [] if alone else prompt
        self._detokenizer = detokenizer_for(tokenizer, context, params.skip_special_tokens)
        self._splitter = form.thinking.splitter(form.calls) if form.thinking else None
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the answer."""
        return self._stops.matched

    @property
    def is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.is_reasoning

    def push(self, token_id: int, may_stop: bool) -> tuple[str, str]:
        """The new reasoning text, and the new answer text."""
        if token_id not in self._hidden:
            text = self._detokenizer.push(token_id)
        elif not self._is_tag(text := self._tokenizer.token_text(token_id)):
            return "", "" if self.is_reasoning else self._stops.push(text, may_stop, hidden=True)
        else:
            # A character that was left unfinished before a tag must not appear after it.
            self._detokenizer = detokenizer_for(self._tokenizer, self._tokenizer.anchor, True)
        reasoning, answer = self._splitter.push(text) if self._splitter else ("", text)
        return reasoning, self._stops.push(answer, may_stop)

    def flush(self, cut_short: bool, may_stop: bool) -> tuple[str, str]:
        """What was held back, once the last token is in."""
        if self.stop:
            return "", ""
        reasoning, answer = self._splitter.flush(cut_short) if self._splitter else ("", "")
        return reasoning, self._stops.push(answer, may_stop) + self._stops.flush()

    def _is_tag(self, special: str) -> bool:
        """Whether a parser needs that token, as all of a tag or as a part of one."""
        thinking, calls = self._form.thinking, self._form.calls
        tags = calls.tags if calls else ()
        if thinking and self._splitter and not self._splitter.is_answering:
            tags += thinking.tags
        return any(special in tag for tag in tags)

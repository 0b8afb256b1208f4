"""`/v1/completions`."""

from collections.abc import Iterable
from typing import Any

from engine._outputs import CompletionOutput, Logprob, Logprobs
from engine.runtime.request import Request
from engine.server.bodies import CompletionBody
from engine.server.responding import Json
from engine.server.service import Service


class Completion:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        intake = service.intake
        params = intake.params(
            **body.sampling_keywords(),
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        several = (
            isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        )
        prompts: Any = body.prompt if several else [body.prompt]
        self.requests = [
            intake.request(
                prompt,
                params,
                add_special_tokens=body.add_special_tokens,
                cache_salt=body.cache_salt,
            )
            for prompt in prompts
        ]
        for request in self.requests:
            service.check_fits(request, body.max_tokens)
        self._echo = intake.tokenizer if body.echo else None
        self._first_index = {request: i * params.n for i, request in enumerate(self.requests)}
        self._offsets: dict[int, int] = {}

    def whole(self, request: Request, output: CompletionOutput) -> Json:
        index = self._first_index[request] + output.index
        text, token_ids = output.text, output.token_ids
        logprobs: list[Logprobs | None] = [*(output.logprobs or ())]
        if self._echo and index not in self._offsets:
            prompt = request.output
            text = (prompt.prompt or self._echo.decode(prompt.prompt_token_ids, False)) + text
            token_ids = prompt.prompt_token_ids + token_ids
            logprobs = [*(prompt.prompt_logprobs or ()), *logprobs]
        self._offsets.setdefault(index, 0)
        return {
            "index": index,
            "text": text,
            "logprobs": None
            if output.logprobs is None
            else self._table(index, token_ids, logprobs),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }

    def chunks(self, request: Request, update: CompletionOutput) -> Iterable[Json]:
        return [self.whole(request, update)]

    def _table(self, index: int, token_ids: list[int], logprobs: list[Logprobs | None]) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, entry in zip(token_ids, logprobs, strict=True):
            if entry is None:
                assert self._echo is not None
                text, value, top = self._echo.token_text(token_id), None, None
            else:
                text, value = token_label(token_id, entry[token_id]), entry[token_id].logprob
                # Of two tokens that read the same, the likelier is written last and stays.
                ordered = sorted(entry.items(), key=lambda item: item[1].logprob)
                top = {token_label(*item): item[1].logprob for item in ordered}
            for column, cell in zip(
                table.values(), (text, value, top, self._offsets[index]), strict=True
            ):
                column.append(cell)
            self._offsets[index] += len(text)
        return table


def token_label(token_id: int, logprob: Logprob) -> str:
    return f"token_id:{token_id}" if logprob.decoded_token is None else logprob.decoded_token

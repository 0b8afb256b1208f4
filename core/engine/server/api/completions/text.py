"""`/v1/completions`."""

from collections.abc import Iterable

from engine._errors import RequestError
from engine.runtime.logprobs import Packed
from engine.runtime.request import Delta, Request
from engine.server.api.completions import logprobs
from engine.server.api.completions.bodies import CompletionBody
from engine.server.service import Service
from engine.server.transport.responding import Json
from engine.text.offsets import TextOffsets
from engine.text.schemas import not_enforced

_MAX_PROMPT_LOGPROBS = 2_000_000


class TextCompletion:
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        intake, keywords = service.intake, body.sampling_keywords()
        if body.echo and body.prompt_logprobs is None:
            keywords["prompt_logprobs"] = body.logprobs
        params = intake.params(**keywords, logprobs=body.logprobs)
        self.requests, scored = [], 0
        for request in intake.requests(
            body.prompts(),
            params,
            add_special_tokens=body.add_special_tokens,
            cache_salt=body.cache_salt,
            priority=body.priority,
            adapter=service.adapter(body.model),
        ):
            service.check_fits(request, body.max_tokens)
            self.requests.append(request)
            if params.prompt_logprobs is not None:
                scored += len(request.output.prompt_token_ids) * params.n
                if scored * (1 + params.prompt_logprobs) > _MAX_PROMPT_LOGPROBS:
                    raise RequestError(
                        f"The prompts' logprobs would be more than the limit of "
                        f"{_MAX_PROMPT_LOGPROBS:,}. Ask for fewer, or split the request."
                    )
        self._body, self._tokenizer = body, intake.optional_tokenizer
        self._first_index = {request: i * params.n for i, request in enumerate(self.requests)}
        self._tables: dict[int, logprobs.CompletionTable] = {}
        self._decoded: dict[Request, str] = {}

    def choice(self, request: Request, output: Delta) -> Json:
        body, result = self._body, request.output
        index = self._first_index[request] + output.index
        choice: Json = {"index": index, "text": output.text, "logprobs": None}
        choice |= {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        token_ids = output.token_ids
        entries: list[Packed | None] = [*(output.logprobs or ())]
        if index not in self._tables:
            echoed = self._prompt_text(request) if body.echo else None
            offsets = None
            if self._tokenizer and output.logprobs is not None:
                offsets = TextOffsets(
                    self._tokenizer,
                    result.prompt_token_ids,
                    echoed,
                    request.params.skip_special_tokens,
                )
            self._tables[index] = logprobs.CompletionTable(self._tokenizer, offsets)
            if echoed is not None:
                choice["text"] = echoed + output.text
                token_ids = result.prompt_token_ids + token_ids
                entries = [None, *request.prompt_logprobs, *entries]
            if body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = logprobs.of_prompt(request)
            if body.return_token_ids:
                choice["prompt_token_ids"] = result.prompt_token_ids
        if output.logprobs is not None:
            choice["logprobs"] = self._tables[index].part(token_ids, entries)
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def chunks(self, request: Request, update: Delta) -> Iterable[Json]:
        return [self.choice(request, update)]

    def extras(self) -> Json:
        unenforced = self.requests[0].unenforced
        return {"warnings": [not_enforced(unenforced)]} if unenforced else {}

    def _prompt_text(self, request: Request) -> str:
        result = request.output
        if result.prompt is not None or self._tokenizer is None:
            return result.prompt or ""
        if request not in self._decoded:
            ids = result.prompt_token_ids
            self._decoded[request] = self._tokenizer.decode(ids, skip_special_tokens=False)
        return self._decoded[request]

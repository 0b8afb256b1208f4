"""`/v1/chat/completions`."""

from collections.abc import Iterable

from engine._errors import RequestError
from engine._outputs import CompletionOutput, Logprob
from engine.runtime.request import Request
from engine.server.bodies import ChatBody
from engine.server.completions import token_label
from engine.server.responding import Json
from engine.server.service import Service
from engine.text.chat import render_chat


class ChatCompletion:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.")
        intake, keywords = service.intake, body.sampling_keywords()
        if body.max_completion_tokens is not None:
            keywords["max_tokens"] = body.max_completion_tokens
        params = intake.params(
            **keywords, usual_max_tokens=None, logprobs=body.top_logprobs if body.logprobs else None
        )
        text = render_chat(
            intake.tokenizer,
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        request = intake.request(
            text, params, add_special_tokens=body.add_special_tokens, cache_salt=body.cache_salt
        )
        service.check_fits(request, keywords["max_tokens"])
        self.requests = [request]
        self._started: set[int] = set()

    def whole(self, request: Request, output: CompletionOutput) -> Json:
        return {
            **_choice(request, output),
            "message": {"role": "assistant", "content": output.text},
        }

    def chunks(self, request: Request, update: CompletionOutput) -> Iterable[Json]:
        if update.index not in self._started:
            self._started.add(update.index)
            opening = _choice(request, CompletionOutput(index=update.index))
            yield {**opening, "delta": {"role": "assistant", "content": ""}}
        yield {**_choice(request, update), "delta": {"content": update.text}}


def _choice(request: Request, output: CompletionOutput) -> Json:
    logprobs = None
    if output.logprobs is not None:
        content = []
        for token_id, entry in zip(output.token_ids, output.logprobs, strict=True):
            likeliest = sorted(entry.items(), key=lambda item: item[1].rank)
            top = [_token(*item) for item in likeliest[: request.params.logprobs]]
            content.append({**_token(token_id, entry[token_id]), "top_logprobs": top})
        logprobs = {"content": content}
    return {
        "index": output.index,
        "logprobs": logprobs,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
    }


def _token(token_id: int, logprob: Logprob) -> Json:
    label = token_label(token_id, logprob)
    return {"token": label, "logprob": logprob.logprob, "bytes": list(label.encode())}

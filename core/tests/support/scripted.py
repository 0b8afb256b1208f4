"""The routes' own code, with a script in place of the model and of HTTP."""

import json

import numpy as np

from engine.contract import StepResult
from engine.scheduling.scheduler import Progress
from engine.server.api.completions.bodies import ChatBody, CompletionBody
from engine.server.api.completions.chat import ChatCompletion
from engine.server.api.completions.text import TextCompletion
from engine.server.service import Service
from engine.server.transport.json_stream import json_pieces
from engine.text.tokenizer import Tokenizer

from support.intakes import bare_intake
from support.models import CHAT_TEMPLATE


class Scripted:
    def __init__(self, pretrained, folder):
        pretrained.add_special_tokens({"eos_token": "</s>"})
        pretrained.chat_template = CHAT_TEMPLATE + "{{ tools | tojson if show_tools }}"
        pretrained.save_pretrained(folder)
        self.tokenizer = Tokenizer(str(folder))
        self._intake = bare_intake(len(pretrained), 4096, self.tokenizer)

    def start(self, calls="hermes", reasoning="qwen3", **fields):
        service = Service(self._intake, None, "tiny", ["tiny"], None, calls, reasoning)
        if "prompt" in fields:
            return TextCompletion(service, CompletionBody(**{"max_tokens": 999, **fields}))
        messages = [{"role": "user", "content": "Hi"}]
        return ChatCompletion(service, ChatBody(**{"messages": messages, **fields}))

    def run(self, script, stream=False, step=1, **fields):
        """Two choices say it side by side, `step` tokens at a time. Gives each one's parts."""
        answer = self.start(n=2, **fields)
        (request,), parts = answer.requests, ([], [])
        ids = [*self.tokenizer.encode(script, False), self.tokenizer.eos_token_id]
        if request.params.structured_outputs:
            step = 1
        for at in range(0, len(ids), step):
            for choice, own in zip(request.choices, parts, strict=True):
                choice.streamed = stream
                if not choice.whole().finish_reason:
                    update = _advance(choice, ids[at : at + step], len(ids))
                    own += map(_as_sent, answer.chunks(request, update)) if stream else ()
        if stream:
            return parts
        return [[_as_sent(answer.choice(request, choice.whole()))] for choice in request.choices]

    def says(self, script, **fields):
        """Reasoning, content, calls and finish reason, which no way of asking may change."""
        ways = [(False, 1), (True, 1), (True, 3), (True, 999)]
        first, *others = (_joined(p) for way in ways for p in self.run(script, *way, **fields))
        assert all(other == first for other in others), [first, *others]
        return first


class Forbidden(Exception):
    """The grammar does not allow the script."""


def _advance(choice, ids, rows):
    sequence, taken = choice.sequence, []
    for token in ids:
        if (
            sequence.allowed is not None
            and not int(sequence.allowed[token // 32]) >> token % 32 & 1
        ):
            raise Forbidden(sequence.output)
        if not sequence.finish_reason:
            sequence.append(token)
            taken.append(token)
    ones, none = np.ones(rows, np.int32), np.empty((rows, 0))
    result = StepResult(token_ids=ones, logprobs=-ones, ranks=ones, top_ids=none, top_logprobs=none)
    scored = range(0)
    if sequence.is_scoring and sequence.output == taken:
        scored = [0] * (sequence.prompt_len - 1)
    return choice.advance(Progress(sequence, scored, range(len(taken)), taken), result)


def _as_sent(part):
    return json.loads("".join(json_pieces(part)))


def _joined(parts):
    reasoning, content, calls = "", "", []
    for part in parts:
        message = part.get("message", part.get("delta", {"content": part.get("text")}))
        reasoning += message.get("reasoning", "")
        content += message.get("content") or ""
        for call in message.get("tool_calls", ()):
            calls += [""] if "id" in call else []
            calls[call.get("index", -1)] += call["function"]["arguments"]
    return reasoning, content, calls, parts[-1]["finish_reason"]

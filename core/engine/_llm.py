"""The engine as a Python object."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from engine._errors import RequestError
from engine._outputs import RequestOutput
from engine._params import SamplingParams
from engine._prompts import Prompt
from engine._settings import Settings
from engine.runtime.blocking import updates
from engine.runtime.embedded import EmbeddedEngine
from engine.text.chat import Message, read_chat_template, render_chat
from engine.text.output import OutputFormat

if TYPE_CHECKING:
    from engine.runtime.request import Request

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
UseTqdm = bool | Callable[..., Any]
"""Whether to show a progress bar on a terminal, or its maker, as `partial(tqdm, leave=False)`."""


class LLM:
    """A loaded model. Keywords are the flags of `engine serve`, as in `max_model_len=2048`.

    Use it in a `with` block, or call `close`, to release the device before the program ends.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = EmbeddedEngine(Settings.from_keywords(model=model, **settings))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Complete each prompt, given as text or as `{"prompt_token_ids": [...]}`.

        Results come in the order of the prompts. If one prompt is wrong, none is run.
        """
        self._engine.check_process()
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        each = self._for_each(len(listed), sampling_params, priority)
        requests = [
            self._engine.request(prompt, *own) for prompt, own in zip(listed, each, strict=True)
        ]
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        *,
        priority: Priority = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them.

        `chat_template` is a Jinja template, or its file, in place of the model's for this call.
        """
        self._engine.check_process()
        template = None if chat_template is None else _read_template(chat_template)
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        intake, requests = self._engine.intake, []
        each = self._for_each(len(conversations), sampling_params, priority)
        form = OutputFormat(new_message=not continue_final_message)
        for conversation, (params, own_priority) in zip(conversations, each, strict=True):
            text = render_chat(
                intake.tokenizer,
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template=template,
                chat_template_kwargs=chat_template_kwargs,
            )
            requests.append(
                intake.request(
                    text, params, add_special_tokens=False, form=form, priority=own_priority
                )
            )
        return self._run(requests, use_tqdm)

    def get_tokenizer(self) -> Any:
        """A copy of the tokenizer, as transformers loaded it."""
        return self._engine.users_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` and `chat` use when given none: the model's generation_config.json."""
        return self._engine.intake.params()

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _for_each(
        self, count: int, params: Params, priority: Priority
    ) -> list[tuple[SamplingParams, int]]:
        params = self.get_default_sampling_params() if params is None else params
        all_params = _one_each("SamplingParams", count, params)
        priorities = _one_each("priorities", count, 0 if priority is None else priority)
        return list(zip(all_params, priorities, strict=True))

    def _run(self, requests: list[Request], use_tqdm: UseTqdm) -> list[RequestOutput]:
        total = sum(len(request.choices) for request in requests)
        with _progress_bar(use_tqdm, total) as bar:
            for _ in updates(self._engine.loop, requests, only_last=True):
                if bar is not None:
                    bar.update(1)
        return [request.output for request in requests]


def _read_template(given: str) -> str:
    try:
        return read_chat_template(os.fspath(given))
    except (OSError, TypeError, ValueError) as error:
        raise RequestError(
            f"chat_template: {error}. Give a template, or its UTF-8 file."
        ) from error


def _one_each(name: str, count: int, given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, Iterable) else [given] * count
    if len(listed) != count:
        raise RequestError(
            f"There are {count} prompts and {len(listed)} {name}. "
            "Give one for all, or one for each."
        )
    return listed


def _progress_bar(use_tqdm: UseTqdm, total: int) -> AbstractContextManager[Any]:
    if not use_tqdm:
        return nullcontext()
    from tqdm.auto import tqdm  # It is slow to import.

    make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=None)
    return closing(make_bar(total=total, desc="Generating", unit="output"))

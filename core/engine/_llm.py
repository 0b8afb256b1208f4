"""The engine as a Python object."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

from engine._errors import EngineDeadError, RequestError
from engine._outputs import RequestOutput
from engine._params import SamplingParams
from engine._settings import Settings
from engine.runtime.blocking import updates
from engine.runtime.start import start_engine
from engine.text.chat import Message, render_chat
from engine.text.output import OutputFormat

if TYPE_CHECKING:
    from engine.runtime.loop import StepLoop
    from engine.runtime.request import Request

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
UseTqdm = bool | Callable[..., Any]
"""Whether to show a progress bar, or what makes it, such as `partial(tqdm, leave=False)`."""


class LLM:
    """A loaded model. Keywords are the flags of `engine serve`, as in `max_model_len=2048`.

    Use it in a `with` block, or call `close`, to release the device before the program ends.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = start_engine(Settings.from_keywords(model=model, **settings))
        self._pid = os.getpid()
        self._close = weakref.finalize(self, _close, self._engine.loop, self._pid)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
    ) -> list[RequestOutput]:
        """Complete each prompt, given as text or as `{"prompt_token_ids": [...]}`.

        Results come in the order of the prompts. If one prompt is wrong, none is run.
        """
        self._check_process()
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        pairs = zip(listed, self._params_for(len(listed), sampling_params), strict=True)
        return self._run([self._request(prompt, params) for prompt, params in pairs], use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        self._check_process()
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        intake, requests = self._engine.intake, []
        all_params = self._params_for(len(conversations), sampling_params)
        form = OutputFormat(new_message=not continue_final_message)
        for conversation, params in zip(conversations, all_params, strict=True):
            text = render_chat(
                intake.tokenizer,
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            requests.append(intake.request(text, params, add_special_tokens=False, form=form))
        return self._run(requests, use_tqdm)

    def get_tokenizer(self) -> Any:
        """A copy of the tokenizer, as transformers loaded it."""
        return self._users_tokenizer

    @cached_property
    def _users_tokenizer(self) -> Any:
        # A call with `truncation` or `padding` leaves them switched on in the tokenizer.
        return copy.deepcopy(self._engine.intake.tokenizer.pretrained)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineDeadError(
                "This LLM was made before the process forked, and its threads stayed in the "
                "parent. Use it there, or make one in each process, with the spawn start method."
            )

    def _params_for(self, count: int, given: Params) -> Sequence[SamplingParams]:
        if given is None or isinstance(given, SamplingParams):
            return [given or self._engine.intake.params()] * count
        if len(given) != count:
            raise RequestError(
                f"There are {count} prompts and {len(given)} SamplingParams. "
                "Give one for all, or one for each."
            )
        return given

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        match prompt:
            case str(text):
                return self._engine.intake.request(text, params)
            case {"prompt_token_ids": Iterable() as content} | {"prompt": str(content)} if (
                prompt.keys() <= _KEYS
            ):
                if not isinstance(salt := prompt.get("cache_salt"), str | None):
                    raise RequestError(f"cache_salt must be a string, not {type(salt).__name__}.")
                return self._engine.intake.request(content, params, cache_salt=salt)
        raise RequestError('A prompt must be text, or {"prompt_token_ids": [...]}.')

    def _run(self, requests: list[Request], use_tqdm: UseTqdm) -> list[RequestOutput]:
        total = sum(len(request.choices) for request in requests)
        with _progress_bar(use_tqdm, total) as bar:
            for _ in updates(self._engine.loop, requests, only_last=True):
                if bar is not None:
                    bar.update(1)
        return [request.output for request in requests]


def _close(loop: StepLoop, pid: int) -> None:
    # A forked child must leave the workers, and the files that they share, to its parent.
    if os.getpid() == pid:
        loop.close()


def _progress_bar(use_tqdm: UseTqdm, total: int) -> AbstractContextManager[Any]:
    if not use_tqdm:
        return nullcontext()
    from tqdm.auto import tqdm  # It is slow to import.

    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    return closing(make_bar(total=total, desc="Generating", unit="output"))


_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}

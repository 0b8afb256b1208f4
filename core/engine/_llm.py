"""The engine as a Python object."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from engine._errors import RequestError
from engine._lora_request import LoRARequest
from engine._outputs import RequestOutput
from engine._params import SamplingParams
from engine._pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from engine._prompts import Prompt, content_and_salt
from engine._settings import Settings
from engine.runtime.clients.blocking import updates
from engine.runtime.clients.library import LibraryEngine
from engine.text.chat import Message, read_chat_template, render_chat_with_images
from engine.text.output import OutputFormat

if TYPE_CHECKING:
    from engine.runtime.clients.library_pooling import PoolingCall
    from engine.runtime.request import Request
    from engine.scheduling.prompt import Adapter

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Priority = int | Sequence[int] | None
UseTqdm = bool | Callable[..., Any]
"""Whether to show a progress bar on a terminal, or a factory like `partial(tqdm, ...)`."""


class LLM:
    """A loaded model. Keywords are the flags of `engine serve`, as in `max_model_len=2048`.

    Use it in a `with` block, or call `close`, to release the device before the program ends.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = LibraryEngine(Settings.from_keywords(model=model, **settings))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Complete each prompt, given as text or as `{"prompt_token_ids": [...]}`.

        Results come in the order of the prompts. If one prompt is wrong, none is run.
        """
        self._engine.check_process()
        items = _as_list(prompts)
        options = self._options_per_prompt(len(items), sampling_params, priority, lora_request)
        requests = [
            self._engine.request(prompt, *option)
            for prompt, option in zip(items, options, strict=True)
        ]
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: Loras = None,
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
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Sequence[Message]], messages if is_batch else [messages])
        intake, requests = self._engine.intake, []
        options = self._options_per_prompt(
            len(conversations), sampling_params, priority, lora_request
        )
        form = OutputFormat(new_message=not continue_final_message)
        for conversation, (params, one_priority, adapter) in zip(
            conversations, options, strict=True
        ):
            text, images = render_chat_with_images(
                intake.tokenizer,
                conversation,
                intake.images.placeholder,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template=template,
                chat_template_kwargs=chat_template_kwargs,
            )
            requests.append(
                intake.request(
                    text,
                    params,
                    add_special_tokens=False,
                    form=form,
                    priority=one_priority,
                    adapter=adapter,
                    images=images,
                )
            )
        return self._run(requests, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An embedding for each prompt, in `outputs.embedding`."""
        call = self._pooling_call(truncate_prompt_tokens, tokenization_kwargs)
        call.add_each(
            call.inputs.embed, *self._pooling_inputs(prompts, pooling_params, lora_request)
        )
        self._run(call.requests, use_tqdm, "Embedding")
        return list(call.results(EmbeddingOutput))

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each class for each prompt, in `outputs.probs`."""
        call = self._pooling_call(truncate_prompt_tokens, tokenization_kwargs)
        call.add_each(
            call.inputs.classify, *self._pooling_inputs(prompts, pooling_params, lora_request)
        )
        self._run(call.requests, use_tqdm, "Classifying")
        return list(call.results(ClassificationOutput))

    def score(
        self,
        queries: Prompt | Sequence[Prompt],
        documents: Prompt | Sequence[Prompt],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score one query against each document, or lists of both pairwise: `outputs.score`.

        It is a reranker's score, or else the cosine of the two embeddings.
        """
        call = self._pooling_call(truncate_prompt_tokens, tokenization_kwargs)
        adapter = self._engine.adapter(lora_request)
        call.add_pairs(_contents(queries), _contents(documents), pooling_params, adapter)
        self._run(call.requests, use_tqdm, "Scoring")
        return list(call.results(ScoringOutput))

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

    def _options_per_prompt(
        self, count: int, params: Params, priority: Priority, loras: Loras
    ) -> list[tuple[SamplingParams, int, Adapter | None]]:
        self._engine.intake.check_generates()
        params = self.get_default_sampling_params() if params is None else params
        all_params = _per_prompt("SamplingParams", count, params)
        priorities = _per_prompt("priorities", count, 0 if priority is None else priority)
        adapters = self._engine.adapters(_per_prompt("LoRARequests", count, loras))
        return list(zip(all_params, priorities, adapters, strict=True))

    def _pooling_call(self, truncate: int | None, given: Mapping[str, Any] | None) -> PoolingCall:
        from engine.runtime.clients.library_pooling import PoolingCall  # Slow to import.

        self._engine.check_process()
        tokenization = {"truncate_prompt_tokens": truncate, **(given or {})}
        return PoolingCall(self._engine.intake, tokenization)

    def _pooling_inputs(
        self, prompts: Prompt | Sequence[Prompt], params: Pooling, loras: Loras
    ) -> tuple[list[Any], list[PoolingParams | None], list[Adapter | None]]:
        count = len(contents := _contents(prompts))
        adapters = self._engine.adapters(_per_prompt("LoRARequests", count, loras))
        return contents, _per_prompt("PoolingParams", count, params), adapters

    def _run(
        self, requests: list[Request], use_tqdm: UseTqdm, description: str = "Generating"
    ) -> list[RequestOutput]:
        total = sum(len(request.choices) for request in requests)
        with _progress_bar(use_tqdm, total, description) as bar:
            for _ in updates(self._engine.loop, requests, only_last=True):
                if bar is not None:
                    bar.update(1)
        return [request.output for request in requests]


def _as_list(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(prompts)


def _contents(prompts: Prompt | Sequence[Prompt]) -> list[tuple[Any, str | None]]:
    return list(map(content_and_salt, _as_list(prompts)))


def _read_template(given: str) -> str:
    try:
        return read_chat_template(os.fspath(given))
    except (OSError, TypeError, ValueError) as error:
        raise RequestError(
            f"chat_template: {error}. Give a template, or its UTF-8 file."
        ) from error


def _per_prompt(name: str, count: int, given: Any) -> list[Any]:
    items = (
        list(given)
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [given] * count
    )
    if len(items) != count:
        raise RequestError(
            f"There are {count} prompts and {len(items)} {name}. Give one for all, or one for each."
        )
    return items


def _progress_bar(use_tqdm: UseTqdm, total: int, description: str) -> AbstractContextManager[Any]:
    if not use_tqdm:
        return nullcontext()
    from tqdm.auto import tqdm  # It is slow to import.

    make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=None)
    return closing(make_bar(total=total, desc=description, unit="output"))

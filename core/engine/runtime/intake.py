"""Checks a prompt and its parameters, and makes a request of them."""

import hashlib
import itertools
import random
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

from engine._errors import ModelError, RequestError
from engine._outputs import RequestOutput
from engine._params import SamplingParams
from engine._settings import Settings
from engine.contract import WorkerConfig
from engine.models.generation import GenerationDefaults
from engine.runtime.request import Choice, Request
from engine.scheduling.sequence import Sequence
from engine.text.chat import use_chat_template
from engine.text.grammar import Constraint, Grammars
from engine.text.reasoning import Thinking
from engine.text.tokenizer import Tokenizer, prompt_too_long


class Intake:
    """Runs on the caller's thread, so that a bad or long prompt never holds up the step loop."""

    def __init__(
        self,
        settings: Settings,
        config: WorkerConfig,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
    ) -> None:
        self.max_model_len = config.max_model_len
        self._vocab_size = config.model.vocab_size
        self._max_logprobs = settings.max_logprobs
        self.optional_tokenizer = tokenizer
        self._sampling_defaults = defaults.sampling
        self._request_ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        end_ids = {*defaults.end_ids, tokenizer and tokenizer.eos_token_id}
        self._end_ids = {i for i in end_ids if isinstance(i, int) and 0 <= i < self._vocab_size}
        self._grammars = Grammars(tokenizer, self._vocab_size, self._end_ids) if tokenizer else None
        if tokenizer is not None:
            tokenizer.context_len = self.max_model_len
        if settings.chat_template:
            use_chat_template(self.tokenizer, settings.chat_template)
        try:
            self.params()
        except RequestError as error:
            raise ModelError(f"In generation_config.json: {error} Mend the file.") from error

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise RequestError(
                "Text needs a tokenizer. Use token ids, or start without --skip-tokenizer-init."
            )
        return self.optional_tokenizer

    def params(self, *, usual_max_tokens: int | None = 16, **given: Any) -> SamplingParams:
        """What is not given, or is None, comes from the model's generation_config.json."""
        stated = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(
            **{"max_tokens": usual_max_tokens, **self._sampling_defaults, **stated}
        )

    def request(
        self,
        prompt: str | Iterable[int],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        thinking: Thinking = Thinking.OFF,
    ) -> Request:
        params = replace(params)  # Checked again, and safe from the caller's later changes.
        self._check_params(params)
        if isinstance(prompt, str):
            text, token_ids = str(prompt), self._encode(prompt, add_special_tokens)
        else:
            text, token_ids = None, list(prompt)
        max_tokens = self._output_room(len(token_ids), params)
        self._check_ids("The prompt", token_ids)
        token_ids = list(map(int, token_ids))

        output = RequestOutput(
            request_id=str(next(self._request_ids)),
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
            prompt=text,
            prompt_token_ids=token_ids,
            outputs=[],
        )
        request = Request(params, output)
        seed = self._seeds.getrandbits(63) if params.seed is None else int(params.seed)
        stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._end_ids)}
        for index, constraint in enumerate(self._constraints(params, thinking)):
            sequence = Sequence(
                tokens=token_ids.copy(),
                params=params,
                max_tokens=max_tokens,
                stop_ids=stop_ids,
                seed=int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:8]),
                cache_salt=cache_salt or "",
            )
            request.choices.append(Choice(request, sequence, self.optional_tokenizer, constraint))
        return request

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.tokenizer.check_length(len(text))
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    def _constraints(
        self, params: SamplingParams, thinking: Thinking
    ) -> Iterable[Constraint | None]:
        if params.structured_outputs is None or self._grammars is None:
            return [None] * params.n
        return self._grammars.constraints(params.structured_outputs, params.n, thinking)

    def _output_room(self, prompt_len: int, params: SamplingParams) -> int:
        if prompt_len == 0:
            raise RequestError("The prompt is empty. Send at least one token.")
        room = self.max_model_len - prompt_len
        if room < (0 if params.max_tokens == 0 else 1):
            raise prompt_too_long(f"{prompt_len} tokens", self.max_model_len)
        return room if params.max_tokens is None else min(room, params.max_tokens)

    def _check_params(self, params: SamplingParams) -> None:
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        self._check_ids("logit_bias", params.logit_bias or ())
        if (most := max(params.logprobs or 0, params.prompt_logprobs or 0)) > self._max_logprobs:
            raise RequestError(
                f"{most} logprobs a token are more than the limit of {self._max_logprobs}. "
                "Ask for fewer, or raise --max-logprobs."
            )
        for name in ("stop", "structured_outputs"):
            if getattr(params, name) and self.optional_tokenizer is None:
                raise RequestError(f"{name} needs a tokenizer. Drop it, or --skip-tokenizer-init.")

    def _check_ids(self, where: str, token_ids: Iterable[object]) -> None:
        for token_id in token_ids:
            if (
                isinstance(token_id, bool)
                or not isinstance(token_id, int | Integral)
                or not 0 <= int(token_id) < self._vocab_size
            ):
                raise RequestError(
                    f"{where} has {token_id!r}, which is no token id of this model. "
                    f"Use integers from 0 to {self._vocab_size - 1}."
                )

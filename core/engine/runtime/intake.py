"""Input processing: checks and tokenizes a prompt, and makes a `Request` of it."""

import hashlib
import itertools
import logging
import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from typing import Any

from engine._errors import ModelError, RequestError
from engine._outputs import RequestOutput
from engine._params import SamplingParams
from engine._settings import Settings
from engine.contract import WorkerConfig
from engine.models.generation import GenerationDefaults
from engine.models.pooling.pooler import Pooler
from engine.runtime.adapters import Adapters
from engine.runtime.images.inputs import ImageInputs
from engine.runtime.pooling.inputs import PoolingInput, PoolingInputs
from engine.runtime.pooling.loop import pooling_request
from engine.runtime.request import OutputProcessor, Request
from engine.runtime.startup.planning import step_limits
from engine.scheduling.prompt import Adapter, Prompt
from engine.scheduling.sequence import Sequence
from engine.text.chat import use_chat_template
from engine.text.grammar import Constraint, Grammars
from engine.text.output import CONTINUATION, OutputFormat
from engine.text.token_filter import TokenFilter, bad_word_tokens
from engine.text.tokenizer import Tokenizer, prompt_too_long
from engine.text.truncation import MAX_BOUNDARY_TOKENS, last_tokens

logger = logging.getLogger(__name__)

# A tokenizer takes some 150 bytes of memory for each byte of text. So a text with more bytes than
# this for each token of the context is first counted in slices, since it may well not fit.
_TYPICAL_BYTES_PER_TOKEN = 6
_SLICE_CHARACTERS = 32_768


class Intake:
    """Runs on the caller's thread, so that a bad or long prompt never holds up the step loop."""

    def __init__(
        self,
        settings: Settings,
        config: WorkerConfig,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        pooler: Pooler | None,
        images: ImageInputs,
        adapters: Adapters,
    ) -> None:
        self.pooler, self.images, self.adapters, self._config = pooler, images, adapters, config
        self._vocab_size = config.model.vocab_size
        self._max_logprobs = settings.max_logprobs
        self._uses_priority = settings.scheduling_policy == "priority"
        self._has_warned_of_priority = False
        # The prompts of a batch come one by one, with the same long lists.
        self._token_filter = lru_cache(maxsize=4)(self._new_token_filter)
        self.optional_tokenizer = tokenizer
        self._max_tokens_limit = None
        if settings.override_generation_config:
            defaults = defaults.overridden(settings.override_generation_config)
            self._max_tokens_limit = defaults.max_tokens_limit
        self._sampling_defaults = defaults.sampling
        self._request_ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        end_ids = {*defaults.end_ids, tokenizer and tokenizer.eos_token_id}
        self._end_ids = {i for i in end_ids if isinstance(i, int) and 0 <= i < self._vocab_size}
        self._grammars = Grammars(tokenizer, self._vocab_size, self._end_ids) if tokenizer else None
        self._pooling, has_template = None, bool(settings.chat_template)
        if pooler is not None:
            self._pooling = PoolingInputs(pooler, tokenizer, self._vocab_size, has_template)
        self.limit_context(config.max_model_len)
        if settings.chat_template:
            use_chat_template(self.tokenizer, settings.chat_template)
        try:
            self.params()
        except RequestError as error:
            raise ModelError(f"In generation_config.json: {error} Fix the file.") from error

    def limit_context(self, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        if self.optional_tokenizer is not None:
            self.optional_tokenizer.context_len = max_model_len
        if self._pooling is not None:
            self._pooling.max_model_len = max_model_len

    @property
    def pooling(self) -> PoolingInputs:
        if self._pooling is None:
            raise RequestError(
                "This model generates text, and gives no embeddings, scores or classes. "
                "Use a model that does, or start this one with --runner pooling."
            )
        return self._pooling

    def check_generates(self) -> None:
        if pooler := self.pooler:
            use = "Embed" if pooler.task == "embed" else "Score or classify"
            other = "use another model"
            if not pooler.bidirectional:
                other = "if it is a language model, start it without --runner pooling and --convert"
            raise RequestError(
                f"This is a pooling model, which generates no text. {use} with it, or {other}."
            )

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
        params = SamplingParams(
            **{"max_tokens": usual_max_tokens, **self._sampling_defaults, **stated}
        )
        if (limit := self._max_tokens_limit) is None or (params.max_tokens or 0) <= limit:
            return params
        return replace(params, max_tokens=limit, min_tokens=min(params.min_tokens, limit))

    def request(
        self,
        prompt: str | Iterable[int],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        form: OutputFormat = CONTINUATION,
        alternative: str | None = None,
        priority: int = 0,
        adapter: Adapter | None = None,
        images: Collection[object] = (),
    ) -> Request:
        (request,) = self.requests(
            [prompt],
            params,
            add_special_tokens=add_special_tokens,
            cache_salt=cache_salt,
            form=form,
            alternative=alternative,
            priority=priority,
            adapter=adapter,
            images=images,
        )
        return request

    def requests(
        self,
        prompts: list[str | Iterable[int]],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        form: OutputFormat = CONTINUATION,
        alternative: str | None = None,
        priority: int = 0,
        adapter: Adapter | None = None,
        images: Collection[object] = (),
    ) -> Iterator[Request]:
        """One for each prompt. They share the parameters, and a grammar with its time budget.

        `alternative` is a Lark grammar that a structured output may follow instead of its own.
        """
        self.check_generates()
        params = replace(params)  # Checked again, and safe from the caller's later changes.
        self._check_params(params)
        priority, token_filter = self._priority(priority), None
        if params.allowed_token_ids or params.bad_words:
            token_filter = self._token_filter(
                params.allowed_token_ids, tuple(params.bad_words or ())
            )
        stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._end_ids)}
        constraints, unenforced = list[Constraint](), list[str]()
        if params.structured_outputs is not None and self._grammars is not None:
            count = len(prompts) * params.n
            constraints, unenforced = self._grammars.constraints(
                params.structured_outputs, count, form.thinking, alternative
            )
        for given in prompts:
            if images and params.truncate_prompt_tokens:
                raise RequestError("truncate_prompt_tokens could cut an image. Drop it.")
            expanded = self.images.expand(given, list(images)) if images else None
            text, ids = self._tokenized(
                expanded.prompt if expanded else given, params, add_special_tokens
            )
            max_tokens = self._max_tokens(len(ids), params)
            ids = self._checked_ids("The prompt", ids)
            located = expanded.locate(ids) if expanded else None
            prompt = Prompt(ids, cache_salt or "", located, adapter)
            if prompt.spans:
                self._check_spans(prompt, params)
            output = RequestOutput(
                request_id=str(next(self._request_ids)),
                prompt=text,
                prompt_token_ids=prompt.tokens,
                outputs=[],
            )
            request = Request(params, output, self.optional_tokenizer, unenforced=unenforced)
            seed = self._seeds.getrandbits(63) if params.seed is None else int(params.seed)
            for index in range(params.n):
                sequence = Sequence(
                    prompt=prompt,
                    params=params,
                    max_tokens=max_tokens,
                    stop_ids=stop_ids,
                    seed=int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:8]),
                    priority=priority,
                )
                constraint = constraints.pop() if constraints else None
                request.choices.append(
                    OutputProcessor(request, sequence, constraint, form, token_filter)
                )
            yield request

    def pooling_requests(
        self,
        inputs: Iterable[PoolingInput],
        priority: int = 0,
        cache_salt: str | None = None,
        adapter: Adapter | None = None,
    ) -> list[Request]:
        """The inputs are those of a job that `pooling` has made."""
        pooler, priority = self.pooling.pooler, self._priority(priority)
        return [
            pooling_request(
                str(next(self._request_ids)),
                pooler,
                given,
                Prompt(given.token_ids, cache_salt or "", None, adapter),
                priority,
            )
            for given in inputs
        ]

    def _check_spans(self, prompt: Prompt, params: SamplingParams) -> None:
        limits, capabilities = step_limits(self._config), self._config.capabilities
        longest, context = max(map(len, prompt.spans)), len(prompt.tokens)
        problem = f"An image's {longest} tokens have to run in one step, which"
        if longest > (limit := limits.longest_chunk(capabilities, context, 1)):
            remedy = "Raise --max-num-batched-tokens"
            if limit < limits.max_num_batched_tokens:
                remedy = "Use a platform with larger buckets"
            raise RequestError(f"{problem} takes {limit} at most. {remedy}.")
        scored = limits.longest_chunk(capabilities, context, None)
        if params.prompt_logprobs is not None and longest > scored:
            raise RequestError(f"{problem} scores {scored} at most. Drop prompt_logprobs.")

    def _priority(self, priority: object) -> int:
        if self._uses_priority:
            if isinstance(priority, bool) or not isinstance(priority, Integral):
                raise RequestError(f"priority must be an integer, not {priority!r}.")
            return int(priority)
        if priority and not self._has_warned_of_priority:
            self._has_warned_of_priority = True
            logger.warning(
                "A request's priority has no effect without --scheduling-policy priority."
            )
        return 0

    def _new_token_filter(
        self, allowed_ids: tuple[int, ...] | None, bad_words: tuple[str, ...]
    ) -> TokenFilter:
        bad_sequences = bad_word_tokens(self.tokenizer, bad_words) if bad_words else []
        return TokenFilter(self._vocab_size, allowed_ids, bad_sequences)

    def _tokenized(
        self, prompt: str | Iterable[int], params: SamplingParams, add_special_tokens: bool
    ) -> tuple[str | None, list[int]]:
        if (kept := params.truncate_prompt_tokens) == -1:
            output = 1 if params.max_tokens is None else params.max_tokens
            kept = self.max_model_len - (output if output < self.max_model_len else 1)
        if not isinstance(prompt, str):
            return None, list(prompt)[-kept:] if kept else list(prompt)
        if kept and prompt:
            return last_tokens(self.tokenizer, prompt, int(kept), add_special_tokens)
        return str(prompt), self._encode(prompt, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.tokenizer.check_length(len(text))
        size = len(text.encode(errors="replace"))
        if size > max(_SLICE_CHARACTERS, _TYPICAL_BYTES_PER_TOKEN * self.max_model_len):
            count = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                piece = text[start : start + _SLICE_CHARACTERS].encode(errors="replace").decode()
                count += len(self.tokenizer.encode(piece, False)) - MAX_BOUNDARY_TOKENS
                if count > self.max_model_len:
                    raise prompt_too_long(f"over {count} tokens", self.max_model_len)
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    def _max_tokens(self, prompt_len: int, params: SamplingParams) -> int:
        if prompt_len == 0:
            raise RequestError("The prompt is empty. Send at least one token.")
        available = self.max_model_len - prompt_len
        if available < (0 if params.max_tokens == 0 else 1):
            raise prompt_too_long(f"{prompt_len} tokens", self.max_model_len)
        return available if params.max_tokens is None else min(available, params.max_tokens)

    def _check_params(self, params: SamplingParams) -> None:
        self._checked_ids("stop_token_ids", list(params.stop_token_ids or ()))
        self._checked_ids("logit_bias", list(params.logit_bias or ()))
        self._checked_ids("allowed_token_ids", list(params.allowed_token_ids or ()))
        if (params.truncate_prompt_tokens or 0) > self.max_model_len:
            raise RequestError(
                f"truncate_prompt_tokens is more than the context of {self.max_model_len} tokens. "
                "Lower it, or give -1 for as many as fit."
            )
        if (count := max(params.logprobs or 0, params.prompt_logprobs or 0)) > self._max_logprobs:
            raise RequestError(
                f"{count} logprobs a token are more than the limit of {self._max_logprobs}. "
                "Ask for fewer, or raise --max-logprobs."
            )
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name) and self.optional_tokenizer is None:
                raise RequestError(f"{name} needs a tokenizer. Drop it, or --skip-tokenizer-init.")

    def _checked_ids(self, where: str, token_ids: list[Any]) -> list[int]:
        all_ints = set(map(type, token_ids)) == {int}
        if all_ints and min(token_ids) >= 0 and max(token_ids) < self._vocab_size:
            return token_ids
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
        return list(map(int, token_ids))

"""From the arguments of `LLM.embed`, `classify` and `score` to requests, and back to results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from engine._errors import RequestError
from engine._pooling import PoolingParams, PoolingRequestOutput
from engine.runtime.intake import Intake
from engine.runtime.pooling.inputs import PoolingJob, PoolingOptions
from engine.runtime.request import Request
from engine.scheduling.prompt import Adapter

Output = TypeVar("Output")
_TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


class PoolingCall:
    """Add what is to be pooled, run the `requests`, and take the results."""

    def __init__(self, intake: Intake, tokenization: Mapping[str, Any] | None) -> None:
        self._intake, self.inputs = intake, intake.pooling
        self._tokenization = {k: v for k, v in (tokenization or {}).items() if v is not None}
        if unknown := self._tokenization.keys() - _TOKENIZATION_KEYS:
            raise RequestError(
                f"tokenization_kwargs has {min(unknown)}, which is not implemented. "
                f"It takes {', '.join(_TOKENIZATION_KEYS)}."
            )
        self._jobs: list[tuple[PoolingJob, list[Request]]] = []

    @property
    def requests(self) -> list[Request]:
        return [request for _, requests in self._jobs for request in requests]

    def add_each(
        self,
        make_job: Callable[[list[Any], PoolingOptions], PoolingJob],
        prompts: Sequence[tuple[Any, str | None]],
        params: Sequence[PoolingParams | None],
        adapters: Sequence[Adapter | None],
    ) -> None:
        """A prompt comes with its cache salt. Neighbours that are alike are tokenized together."""
        rows = zip(prompts, params, adapters, strict=True)
        for (salt, own, adapter), alike in groupby(rows, lambda row: (row[0][1], *row[1:])):
            job = make_job([content for (content, _), _, _ in alike], self._options(own))
            self._add(job, salt, adapter)

    def add_pairs(
        self,
        queries: Sequence[tuple[Any, str | None]],
        documents: Sequence[tuple[Any, str | None]],
        params: PoolingParams | None,
        adapter: Adapter | None,
    ) -> None:
        if len(salts := {salt for _, salt in (*queries, *documents)} - {None}) > 1:
            raise RequestError("The prompts of one score call share a cache_salt. Give one.")
        sides = ([content for content, _ in side] for side in (queries, documents))
        job = self.inputs.score(next(sides), next(sides), self._options(params))
        self._add(job, next(iter(salts), None), adapter)

    def results(self, wrap: Callable[[Any], Output]) -> Iterator[PoolingRequestOutput[Output]]:
        for job, requests in self._jobs:
            pooled = np.array([request.pooled for request in requests], np.float32)
            for index, values in enumerate(job.results(pooled).tolist()):
                used = [requests[i].output for i in (job.pairs[index] if job.pairs else (index,))]
                yield PoolingRequestOutput(
                    request_id="_".join(output.request_id for output in used),
                    outputs=wrap(values),
                    prompt_token_ids=job.token_ids(index),
                    num_cached_tokens=sum(output.num_cached_tokens for output in used),
                )

    def _add(self, job: PoolingJob, salt: str | None, adapter: Adapter | None) -> None:
        requests = self._intake.pooling_requests(job.inputs, cache_salt=salt, adapter=adapter)
        self._jobs.append((job, requests))

    def _options(self, params: PoolingParams | None) -> PoolingOptions:
        if not isinstance(params := params or PoolingParams(), PoolingParams):
            kind = type(params).__name__
            raise RequestError(f"pooling_params must be a PoolingParams, not {kind}.")
        return replace(PoolingOptions(**vars(params)), **self._tokenization)

"""The responses of a pooling model. None is streamed."""

import base64
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from engine.models.pooling.pooler import Vectors
from engine.runtime.pooling.inputs import PoolingJob
from engine.runtime.request import Delta, Request
from engine.server.api.pooling.bodies import (
    EmbeddingBody,
    InputBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from engine.server.service import Service
from engine.server.transport.json_stream import lazy_array
from engine.server.transport.responding import Event, Json


class PoolingWriter:
    stream = incremental = False

    def __init__(
        self,
        service: Service,
        body: PoolingBody,
        job: PoolingJob,
        id_prefix: str,
        fields: Callable[[Vectors], Json],
    ) -> None:
        """`fields` makes the route's own part of the response from the job's results."""
        self.requests = service.intake.pooling_requests(
            job.inputs,
            priority=body.priority,
            cache_salt=body.cache_salt,
            adapter=service.adapter(body.model),
        )
        self._job, self._fields = job, fields
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }

    def response_body(self) -> Json:
        results = self._job.results(np.array([request.pooled for request in self.requests]))
        tokens = sum(len(item.token_ids) for item in self._job.inputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        return {**self._common_fields, **self._fields(results), "usage": usage}

    def opening(self) -> Iterator[Event]:
        return iter(())

    def events(self, request: Request, update: Delta) -> Iterator[Event]:
        return iter(())

    def closing(self) -> Iterator[Event]:
        return iter(())

    def failure(self, error: Exception) -> Iterator[Event]:
        return iter(())


def embeddings(service: Service, body: EmbeddingBody) -> PoolingWriter:
    intake, dtype = service.intake, np.dtype(body.embed_dtype)
    stored = dtype.newbyteorder(body.endianness)

    def entry(index: int, vector: Vectors) -> Json:
        embedding: Any = vector.tolist()
        if body.encoding_format == "base64":
            embedding = base64.b64encode(vector.astype(stored).tobytes()).decode()
        return {"index": index, "object": "embedding", "embedding": embedding}

    job = intake.pooling.embed(body.prompts(lambda: intake.tokenizer), body.options())
    return PoolingWriter(service, body, job, "embd", partial(_data, entry))


def classes(service: Service, body: InputBody) -> PoolingWriter:
    intake = service.intake
    labels = intake.pooling.pooler.labels

    def entry(index: int, probs: Vectors) -> Json:
        label = labels[probs.argmax()]
        return {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(labels)}

    job = intake.pooling.classify(body.prompts(lambda: intake.tokenizer), body.options())
    return PoolingWriter(service, body, job, "classify", partial(_data, entry))


def scores(service: Service, body: ScoreBody) -> PoolingWriter:
    def entry(index: int, score: Vectors) -> Json:
        return {"index": index, "object": "score", "score": float(score)}

    job = service.intake.pooling.score(*body.texts(), body.options())
    return PoolingWriter(service, body, job, "score", partial(_data, entry))


def ranking(service: Service, body: RerankBody) -> PoolingWriter:
    queries, documents = body.texts()

    def fields(results: Vectors) -> Json:
        entries = []
        for index in np.argsort(-results, kind="stable")[: body.top_n or None].tolist():
            document = {"document": {"text": documents[index]}} if body.return_documents else {}
            entries.append({"index": index, **document, "relevance_score": float(results[index])})
        return {"results": entries}

    job = service.intake.pooling.score(queries, documents, body.options())
    return PoolingWriter(service, body, job, "rerank", fields)


def _data(entry: Callable[[int, Vectors], Json], results: Vectors) -> Json:
    return {"data": lazy_array(starmap(entry, enumerate(results)), len(results))}

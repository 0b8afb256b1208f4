"""One worker with a synthetic model, driven as core drives it. All that it returns is validated."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from numbers import Integral
from typing import Any

import numpy as np

from engine.contract import Batch, CacheBudget, CachePlan, Sampling, StepResult, WorkerConfig
from engine_conformance._running._batches import Chunk, Text, batch_of, sampling_of, steps
from engine_conformance._running._subject import Subject, place_of
from engine_conformance._running._synthetic import POISON, TOKENS, Synthetic
from engine_conformance._running._verdicts import require


class Rig:
    def __init__(
        self, subject: Subject, model: Synthetic, config: WorkerConfig, made: dict[str, Any]
    ) -> None:
        """The plugin's parts are noted in `made`, for findings to point at."""
        self.model, self.config, self._made = model, config, made
        self.block_size = config.capabilities.block_size
        self.num_blocks = 1 + config.max_num_seqs * -(-config.max_model_len // self.block_size)
        self._compiles = self._compiles_when_warm = 0
        self._random = np.random.default_rng(0)
        self._free: list[int] = []
        self.stepping = False

        factories = vars(subject.platform)
        create_attention, create_compiler = (
            subject.platform.create_attention,
            subject.platform.create_compiler,
        )
        factories["create_attention"] = lambda config: self._note(
            "attention", create_attention(config)
        )
        factories["create_compiler"] = lambda config: self._counted(create_compiler(config))
        try:
            self.worker = self._note("worker", subject.platform.create_worker(config))
        finally:
            del factories["create_attention"], factories["create_compiler"]

    def start(self) -> None:
        budget = self.worker.load(self.model.source(lambda ops: self._note("ops", ops)))
        self._returned(
            "load",
            isinstance(budget, CacheBudget)
            and isinstance(budget.block_bytes, Integral | int)
            and isinstance(budget.free_bytes, Integral | int)
            and 0 < budget.block_bytes <= budget.free_bytes,
            "a CacheBudget of whole bytes, with room for a block",
            budget,
        )
        nothing = self.worker.allocate(CachePlan(num_blocks=self.num_blocks))
        self._returned("allocate", nothing is None, "None", nothing)
        self._compiles_when_warm = self._compiles + _dynamo_graphs()

    @property
    def late_compiles(self) -> int:
        return self._compiles + _dynamo_graphs() - self._compiles_when_warm

    def free_blocks(self) -> None:
        """From here on `text` hands out all blocks again, in no order."""
        self._free = self._random.permutation(range(1, self.num_blocks)).tolist()

    def text(self, length: int, blocks: list[int] | None = None) -> Text:
        if blocks is None:
            blocks = [self._free.pop() for _ in range(-(-length // self.block_size))]
        return Text(self._random.integers(POISON + 1, TOKENS, length).tolist(), blocks)

    def run(self, ends: dict[Text, int]) -> None:
        """Take each text up to that position, and keep its logits."""
        for chunks in steps(self.config, ends):
            self.step(chunks)

    def generate(self, texts: Sequence[Text], decodes: int) -> None:
        """All but the last tokens as prompts, and those one at a time."""
        for left in range(decodes, -1, -1):
            self.run({text: len(text.tokens) - left for text in texts})

    def step(self, chunks: Sequence[Chunk], batch: Batch | None = None) -> None:
        rows = [
            (c.text, c.text.done + i) for c in chunks for i in range(c.length - c.rows, c.length)
        ]
        sampling = sampling_of([{}] * len(rows), top_logprobs=self.model.spec.vocab_size)
        result = self.result(self.submit(chunks, sampling, batch), sampling)
        assert result.top_ids is not None and result.top_logprobs is not None
        for (text, position), ids, top in zip(
            rows, result.top_ids, result.top_logprobs, strict=True
        ):
            logprobs = np.full(len(ids), np.nan, np.float32)
            logprobs[ids] = top
            text.logits[position] = logprobs - logprobs[0]

    def submit(
        self, chunks: Sequence[Chunk], sampling: Sampling, batch: Batch | None = None
    ) -> Future[StepResult]:
        self.stepping = True
        nothing = self.worker.forward(batch or batch_of(chunks, self.block_size))
        self._returned("forward", nothing is None, "None", nothing)
        future: Future[StepResult] = self.worker.sample(sampling)
        self._returned("sample", isinstance(future, Future), "a concurrent Future", future)
        self.stepping = False
        for chunk in chunks:
            chunk.text.done += chunk.length
        return future

    def result(self, future: Future[StepResult], sampling: Sampling) -> StepResult:
        result, rows, top = future.result(), len(sampling.temperature), sampling.top_logprobs
        self._returned("sample", isinstance(result, StepResult), "a StepResult's future", result)
        fields: dict[str, tuple[str, tuple[int, ...]]] = {"token_ids": ("int32", (rows,))}
        if top is not None:
            fields |= {
                "logprobs": ("float32", (rows,)),
                "ranks": ("int32", (rows,)),
                "top_ids": ("int32", (rows, top)),
                "top_logprobs": ("float32", (rows, top)),
            }
        for name, (dtype, shape) in fields.items():
            value = getattr(result, name)
            found = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else value
            wanted = f"{dtype}{list(shape)}"
            self._returned("sample", str(found) == wanted, f"{name} as numpy's {wanted}", found)
        return result

    def _returned(self, method: str, holds: bool, wanted: str, found: object) -> None:
        if not holds:
            place = place_of(self.worker, method)
            require(holds, f"`Worker.{method}` returns {wanted}", repr(found), place)

    def _note(self, role: str, part: Any) -> Any:
        self._made[role] = part
        return part

    def _counted(self, compiler: Any) -> Any:
        compile = compiler.compile

        def counted(*arguments: Any, **keywords: Any) -> Any:
            self._compiles += 1
            return compile(*arguments, **keywords)

        vars(compiler)["compile"] = counted
        return self._note("compiler", compiler)


def _dynamo_graphs() -> int:
    """`torch.compile` compiles again by itself when a guard fails."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0

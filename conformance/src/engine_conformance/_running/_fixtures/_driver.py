"""One worker with a synthetic model, driven as core drives it. All that it returns is validated."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import cycle
from numbers import Integral
from typing import Any

import numpy as np

from engine.contract import (
    Batch,
    CacheBudget,
    CachePlan,
    RecurrenceSpec,
    Sampling,
    StepResult,
    WorkerConfig,
)
from engine_conformance._running._assertions import require
from engine_conformance._running._cases._lora import random_adapter
from engine_conformance._running._cases._seq_inputs import LORA, Adapter
from engine_conformance._running._cases._synthetic import INPUT_VOCAB, NAN_TOKEN, SyntheticModel
from engine_conformance._running._fixtures._batches import (
    Chunk,
    Seq,
    batch_of,
    group_windows,
    sampling_of,
    steps,
)
from engine_conformance._running._fixtures._compiles import CompileWatch
from engine_conformance._running._fixtures._platform import PlatformUnderTest, location_of
from engine_conformance._running._reference import Array

_SLOTS = 10
_RANKS = (LORA.max_rank,), (5, 0, 8), (1, 12, 7, 0)
"""The ranks of the adapter that each LoRA slot begins with."""


class WorkerDriver:
    def __init__(
        self,
        under_test: PlatformUnderTest,
        model: SyntheticModel,
        config: WorkerConfig,
        components: dict[str, Any],
        step_timeout: float,
    ) -> None:
        """Each object that the plugin creates is put in `components`, for findings to point at.

        A step's result may take `step_timeout` seconds.
        """
        self.model, self.config, self._components, self._step_timeout = (
            model,
            config,
            components,
            step_timeout,
        )
        self.block_size = config.capabilities.block_size
        self.num_blocks = 1 + config.max_num_seqs * -(-config.max_model_len // self.block_size)
        # More than group 0 has, so that a cache of the wrong size shows.
        self.group_blocks = tuple(2 * self.num_blocks for _ in group_windows(model.spec)[1:])
        self.num_slots = _SLOTS if model.spec.states else 0
        self.compiles = CompileWatch()
        self._random = np.random.default_rng(0)
        self._free: list[list[int]] = []
        self._free_slots: list[int] = []
        self._adapters: dict[int, Adapter] = {0: {}}
        self._lora_slots = cycle([*range(1, LORA.max_loras + 1), 0])
        self.stepping = False

        factories = vars(under_test.platform)
        create_attention, create_compiler = (
            under_test.platform.create_attention,
            under_test.platform.create_compiler,
        )
        factories["create_attention"] = lambda config: self._record(
            "attention", create_attention(config)
        )
        factories["create_compiler"] = lambda config: self._record(
            "compiler", self.compiles.watched(create_compiler(config))
        )
        try:
            self.worker = self._record("worker", under_test.platform.create_worker(config))
        finally:
            del factories["create_attention"], factories["create_compiler"]

    def load(self) -> CacheBudget:
        def record_ops(ops: Any) -> None:
            self._record("ops", getattr(ops, "__wrapped__", ops))

        budget: CacheBudget = self.worker.load(
            self.model.source(record_ops, self.compiles.model_ran)
        )
        self._require_return(
            "load",
            isinstance(budget, CacheBudget)
            and isinstance(budget.block_bytes, Integral | int)
            and isinstance(budget.free_bytes, Integral | int)
            and 0 < budget.block_bytes <= budget.free_bytes,
            "a CacheBudget of whole bytes, with `free_bytes` for at least one block",
            budget,
        )
        self._check_groups_and_slots(budget)
        return budget

    def allocate(self) -> None:
        plan = CachePlan(
            num_blocks=self.num_blocks, group_blocks=self.group_blocks, num_slots=self.num_slots
        )
        nothing = self.worker.allocate(plan)
        self._require_return("allocate", nothing is None, "None", nothing)
        self.compiles.warmed_up()
        self.free_blocks()
        for slot, ranks in enumerate(_RANKS if self.model.spec.lora else (), 1):
            self.load_lora(slot, self.random_adapter(*ranks))

    def require_warm(self) -> None:
        late = self.compiles.late
        require(not late, "nothing compiles once `allocate` has returned", f"{late} compilations")

    def random_adapter(self, *ranks: int) -> Adapter:
        targets = {case.name: case.lora for case in self.model.cases if case.lora}
        return random_adapter(targets, ranks, self._random)

    def load_lora(self, slot: int, adapter: Adapter) -> None:
        nothing = self.worker.load_lora(slot, adapter)
        self._require_return("load_lora", nothing is None, "None", nothing)
        self._adapters[slot] = adapter

    def use_slot(self, seq: Seq, slot: int) -> None:
        seq.inputs.lora_slot, seq.inputs.adapter = slot, self._adapters[slot]

    def random_embeddings(self, positions: Iterable[int]) -> dict[int, Array]:
        width = self.model.spec.input_size
        return {p: self._random.standard_normal(width or 0, np.float32) for p in positions}

    def free_blocks(self) -> None:
        """From here on `new_seq` hands out all blocks and slots again, in random order."""
        *self._free, self._free_slots = (
            self._random.permutation(range(1, count)).tolist()
            for count in (self.num_blocks, *self.group_blocks, self.num_slots)
        )

    def take_slot(self) -> int:
        return self._free_slots.pop() if self.num_slots else 0

    def new_seq(self, length: int, blocks: list[int] | None = None) -> Seq:
        count = -(-length // self.block_size)
        tables = [list(blocks or []) or [free.pop() for _ in range(count)] for free in self._free]
        tokens = self._random.integers(NAN_TOKEN + 1, INPUT_VOCAB, length).tolist()
        seq = Seq(tokens, tables[0], group_blocks=tables[1:], slot=self.take_slot())
        if self.model.spec.lora:
            self.use_slot(seq, next(self._lora_slots))
        if self.model.spec.input_size:
            seq.inputs.embeddings = self.random_embeddings(range(1, length, 3))
        return seq

    def run(self, ends: dict[Seq, int]) -> None:
        """Take each sequence up to that position, and keep its logits."""
        for chunks in steps(self.config, ends):
            self.step(chunks)

    def run_ignoring_logits(self, ends: dict[Seq, int]) -> None:
        """Run sequences whose logits are NaN, on which a sampler may raise."""
        for chunks in steps(self.config, ends):
            self.forward([chunk._replace(rows=1) for chunk in chunks])
            with suppress(Exception):
                self.sample(sampling_of([{"forced_id": 0}] * len(chunks))).result(
                    self._step_timeout
                )
            self.stepping = False

    def generate(self, seqs: Sequence[Seq], decodes: int) -> None:
        """Prefills all but the last `decodes` tokens, and then decodes those."""
        for left in range(decodes, -1, -1):
            self.run({seq: len(seq.tokens) - left for seq in seqs})

    def step(self, chunks: Sequence[Chunk], batch: Batch | None = None) -> None:
        rows = [(c.seq, c.seq.done + i) for c in chunks for i in range(c.length - c.rows, c.length)]
        sampling = sampling_of([{}] * len(rows), top_logprobs=self.model.spec.vocab_size)
        result = self.result(self.submit(chunks, sampling, batch), sampling)
        assert result.top_ids is not None and result.top_logprobs is not None
        for (seq, position), ids, top in zip(
            rows, result.top_ids, result.top_logprobs, strict=True
        ):
            logprobs = np.full(len(ids), np.nan, np.float32)
            logprobs[ids] = top
            seq.logits[position] = logprobs - logprobs[0]

    def submit(
        self, chunks: Sequence[Chunk], sampling: Sampling, batch: Batch | None = None
    ) -> Future[StepResult]:
        self.forward(chunks, batch)
        return self.sample(sampling)

    def forward(self, chunks: Sequence[Chunk], batch: Batch | None = None) -> None:
        self.stepping = True
        nothing = self.worker.forward(batch or batch_of(chunks, self.config))
        self._require_return("forward", nothing is None, "None", nothing)
        for seq, length, _ in chunks:
            seq.done += length
            seq.slot, seq.next_slot = seq.write_slot, None

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        future: Future[StepResult] = self.worker.sample(sampling)
        self._require_return("sample", isinstance(future, Future), "a concurrent Future", future)
        self.stepping = False
        return future

    def read_outputs(self) -> Future[Array]:
        future: Future[Array] = self.worker.read_outputs()
        self._require_return(
            "read_outputs", isinstance(future, Future), "a concurrent Future", future
        )
        self.stepping = False
        return future

    def outputs(self, future: Future[Array], batch: Batch) -> Array:
        self._wait("read_outputs", future)
        rows = future.result()
        wanted = f"float32{[len(batch.logit_rows), self.model.spec.output_size]}"
        found = _described(rows)
        self._require_return("read_outputs", str(found) == wanted, f"numpy's {wanted}", found)
        return rows

    def result(self, future: Future[StepResult], sampling: Sampling) -> StepResult:
        self._wait("sample", future)
        result, rows, top = future.result(), len(sampling.temperature), sampling.top_logprobs
        self._require_return(
            "sample", isinstance(result, StepResult), "a StepResult's future", result
        )
        fields: dict[str, tuple[str, tuple[int, ...]]] = {"token_ids": ("int32", (rows,))}
        if top is not None:
            fields |= {
                "logprobs": ("float32", (rows,)),
                "ranks": ("int32", (rows,)),
                "top_ids": ("int32", (rows, top)),
                "top_logprobs": ("float32", (rows, top)),
            }
        if result.finite is not None:
            fields["finite"] = "bool", (rows,)
        for name, (dtype, shape) in fields.items():
            found = _described(getattr(result, name))
            wanted = f"{dtype}{list(shape)}"
            self._require_return(
                "sample", str(found) == wanted, f"{name} as numpy's {wanted}", found
            )
        return result

    def _wait(self, method: str, future: Future[Any]) -> None:
        self._require_return(
            method,
            bool(wait([future], self._step_timeout).done),
            "a future that completes with no further call",
            f"the future never completed: it was still pending after {self._step_timeout:g} s",
        )

    def _check_groups_and_slots(self, budget: CacheBudget) -> None:
        groups, states = budget.group_block_bytes, self.model.spec.states
        holds = len(groups) == len(self.group_blocks) and all(size > 0 for size in groups)
        self._require_return(
            "load", holds, "`group_block_bytes` for each cache group from 1 on", budget
        )
        # A convolution's state may have any precision, but it takes a byte for each number.
        least = sum(
            4 * state.heads * state.key_size * state.value_size
            if isinstance(state, RecurrenceSpec)
            else state.channels * (state.kernel_size - 1)
            for state in states
        )
        self._require_return(
            "load", budget.slot_bytes >= least, f"{least} `slot_bytes` or more", budget
        )

    def _require_return(self, method: str, holds: bool, wanted: str, found: object) -> None:
        if not holds:
            location = location_of(self.worker, method)
            require(holds, f"`Worker.{method}` returns {wanted}", found, location)

    def _record(self, role: str, component: Any) -> Any:
        self._components[role] = component
        return component


def _described(value: object) -> object:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else value

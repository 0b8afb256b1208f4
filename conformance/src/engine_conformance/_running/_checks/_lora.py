"""The check of LoRA adapters: several in one batch, and slots that are loaded again."""

import numpy as np

from engine.contract import Feature, LoraMatrices
from engine_conformance._running._assertions import failure_note, require
from engine_conformance._running._cases._lora import lora_targets
from engine_conformance._running._cases._seq_inputs import LORA, Adapter
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Seq
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness

checks = CheckList()


@checks.add_feature(
    Feature.LORA,
    "adapters of several ranks beside the base in one batch, and slots that are loaded again",
    suspect="ops.add_lora",
    fix="Give each token its sequence's slot, let `load_lora` replace all that a slot holds, "
    "and keep other slots out of a row: 0 times NaN is NaN.",
)
def lora(harness: Harness) -> None:
    limits = harness.under_test.limits(max_num_seqs=4)
    harness.run_cases(_with_adapters, lora_targets(harness.shapes), **limits)


def _with_adapters(driver: WorkerDriver) -> list[Seq]:
    """Adapters beside the base in one batch, and then other adapters in their slots."""

    def run(situation: str, *slots: int) -> int:
        driver.free_blocks()
        before, seqs = driver.compiles.model_runs, [driver.new_seq(n) for n in (36, 3, 19, 7)]
        for seq, slot in zip(seqs, slots, strict=True):
            driver.use_slot(seq, slot)
        driver.run({seq: len(seq.tokens) - 1 for seq in seqs})
        driver.generate(seqs[::-1], decodes=0)
        with failure_note(f"That is {situation}."):
            assert_correct(driver, seqs)
        return driver.compiles.model_runs - before

    run("with three adapters and the base in one batch", 2, 0, LORA.max_loras, 1)
    # Eager code runs as often each time. What is traced again for an adapter does not.
    usual = run("with no adapter in the batch", 0, 0, 0, 0)
    # A worker may replay graphs for the base model and run adapters eagerly.
    usual = max(usual, run("with the first three adapters again", 1, 2, 0, 3))
    driver.load_lora(1, driver.random_adapter(3, 0, 0, 0, 9))
    driver.load_lora(2, _all_nan(driver.random_adapter(LORA.max_rank)))
    runs = run("after slot 1 got lower ranks and fewer targets, and slot 2 NaN", 1, 3, 0, 1)
    driver.load_lora(2, driver.random_adapter(2))
    driver.load_lora(3, {})
    runs = max(runs, run("after slot 2 got rank 2 in place of NaN, and slot 3 nothing", 3, 2, 2, 1))
    require(runs <= usual, "`load_lora` compiles nothing", "the model was traced again")
    return []


def _all_nan(adapter: Adapter) -> Adapter:
    return {
        name: [part and LoraMatrices(a=part.a * np.nan, b=part.b * np.nan) for part in target]
        for name, target in adapter.items()
    }

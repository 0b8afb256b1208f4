"""The checks of `--model`. The first three share one run, in the platform's default dtype."""

import pickle
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

from engine import ConfigError
from engine.contract import ModelSource, Unsupported, WorkerConfig
from engine_conformance._child import send
from engine_conformance._core_models import is_out_of_memory, planned, rung
from engine_conformance._real_model._comparing import Comparison, compare
from engine_conformance._real_model._intercepting import CrashLocator
from engine_conformance._real_model._preparing import Model
from engine_conformance._real_model._prompts import DECODES
from engine_conformance._real_model._tracing import trace
from engine_conformance._real_model._workload import SeqResult, generate
from engine_conformance._running._assertions import Failed, Skipped
from engine_conformance._running._checks._real_model import MODEL_FILE
from engine_conformance._running._fixtures._harness import Harness

_TOP_LOGPROBS = 20
_LARGEST_FLOAT16 = 65504


def runs(harness: Harness) -> None:
    model_run = _default_run(harness)
    try:
        config = model_run.config
        step, meaning = rung(model_run.model.definition, config.model)
        send({"note": f"rung {step:d}: {meaning}"})
        if (longest := model_run.results[-1].prompt_len) < len(model_run.model.prompts[-1]):
            send({"note": f"prompts are cut to {longest} tokens, for the platform's context"})
    except (Unsupported, ConfigError) as refusal:
        raise Failed("the platform takes the model", f"it is refused: {refusal}") from refusal


def logprobs(harness: Harness) -> None:
    _assert_logprobs(harness, _default_run(harness).comparison)


def greedy(harness: Harness) -> None:
    comparison = _default_run(harness).comparison
    ties = tokens = 0
    for result, likeliest, gaps in zip(
        comparison.results, comparison.likeliest, comparison.gaps, strict=True
    ):
        for position, best, gap in zip(sorted(result.rows), likeliest, gaps, strict=True):
            row = result.rows[position]
            is_own_best = row.token_id in row.top_ids[row.top_logprobs == row.top_logprobs.max()]
            if gap > comparison.tie_limit() or not is_own_best:
                before = _text(comparison.model, result.tokens[: position + 1][-12:])
                raise Failed(
                    f"{_text(comparison.model, [int(best)])} after {before}",
                    f"{_text(comparison.model, [row.token_id])}, whose logprob is {gap:.2g} less",
                )
            if position + 1 >= result.prompt_len:
                tokens, ties = tokens + 1, ties + (row.token_id != best)
    send({"note": f"greedy: {tokens - ties} of {tokens} tokens are `cpu`'s, and {ties} near ties"})


def dtypes(harness: Harness) -> None:
    default, left_out = _default_run(harness), []
    others = default.config.capabilities.dtypes[1:]
    if not others:
        raise Skipped("the platform has one dtype, in which the other checks ran")
    for dtype in others:
        if dtype == "float16" and default.comparison.largest_activation > _LARGEST_FLOAT16:
            left_out.append("this model's activations overflow float16")
            continue
        try:
            model_run = _ModelRun(harness, default.model, dtype)
            _ = model_run.results
        except Exception as error:
            if not isinstance(error, Unsupported) and not is_out_of_memory(error):
                raise
            left_out.append(f"the platform cannot hold it in {dtype}: {error}")
        else:
            _assert_logprobs(harness, model_run.comparison)
    if left_out:
        raise Skipped("; ".join(left_out))


class _ModelRun:
    def __init__(self, harness: Harness, model: Model, dtype: str) -> None:
        self._under_test, self._folder, self.model, self._dtype = (
            harness.under_test,
            harness.folder,
            model,
            dtype,
        )

    @cached_property
    def config(self) -> WorkerConfig:
        settings = self._under_test.limits(**self.model.limits()) | {"dtype": self._dtype}
        settings["max_model_len"] = min(
            settings["max_model_len"], self.model.definition.max_positions
        )
        config = planned(self._under_test, self.model.definition, settings)
        return replace(config, cache_dir=self._folder)

    @cached_property
    def results(self) -> list[SeqResult]:
        source = self.model.source(self.config)
        try:
            return self._generate(source)
        except (Failed, Unsupported):
            raise
        except Exception as error:
            # The first run had the model just as core gives it.
            locator = CrashLocator()
            with suppress(Exception):
                self._generate(locator.around(source))
            if locator.call_in_progress:
                error.add_note(f"raised at {locator.call_in_progress}, in {self.config.dtype}")
            elif locator.last_read:
                error.add_note(f"the last weight read was {locator.last_read}")
            raise

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.model, self.config, self.results)

    def _generate(self, source: ModelSource) -> list[SeqResult]:
        top = min(_TOP_LOGPROBS, self.config.model.vocab_size)
        prompts = [prompt[: self.config.max_model_len - DECODES] for prompt in self.model.prompts]
        return generate(self._under_test.platform, self.config, source, prompts, top)


@cache
def _default_run(harness: Harness) -> _ModelRun:
    return _ModelRun(harness, pickle.loads((harness.folder / MODEL_FILE).read_bytes()), "auto")


def _assert_logprobs(harness: Harness, comparison: Comparison) -> None:
    dtype = comparison.config.dtype
    errors = " and ".join(dict.fromkeys(map(str, comparison.measures)))
    if comparison.holds:
        send({"note": f"{dtype}: logprobs differ by {errors}"})
        return
    index, positions = comparison.wrong_rows()
    result = comparison.results[index]
    phase = "prefill" if positions[0] < result.prompt_len else "decode"
    found = (
        f"they differ by {errors}\nmost in sequence {index + 1} of {len(comparison.results)}, "
        f"first seen at position {positions[0]}, in {phase}"
    )
    if dtype == "float16" and comparison.largest_activation > _LARGEST_FLOAT16:
        found += "\nthis model's activations overflow float16: put another dtype first"
    expected = f"the logprobs of `cpu`, in {dtype}"
    # Tracing runs the plugin on other models, which may take its process down.
    send({"so far": f"logprobs in {dtype}: {found}\nwhile that was being traced:"})
    text, location = trace(harness.under_test, comparison)
    raise Failed(expected, f"{found}\n{text}", location)


def _text(model: Model, ids: list[int]) -> str:
    if model.tokenizer is None:
        return str(ids)
    from tokenizers import Tokenizer

    return repr(Tokenizer.from_str(model.tokenizer).decode(ids, skip_special_tokens=False))

"""What a mutant does to a real model's results, against those of the unmutated plugin."""

import math
import pickle
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from forking import Died, forked
from mutants import Mutant
from plugin import Plugin, enter

from engine import LLM, SamplingParams
from engine_conformance._targets import Target

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For a first start and a second: from the compile cache, or where there is none in another dtype.
DTYPES = {
    "template": ("float32", "bfloat16"),
    "native": ("bfloat16", "bfloat16"),
    "openvino": ("float32", "float32"),
}
_ROUNDING = {"float32": 0.002, "bfloat16": 0.1}
"""How far a logprob may move before that counts as another result."""
_LIMITS = {"max_model_len": 1024, "max_num_seqs": 12, "max_num_batched_tokens": 96}
_SECONDS_PER_ROUND = 60

_PLACES = (
    *("France", "Germany", "Kyrgyzstan", "Uruguay", "Mozambique", "Liechtenstein", "Japan"),
    *("Madagascar", "Azerbaijan", "Nicaragua", "Botswana", "Cambodia", "Lithuania", "Peru"),
)
_DIARY = " ".join(
    f"On day {7 * day + 1} the zoologist sailed to {place} and photographed {day + 2} flamingos."
    for day, place in enumerate(_PLACES)
)


class Token(NamedTuple):
    id: int
    logprobs: dict[int, float]


Round = list[list[Token]]


def record(plugin: Plugin) -> set[tuple[str, int]]:
    """Keep the unmutated plugin's results. Returns the lines that ran, with their files."""
    with plugin.installed(None) as target:
        *rounds, lines = forked(partial(_traced, plugin, target), _SECONDS_PER_ROUND)
        # So that no mutant waits for transformers to read the model's configuration.
        shutil.copytree(target.scratch / "cache/_start", plugin.folder / "_start")
    (plugin.folder / "rounds").write_bytes(pickle.dumps(rounds))
    if (again := effect(plugin, None))[0] != "same":
        raise SystemExit(f"{plugin.name} does not repeat its own results: {again}")
    return lines


def effect(plugin: Plugin, mutant: Mutant | None) -> tuple[str, str]:
    """`crash`, `wrong`, `rounding` or `same`, and what was seen."""
    expected, largest = pickle.loads((plugin.folder / "rounds").read_bytes()), 0.0
    with plugin.installed(mutant) as target:
        shutil.copytree(plugin.folder / "_start", target.scratch / "cache/_start")
        with closing(forked(partial(_rounds, plugin, target), _SECONDS_PER_ROUND)) as rounds:
            try:
                for (dtype, ours), (_, theirs) in zip(expected, rounds, strict=True):
                    gap = largest_gap(ours, theirs)
                    if gap > _ROUNDING[dtype]:
                        seen = f"a logprob moved by {gap:.3g}" if gap < math.inf else "other tokens"
                        return "wrong", f"{seen} in {dtype}"
                    largest = max(largest, gap)
            except Died as error:
                return "crash", str(error)
    return ("rounding", f"a logprob moved by {largest:.3g}") if largest else ("same", "")


def largest_gap(expected: Round, found: Round) -> float:
    """Between logprobs. It is infinite for NaN, and for a token that no rounding explains."""
    gaps = [0.0]
    for ours, theirs in zip(expected, found, strict=True):
        for our, their in zip(ours, theirs, strict=False):
            if any(map(math.isnan, their.logprobs.values())):
                return math.inf
            here = [*_gaps(our.logprobs, their.logprobs), *_gaps(their.logprobs, our.logprobs)]
            gaps += here
            if our.id != their.id:
                # Rounding may tip a near tie, and from then on the texts cannot be compared.
                if not any(here):
                    return math.inf
                break
        else:
            if len(ours) != len(theirs):
                return math.inf
    return max(gaps)


def _gaps(one: dict[int, float], other: dict[int, float]) -> Iterator[float]:
    """A token that is not among the other's top few is at most as likely as the last of them."""
    last = min(other.values())
    return (abs(value - other.get(id, min(value, last))) for id, value in one.items())


def _rounds(plugin: Plugin, target: Target) -> Iterator[tuple[str, Round]]:
    """The cheapest come first, since a mutant's run ends at its first wrong round."""
    enter(target)
    params = partial(SamplingParams, max_tokens=6, ignore_eos=True, logprobs=5)
    greedy = partial(params, temperature=0)
    short = [f"The capital of {place} is" for place in _PLACES]
    sampled = [
        params(seed=1, temperature=0.8, top_k=20),
        params(seed=2, top_p=0.7, repetition_penalty=1.3),
        params(seed=3, min_p=0.1, presence_penalty=1.0, logit_bias={40000: 5.0}),
        params(seed=4, n=2),
    ]
    first, second = DTYPES[plugin.name]
    start = partial(LLM, MODEL, platform=plugin.name, simulate=plugin.simulate, **_LIMITS)
    with start(dtype=first) as llm:
        yield first, _generate(llm, short[:2], greedy(max_tokens=3))
        # More prompts than may run at once, and one that is cut into chunks beside their decodes.
        mixed = [greedy(max_tokens=2 + index % 5) for index in range(len(short))]
        yield first, _generate(llm, [*short[:4], _DIARY, *short[4:]], [greedy(), *mixed])
        # These begin as the diary does, and so share its blocks.
        branches = [f"{_DIARY[:cut]} Then" for cut in (180, 420, 850, len(_DIARY))]
        scored = greedy(prompt_logprobs=5)
        yield first, _generate(llm, [*branches, _DIARY[-150:]], [*sampled, scored])
    with start(dtype=second) as llm:
        yield second, _generate(llm, [short[2], _DIARY[:150]], greedy(max_tokens=3))


def _generate(llm: LLM, prompts: list[str], params: Any) -> Round:
    def tokens(ids: list[int], entries: list[Any]) -> list[Token]:
        return [
            Token(id, {other: value.logprob for other, value in entry.items()})
            for id, entry in zip(ids, entries, strict=True)
        ]

    found = []
    for result in llm.generate(prompts, params, use_tqdm=False):
        if result.prompt_logprobs:
            found.append(tokens(result.prompt_token_ids[1:], result.prompt_logprobs[1:]))
        found += [tokens(output.token_ids, output.logprobs) for output in result.outputs]
    return found


def _traced(plugin: Plugin, target: Target) -> Iterator[Any]:
    site, lines = f"{target.wheel.root}/", set()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if not frame.f_code.co_filename.startswith(site):
            return None
        lines.add((frame.f_code.co_filename.removeprefix(site), frame.f_lineno))
        return trace

    threading.settrace(trace)
    sys.settrace(trace)
    yield from _rounds(plugin, target)
    yield lines

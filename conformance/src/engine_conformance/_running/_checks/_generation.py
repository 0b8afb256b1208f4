"""Checks of the whole engine on the platform: as `LLM`, and as `engine serve` on loopback."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any

import numpy as np

from engine.contract import Feature
from engine_conformance._running._assertions import Skipped, require
from engine_conformance._running._cases import _llama
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._harness import Harness

_TOLERANCE = {"float32": 2e-3, "float16": 0.05, "bfloat16": 0.3}
"""Of a logprob, after the roundings of a whole model."""
_GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
_BOUNDARIES: tuple[dict[str, Any], ...] = (
    {"top_k": 2**31 - 1, "seed": 2**63 - 1, "logprobs": 20},
    {"top_p": 1e-9, "min_p": 1, "temperature": 1e-9, "logprobs": 0},
    {"n": 2, "temperature": 2, "presence_penalty": -2, "frequency_penalty": 2},
    {"repetition_penalty": 1e6, "logit_bias": {0: -100, _llama.WORDS - 1: 100}},
)


checks = CheckList()


@checks.add(
    "generation.offline",
    "`LLM` gives the reference's tokens and logprobs, and takes boundary values",
    suspect="platform.create_worker",
    fix="Fix the other findings first; then run `LLM` on this platform beside `cpu`.",
    whole_engine=True,
)
def offline(harness: Harness) -> None:
    from engine import SamplingParams

    with _llm(harness) as llm:
        _generates(harness, llm)
        params = [SamplingParams(max_tokens=2, ignore_eos=True, **rare) for rare in _BOUNDARIES]
        results = llm.generate(["t3"] * len(params), params, use_tqdm=False)
    for rare, result in zip(_BOUNDARIES, results, strict=True):
        lengths = [len(output.token_ids) for output in result.outputs]
        require(lengths == [2] * rare.get("n", 1), f"two tokens a choice with {rare}", lengths)


@checks.add(
    "generation.http",
    "so does `engine serve`, with the worker in its own process",
    suspect="platform.create_worker",
    fix="Make the worker start in a new process, from its `WorkerConfig` alone.",
    whole_engine=True,
)
def http(harness: Harness) -> None:
    prompt = _prompt(9)
    bodies = [{"max_tokens": 2, **rare} for rare in _BOUNDARIES]
    with _server(harness) as port, ThreadPoolExecutor() as pool:
        complete = partial(_complete, port, " ".join(f"t{token}" for token in prompt))
        list(pool.map(complete, bodies))
        answer = json.loads(complete(_GREEDY | {"logprobs": 0}))["choices"][0]
        events = re.findall(r"^data: (\{.*)", complete(_GREEDY | {"stream": True}), re.MULTILINE)
    streamed = "".join(choice["text"] for e in events for choice in json.loads(e)["choices"])
    for text in (answer["text"], streamed):
        _is_greedy(harness, prompt, [int(word) for word in re.findall(r"\d+", text)])
    tokens = prompt + [int(word) for word in re.findall(r"\d+", answer["text"])]
    scored = zip(tokens[len(prompt) :], answer["logprobs"]["token_logprobs"], strict=True)
    _is_near(harness, tokens, [{token: logprob} for token, logprob in scored])


@checks.add(
    "feature.tensor-parallel",
    "two ranks give the reference's tokens and logprobs, as one does",
    suspect="platform.create_worker",
    fix="Join the ranks and implement `ParallelOps`, or drop Feature.TENSOR_PARALLEL.",
    whole_engine=True,
)
def tensor_parallel(harness: Harness) -> None:
    harness.skip_unless_declared(Feature.TENSOR_PARALLEL)
    if harness.under_test.platform.accelerator and len(harness.under_test.probe.devices) < 2:
        raise Skipped("two ranks need two devices, and the probe found one")
    with _llm(harness, tensor_parallel_size=2) as llm:
        _generates(harness, llm)


def _generates(harness: Harness, llm: Any) -> None:
    """A scored prompt, one that ends at the context's end, and a hit in the prefix cache."""
    from engine import SamplingParams

    long = _prompt(harness.under_test.limits()["max_model_len"] - _GREEDY["max_tokens"])
    prompts = [_prompt(9), long, [*long[:-2], 3]]
    params = [SamplingParams(**_GREEDY, logprobs=5, prompt_logprobs=k) for k in (5, None, None)]
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        entries = (result.prompt_logprobs or [None])[1:] + output.logprobs
        found = [{token: value.logprob for token, value in entry.items()} for entry in entries]
        _is_near(harness, prompt + output.token_ids, found)
        _is_greedy(harness, prompt, output.token_ids)


def _is_near(harness: Harness, tokens: list[int], last: Sequence[dict[int, float]]) -> None:
    """The logprobs that were reported for the last tokens are the reference's."""
    tolerance, expected = _tolerance(harness), _llama.logprobs(tokens[:-1], harness.shapes)
    for position, entry in enumerate(last, start=len(tokens) - len(last)):
        for token, found in entry.items():
            wanted = expected[position - 1, token]
            require(
                abs(found - wanted) <= tolerance,
                f"the logprob {wanted:.4f}, to {tolerance}, for token {token} at {position}",
                f"{found:.4f}",
            )


def _is_greedy(harness: Harness, prompt: list[int], output: list[int]) -> None:
    """Each token is the reference's likeliest, or as likely within the tolerance."""
    require(len(output) == _GREEDY["max_tokens"], f"{_GREEDY['max_tokens']} tokens", output)
    expected = _llama.logprobs(prompt + output[:-1], harness.shapes)[len(prompt) - 1 :]
    gaps = expected.max(-1) - expected[range(len(output)), output]
    wanted = expected.argmax(-1).tolist()
    require(gaps.max() <= 2 * _tolerance(harness), f"the greedy tokens {wanted}", output)


def _tolerance(harness: Harness) -> float:
    return _TOLERANCE[harness.under_test.capabilities().dtypes[0]]


def _prompt(length: int) -> list[int]:
    return list(map(int, np.random.default_rng(length).integers(_llama.WORDS, size=length)))


def _saved(harness: Harness) -> str:
    return _llama.save(harness.folder / "model", harness.shapes)


def _llm(harness: Harness, **settings: Any) -> Any:
    from engine import LLM

    under_test = harness.under_test
    return LLM(
        _saved(harness),
        platform=under_test.name,
        platform_option=under_test.options,
        simulate=under_test.simulate,
        **under_test.limits(),
        **settings,
    )


@contextmanager
def _server(harness: Harness) -> Iterator[int]:
    under_test, log = harness.under_test, harness.folder / "server.log"
    command = [sys.executable, "-P", "-m", "engine", "serve", _saved(harness)]
    command += ["--served-model-name=tiny", "--host=127.0.0.1", "--port=0"]
    command += [f"--platform={under_test.name}", *["--simulate"] * under_test.simulate]
    command += [f"--platform-option={key}={value}" for key, value in under_test.options.items()]
    command += [f"--{key.replace('_', '-')}={value}" for key, value in under_test.limits().items()]
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:

        def logged() -> str:
            return log.read_text("utf-8", "replace")

        try:
            while not (ready := re.search(r"Serving on http://[\d.]+:(\d+)\s", logged())):
                require(process.poll() is None, "`engine serve` starts", logged()[-2000:])
                time.sleep(0.05)
            yield int(ready[1])
        finally:
            process.terminate()


def _complete(port: int, prompt: str, fields: dict[str, Any]) -> str:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        body = json.dumps({"model": "tiny", "prompt": prompt, **fields})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
    require(response.status == 200, f"status 200 for {fields}", f"{response.status}: {text}")
    return text

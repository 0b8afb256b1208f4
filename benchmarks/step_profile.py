"""Where the time of a step goes on `openvino`, in milliseconds, by OpenVINO's own counters.

It wraps the plugin's private classes, since the product has no need of the counters.
"""

import random
import time
from collections import Counter
from statistics import mean

from engine import LLM, SamplingParams
from engine_openvino._compiler import CompiledStep
from engine_openvino._device import Device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Requests, and the tokens of each one's prompt and output.
CASES = {"1 sequence": (1, 1, 200), "16 sequences": (16, 1, 200), "prompt of 512": (1, 512, 1)}
PARTS = {"FullyConnected": "Matrices", "PagedAttention": "Attention", "": "Other kernels"}

calls: list[tuple[CompiledStep, float]] = []
_call, _properties = CompiledStep.__call__, Device.properties.fget


def timed_call(step: CompiledStep, *inputs: object) -> object:
    start = time.perf_counter()
    result = _call(step, *inputs)
    calls.append((step, time.perf_counter() - start))
    return result


def kernel_seconds() -> Counter[str]:
    """Since the model was loaded. OpenVINO reports each node's mean."""
    seconds: Counter[str] = Counter()
    for node in calls[-1][0]._request.profiling_info:
        part = next(part for kind, part in PARTS.items() if node.node_type.startswith(kind))
        seconds[part] += node.real_time.total_seconds() * len(calls)
    return seconds


def profile(llm: LLM, requests: int, prompt_tokens: int, output_tokens: int) -> list[float]:
    prompts = [random.choices(range(1000, 40000), k=prompt_tokens) for _ in range(requests)]
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    first, before, start = len(calls), kernel_seconds(), time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    seconds, steps, after = time.perf_counter() - start, calls[first:], kernel_seconds()
    whole = seconds / len(steps)
    kernels = [(after[part] - before[part]) / len(steps) for part in PARTS.values()]
    inside = mean(spent for _, spent in steps)
    return [whole, *kernels, inside - sum(kernels), whole - inside]


def main() -> None:
    CompiledStep.__call__ = timed_call
    Device.properties = property(lambda device: {**_properties(device), "PERF_COUNT": "YES"})
    columns = ["Step", "Bits", "All", *PARTS.values(), "Around the kernels", "Our Python"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for bits, quantization in (16, None), (8, "int8"):
        calls.clear()
        with LLM(MODEL, platform="openvino", quantization=quantization) as llm:
            for name, case in CASES.items():
                cells = " | ".join(f"{seconds * 1000:.1f}" for seconds in profile(llm, *case))
                print(f"| {name} | {bits} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

"""What one busy process on the same cores costs `native`, and what an idle engine costs others."""

import subprocess
import sys
import time
from statistics import median

from workloads import WORKLOADS, Workload

from engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, IDLE_SECONDS = 5, 5
# It ends by itself if this program is killed.
BUSY = """import time
end = time.monotonic() + 60
print(flush=True)
while time.monotonic() < end: pass
"""


def seconds(llm: LLM, workload: Workload, seed: int) -> float:
    prompts = [{"prompt_token_ids": ids} for ids in workload.prompts(seed, llm.get_tokenizer())]
    params = SamplingParams(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def slowdown(llm: LLM, workload: Workload, seed: int) -> float:
    alone = seconds(llm, workload, 2 * seed)
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        try:
            return seconds(llm, workload, 2 * seed + 1) / alone
        finally:
            neighbour.kill()


def main() -> None:
    with LLM(MODEL, platform="native", quantization="int8") as llm:
        print("| Workload | Times as long beside a busy process |\n|---|---|")
        for name in ("single", "batch", "prompt"):
            ratios = [slowdown(llm, WORKLOADS[name], seed) for seed in range(ROUNDS)]
            print(f"| {name} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        print(f"\nIdle: {(time.process_time() - before) / IDLE_SECONDS:.2%} of a core")


if __name__ == "__main__":
    main()

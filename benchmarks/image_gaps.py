"""How long a stream waits for a token while an image is encoded, and while a prompt is computed.

Usage: python benchmarks/image_gaps.py [PLATFORM]
"""

import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import numpy as np

from engine import SamplingParams
from engine._settings import Settings
from engine.runtime.clients.blocking import updates
from engine.runtime.start import start_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENDLESS = SamplingParams(temperature=0, max_tokens=8000, ignore_eos=True)


def main(platform: str = "native") -> None:
    settings = Settings(model=MODEL, platform=platform, kv_cache_memory_bytes=2**29)
    engine = start_engine(settings)
    intake, chunk = engine.intake, settings.max_num_batched_tokens

    def prefill() -> None:
        ids = random.choices(range(1000), k=chunk - 1)
        list(updates(engine.loop, [intake.request(ids, SamplingParams(max_tokens=1))]))

    def encode() -> None:
        photo = np.random.default_rng().integers(0, 256, (1500, 2000, 3), np.uint8)
        expanded = intake.images.expand("<image>", [photo])
        ids = intake.tokenizer.encode(str(expanded.prompt), False)
        expanded.locate(ids).images[0].encode().result()

    def beside_a_stream(name: str, work: Callable[[], None]) -> None:
        stream = updates(engine.loop, [intake.request("Once", ENDLESS)])
        with closing(stream), ThreadPoolExecutor() as pool:
            next(stream)
            times, busy = [time.perf_counter()], pool.submit(work)
            for _ in stream:
                times.append(time.perf_counter())
                if busy.done():
                    break
            busy.result()
        gaps = np.diff(times) * 1000
        print(f"| {name} | {sum(gaps) / 1000:.1f} | {median(gaps):.0f} | {max(gaps):.0f} |")

    print("| Meanwhile | Seconds | Median gap, ms | Longest gap, ms |\n|---|---|---|---|")
    with closing(engine.loop):
        beside_a_stream("nothing", lambda: time.sleep(2))
        beside_a_stream(f"a prefill chunk of {chunk} tokens", prefill)
        beside_a_stream("the first image, which loads the tower", encode)
        beside_a_stream("another image", encode)


if __name__ == "__main__":
    main(*sys.argv[1:])

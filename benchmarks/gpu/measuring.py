"""Clocks, the GPU's bandwidth and matmul FLOP/s, and the targets."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property

import torch
import triton

_CALLS_IN_A_GRAPH = 10
_REPLAYS = 10


class Benchmark:
    def __init__(self, platform: str, simulate: bool, rounds: int) -> None:
        self.platform, self.simulate, self.rounds = platform, simulate, rounds
        self.device = torch.device("cpu" if simulate else "cuda")
        self._targets: list[tuple[str, float, float]] = []

    def heading(self) -> str:
        name = "SIMULATED at toy sizes: no figure says anything about a GPU"
        return (
            f"# {self.platform}, {name if self.simulate else torch.cuda.get_device_name()}\n\n"
            f"torch {torch.__version__}, Triton {triton.__version__}, bfloat16, medians of "
            f"{self.rounds}. Measured bandwidth: {self.bandwidth / 1e9:.0f} GB/s."
        )

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second: the better of reading and of copying far more than any cache holds."""
        source = torch.ones(1 << (20 if self.simulate else 29), device=self.device)
        target = torch.empty_like(source)
        copying = self.kernel_seconds(lambda: torch.neg(source, out=target))
        return source.nbytes / min(self.kernel_seconds(source.sum), copying / 2)

    @cached_property
    def matmul_flops(self) -> float:
        """FLOP a second, of BLAS on large bfloat16 matrices. Zeros would run cooler and faster."""
        size = 64 if self.simulate else 8192
        a, b, out = torch.randn(3, size, size, device=self.device, dtype=torch.bfloat16)
        return 2 * size**3 / self.kernel_seconds(lambda: torch.mm(a, b.T, out=out))

    def seconds(self, run: Callable[[], object]) -> float:
        """The median time of a call that waits for its own result."""
        times = []
        for _ in range(self.rounds):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def kernel_seconds(self, run: Callable[[], object]) -> float:
        """The device's time for a call, taken from a graph so that Python's is left out."""
        if self.simulate:
            return self.seconds(run)
        torch.cuda.synchronize()
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            run()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(_CALLS_IN_A_GRAPH):
                run()

        def replay() -> None:
            for _ in range(_REPLAYS):
                graph.replay()
            torch.cuda.synchronize()

        replay()
        return self.seconds(replay) / (_REPLAYS * _CALLS_IN_A_GRAPH)

    def target(self, name: str, found: float, wanted: float) -> None:
        self._targets.append((name, found, wanted))

    def report_targets(self) -> bool:
        """Those since the last call. Returns whether none was missed."""
        targets, self._targets = self._targets, []
        print("\n| Target | Wanted | Found | Verdict |\n|---|---|---|---|")
        for name, found, wanted in targets:
            verdict = "simulated" if self.simulate else "met" if found >= wanted else "MISSED"
            print(f"| {name} | {wanted:.2f} | {found:.2f} | {verdict} |")
        return self.simulate or all(found >= wanted for _, found, wanted in targets)

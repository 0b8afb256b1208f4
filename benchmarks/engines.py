"""Each engine in a process of its own, and the peers' environments and converted models."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from huggingface_hub import snapshot_download

RUNNERS = Path(__file__).parent / "runners"
HOME = Path(os.environ.get("PEERS_DIR") or Path(__file__).parents[1] / ".nox" / "peers")
PEER_PACKAGES = {
    "OpenVINO GenAI": ["openvino-genai==2026.4.1.0", "optimum-intel[openvino]", "torch==2.13.0"],
    # It is compiled here, for this CPU.
    "llama.cpp": ["llama-cpp-python==0.3.38", "gguf", "ml-dtypes", "safetensors"],
}
# With one of these for `bits`, this engine and llama.cpp run the same file. Each has so many bits.
GGUF_TYPES = {"Q8_0": 8.5, "Q4_K_M": 4.9}
# OpenVINO sends no telemetry where CI is true.
ENVIRONMENT = {**os.environ, "CI": "true"}


class EngineProcess:
    """`name` is a platform of this engine, or a peer."""

    def __init__(
        self, name: str, model: str, bits: int | str, lookup: bool, dtype: str | None = None
    ) -> None:
        self.name, self._model = name, model
        self._dtype = dtype or ("float32" if bits == 32 else "auto")
        python, runner, path = prepared(name, model, bits)
        self._command = [python, RUNNERS / runner, path, str(bits), str(lookup)]
        self._compile_cache = tempfile.TemporaryDirectory()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (it lives as long as the process)
        self.seconds_to_first_token = self._start()

    def restart(self) -> float:
        """The seconds to the first token, with whatever the last start left on disk."""
        self._process.communicate()
        return self._start()

    def _start(self) -> float:
        start = time.perf_counter()
        self._process = subprocess.Popen(
            self._command,
            env={
                **ENVIRONMENT,
                "ENGINE_PLATFORM": self.name,
                "ENGINE_CACHE_DIR": self._compile_cache.name,
                "TOKENIZER": self._model,
                "DTYPE": self._dtype,
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.generate([[1000, 1001, 1002, 1003]], 1)
        return time.perf_counter() - start

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, list[list[int]]]:
        """The seconds that it took, and the outputs."""
        print(json.dumps([prompts, tokens]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self.name} failed:\n{self._log.read()[-3000:]}")
        answer = json.loads(line)
        assert list(map(len, answer["outputs"])) == [tokens] * len(prompts), self.name
        return answer["seconds"], answer["outputs"]

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    def close(self) -> None:
        self._process.communicate()
        self._compile_cache.cleanup()


def prepared(name: str, model: str, bits: int | str) -> tuple[Path, str, Path]:
    """The engine's Python, its runner, and the model in its format."""
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    if name not in PEER_PACKAGES:
        runner = "run_transformers.py" if name == "transformers" else "run_engine.py"
        path = prepared("llama.cpp", model, bits)[2] if bits in GGUF_TYPES else folder
        return Path(sys.executable), runner, path
    slug = re.sub(r"\W", "", name.lower())
    python, target = (
        _environment(HOME / slug, PEER_PACKAGES[name]),
        HOME / f"{slug}-{folder.name}-{bits}{'.gguf' * (bits in GGUF_TYPES)}",
    )
    draft = target.with_suffix(".draft")
    if name == "llama.cpp":
        runner, convert = "run_llamacpp.py", [RUNNERS / "write_gguf.py", folder, str(bits), draft]
    else:
        runner = "run_genai.py"
        convert = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", folder]
        convert += ["--task", "text-generation-with-past", "--weight-format"]
        convert += [{32: "fp32", 16: "fp16"}.get(bits, f"int{bits}"), draft]
        # Its groups of 128 do not divide every model's width.
        convert += ["--group-size-fallback", "adjust"] * (bits == 4)
    if not target.exists():
        subprocess.run([python, *convert], check=True, env=ENVIRONMENT, stdout=sys.stderr)
        draft.rename(target)
    return python, runner, target


def _environment(folder: Path, packages: list[str]) -> Path:
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != str(packages):
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", *packages], check=True, stdout=sys.stderr)
        # optimum brings it for images, and its wheel fails to import beside a CPU build of torch.
        subprocess.run([python, "-m", "pip", "uninstall", "-qqy", "torchvision"], check=True)
        stamp.write_text(str(packages))
    return python

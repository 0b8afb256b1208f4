"""The compile cache: graphs and their weights, with atomic writes, checksums and LRU eviction.

What is kept is the input of `compile_model`, not its export. An export leaves out the head sizes
of PagedAttention, so OpenVINO 2026.5 refuses to import it.
"""

import json
import logging
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine_openvino._openvino import ov

_log = logging.getLogger("engine.openvino")
_ENTRY = "openvino"
_GRAPH, _WEIGHTS, _RUNTIME_INFO = "model.xml", "model.bin", "runtime_info.json"
_CHECKSUMS = "checksums"
# Each entry holds a model's weights.
_KEPT_ENTRIES = 4


def load(core: Any, cache_dir: Path) -> Any:
    """The model that was saved there, or None."""
    entry = cache_dir / _ENTRY
    try:
        if not entry.is_dir():
            return None
        if (entry / _CHECKSUMS).read_bytes() != _checksums(entry):
            raise OSError("its files are damaged")
        model = _read(core, entry)
    except (OSError, RuntimeError) as error:
        _log.warning("Building the model again, since %s is unusable: %s", entry, error)
        return None
    # Marks it as recently used. A read-only cache still works.
    with suppress(OSError):
        entry.touch()
    return model


def save(core: Any, model: Any, cache_dir: Path) -> Any:
    """Returns the model as `load` would, or unchanged if it cannot be written.

    Loaded weights are a mapped file, so the system can drop them once the kernels have packed
    their own copy.
    """
    entry = cache_dir / _ENTRY
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f"{_ENTRY}-", dir=cache_dir, ignore_cleanup_errors=True
        ) as partial:
            _write(model, Path(partial))
            model = _read(core, Path(partial))
            shutil.rmtree(entry, ignore_errors=True)
            Path(partial).rename(entry)
    except (OSError, RuntimeError) as error:
        _log.warning("The model is not cached, since %s cannot be written: %s", cache_dir, error)
    # Another process may be pruning too.
    with suppress(OSError):
        _prune(cache_dir.parent)
    return model


def _write(model: Any, folder: Path) -> None:
    ov.save_model(model, folder / _GRAPH, compress_to_fp16=False)
    # OpenVINO's format drops the runtime info that was set from Python.
    infos = {
        node.get_friendly_name(): {key: value.value for key, value in info.items()}
        for node in model.get_ops()
        if len(info := node.get_rt_info())
    }
    (folder / _RUNTIME_INFO).write_text(json.dumps(infos))
    (folder / _CHECKSUMS).write_bytes(_checksums(folder))


def _read(core: Any, folder: Path) -> Any:
    model = core.read_model(folder / _GRAPH)
    infos = json.loads((folder / _RUNTIME_INFO).read_bytes())
    for node in model.get_ops():
        for key, value in infos.get(node.get_friendly_name(), {}).items():
            node.get_rt_info()[key] = value
    return model


def _prune(root: Path) -> None:
    """Drops the least recently used entries, and partial ones that killed processes left."""
    entries = [path.parent for path in root.glob(f"{'[0-9a-f]' * 32}/{_ENTRY}*/{_WEIGHTS}")]
    for entry in sorted(entries, key=lambda path: path.stat().st_mtime_ns)[:-_KEPT_ENTRIES]:
        shutil.rmtree(entry)
        with suppress(OSError):
            entry.parent.rmdir()


def _checksums(folder: Path) -> bytes:
    return repr([_crc(folder / name) for name in (_GRAPH, _WEIGHTS, _RUNTIME_INFO)]).encode()


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc

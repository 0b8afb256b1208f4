"""Writes a working plugin for a pretend device, for an author to turn into a real one."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_LONGEST_NAME = 20
_TAKEN = {"cpu": "it is the built-in one", "conformance": "its package would replace this kit"}
# Where each template in `files` is written to. Those end in `.in`, so that no tool reads them.
_SHARED_PATHS = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "gitignore": ".gitignore",
    "ci.yml": ".github/workflows/ci.yml",
    "conformance.toml": "src/$package/conformance.toml",
    "tests.py": "tests/test_$package.py",
}


class _Kind(NamedTuple):
    paths: dict[str, str]
    requirements: tuple[str, ...]
    guide: str


_KINDS = {
    "torch": _Kind(
        paths={
            "platform.py": "src/$package/__init__.py",
            "attention.py": "src/$package/_attention.py",
        },
        requirements=("numpy>=2", "torch>=2.9"),
        guide="writing-a-plugin.md",
    ),
    "numpy": _Kind(
        paths={
            "numpy/platform.py": "src/$package/__init__.py",
            "numpy/attention.py": "src/$package/_attention.py",
            "numpy/compiler.py": "src/$package/_compiler.py",
            "numpy/ops.py": "src/$package/_ops.py",
        },
        requirements=("numpy>=2",),
        guide="writing-a-plugin-without-torch.md",
    ),
}


def write_plugin(name: str, folder: Path, tensors: str = "torch") -> None:
    """Write the plugin for the platform `name`, with `folder` as its root."""
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{name!r} cannot name a platform. Use up to {_LONGEST_NAME} lowercase letters, digits "
            "and single dashes or underscores, starting with a letter, as in acme."
        )
    if name in _TAKEN:
        raise ValueError(f"{name} cannot name a platform: {_TAKEN[name]}. Choose another name.")
    if tensors not in _KINDS:
        raise ValueError(f"There is no template for {tensors!r}. Choose {' or '.join(_KINDS)}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use. Choose another folder, or empty this one.")
    kind, words = _KINDS[tensors], re.split("[-_]", name)
    names = {
        "name": name,
        "package": "_".join(["engine", *words]),
        "distribution": "-".join(["engine", *words]),
        "Name": "".join(map(str.capitalize, words)),
        "NAME": "_".join(words).upper(),
        "requirements": "\n    ".join(f'"{each}",' for each in kind.requirements),
        "guide": kind.guide,
    }
    for source, target in (_SHARED_PATHS | kind.paths).items():
        text = (files(__name__) / "files" / f"{source}.in").read_text(encoding="utf-8")
        path = folder / Template(target).substitute(names)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(names), encoding="utf-8")

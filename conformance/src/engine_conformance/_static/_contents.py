"""Files that the plugin needs and that its wheel lacks."""

import ast
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path

import pathspec

from engine_conformance._results import Finding
from engine_conformance._static._source import Source
from engine_conformance._wheel import Wheel

CHECK = "static.wheel-contents"
_FIX = "Have the build include it: an __init__.py for a folder of code, package data for the rest."
# Leftovers, and what is needed to build or develop a package but not to run it.
_NOT_SHIPPED = pathspec.GitIgnoreSpec.from_lines(
    [
        *(".*", "__pycache__/", "*.egg-info/", "*~", "*.orig", "*.rej", "*.log", "*.o"),
        *("*.md", "*.rst", "*.pyi", "py.typed", "tests/", "test_*.py", "conftest.py"),
        *("*.pyx", "*.pxd", "CMakeLists.txt", "Makefile", "csrc/"),
    ]
)


def left_out(wheel: Wheel, source: Path) -> Iterator[Finding]:
    """Compare each package with its folder in the sources.

    Files that git ignores count too: a careless pattern is one way to lose data from a wheel.
    """
    shipped = set(wheel.files)
    for package in sorted(wheel.packages):
        prefix = package.replace(".", "/")
        if folder := _source_folder(source, prefix, shipped):
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder).as_posix()
                file = f"{prefix}/{name}"
                if path.is_file() and file not in shipped and not _NOT_SHIPPED.match_file(name):
                    yield Finding(
                        check=CHECK,
                        expected="the wheel has every file of the package's sources",
                        found=f"{file} is in the sources and not in the wheel",
                        fix=_FIX,
                        file=file,
                    )


def _source_folder(source: Path, prefix: str, shipped: set[str]) -> Path | None:
    """The folder of that name which has the most of the wheel's files."""
    counts = {}
    for parent, folders, _ in os.walk(source):
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and name not in ("build", "dist", "site-packages")
        ]
        if Path(parent, prefix).is_dir():
            counts[Path(parent, prefix)] = sum(Path(parent, file).exists() for file in shipped)
    return max(counts, key=counts.__getitem__, default=None)


def missing_data(wheel: Wheel, sources: Mapping[str, Source]) -> Iterator[Finding]:
    """Paths that the code builds from its own location, which needs no sources to compare."""
    for source in sources.values():
        for node in source.every(ast.BinOp, ast.Call):
            path = _path(source, node)
            if path is None or not wheel.owns(path.replace("/", ".")):
                continue
            outer = source.parents[node]
            longer = isinstance(outer, ast.BinOp) and _path(source, outer)
            if not longer and not (wheel.root / path).exists():
                yield source.finding(
                    node,
                    CHECK,
                    expected="the wheel has each file that its code reads",
                    found=f"the wheel has no {path}",
                    fix=_FIX,
                )


def _path(source: Source, node: ast.AST, depth: int = 0) -> str | None:
    """The place in the wheel that an expression stands for, if it is known."""

    def beneath(base: ast.AST, *parts: ast.AST | str) -> str | None:
        start = _path(source, base, depth + 1) if depth < 12 else None
        texts = [part if isinstance(part, str) else source.text(part) for part in parts]
        if start is None or None in texts:
            return None
        return posixpath.normpath(posixpath.join(start, *filter(None, texts)))

    match node:
        case ast.Name(id="__file__"):
            return source.file
        case ast.Name() if value := source.assigned(node):
            return beneath(value)
        case ast.Attribute(attr="parent"):
            return beneath(node.value, "..")
        case ast.BinOp(op=ast.Div()):
            return beneath(node.left, node.right)
        case ast.Call(func=ast.Attribute(value=base, attr="with_name"), args=[name]):
            return beneath(base, "..", name)
        case ast.Call(func=ast.Attribute(value=base, attr="joinpath" | "resolve" | "absolute")):
            return beneath(base, *node.args)
        case ast.Call(args=[first, *rest]):
            match source.qualified(node.func):
                case "pathlib.Path" | "os.path.join" | "os.path.abspath" | "os.path.realpath":
                    return beneath(first, *rest)
                case "os.path.dirname":
                    return beneath(first, "..")
                case "importlib.resources.files" if package := source.text(first):
                    return (source.package if package == source.name else package).replace(".", "/")
    return None


def start_up_files(wheel: Wheel) -> Iterator[Finding]:
    for file in wheel.files:
        if "/" not in file and file.endswith((".pth", "sitecustomize.py", "usercustomize.py")):
            yield Finding(
                check="static.side-effect",
                expected="installing the plugin changes no other program",
                found=f"{file} takes effect whenever Python starts",
                fix="Remove it, and do its work in the worker.",
                file=file,
            )

"""Imports and dotted names that point into the wheel's own packages and find nothing there."""

import ast
import re
from collections.abc import Iterator, Mapping

from engine_conformance._declarations import FILE_NAME
from engine_conformance._environment import top_level_modules
from engine_conformance._results import Finding
from engine_conformance._static._references import (
    is_reference,
    names_around,
    stands_among_references,
)
from engine_conformance._static._source import Source
from engine_conformance._wheel import Wheel, within

_DOTTED = r"[^\W\d]\w*(?:[.:][^\W\d]\w*)+"
_SETTINGS_FILES = (".json", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_SETTING = re.compile(
    rf"[:=,\[-]\s*[\"']?(?P<value>{_DOTTED})(?=[\"']|\s*$)|\b(?P<key>\w+)(?=[\"']?\s*[:=])"
)
# `package.json` is a file's name, and `package.org` a host's.
_NOT_ATTRIBUTES = re.compile(
    r"\.(py[ic]?|so|dll|dylib|exe|h|c|cpp|json|ya?ml|toml|cfg|ini|txt|md|log|csv|lock|sock|pid"
    r"|db|bin|pt|html|js|css|png|svg|zip|gz|com|org|io|ai|dev|net)$"
)
_NAMING_CALLS = re.compile(r"(get_?logger|init_logger|Logger|entry_points|ContextVar)$", re.I)
_FIX = (
    "Correct the name. If the sources have it, the build left it out: "
    "give its folder an __init__.py, or list it in the build's packages."
)


def missing_imports(wheel: Wheel, sources: Mapping[str, Source]) -> Iterator[Finding]:
    for source in sources.values():
        for item in source.imports:
            if not wheel.owns(item.module):
                continue
            absent = _absent(item.module, wheel, sources, is_module=True)
            absent = absent or _absent(item.dotted, wheel, sources)
            if absent and not source.only_for_typing(item.node) and not source.may_fail(item.node):
                yield source.finding(
                    item.node,
                    "static.import",
                    expected=f"{item.module} can be imported from the wheel",
                    found=absent,
                    fix=_FIX,
                )


def missing_dotted_names(wheel: Wheel, sources: Mapping[str, Source]) -> Iterator[Finding]:
    for name, file, line in _dotted_names(wheel, sources):
        dotted = name.replace(":", ".")
        if wheel.owns(dotted) and (absent := _absent(dotted, wheel, sources)):
            yield Finding(
                check="static.dotted-name",
                expected=f"{name} names something in the wheel",
                found=absent,
                fix=_FIX,
                file=file,
                line=line,
            )


def dotted_strings(source: Source) -> Iterator[tuple[ast.AST, str]]:
    """The strings that look like an object's name. Of `f"a.b.{c}"`, the part that is known."""
    imported = {item.node for item in source.imports}
    for node in source.every(ast.Constant, ast.JoinedStr, ast.BinOp):
        parent = source.parents[node]
        if isinstance(parent, ast.Expr | ast.JoinedStr | ast.BinOp) or parent in imported:
            continue
        call = source.parents[parent] if isinstance(parent, ast.keyword) else parent
        if isinstance(call, ast.Call) and _NAMING_CALLS.search(ast.unparse(call.func)):
            continue
        text = source.text(node)
        if text is None and isinstance(node, ast.JoinedStr):
            known = _with_placeholders(source, node, "\0")
            if re.fullmatch(r"[\w.:\0]+", known):
                text = known.partition("\0")[0].rpartition(".")[0]
        if text and re.fullmatch(_DOTTED, text) and not _NOT_ATTRIBUTES.search(text):
            yield node, text


def _dotted_names(
    wheel: Wheel, sources: Mapping[str, Source]
) -> Iterator[tuple[str, str, int | None]]:
    loggers = {
        source.text(call.args[0])
        for source in sources.values()
        for call in source.every(ast.Call)
        if call.args and source.qualified(call.func) == "logging.getLogger"
    }
    for source in sources.values():
        if source.name.endswith(("_pb2", "_pb2_grpc")):  # Its dotted names are protobuf's.
            continue
        for node, text in dotted_strings(source):
            if text in loggers or not wheel.owns(text.replace(":", ".")):
                continue
            # An f-string's end shows what it names, also where only its start is known.
            spelling = text if source.text(node) else _with_placeholders(source, node, "x")
            among_references = stands_among_references(wheel, source, node)
            if is_reference(spelling, names_around(source, node), among_references):
                yield text, source.file, getattr(node, "lineno", None)
    for file in wheel.files:
        if file.endswith(_SETTINGS_FILES) and not file.endswith(FILE_NAME):
            yield from _in_settings(wheel, file)
    file = f"{wheel.info}/entry_points.txt"
    for entry in wheel.distribution.entry_points:
        yield entry.value.partition("[")[0].replace(" ", ""), file, wheel.line_of(file, entry.value)


def _in_settings(wheel: Wheel, file: str) -> Iterator[tuple[str, str, int]]:
    key = ""
    lines = (wheel.root / file).read_text("utf-8", "replace").splitlines()
    for number, line in enumerate(lines, 1):
        for match in _SETTING.finditer(line):
            key, text = match["key"] or key, match["value"]
            if text and not _NOT_ATTRIBUTES.search(text) and is_reference(text, [key]):
                yield text, file, number


def _with_placeholders(source: Source, node: ast.AST, placeholder: str) -> str:
    """An f-string, with the placeholder for each part that is computed."""
    return "".join(source.text(part) or placeholder for part in ast.iter_child_nodes(node))


def _absent(
    dotted: str, wheel: Wheel, sources: Mapping[str, Source], is_module: bool = False
) -> str | None:
    """Says which part of the name is not in the wheel, if one is surely not."""
    module, *rest = dotted.split(".")
    while rest and f"{module}.{rest[0]}" in wheel.importable:
        module += f".{rest.pop(0)}"
    if not rest or (rest[0].startswith("__") and not is_module):
        return None
    file, source = wheel.modules.get(module, "/__init__.py"), sources.get(module)
    is_package = "/__init__." in file
    if module in wheel.modules and source is None:
        return None  # Compiled, so its contents are unknown.
    if _is_shared(module, wheel):
        return None
    if is_module and is_package:
        return f"the wheel has no module {module}.{rest[0]}"
    if source and (source.names is None or rest[0] in source.names):
        return None
    return f"the wheel has no {module}.{rest[0]}"


def _is_shared(folder: str, wheel: Wheel) -> bool:
    """Whether it lies in a namespace package that one of the requirements adds modules to."""
    top = folder.partition(".")[0]
    if within(folder, *wheel.modules):
        return False
    required = (re.split(r"[^\w.-]", text)[0] for text in wheel.distribution.requires or ())
    return any(top in top_level_modules(name) for name in required if name)

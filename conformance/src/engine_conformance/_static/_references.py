"""Whether a dotted string refers to a module or object, or is a label that only looks like one.

Metrics, loggers, spans and registry keys are often named after their package too. Nothing runs, so
the evidence is the string's spelling and the names around it.
"""

import ast
import re
from collections.abc import Iterable, Iterator

from engine_conformance._static._source import Source
from engine_conformance._wheel import Wheel

_CLASS = r"_?[A-Z]\w*[a-z]\w*"
_REFERENCE_WORDS = re.compile(
    r"import|resolve|locate|load|lazy|patch|mock|setattr|mod|module|package|library|plugin|class"
    r"|cls|qualname|fqn|path|target|factory|entry|entrypoint|callable|fn|func|function|hook"
    r"|handler|backend|impl"
)
_LABEL_WORDS = re.compile(
    r"key|label|tag|id|title|prefix|namespace|metric|counter|gauge|histogram|meter|timer|stat"
    r"|log|logger|span|scope|trace|tracer|profile|profiler|record|annotation|event|topic|group"
    r"|proto|protobuf|grpc|rpc"
)
# Code that asks whether a module is there expects that it may not be.
_PRESENCE_WORDS = re.compile(r"has|have|is|exist|available|installed|optional|try")
_PASSING_ON = ("dict", "list", "tuple", "set", "frozenset", "get", "getenv", "field")


def is_reference(text: str, names: Iterable[str], among_references: bool = False) -> bool:
    """`names` are those of the keywords, variables and functions around it, the nearest first."""
    if re.fullmatch(r"\w+:[a-z0-9_.:]+", text):  # How Prometheus names a metric.
        return False
    # `module:name`, a class, or a constant of a submodule.
    spelt_as_object = re.search(rf":|\.{_CLASS}(\.|$)|\.\w+\.[A-Z][A-Z\d_]+$", text)
    for name in names:
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
        if _has_any(words, _PRESENCE_WORDS):
            return False
        if _has_any(words, _LABEL_WORDS):
            # As in `metric_class = "acme.metrics.Latency"`.
            return bool(spelt_as_object) and _has_any(words, _REFERENCE_WORDS)
        if _has_any(words, _REFERENCE_WORDS):
            return True
    return bool(spelt_as_object) or among_references


def names_around(source: Source, node: ast.AST) -> Iterator[str]:
    """What the string is passed as, stored under or returned from, the nearest first."""
    for outer in source.ancestors(node):
        match outer:
            case ast.keyword(arg=str(name)):
                yield name
            case ast.Dict() if node in outer.values:
                entry = outer.keys[outer.values.index(node)]
                # The keys of a registry are data, as in {"log": "acme.ops.Log"}.
                if entry and (text := source.text(entry)) and _REFERENCE_WORDS.fullmatch(text):
                    yield text
            case ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[key, *_]) if node is key:
                yield "key"
                return
            case ast.Subscript() if node is outer.slice:
                yield "key"
                return
            case ast.Call() if node is not outer.func:
                yield (name := ast.unparse(outer.func).rpartition(".")[2])
                # What a call returns is something else, unless it is a collection or a default.
                if name not in _PASSING_ON:
                    return
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
                yield ast.unparse(target).rpartition(".")[2]
            case ast.arguments():
                positional = [*outer.posonlyargs, *outer.args][::-1]
                yield from (
                    parameter.arg
                    for parameter, default in (
                        *zip(positional, outer.defaults[::-1], strict=False),
                        *zip(outer.kwonlyargs, outer.kw_defaults, strict=True),
                    )
                    if default is node
                )
            case ast.Return():
                functions = (f for f in source.ancestors(outer) if isinstance(f, ast.FunctionDef))
                yield from [function.name for function in functions][:1]
        if isinstance(outer, ast.stmt):
            return
        node = outer


def stands_among_references(wheel: Wheel, source: Source, node: ast.AST) -> bool:
    """Whether it follows `-m`, precedes a class's name, or is in a table of the wheel's modules."""
    siblings = list(ast.iter_child_nodes(source.parents[node]))
    index = siblings.index(node)
    if index and source.text(siblings[index - 1]) == "-m":
        return True
    following = siblings[index + 1 : index + 2]
    if isinstance(source.parents[node], ast.Call | ast.Tuple) and any(
        re.fullmatch(r"[A-Z]\w+", source.text(other) or "") for other in following
    ):
        return True
    texts = (source.text(other) or "" for other in siblings if other is not node)
    return any("." in text and text in wheel.modules for text in texts)


def _has_any(words: Iterable[str], known: re.Pattern[str]) -> bool:
    return any(known.fullmatch(word) or known.fullmatch(word.removesuffix("s")) for word in words)

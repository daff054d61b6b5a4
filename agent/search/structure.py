"""How alike two problems' graphs are, read from their source, so that a whole store can be compared without torch.

A graph is reduced to its heavy operators (GEMMs, convolutions, norms, pools and reductions) and to which of them feeds
which. Those decide a kernel's design. Elementwise operators and views between them are looked through.
"""

import ast
import re
from functools import lru_cache

from evaluator.source.static import parse

# By an operator's name in lower case, without underscores.
_KINDS = {
    "transposed convolution": r"convtranspose\dd",
    "convolution": r"conv\dd|convolution",
    "gemm": r"linear|matmul|b?mm|addmm|baddbmm|einsum",
    "attention": r"scaleddotproductattention|multiheadattention",
    "row norm": r"(native)?(layer|rms)norm|normalize",
    "channel norm": r"(native)?(batch|group|instance)norm.*",
    "softmax": r"(log)?softmax|logsumexp|crossentropy(loss)?",
    "pool": r".*pool\dd",
    "reduction": r"sum|mean|var|std|varmean|amax|amin|norm|prod",
    "scan": r"cum(sum|prod|max|min)",
}
_MAINLOOPS = {"transposed convolution", "convolution", "gemm", "attention"}

Feature = tuple[str, ...]  # a kind of operator, or a producer's kind and its consumer's


def likeness(one: str, other: str) -> float:
    """From 0 to 1: the share of features that two problems have in common. Mainloops count three times."""
    ours, theirs = features(one), features(other)

    def weight(some: frozenset[Feature]) -> int:
        return sum(3 if len(feature) == 1 and feature[0] in _MAINLOOPS else 1 for feature in some)

    return weight(ours & theirs) / weight(ours | theirs)


@lru_cache(maxsize=256)
def features(source: str) -> frozenset[Feature]:
    try:
        found = _Graph(parse(source)).features
    except (SyntaxError, RecursionError):
        return frozenset([("unreadable",)])
    return frozenset(found or [("elementwise",)])


class _Graph:
    """Follows each `forward`. A value is the set of heavy operators that it comes from directly."""

    def __init__(self, tree: ast.Module) -> None:
        self.features: set[Feature] = set()
        self._values: dict[str, set[str]] = {}
        self._layers: dict[str, list[str]] = {}  # by attribute: the kinds in it, several for an nn.Sequential
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Attribute(ast.Name("self"), name)], value):
                    calls = [call for call in ast.walk(value) if isinstance(call, ast.Call)]
                    calls.sort(key=lambda call: (call.lineno, call.col_offset))
                    self._layers[name] = [kind for call in calls for kind in _kinds(call.func)]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == "forward":
                self._values = {}
                self._follow(node)

    def _follow(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return self._values.get(node.id, set())
        if isinstance(node, ast.Assign):
            sources = self._follow(node.value)
            names = [name.id for target in node.targets for name in ast.walk(target) if isinstance(name, ast.Name)]
            self._values |= dict.fromkeys(names, sources)
            return set()
        sources = set[str]().union(*map(self._follow, ast.iter_child_nodes(node)))
        for kind in self._applied(node):
            self.features |= {(kind,), *((source, kind) for source in sources)}
            sources = {kind}
        return sources

    def _applied(self, node: ast.AST) -> list[str]:
        match node:
            case ast.BinOp(op=ast.MatMult()):
                return ["gemm"]
            case ast.Call(ast.Attribute(ast.Name("self"), name)):
                return self._layers.get(name, [])
            case ast.Call(function):
                return _kinds(function)
        return []


def _kinds(function: ast.expr) -> list[str]:
    path = ast.unparse(function).removesuffix(".default")
    if overload := re.fullmatch(r"[\w.]*\baten\.(\w+)\.\w+", path):
        path = overload[1]
    name = path.rpartition(".")[2].lower().replace("_", "")
    return [kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)][:1]

"""Divides a captured graph into regions: pieces of about one block that a single kernel, or a few, could replace.

A region is a stretch of one run of `Flow`, so it is convex and has no effect outside itself. There are two steps.

1. Cut each run wherever at most one activation is alive. A residual or gated block then stays whole, and a plain
   chain falls into single operators. Values that serve many blocks, such as rotary tables, masks and a U-Net's skip
   connections, are not counted.
2. Join neighbouring pieces again, those deepest in the module tree first. Elementwise work joins the matmul or
   convolution before it, or else the one after it, and the layers of a small module join each other. A join is made
   for all equal pairs at once, and is refused where it would make one copy of a repeated block differ from the rest.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

from torch import fx

from agent.graph.regions_flow import MOST_HEAVY, Flow

_MOST_NODES = 150
_MOST_HEAVY_JOINED = 6


@dataclass(frozen=True, eq=False)
class Place:
    """The nodes that compute one region at one point of a graph."""

    flow: Flow
    nodes: tuple[fx.Node, ...]

    @property
    def sources(self) -> list[fx.Node]:
        """The inputs and weights, in the order of their first use."""
        inside = set(self.nodes)
        return list(dict.fromkeys(o for node in self.nodes for o in self.flow.operands(node) if o not in inside))

    @property
    def outputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if any(user not in inside for user in self.flow.users[node])]


def divide(flow: Flow) -> list[Place]:
    joiner = _Joiner(flow)
    runs = joiner.join([[joiner.piece(nodes) for nodes in _cut(flow, run)] for run in flow.runs])
    places = (Place(flow, trimmed(flow, piece.nodes)) for run in runs for piece in run)
    return [place for place in places if place.nodes]


def module_calls(node: fx.Node) -> tuple[str, ...]:
    """The calls of modules that the node lies in, outermost first."""
    return tuple(node.meta.get("nn_module_stack", ()))


def common_start(paths: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    levels = zip(*paths, strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _cut(flow: Flow, run: list[fx.Node]) -> Iterator[list[fx.Node]]:
    alive = _alive_before(flow, run)
    cuts = [0, *(index for index in range(1, len(run)) if alive[index] <= 1), len(run)]
    waiting = list(pairwise(cuts))[::-1]
    while waiting:
        start, end = waiting.pop()
        too_large = end - start > _MOST_NODES or sum(flow.steps[node].heavy for node in run[start:end]) > MOST_HEAVY
        cut = min(range(start + 1, end), key=lambda index: (alive[index], abs(2 * index - start - end)), default=None)
        if too_large and cut and math.isfinite(alive[cut]):
            waiting += [(cut, end), (start, cut)]
        else:
            yield run[start:end]


def _alive_before(flow: Flow, run: list[fx.Node]) -> list[float]:
    """For each node, how many activations a cut just before it would sever. Infinite where no cut can be made."""
    index = {node: number for number, node in enumerate(run)}
    alive = [0.0] * len(run)

    def count(first: int, last: int, weight: float) -> None:
        for number in range(first + 1, last + 1):
            alive[number] += weight

    for value in {operand for node in run for operand in flow.operands(node)}:
        uses = [index[user] for user in flow.users[value] if user in index]
        first, step = index.get(value, uses[0]), flow.steps[value]
        if value in index and step.dtype is None:  # a tuple stays with the nodes that take it apart
            count(first, uses[-1], math.inf)
        elif value in index or (step.is_float and not flow.is_weight(value)):
            is_far = flow.heavy_before[run[uses[-1]]] - flow.heavy_before[run[first]] > MOST_HEAVY
            if not is_far and not _serves_repeats(flow, value):
                count(first, uses[-1], 1)
    for node in run:
        for base in flow.overwrites(node):
            count(index.get(base, 0), index[node], math.inf)
    return alive


def _serves_repeats(flow: Flow, value: fx.Node) -> bool:
    """The same call takes the value again after other layers, as happens to a mask. Not so with q, k and v."""
    latest: dict[Hashable, int] = {}
    own = 0  # the heavy operators among its users so far
    for user in flow.users[value]:
        others, call = flow.heavy_before[user] - own, _call_kind(flow, user)
        if latest.get(call, others) < others:
            return True
        latest[call], own = others, own + flow.steps[user].heavy
    return False


def _call_kind(flow: Flow, node: fx.Node) -> Hashable:
    def kind(operand: fx.Node) -> Any:
        return flow.steps[operand].shape, flow.steps[operand].dtype

    return node.target, repr(fx.node.map_arg((node.args, node.kwargs), kind))  # type: ignore[arg-type]


def trimmed(flow: Flow, nodes: list[fx.Node]) -> tuple[fx.Node, ...]:
    """Without the views that only serve later nodes, and without any that would return part of an input."""
    kept = set(nodes)
    leaving: set[fx.Node] = set()
    for node in reversed(nodes):
        if flow.is_view(node):
            inner_users = [user for user in flow.users[node] if user in kept]
            returns_input = flow.base[node] not in kept and (len(inner_users) < len(flow.users[node]))
            if not inner_users or returns_input:
                kept.remove(node)
                leaving.add(node)
    # The items of a tuple that has left, such as the chunks of an input, follow it.
    kept -= {node for node in kept if any(o in leaving and flow.steps[o].dtype is None for o in flow.operands(node))}
    return tuple(node for node in nodes if node in kept)


@dataclass(frozen=True)
class _Piece:
    nodes: list[fx.Node]
    kind: int  # equal for pieces that make the same calls on the same shapes
    heavy: int
    is_block: bool  # it has a heavy operator inside a branch, as a residual block does
    only_views: bool

    @property
    def is_bare(self) -> bool:
        """A matmul or convolution with no epilogue yet."""
        return self.heavy > 0 and len(self.nodes) == 1


class _Joiner:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._kinds: dict[Hashable, int] = {}
        self._heavy_in: Counter[tuple[str, ...]] = Counter()
        for node, step in flow.steps.items():
            for depth in range(len(calls := module_calls(node)) + 1):
                self._heavy_in[calls[:depth]] += step.heavy

    def piece(self, nodes: list[fx.Node], is_block: bool | None = None) -> _Piece:
        flow = self._flow
        kind = self._kinds.setdefault(tuple(_call_kind(flow, node) for node in nodes), len(self._kinds))
        heavy = sum(flow.steps[node].heavy for node in nodes)
        if is_block is None:
            uses = Counter(operand for node in nodes for operand in flow.operands(node))
            is_block = heavy > 0 and max(uses.values(), default=0) > 1
        return _Piece(nodes, kind, heavy, is_block, all(map(flow.is_view, nodes)))

    def join(self, runs: list[list[_Piece]]) -> list[list[_Piece]]:
        while kinds := self._next_join(runs):
            runs = [self._joined(run, kinds) for run in runs]
        return runs

    def _joined(self, run: list[_Piece], kinds: tuple[int, int]) -> list[_Piece]:
        joined: list[_Piece] = []
        for piece in run:
            if joined and (joined[-1].kind, piece.kind) == kinds and self._feeds(joined[-1], piece):
                first = joined.pop()
                piece = self.piece(first.nodes + piece.nodes, first.is_block or piece.is_block)
            joined.append(piece)
        return joined

    def _feeds(self, first: _Piece, second: _Piece) -> bool:
        start = self._flow.position[first.nodes[0]]
        sources = (operand for node in second.nodes for operand in self._flow.operands(node))
        return any(self._flow.position[source] >= start and source in first.nodes for source in sources)

    def _next_join(self, runs: list[list[_Piece]]) -> tuple[int, int] | None:
        counts = Counter(piece.kind for run in runs for piece in run)
        pairs: dict[tuple[int, int], list[tuple[_Piece, _Piece]]] = defaultdict(list)
        before_light: Counter[int] = Counter()
        for first, second in (pair for run in runs for pair in pairwise(run)):
            if self._feeds(first, second):
                pairs[first.kind, second.kind].append((first, second))
                before_light[first.kind] += not second.heavy

        ranked = []
        for order, (kinds, found) in enumerate(pairs.items()):
            first, second = found[0]
            module = min(
                (common_start([module_calls(a.nodes[-1]), module_calls(b.nodes[0])]) for a, b in found), key=len
            )
            all_firsts, all_seconds = (len(found) == counts[kind] for kind in kinds)
            if len(first.nodes) + len(second.nodes) > _MOST_NODES or (second.only_views and not first.only_views):
                continue
            if first.kind == second.kind:  # elementwise steps of one forward(), but not the copies of a block
                rank = 0 if not first.heavy and all(module_calls(node) == module for node in first.nodes) else None
            elif not second.heavy and (before_light[first.kind] == counts[first.kind] or first.is_bare):
                rank = 0
            elif not first.heavy:
                rank = 1 if all_seconds else None
            else:
                is_small = self._heavy_in[module] <= _MOST_HEAVY_JOINED and not (first.is_block and second.is_block)
                rank = 2 if is_small and all_firsts and all_seconds else None
            if rank is not None:
                ranked.append((-len(module), rank, order, kinds))
        return min(ranked)[-1] if ranked else None

"""Names a region's sizes: its axes, which differ between the examples, and its constants."""

from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter

from agent.graph.regions import Place

Shape = tuple[int, ...]
Sample = tuple[Shape, ...]  # the shapes of a region's inputs in one call

_IMAGE_OPERATORS = ("conv", "pool", "batch_norm", "group_norm", "instance_norm", "interpolate")
_IMAGE_DIMENSIONS = {3: ["length"], 4: ["height", "width"], 5: ["depth", "height", "width"]}
_SEQUENCE_DIMENSIONS = {
    2: ["features"],
    3: ["length", "features"],
    4: ["heads", "length", "head_size"],
}
_WIDTHS = ("features", "channels", "head_size", "hidden")


class Unprintable(Exception):
    """The region can't be written as a problem. The message says why."""


def expression_of(size: Any) -> sympy.Expr:
    """Of a size as Dynamo traced it."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(size)


def traced_shape(node: fx.Node) -> list[sympy.Expr]:
    return [expression_of(size) for size in node.meta["example_value"].shape]


def unused_name(name: str, taken: Any) -> str:
    return next(each for each in (name, *(f"{name}{n}" for n in range(2, len(taken) + 3))) if each not in taken)


class Sizes:
    """`samples` begin with the stated one. Dynamo's symbols say how the varying sizes depend on each other."""

    def __init__(self, place: Place, inputs: list[fx.Node], samples: Sequence[Sample]) -> None:
        self.constants: dict[str, int] = {}
        self.axes: dict[str, tuple[int, int]] = {}
        self.read_from: dict[str, tuple[fx.Node, int]] = {}  # where forward() finds each of them
        self._place, self._inputs, self._samples = place, inputs, samples
        self._series: dict[Any, Shape] = {}  # by the symbol of an axis or by an expression in such
        self._bindings: list[tuple[sympy.Expr, sympy.Expr]] = []
        self._shapes: dict[fx.Node, list[Any]] = {node: [None] * len(samples[0][n]) for n, node in enumerate(inputs)}
        self._roles = {node: self._roles_of(node) for node in inputs}
        self._unchanging = self._unchanging_symbols()

        dimensions = [(node, dim) for node in inputs for dim in range(len(self._shapes[node]))]
        varying = [each for each in dimensions if len(set(self._series_of(*each))) > 1]
        for node, dim in sorted(varying, key=lambda each: sympy.count_ops(traced_shape(each[0])[each[1]])):
            self._shapes[node][dim] = self._axis(node, dim)
        for node, dim in dimensions:
            if self._shapes[node][dim] is None:
                self._shapes[node][dim] = self._input_constant(node, dim)
        order = [str(size) for node in inputs for size in self._shapes[node]]
        self.constants = dict(sorted(self.constants.items(), key=lambda item: order.index(item[0])))

    def shape_of(self, node: fx.Node) -> list[str]:
        return [_text(size) for size in self._shapes[node]]

    def width(self, size: int, role: str) -> str:
        """The constant for a dimension of a weight."""
        if size == 1:
            return "1"
        known = (name for name, value in self.constants.items() if value == size and name not in self.axes)
        return next((name for name in known if name.startswith((*_WIDTHS, role))), None) or self._add(role, size)

    def limit(self, series: Shape) -> str:
        """An upper bound for indices, given its value in each of this place's calls."""
        calls = self._place.flow.graph.calls
        for node in self._inputs if len(set(series)) > 1 else ():
            for dim, size in enumerate(self._shapes[node]):
                if tuple(call.steps[node].shape[dim] for call in calls) == series:
                    return _text(size)
        known = (name for name, value in self.constants.items() if value == min(series) and name not in self.axes)
        return next((name for name in known if name != "batch_size"), str(min(series)))

    def leading(self, shape: Shape, dim: int) -> str | None:
        """For a literal size in a reshape that keeps the first input's leading dimensions, the name of that one."""
        if not self._inputs:
            return None
        first = self._inputs[0]
        own = self._place.flow.steps[first].shape
        if dim < len(own) - 1 and shape[: dim + 1] == own[: dim + 1] and traced_shape(first)[dim].is_number:
            return name if (name := _text(self._shapes[first][dim])) in self.read_from else None
        return None

    def in_forward(self, size: Any, earlier: Sequence[fx.Node]) -> str:
        """A traced size, from the inputs' shapes or, failing that, from those of the `earlier` results."""
        tensors = [node for node in earlier if self._place.flow.steps[node].dtype is not None]
        providers = ((node, dim, own) for node in tensors for dim, own in enumerate(traced_shape(node)))
        while self._unknowns(known := self._rewritten(expression_of(size))):
            node, dim, own = next(providers, (None, 0, None))
            if node is None:
                raise Unprintable("it uses a size that varies, and that none of its inputs has")
            if self._unknowns(self._rewritten(own)) & self._unknowns(known):
                name = unused_name("size", {*self.read_from, *self.constants})
                self.read_from[name] = node, dim
                self._bind(own, sympy.Symbol(name, integer=True, positive=True))
        return _text(known)

    def _series_of(self, node: fx.Node, dim: int) -> Shape:
        return tuple(sample[self._inputs.index(node)][dim] for sample in self._samples)

    def _axis(self, node: fx.Node, dim: int) -> sympy.Expr:
        traced, series = traced_shape(node)[dim], self._series_of(node, dim)
        size = next((known for known, other in self._series.items() if other == series), None)
        if size is None and self._evaluated(derived := self._rewritten(traced)) == series:
            size = derived
        if size is None:
            name = self._add(self._roles[node][dim], series[0])
            self.axes[name], self.read_from[name] = (min(series), max(series)), (node, dim)
            size = sympy.Symbol(name, integer=True, positive=True)
        self._series[size] = series
        self._bind(traced, size)
        return size

    def _evaluated(self, size: sympy.Expr) -> Shape | None:
        if self._unknowns(size):
            return None
        values = ({axis: self._series[axis][n] for axis in size.free_symbols} for n in range(len(self._samples)))
        return tuple(int(size.subs(each)) for each in values)

    def _bind(self, traced: sympy.Expr, size: sympy.Expr) -> None:
        """From now on, this expression in Dynamo's symbols is written as that size."""
        traced = traced.subs(self._bindings)
        unknowns = self._unknowns(traced)
        if len(unknowns) == 1 and not self._unknowns(rest := traced - next(iter(unknowns))):
            self._bindings.append((unknowns.pop(), size - rest))
        elif unknowns:
            self._bindings.append((traced, size))

    def _rewritten(self, traced: sympy.Expr) -> sympy.Expr:
        return traced.subs(self._bindings).subs(self._unchanging)

    def _unknowns(self, size: sympy.Expr) -> set[sympy.Symbol]:
        return {symbol for symbol in size.free_symbols if symbol.name not in self.read_from}

    def _unchanging_symbols(self) -> dict[sympy.Expr, int]:
        graph, found = self._place.flow.graph, {}
        for node in graph.module.graph.find_nodes(op="placeholder"):
            numbers = {call.steps[node].number for call in graph.calls}
            if isinstance(size := node.meta.get("example_value"), torch.SymInt) and len(numbers) == 1:
                found[expression_of(size)] = numbers.pop()
        return {symbol: number for symbol, number in found.items() if symbol.is_Symbol and number is not None}

    def _input_constant(self, node: fx.Node, dim: int) -> sympy.Expr:
        size, role = self._series_of(node, dim)[0], self._roles[node][dim]
        if size == 1 and (role != "batch_size" or "batch_size" in self.axes):
            return sympy.Integer(1)
        alike = [name for name, value in self.constants.items() if value == size and name not in self.axes]
        same_role = [name for name in alike if name.startswith(role)]
        # The first input's own dimensions are independent, however equal. Later inputs follow it.
        name = next(iter(same_role + (alike[::-1] if node is not self._inputs[0] else [])), None)
        if name is None and size == 1 and node is not self._inputs[0]:
            return sympy.Integer(1)
        name = name or self._add(role, size)
        self.read_from.setdefault(name, (node, dim))
        return sympy.Symbol(name, integer=True, positive=True)

    def _add(self, role: str, value: int) -> str:
        name = unused_name(role, self.constants)
        self.constants[name] = value
        return name

    def _roles_of(self, node: fx.Node) -> list[str]:
        flow, rank = self._place.flow, len(self._shapes[node])
        if any(part in str(each.target) for each in self._place.nodes for part in _IMAGE_OPERATORS) and rank > 2:
            roles = ["channels", *_IMAGE_DIMENSIONS.get(rank, [])]
        elif flow.steps[node].is_float:
            roles = _SEQUENCE_DIMENSIONS.get(rank, [])
        else:
            roles = ["heads", "length", "length"] if rank == 4 else ["length"] * (rank - 1)
        return ["batch_size", *roles, *["size"] * rank][:rank]


def _text(size: sympy.Expr) -> str:
    return str(PythonPrinter().doprint(size))

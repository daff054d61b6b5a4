"""Gives each of a definition's axes a value, and each variable one a range.

A problem's AXES vary independently, while a definition's are tied by constraints. So an axis that equals an expression
becomes a derived constant, and one that must be at least as large as others is raised to them before it is used.
"""

import ast
import math
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, product

from agent.interop.definitions.expressions import evaluate, expression, names_in
from agent.interop.definitions.schema import Definition, UnsupportedError, Workload
from agent.interop.definitions.structure import indexed_axes, offset_totals, writes_through
from evaluator.limits import MIB
from evaluator.source.axes import Axes

_ELEMENTS = 64 * MIB  # what the variable axes may add to the tensors, where no workloads give ranges
_LONGEST_SEARCH = 2**16  # for the least value that meets a constraint


@dataclass
class Sizes:
    """The sizes of one definition, by its own names for them."""

    constants: dict[str, int]
    ranges: Axes = field(default_factory=dict)
    stated: dict[str, int] = field(default_factory=dict)  # of each axis that has a range
    derived: dict[str, ast.expr] = field(default_factory=dict)
    floors: dict[str, list[ast.expr]] = field(default_factory=dict)  # what an axis with a range is raised to
    workload: Workload | None = None  # the one whose sizes are stated

    @property
    def order(self) -> list[str]:
        """The derived and the raised axes, each after those that it depends on."""
        rules = {name: [rule] for name, rule in self.derived.items()} | self.floors
        graph = {name: sorted(set().union(*map(names_in, parts))) for name, parts in rules.items()}
        return [name for name in TopologicalSorter(graph).static_order() if name in rules]

    def at(self, size: dict[str, int]) -> dict[str, int]:
        values = self.constants | size
        for name in self.order:
            if name in self.derived:
                values[name] = int(evaluate(self.derived[name], values))
            else:
                values[name] = max(values[name], *(evaluate(floor, values) for floor in self.floors[name]))
        return values


def choose_sizes(definition: Definition, workloads: list[Workload]) -> Sizes:
    sizes = Sizes({name: axis.value or 0 for name, axis in definition.axes.items() if axis.type == "const"})
    try:
        others = _tie_axes(definition, workloads, sizes)
        free = [name for name in definition.variables if name not in sizes.derived]
        if workloads:
            sizes.ranges = {n: (min(w.axes[n] for w in workloads), max(w.axes[n] for w in workloads)) for n in free}
            by_size = sorted(workloads, key=lambda w: _elements(definition, sizes.at({n: w.axes[n] for n in free})))
            sizes.workload = by_size[len(by_size) // 2]
            sizes.stated = {name: sizes.workload.axes[name] for name in free}
        else:
            _guess_ranges(definition, free, sizes)
        for constraint in others:
            _narrow(sizes, constraint)
        sizes.at(sizes.stated)
    except (CycleError, ValueError) as error:
        cause = "they depend on each other" if isinstance(error, CycleError) else error
        raise UnsupportedError(f"its axes can't be worked out: {cause}") from None
    return sizes


def _tie_axes(definition: Definition, workloads: list[Workload], sizes: Sizes) -> list[ast.expr]:
    """Fills in the derived axes and the floors. Returns the constraints on axes that are neither."""
    for name, axis in definition.axes.items():
        if axis.type == "expr":
            if (rule := expression(axis.expression or "")) is None:
                raise ValueError(f"`{axis.expression}` is not an expression")
            sizes.derived[name] = (
                ast.Call(ast.Name("int"), [rule], []) if "/" in ast.unparse(rule).replace("//", "") else rule
            )
    stated = [node for text in definition.constraints or [] if (node := expression(text))]
    implied = [node for text in _implied(definition, workloads) if (node := expression(text))]
    implied = [node for node in implied if all(_holds(node, sizes.constants | w.axes) for w in workloads)]
    others = []
    for node in (node for node in stated + implied if names_in(node) <= definition.axes.keys()):
        if not _tie(node, definition, sizes) and node in stated:
            others.append(node)
    return others


def _tie(constraint: ast.expr, definition: Definition, sizes: Sizes) -> bool:
    match constraint:
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.GtE() as op], [rule]):
            pass
        case ast.Compare(rule, [ast.Eq() | ast.LtE() as op], [ast.Name(name)]):
            pass
        case _:
            return False
    if name not in definition.variables or name in sizes.derived:
        return False
    if isinstance(op, ast.Eq) and name not in sizes.floors:
        sizes.derived[name] = rule
    elif names_in(rule) - sizes.constants.keys() and not isinstance(op, ast.Eq):
        sizes.floors.setdefault(name, []).append(rule)
    else:
        return False
    try:
        return bool(sizes.order)
    except CycleError:  # it repeats what other constraints say
        if sizes.derived.pop(name, None) is None and sizes.floors[name].pop() and not sizes.floors[name]:
            del sizes.floors[name]
        return False


def _implied(definition: Definition, workloads: list[Workload]) -> list[str]:
    """What ragged and paged inputs need but no constraint states. Each counts only if no workload contradicts it."""
    totals, rules = offset_totals(definition), []
    lengths = {name: (definition.inputs[name].shape or [])[0] for name in totals}
    if "batch_size" in definition.variables:
        rules += [f"{length} == batch_size + 1" for length in dict.fromkeys(lengths.values())]
    pairs = [(totals[a], totals[b]) for a, b in pairwise(totals) if lengths[a] == lengths[b]]
    if len(workloads) > 1:
        rules += [f"{keys} == {queries}" for queries, keys in pairs]
    rules += [f"{total} >= {lengths[name]} - 1" for name, total in totals.items()]  # no sequence is empty
    rules += [f"{keys} >= {queries}" for queries, keys in pairs]  # under a causal mask, each query needs a key
    for name, tensor in definition.inputs.items():
        if writes_through(name) and tensor.shape and len(tensor.shape) == 1:
            rules += [f"{axis} >= {tensor.shape[0]}" for axis in indexed_axes(definition, name)]
    return rules


def _guess_ranges(definition: Definition, free: list[str], sizes: Sizes) -> None:
    def usual(name: str) -> tuple[int, int]:
        if any(definition.inputs[offsets].shape == [name] for offsets in offset_totals(definition)):
            return 2, 17
        if len(free) == 1:
            return 1, 4096
        return (1, 32) if any(word in name for word in ("batch", "head", "seqs")) else (1, 1024)

    def added(size: dict[str, int]) -> int:
        return _elements(definition, sizes.at(size)) - _elements(definition, sizes.at(lows))

    lows, highs = ({name: usual(name)[end] for name in free} for end in (0, 1))
    while added(highs) > _ELEMENTS and (large := [name for name in free if highs[name] > 8]):
        name = min(large, key=lambda name: (added(highs | {name: highs[name] // 2}), -highs[name]))
        highs[name] //= 2
    sizes.ranges = {name: (lows[name], highs[name]) for name in free}
    sizes.stated = {name: max(lows[name], highs[name] // 4) for name in free}


def _narrow(sizes: Sizes, constraint: ast.expr) -> None:
    """Keep to sizes that meet a constraint: by a higher low end where that is enough, or else by not varying."""
    axes = [name for name in sizes.ranges if name in _sources(sizes, constraint)]

    def met(size: dict[str, int]) -> bool:
        return _holds(constraint, sizes.at(sizes.stated | size))

    def met_throughout() -> bool:
        samples = [{low, min(low + 1, high), sizes.stated[n], high} for n in axes for low, high in [sizes.ranges[n]]]
        return all(met(dict(zip(axes, values, strict=True))) for values in product(*samples))

    if len(axes) == 1 and not met_throughout():
        name, (low, high) = axes[0], sizes.ranges[axes[0]]
        low = next((value for value in range(low, _LONGEST_SEARCH) if met({name: value})), low)
        sizes.ranges[name] = low, max(low, high)
        if not met({}):
            sizes.stated[name] = low
    if not met({}):
        raise ValueError(f"no size was found that meets `{ast.unparse(constraint)}`, so give --workloads")
    if not met_throughout():
        sizes.ranges |= {name: (sizes.stated[name],) * 2 for name in axes}


def _sources(sizes: Sizes, node: ast.expr) -> set[str]:
    names = names_in(node)
    return names.union(*(_sources(sizes, sizes.derived[name]) for name in names & sizes.derived.keys()))


def _holds(constraint: ast.expr, values: dict[str, int]) -> bool:
    try:
        return bool(evaluate(constraint, values))
    except ValueError:
        return True  # it is about more than sizes


def _elements(definition: Definition, values: dict[str, int]) -> int:
    shapes = [tensor.shape or [] for tensor in (definition.inputs | definition.outputs).values()]
    return sum(math.prod(values[axis] if axis in values else int(axis) for axis in shape) for shape in shapes)

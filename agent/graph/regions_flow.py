"""Sorts a captured graph's nodes into those that a region may hold, those that end one, and those that don't matter."""

import operator
from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from agent.graph.observation import Captured, public_name

MOST_HEAVY = 8  # matmuls, convolutions and attentions in one region


class Flow:
    """The data flow between a graph's tensors, without idle nodes such as dropout in eval mode.

    `runs` are the stretches of the graph that have no effect outside themselves, in program order. Nodes that compute
    sizes, or that only prepare masks and indices, lie in no run and interrupt none.
    """

    def __init__(self, graph: Captured, taken: Collection[fx.Node] = ()) -> None:
        self.graph, self.steps = graph, graph.steps
        self.position = {node: number for number, node in enumerate(graph.module.graph.nodes)}
        heavy = accumulate((self.steps[node].heavy for node in self.position), initial=0)
        self.heavy_before = dict(zip(self.position, heavy, strict=False))
        self._idle = {node for node in self.position if all(call.steps[node].idle for call in graph.calls)}
        self.users: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        self._nodes = self._find_live()
        self.base: dict[fx.Node, fx.Node] = {}  # the node that made the memory which a result lies in
        self.functional: set[fx.Node] = set()  # in-place nodes that equal their ordinary form
        self.boundaries: dict[fx.Node, str] = {}  # each with the reason
        self.written: set[fx.Node] = set()  # the bases that are overwritten
        self.runs: list[list[fx.Node]] = [[]]
        self._last_use: dict[fx.Node, int] = {}  # of each base, through any view of it that exists so far
        self._members: set[fx.Node] = set()
        for node in self._nodes:
            self._place(node, node in taken)
        self.runs = [run for run in self.runs if run]

    def resolve(self, node: fx.Node) -> fx.Node:
        while node in self._idle and (source := self.steps[node].view_of):
            node = source
        return node

    def operands(self, node: fx.Node) -> list[fx.Node]:
        return list(dict.fromkeys(self.resolve(each) for each in node.all_input_nodes if self.steps[each].has_tensors))

    def overwrites(self, node: fx.Node) -> list[fx.Node]:
        """The bases that the node writes to, unless it can be read as its ordinary form."""
        return [] if node in self.functional else [self.base[self.resolve(each)] for each in self.steps[node].written]

    def is_view(self, node: fx.Node) -> bool:
        """An item of a tuple is none, unless the tuple's items are, as after `chunk`."""
        source = self.steps[node].view_of
        if source is None or self.steps[node].written:
            return False
        return self.steps[source].dtype is not None or self.is_view(source)

    def is_weight(self, node: fx.Node) -> bool:
        """Integer and boolean buffers and masks count as inputs, so that the judge draws them anew."""
        if node not in self.graph.calls[0].weight_paths or not self.steps[node].is_float or node in self.written:
            return False
        value = self.graph.calls[0].arguments[self.position[node]]
        return isinstance(value, torch.nn.Parameter) or value.ndim < 2 or mask_form(value) is None

    def _find_live(self) -> list[fx.Node]:
        live = []
        for node in reversed(self.position):
            step = self.steps[node]
            matters = self.users[node] or step.written or step.obstacle or node.op == "output"
            if matters and node not in self._idle:
                live.append(node)
                for operand in self.operands(node):
                    self.users[operand].insert(0, node)
        return live[::-1]

    def _place(self, node: fx.Node, taken: bool) -> None:
        step, run = self.steps[node], self.runs[-1]
        if step.written and self._is_functional(node):
            self.functional.add(node)
        source = self.resolve(step.view_of) if step.view_of and node not in self.functional else None
        is_item = source is not None and self.steps[source].dtype is None and not self.is_view(source)
        base = self.base[node] = node if source is None or is_item else self.base[source]
        self._last_use[base] = max([self._last_use.get(base, 0), *(self.position[user] for user in self.users[node])])
        self.written.update(self.overwrites(node))
        if not node.op.startswith("call"):
            return
        if step.obstacle or not all(self._is_own_temporary(base, run) for base in self.overwrites(node)):
            self.boundaries[node] = (
                step.obstacle or "it writes to a tensor that outlives it, such as a cache or an input"
            )
        if taken or node in self.boundaries:
            self.runs.append([])
        elif not self._only_prepares(node):
            if run and self.steps[run[-1]].autocast != step.autocast:
                self.runs.append([])
            self.runs[-1].append(node)
            self._members.add(node)

    def _is_functional(self, node: fx.Node) -> bool:
        """Nothing looks at the old value again, and the ordinary form gives the same type."""
        step, first = self.steps[node], node.args[0] if node.args else None
        if step.written[0] is not first or step.view_of is not first or ordinary_form(node) is None:
            return False
        base = self.base[self.resolve(step.written[0])]
        same_type = all(self.steps[each].dtype in (step.dtype, torch.bool) for each in self.operands(node))
        return same_type and base in self._members and self._last_use[base] <= self.position[node]

    def _is_own_temporary(self, base: fx.Node, run: list[fx.Node]) -> bool:
        in_run = bool(run) and base in self._members and self.position[base] >= self.position[run[0]]
        return in_run and self.heavy_before[run[-1]] - self.heavy_before[base] < MOST_HEAVY

    def _only_prepares(self, node: fx.Node) -> bool:
        """Arithmetic on masks and indices stays outside, where it is done once for all layers. So a region's own
        indices go straight into the operator that gives their range. Unpacking quantised weights is no such case."""
        step, operands = self.steps[node], self.operands(node)
        if step.is_float or step.written or any(operand in self._members for operand in operands):
            return node.target is operator.getitem and node.args[0] in self.boundaries and self.base[node] is node
        held = self.graph.calls[0].weight_paths
        return not any(
            self.steps[each].is_float or (each in held and self.steps[each].dtype not in (torch.int64, torch.bool))
            for each in operands
        )


def ordinary_form(node: fx.Node) -> tuple[str, dict[str, Any]] | None:
    """The name and keywords with which an in-place call gives a new tensor instead."""
    name, keywords = public_name(node) or "", dict(node.kwargs)
    if keywords.pop("inplace", False):
        return name, keywords
    if name.startswith("operator.i") and hasattr(operator, plain := name.removeprefix("operator.i")):
        return f"operator.{plain}", keywords
    *path, last = name.removesuffix("_").split(".")
    owner = {"": torch.Tensor, "F": torch.nn.functional, "torch": torch}.get(".".join(path))
    return (name[:-1], keywords) if name.endswith("_") and owner and hasattr(owner, last) else None


def mask_form(tensor: torch.Tensor) -> float | None:
    """For a float tensor of zeros and one other value, that value, if it is 1 or hides what it is added to."""
    if not tensor.is_floating_point() or not tensor.numel():
        return None
    low, high = float(tensor.min()), float(tensor.max())
    other = 1.0 if (low, high) == (0, 1) else low if high == 0 and low <= -1e3 else None
    return other if other is not None and bool(((tensor == 0) | (tensor == other)).all()) else None

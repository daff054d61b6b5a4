"""Which canonical value each node of a Dynamo graph holds, and for how long.

The graph runs once more on fake tensors, under a recorder. It is not changed, so a graph in which nothing matches
reaches the compiler exactly as Dynamo made it.
"""

import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from agent.graph.canonical import Canonical
from agent.graph.capture import Recorder, tensors_in
from agent.graph.terms import Term, Value

_WITHOUT_RESULTS = (torch.amp._enter_autocast, torch.amp._exit_autocast, operator.setitem)
_VIEWS = ("split", "expand")


@dataclass(frozen=True, eq=False)
class Holder:
    """A node that holds a value, from a position in the graph until its memory is overwritten."""

    node: fx.Node
    position: int
    tensor: torch.Tensor
    value: Value


def without_views(term: Term) -> Term:
    while term.op in _VIEWS:
        term = term.operands[0]
    return term


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_size_query(node: fx.Node) -> bool:
    return node.target in ("size", "numel", "stride") and node.op == "call_method"


class Dataflow:
    def __init__(self, module: fx.GraphModule) -> None:
        self.nodes = list(module.graph.nodes)
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self.holders: dict[Term, list[Holder]] = defaultdict(list)  # of the term or a view of it, earliest first
        self.terms_of: dict[fx.Node, list[Term]] = defaultdict(list)
        self.storages: dict[fx.Node, set[int]] = defaultdict(set)
        self.writes: dict[fx.Node, set[int]] = defaultdict(set)
        self.input_storages: set[int] = set()
        # After `x.relu_()`, Dynamo may go on using x's older node. By such a user and node, the newer one.
        self.stale_uses: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self.write_positions: dict[int, list[int]] = defaultdict(list)
        self._last_writer: dict[int, fx.Node] = {}  # by a tensor's id
        self._held: dict[fx.Node, Value | None] = {}

        fakes = [t for node in self.nodes for t in tensors_in(example_of(node)) if isinstance(t, FakeTensor)]
        self._fake_mode = fakes[0].fake_mode if fakes else FakeTensorMode()
        self._canonical = Canonical()
        self._recorder = Recorder(self._fake_mode, self._canonical.add_node)
        self._interpreter = fx.Interpreter(module)
        with self.recording():
            for node in self.nodes[:-1]:
                self._visit(node)
        self._note_inputs_of(self.nodes[-1])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """What runs within this on the holders' tensors gets values that compare with the graph's."""
        with ExitStack() as stack:
            if self._fake_mode.shape_env:
                stack.enter_context(self._fake_mode.shape_env.ignore_fresh_unbacked_symbols())
            stack.enter_context(self._recorder.recording())
            yield

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        return self._canonical.value_of(self._recorder.node_of(tensor))

    def tensor_with(self, holder: Holder) -> torch.Tensor:
        """A new tensor with the value that the holder had, whatever became of its memory. Call it while recording."""
        tensor = _empty_like(holder.tensor)
        self._canonical.assume(self._recorder.node_of(tensor), holder.value)
        return tensor

    def is_valid(self, holder: Holder, position: int) -> bool:
        """Whether a node just before that position would read the holder's value."""
        writes = self.write_positions[self._canonical.storage(holder.tensor)]
        return holder.position < position and bisect_left(writes, holder.position + 1) == bisect_left(writes, position)

    def _visit(self, node: fx.Node) -> None:
        self._note_inputs_of(node)
        writes_before = len(self._canonical.writes)
        result = self._interpreter.env[node] = self._run(node)
        self.writes[node] = set(self._canonical.writes[writes_before:])
        for storage in self.writes[node]:
            self.write_positions[storage].append(self.positions[node])
        self.storages[node] = set(map(self._canonical.storage, tensors_in(result)))
        self.terms_of[node] = [without_views(v.term) for v in map(self.value_of, tensors_in(result)) if v]
        if node.op in ("placeholder", "get_attr"):
            self.input_storages |= self.storages[node]
        if isinstance(result, torch.Tensor):
            if self.storages[node] & self.writes[node]:
                self._last_writer[id(result)] = node
            self._note(node, self.positions[node])

    def _note_inputs_of(self, node: fx.Node) -> None:
        for source in node.all_input_nodes:
            if isinstance(tensor := self._interpreter.env[source], torch.Tensor):
                writer = self._last_writer.get(id(tensor), source)
                if self.positions[writer] > self.positions[source]:
                    self.stale_uses[node, source] = writer
                    source = writer
                if writes := self.write_positions[self._canonical.storage(tensor)]:
                    self._note(source, writes[-1])

    def _note(self, node: fx.Node, position: int) -> None:
        tensor = self._interpreter.env[node]
        if (value := self.value_of(tensor)) and value != self._held.get(node):
            self._held[node] = value
            self.holders[without_views(value.term)].append(Holder(node, position, tensor, value))

    def _run(self, node: fx.Node) -> Any:
        example, is_call = example_of(node), node.op.startswith("call")
        opaque = isinstance(node.target, torch._ops.HigherOrderOperator) or node.meta.get("unbacked_bindings")
        if node.target in _WITHOUT_RESULTS or (is_call and tensors_in(example) and not opaque):
            with suppress(Exception):
                return self._interpreter.run_node(node)
        if is_call and (example is None or tensors_in(example)):  # it may write to whatever it is given
            for tensor in tensors_in([self._interpreter.env[source] for source in node.all_input_nodes]):
                self._canonical.overwrite(tensor)
        return tree_map_only(torch.Tensor, self._unknown_like, example)

    def _unknown_like(self, example: torch.Tensor) -> torch.Tensor:
        if type(example) is not FakeTensor or example.layout != torch.strided or example.is_nested:
            return torch.empty((), dtype=torch.uint8)  # what uses it either fails, or matches nothing
        tensor = _empty_like(example)
        self._canonical.share_storage(tensor, example)
        return tensor


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

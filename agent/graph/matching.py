"""Finds a block in a Dynamo graph, however the graph spells it.

1. `skeletons` proposes a term of the graph for each of the block's inputs and weights.
2. A node that holds the term is arranged into the shape that the block takes. Dimensions are paired by their order in
   memory, so a permuted or flattened tensor with the verified layout needs no copy.
3. The block's own forward() runs on those tensors, under the graph's recorder. Terms are interned, so it computes the
   same function exactly if it arrives at terms that the graph already holds. Steps 1 and 2 may guess wrongly; only
   this step decides. Another `eps`, padding or activation gives another term.
4. The sizes must lie in the block's ranges. With dynamic shapes, each comparison becomes a guard of torch.compile's.

Each root costs a bounded search and each candidate one run of the block, so the time is linear in the graph.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from agent.graph.blocks import Block, Dim, Layout, memory_order, type_name
from agent.graph.capture import tensors_in
from agent.graph.dataflow import Dataflow, Holder, example_of, is_size_query, without_views
from agent.graph.skeletons import Skeleton, SkeletonSearch
from agent.graph.terms import Size, Term, Value, hint, is_unit, terms_under
from agent.graph.updates import is_updated_to

_MOST_SKELETONS, _MOST_COMBINATIONS, _MOST_RUNS = 8, 1024, 12
_HEAVY = ("matmul", "convolution", "aten.scaled_dot_product_attention")
_INSTANCE_NORMS = (torch.nn.functional.instance_norm, torch.instance_norm)
_SUMS = (operator.add, torch.add, "add")
_READ_NO_VALUES = ("new_zeros", "new_ones", "new_full", "new_empty")  # so the compiler drops their input as dead code
_MOST_STEPS_FROM_NORM = 4  # as through dropout, an activation and a pool
OTHER_SIZES = "its shapes are not those that were verified"
NEAR_MISS = "it has the same operators, but other settings, types or shapes"


@dataclass(frozen=True)
class Arrangement:
    """A node's tensor as a block takes it: permuted, then reshaped."""

    holder: Holder
    order: tuple[int, ...]
    shape: tuple[Size, ...]
    in_layout: bool = True
    restored: tuple[int, ...] = ()  # the order in memory to give it first, where it has another only by chance
    repeats: bool = False  # it has one row, which serves the whole batch


@dataclass(frozen=True)
class Match:
    block: Block
    terms: frozenset[Term]  # those that the block computes from its inputs
    nodes: frozenset[fx.Node]  # the nodes that hold them, or what the block derives from its weights
    computing: list[fx.Node]  # the first node that holds each of those terms
    operands: dict[int | str, Arrangement]  # by an input's number or a weight's name
    outputs: list[tuple[Value, Holder | None]]  # each of the block's, and the first node that holds it
    position: int  # of the node before which the block can run
    objection: str = ""  # why it can't stand in here

    @property
    def place(self) -> str:
        """The innermost module that holds all of it, where the graph says."""
        stacks = [node.meta.get("nn_module_stack", {}) for node in self.computing]
        paths = [[path for path, _ in stack.values()] for stack in stacks]
        shared = [path for path in (paths[0] if paths else []) if all(path in other for other in paths)]
        name = shared[-1].replace("._modules", "").replace("['", ".").replace("']", "") if shared else ""
        return ".".join(name.split(".")[2:]) or "the model"

    @property
    def axes(self) -> dict[str, Size]:
        return _axis_values(_dims_and_sizes(self.block, self.operands))

    @property
    def shapes(self) -> str:
        tensors = [each.holder.tensor for name, each in self.operands.items() if isinstance(name, int)]
        return ", ".join(f"{type_name(tensor.dtype)}{list(map(hint, tensor.shape))}" for tensor in tensors)


class Matcher:
    refuses_gradients = True  # blocks have no backward pass, unless a subclass says so

    def __init__(self, module: fx.GraphModule, may_fix_sizes: bool = True) -> None:
        """With `may_fix_sizes`, a block of one size matches a dynamic graph that has that size now, by a guard."""
        self.flow = Dataflow(module)
        self.search = SkeletonSearch(self.flow)
        # torch.compile raises an error if a guard narrows what the user has declared with `mark_dynamic`.
        given = [node.meta["grapharg"].example for node in self.flow.nodes if "grapharg" in node.meta]
        declared = [each for tensor in given for each in getattr(tensor, "_dynamo_dynamic_range", ())]
        self._may_fix = may_fix_sizes and not any(getattr(tensor, "_dynamo_dynamic_indices", None) for tensor in given)
        self._may_bound = all(each.min is None and each.max is None for each in declared)

    def find(self, block: Block) -> list[Match]:
        """One for each place that has the block's operators. Those without an objection can be replaced."""
        leaves = block.pattern.leaves

        def fits(leaf: Term, term: Term) -> bool:
            if isinstance(leaves[leaf], int):
                return term.op != "number"
            return math.prod(leaf.sizes) == math.prod(map(hint, term.sizes)) and term.op != "number"

        found = []
        for skeletons in self.search.at_each_root(block.pattern, fits):
            misses = []
            for match in (m for s in itertools.islice(skeletons, _MOST_SKELETONS) for m in self._attempts(block, s)):
                if not match.objection:
                    found.append(match)
                    break
                misses.append(match)
            else:
                found += sorted(misses, key=lambda miss: miss.objection == NEAR_MISS)[:1]
        return found

    def _attempts(self, block: Block, skeleton: Skeleton) -> Iterator[Match]:
        pattern, flow = block.pattern, self.flow
        bound = {name: (leaf, skeleton.pairs[leaf]) for leaf, name in pattern.leaves.items() if leaf in skeleton.pairs}
        sources = {term for _, term in bound.values()}
        inner = terms_under((t for p, t in skeleton.pairs.items() if p not in pattern.leaves), sources.__contains__)
        active = {term for name, (_, term) in bound.items() if isinstance(name, int)}
        for term in inner:
            if not active.isdisjoint(term.operands):
                active.add(term)
        terms = frozenset(term for term in active if without_views(term) not in sources)
        starts = [flow.holders[term][0].position for term in terms if term in flow.holders]
        computing = [flow.nodes[start] for start in starts]
        if not starts:
            return
        nodes = self._nodes_of(inner, sources)
        position = max(min(starts), *(flow.holders[term][0].position + 1 for term in sources))

        options: dict[int | str, list[Arrangement]] = {}
        for name, (leaf, term) in sorted(bound.items(), key=lambda item: str(item[0])):
            holders = [holder for holder in flow.holders[term] if flow.is_valid(holder, position)]
            if isinstance(name, int):
                options[name] = _input_arrangements(holders, block.signature.layouts[name])
            else:
                options[name] = _weight_arrangements(holders, block.weights[name], leaf in skeleton.transposed)
        combinations = itertools.islice(itertools.product(*options.values()), _MOST_COMBINATIONS)
        candidates = [_broadcast(block, dict(zip(options, chosen, strict=True))) for chosen in combinations]
        for operands in sorted(candidates, key=lambda each: not _sizes_agree(block, each))[:_MOST_RUNS]:
            outputs = self._outputs(block, operands)
            objection = self._objection(block, operands, outputs, terms, nodes) if outputs else NEAR_MISS
            yield Match(block, terms, frozenset(nodes), computing, operands, outputs, position, objection)

    def _nodes_of(self, terms: list[Term], sources: set[Term]) -> set[fx.Node]:
        """Those that hold the terms, and steps between them that left no term, such as the root in `x / v.sqrt()`."""

        def is_unused(node: fx.Node) -> bool:
            return not node.users and node.target is operator.getitem

        flow = self.flow
        holders = [holder for term in terms for holder in flow.holders.get(term, ())]
        end = max(flow.holders[term][0].position for term in terms if term in flow.holders)
        nodes = {holder.node for holder in holders}
        storages = {storage for node in nodes for storage in flow.storages[node]} - flow.input_storages
        nodes |= {flow.nodes[at] for storage in storages for at in flow.write_positions[storage] if at <= end}
        pending = list(nodes)
        while pending:
            for source in pending.pop().all_input_nodes:
                held = flow.terms_of[source]
                is_step = held and sources.isdisjoint(held) and source.op != "placeholder"
                if is_step and source not in nodes and all(user in nodes or is_unused(user) for user in source.users):
                    nodes |= {source, *filter(is_unused, source.users)}
                    pending.append(source)
        return nodes

    def _outputs(self, block: Block, operands: dict[int | str, Arrangement]) -> list[tuple[Value, Holder | None]]:
        """Empty unless the graph holds all that the block computes from these operands."""
        flow, real, outputs = self.flow, block.weights, []

        def tensor(name: int | str, like: Any) -> torch.Tensor:
            if not (given := operands.get(name)):  # the block ignores it
                return torch.empty(like.shape, dtype=like.dtype, device=block.device)
            held = flow.tensor_with(given.holder).permute(given.order)
            return held.reshape(1, *given.shape[1:]).expand(given.shape) if given.repeats else held.reshape(given.shape)

        try:
            with flow.recording():
                inputs = [tensor(number, layout) for number, layout in enumerate(block.signature.layouts)]
                results = block.run(inputs, {name: tensor(name, weight) for name, weight in real.items()})
        except Exception:  # the shapes don't fit together
            return []
        if not all(self._updates(operands, number, inputs[number]) for number in block.pattern.updated):
            return []
        for result, wanted in zip(results, block.pattern.outputs, strict=True):
            if not (value := flow.value_of(result)):
                return []
            holders = flow.holders.get(without_views(value.term), ()) if wanted else ()
            holder = next((h for h in holders if h.tensor.dtype == result.dtype and not _is_expanded(h.value)), None)
            if wanted and (not holder or _is_expanded(value)):
                return []
            outputs.append((value, holder))
        return outputs

    def _updates(self, operands: dict[int | str, Arrangement], number: int, result: torch.Tensor) -> bool:
        """Whether the graph changes this operand in place, as the block has just changed its own."""
        given, holders = operands[number], [each.holder for each in operands.values()]
        dims = [dim for dim in given.order if not is_unit(given.holder.tensor.shape[dim])]
        as_it_is = dims == sorted(dims) and not given.restored and self.refuses_gradients
        return as_it_is and is_updated_to(self.flow, given.holder, self.flow.value_of(result), holders)

    def _objection(
        self,
        block: Block,
        operands: dict[int | str, Arrangement],
        outputs: list[tuple[Value, Holder | None]],
        terms: frozenset[Term],
        nodes: set[fx.Node],
    ) -> str:
        wanted = {
            name: block.weights[name] if isinstance(name, str) else block.signature.layouts[name] for name in operands
        }
        if any(each.holder.tensor.dtype != wanted[name].dtype for name, each in operands.items()):
            return "its types are not those that were verified"
        if any(each.holder.tensor.device != block.device for each in operands.values()):
            return "its tensors are on several devices"
        holders = [holder for _, holder in outputs if holder]
        if self.refuses_gradients and any(example_of(holder.node).requires_grad for holder in holders):
            return "gradients are needed (call the model under torch.no_grad())"
        if not self._sizes_fit(block, operands):
            return OTHER_SIZES
        if not all(each.in_layout for each in operands.values()):
            return "its inputs' memory layouts are not those that were verified"
        if any(self._overwrites_what_is_used(holder) for holder in holders):
            return "it writes its result over a tensor that is used elsewhere"
        if self._would_repeat_work(terms, nodes, {without_views(holder.value.term) for holder in holders}):
            return "a value from inside it is used elsewhere, so its work would be done twice"
        return ""

    def _sizes_fit(self, block: Block, operands: dict[int | str, Arrangement]) -> bool:
        def holds(condition: Any, may_guard: bool) -> bool:
            return bool(condition) if may_guard else statically_known_true(condition)

        pairs = _dims_and_sizes(block, operands)
        values = _axis_values(pairs)
        if not all(axis in values for dim, _ in pairs for axis in dim.axes):
            return False
        ranges = [(block.signature.axes[axis], value) for axis, value in values.items()]
        return all(holds(size == dim.at(values), self._may_fix or bool(dim.axes)) for dim, size in pairs) and all(
            holds(value >= low, self._may_bound) and holds(value <= high, self._may_bound)
            for (low, high), value in ranges
        )

    def _overwrites_what_is_used(self, holder: Holder) -> bool:
        flow, node, position = self.flow, holder.node, holder.position
        if not (storages := flow.storages[node] & flow.writes[flow.nodes[position]]):
            return False
        aliases, pending = set[fx.Node](), [node]
        while pending:
            each = pending.pop()
            near = [*each.all_input_nodes, *(user for user in each.users if flow.positions[user] < position)]
            new = {other for other in near if flow.storages[other] & storages} - aliases
            aliases |= new
            pending += new
        later_uses = {
            (user, alias) for alias in aliases - {node} for user in alias.users if flow.positions[user] > position
        }
        return bool(storages & flow.input_storages or not all(use in flow.stale_uses for use in later_uses))

    def _would_repeat_work(self, terms: frozenset[Term], nodes: set[fx.Node], outputs: set[Term]) -> bool:
        holders = [holder for term in terms - outputs for holder in self.flow.holders.get(term, ())]
        exposed = [
            holder.value.term
            for holder in holders
            for user in holder.node.users
            if user not in nodes and not is_size_query(user) and (user, holder.node) not in self.flow.stale_uses
            if user.target not in _READ_NO_VALUES
        ]
        return any(
            term.op in _HEAVY for term in terms_under(exposed, lambda t: without_views(t) not in terms - outputs)
        )


def _dims_and_sizes(block: Block, operands: dict[int | str, Arrangement]) -> list[tuple[Dim, Size]]:
    inputs = [(block.signature.layouts[name], each) for name, each in operands.items() if isinstance(name, int)]
    return [pair for layout, each in inputs for pair in zip(layout.dims, each.shape, strict=True)]


def _axis_values(pairs: list[tuple[Dim, Size]]) -> dict[str, Size]:
    return {dim.axes[0]: (size - dim.offset) // dim.scale for dim, size in pairs[::-1] if len(dim.axes) == 1}


def _broadcast(block: Block, operands: dict[int | str, Arrangement]) -> dict[int | str, Arrangement]:
    """An input with one row is repeated where the others have a batch, as positions that all sequences share are."""
    layouts = block.signature.layouts
    firsts = {n: layouts[n].dims[0] for n, each in operands.items() if isinstance(n, int) and each.shape}
    batches = {dim: operands[n].shape[0] for n, dim in firsts.items() if dim.axes and hint(operands[n].shape[0]) > 1}
    return operands | {
        n: replace(operands[n], shape=(batches[dim], *operands[n].shape[1:]), repeats=True)
        for n, dim in firsts.items()
        if dim in batches and is_unit(operands[n].shape[0]) and layouts[n].is_contiguous
    }


def _sizes_agree(block: Block, operands: dict[int | str, Arrangement]) -> bool:
    """With each other and with the block's fixed sizes, in the present call. It adds no guard."""
    pairs = [(dim, hint(size)) for dim, size in _dims_and_sizes(block, operands)]
    values = _axis_values(pairs)
    return all(values.keys() >= set(dim.axes) and size == dim.at(values) for dim, size in pairs)


def _is_expanded(value: Value) -> bool:
    return value.term.op == "expand"


def _weight_arrangements(holders: list[Holder], weight: torch.Tensor, transposed: bool) -> list[Arrangement]:
    for holder in sorted(holders, key=lambda holder: holder.tensor.dtype != weight.dtype):
        if not _is_expanded(holder.value):
            order = sorted(range(holder.tensor.ndim), key=lambda dim: holder.value.dims[dim], reverse=transposed)
            return [Arrangement(holder, tuple(order), tuple(weight.shape))]
    return []


def _input_arrangements(holders: list[Holder], layout: Layout) -> list[Arrangement]:
    """By memory order first. The tensor as it is comes last, to tell other sizes and layouts from another function."""
    distinct: dict[Any, Holder] = {}
    for holder in sorted(holders, key=lambda holder: holder.tensor.dtype != layout.dtype):
        distinct.setdefault((holder.value, tuple(map(hint, holder.tensor.stride()))), holder)
    restored, by_memory, as_they_are = [], [], []
    for holder in distinct.values():
        tensor = holder.tensor
        sizes, strides = list(tensor.shape), list(map(hint, tensor.stride()))
        dims = [dim for dim in memory_order(strides) if not is_unit(sizes[dim])]
        if layout.is_dense and tensor.dtype == layout.dtype:
            by_memory += _in_order(holder, dims, layout)
            if _has_contiguous_addend(holder.node):
                as_contiguous = _in_order(holder, sorted(dims), layout)[:2]
                restored += [replace(each, restored=tuple(range(tensor.ndim))) for each in as_contiguous]
        if tensor.ndim == len(layout.shape):
            as_it_is = (holder, tuple(range(tensor.ndim)), tuple(sizes))
            if not layout.is_dense:
                as_they_are.append(Arrangement(*as_it_is, all(strides[dim] == layout.stride[dim] for dim in dims)))
            elif not _lies_as(tensor, layout) and _lies_as(_before_instance_norm(holder.node), layout):
                restored.append(Arrangement(*as_it_is, restored=tuple(memory_order(layout.stride))))
            else:
                as_they_are.append(Arrangement(*as_it_is, _lies_as(tensor, layout)))
    return restored + by_memory[:4] + as_they_are


def _in_order(holder: Holder, dims: list[int], layout: Layout) -> list[Arrangement]:
    """The ways to make the block's input of these dimensions, which lie in memory in this order."""
    sizes, places, arrangements = list(holder.tensor.shape), memory_order(layout.stride), []
    for groups in sorted(_groupings(dims, sizes, [layout.dims[place] for place in places]), key=_irregularity):
        ordered = [groups[places.index(place)] for place in range(len(places))]
        order = [*itertools.chain(*ordered), *(dim for dim in range(len(sizes)) if dim not in dims)]
        shape = tuple(math.prod(sizes[dim] for dim in group) for group in ordered)
        arrangements.append(Arrangement(holder, tuple(order), shape))
    return arrangements


def _has_contiguous_addend(node: fx.Node) -> bool:
    """Whether it is a sum that is not contiguous only because an addend in another layout came first.

    One transposed input passes its layout down a whole chain of residuals in that way."""

    def is_in_order(tensor: torch.Tensor, dims: range) -> bool:
        strides = [hint(tensor.stride(dim)) for dim in dims if not is_unit(tensor.shape[dim])]
        return strides == sorted(strides, reverse=True)

    addends = tensors_in([example_of(source) for source in node.all_input_nodes]) if node.target in _SUMS else []
    return any(
        sum(not is_unit(size) for size in addend.shape) > 1
        and is_in_order(addend, range(-addend.ndim, 0))
        and not is_in_order(example_of(node), range(-addend.ndim, 0))
        for addend in addends
    )


def _lies_as(tensor: Any, layout: Layout) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != len(layout.shape):
        return False
    strides = list(map(hint, tensor.stride()))  # a broadcast dimension has no place in memory
    placed = [dim for dim in memory_order(strides) if not is_unit(tensor.shape[dim]) and strides[dim]]
    return placed == [dim for dim in memory_order(layout.stride) if dim in placed]


def _before_instance_norm(node: fx.Node) -> Any:
    """The input of the instance norm that the node closely follows, if there is one.

    PyTorch's instance norm drops a channels-last layout, which a compiler or a kernel can keep at no cost."""
    for _ in range(_MOST_STEPS_FROM_NORM):
        if not node.all_input_nodes:
            break
        is_norm, node = node.target in _INSTANCE_NORMS, node.all_input_nodes[0]
        if is_norm:
            return example_of(node)
    return None


def _groupings(dims: list[int], sizes: list[Size], wanted: Sequence[Any]) -> Iterator[list[list[int]]]:
    """The ways to deal neighbouring dimensions out to the wanted ones, such that each fixed size is met."""
    if not wanted:
        yield from [] if dims else [[]]
        return
    for count in range(len(dims) + 1):
        if wanted[0].axes or math.prod(hint(sizes[dim]) for dim in dims[:count]) == wanted[0].offset:
            yield from ([dims[:count], *rest] for rest in _groupings(dims[count:], sizes, wanted[1:]))


def _irregularity(groups: list[list[int]]) -> int:
    return sum(len(group) != 1 for group in groups)

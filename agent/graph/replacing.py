"""Puts calls in place of matches in a Dynamo graph, and removes what they leave unused."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from agent.graph.blocks import memory_order
from agent.graph.dataflow import Dataflow, Holder, example_of, is_size_query
from agent.graph.matching import Arrangement, Match
from agent.graph.terms import Size, Value, hint
from agent.graph.updates import gather_counters, writer_of

# From a match, its operands and its outputs' shapes to its outputs. Tensors and symbolic sizes are fx proxies.
StandIn = Callable[[Match, dict[int | str, Any], list[list[Any]]], Any]

_CONVOLUTION = re.compile(r"conv(_transpose)?[23]d")
_TAKES_ANY_LAYOUT = re.compile(r"cat|(max|avg)_pool[23]d")


def replace_matches(module: fx.GraphModule, flow: Dataflow, matches: Sequence[Match], stand_in: StandIn) -> None:
    graph = module.graph
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {
        example_of(node).node.expr: fx.Proxy(node, tracer)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(example_of(node), torch.SymInt)
    }

    def size_of(size: Size) -> Any:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        return sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)

    def sizes_of(sizes: Sequence[Size]) -> list[Any]:
        return list(map(size_of, sizes))

    for (user, old), new in flow.stale_uses.items():
        user.replace_input_with(old, new)
    replacements: dict[Holder, fx.Node] = {}
    as_written: dict[Holder, fx.Node] = {}  # the same values, in the layouts that their kernels gave them
    restorers: list[tuple[fx.Node, Holder]] = []  # these take any layout, so no copy need come between two kernels

    def arranged(each: Arrangement) -> Any:
        tensor = fx.Proxy(each.holder.node, tracer)
        if each.restored:
            first_step = tensor.permute(list(each.restored))
            restorers.append((first_step.node, each.holder))
            tensor = _permuted(first_step.contiguous(), _inverse(each.restored))
        tensor = _permuted(tensor, each.order)
        if each.repeats:
            return tensor.reshape(1, *sizes_of(each.shape[1:])).expand(sizes_of(each.shape)).contiguous()
        as_it_is = str([each.holder.tensor.shape[dim] for dim in each.order]) == str(list(each.shape))
        return tensor if as_it_is else tensor.reshape(sizes_of(each.shape))

    matches = sorted(matches, key=lambda match: match.position)
    readers = Counter(_sharing_key(flow, match, name) for match in matches for name in match.operands)
    shared: dict[Hashable, Any] = {}
    for match in matches:
        with graph.inserting_before(flow.nodes[match.position]):
            operands: dict[int | str, Any] = {}
            for name, each in match.operands.items():
                if name in match.block.pattern.updated:
                    operands[name] = fx.Proxy(each.holder.node, tracer)
                elif (key := _sharing_key(flow, match, name)) and readers[key] > 1:
                    if key not in shared:
                        strides = sizes_of([math.prod(each.shape[dim + 1 :]) for dim in range(len(each.shape))])
                        shared[key] = _written_out(arranged(each).contiguous(), strides)
                    operands[name] = shared[key]
                else:
                    operands[name] = arranged(each)
            results = stand_in(match, operands, [sizes_of(value.shape) for value, _ in match.outputs])
            for number, (value, holder) in enumerate(match.outputs):
                if holder:
                    tensor = _as_held(results[number], value, holder, sizes_of)
                    order = memory_order(example_of(holder.node).stride())  # the one that its users expect
                    as_written[holder] = replacements[holder] = tensor.node
                    later = [user for user in holder.node.users if flow.positions.get(user, -1) > holder.position]
                    if not _ends_in_convolutions(later):
                        replacements[holder] = _permuted(_permuted(tensor, order).contiguous(), _inverse(order)).node
    for node, holder in restorers:
        node.replace_input_with(holder.node, as_written.get(holder, holder.node))
    for holder, new in replacements.items():
        new.meta["example_value"] = example_of(holder.node)
        for user in list(holder.node.users):
            if user not in flow.positions or flow.positions[user] > holder.position:
                user.replace_input_with(holder.node, new)

    for holder in (match.operands[number].holder for match in matches[::-1] for number in match.block.pattern.updated):
        if writer := writer_of(flow, holder):
            writer.replace_all_uses_with(writer.all_input_nodes[0])
            graph.erase_node(writer)

    covered = {node for match in matches for node in match.nodes}
    for query in [user for node in covered for user in node.users if is_size_query(user)]:
        with graph.inserting_before(query):  # a node that is only asked for its size need not be computed
            answer = fx.node.map_aggregate(_plain(example_of(query)), lambda size: _node_or_number(size_of(size)))
        for user in list(query.users):
            user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda n: answer if n is query else n)  # noqa: B023
        graph.erase_node(query)
    _remove_unused(graph, flow, covered, {flow.nodes[h.position]: flow.storages[h.node] for h in replacements})
    gather_counters(graph, flow)
    module.recompile()


def _sharing_key(flow: Dataflow, match: Match, name: int | str) -> Hashable:
    """Equal where kernels read the same input and the graph computes it, as it does a mask for all its layers."""
    each = match.operands[name]
    is_given = flow.storages[each.holder.node] & flow.input_storages and not each.repeats
    if isinstance(name, str) or is_given or example_of(each.holder.node).requires_grad:
        return None
    return (each.holder, str((each.order, each.shape))) if match.block.signature.layouts[name].is_contiguous else None


def _written_out(tensor: fx.Proxy, strides: list[Any]) -> Any:
    """Else Inductor computes a cheap operand again before each kernel that reads it."""
    return import_module("torch._inductor.inductor_prims").force_stride_order(tensor, strides)


def _ends_in_convolutions(users: Iterable[fx.Node]) -> bool:
    """Whether the layout that they are given can show nowhere, since channels-last weights decide what comes after."""

    def hides_it(user: fx.Node) -> bool:
        name = getattr(user.target, "__name__", "")
        if _CONVOLUTION.fullmatch(name):
            return _has_channels_last(user) and not _has_channels_last(user.all_input_nodes[0])
        return bool(_TAKES_ANY_LAYOUT.fullmatch(name)) and _ends_in_convolutions(user.users)

    return all(map(hides_it, users))


def _has_channels_last(node: fx.Node) -> bool:
    return hint(example_of(node).stride(1)) == 1


def _plain(sizes: Any) -> Any:
    return tuple(sizes) if isinstance(sizes, tuple) else sizes


def _node_or_number(value: Any) -> Any:
    return value.node if isinstance(value, fx.Proxy) else value


def _permuted(tensor: Any, order: Sequence[int]) -> Any:
    return tensor if list(order) == sorted(order) else tensor.permute(list(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _as_held(tensor: Any, value: Value, holder: Holder, sizes_of: Callable[[Sequence[Size]], list[Any]]) -> Any:
    """From the block's arrangement of a term to the holder's."""
    if value != holder.value:
        ours, theirs = ([part for parts in each.dims for part in parts] for each in (value, holder.value))
        tensor = tensor.reshape(sizes_of([value.term.sizes[part] for part in ours]))
        tensor = _permuted(tensor, _inverse(ours)).reshape(sizes_of(holder.value.term.sizes))
        tensor = _permuted(tensor, theirs).reshape(sizes_of(holder.value.shape))
    return tensor


def _remove_unused(
    graph: fx.Graph, flow: Dataflow, candidates: set[fx.Node], replaced: dict[fx.Node, set[int]]
) -> None:
    """An in-place operator has to stay for as long as anything can see the memory that it writes.

    After each node in `replaced`, what seems to read that memory reads a kernel's result."""
    seen_later = set(flow.input_storages)
    for node in reversed(graph.nodes):
        seen_later -= replaced.get(node, set()) - flow.input_storages
        if node in candidates and node.op != "placeholder" and not node.users and not flow.writes[node] & seen_later:
            graph.erase_node(node)
        else:
            seen_later.update(*(flow.storages[source] for source in node.all_input_nodes))

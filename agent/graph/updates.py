"""Updates in place that a kernel takes over, as of a cache, and those that are moved out of the kernels' way.

A block that updates an input makes the graph's own write, only earlier. That is the same computation if it gives
the same value to the same tensor, and nothing else looks at what was there before.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx

from agent.graph.dataflow import Dataflow, Holder, example_of, is_size_query, without_views
from agent.graph.terms import Value


def writer_of(flow: Dataflow, holder: Holder) -> fx.Node | None:
    """The next node that touches the holder's memory, if that node writes to it."""
    storages = flow.storages[holder.node]
    node = next((node for node in flow.nodes[holder.position + 1 :] if _touches(flow, node, storages)), None)
    return node if node and flow.writes[node] == storages else None


def is_updated_to(flow: Dataflow, holder: Holder, value: Value | None, operands: Sequence[Holder]) -> bool:
    """Whether the graph's next use of one of a block's operands is to give it that value."""
    storages, writer = flow.storages[holder.node], writer_of(flow, holder)
    is_view = _touches(flow, holder.node, storages) and not flow.writes[holder.node]
    if not value or not writer or is_view or sum(flow.storages[each.node] == storages for each in operands) > 1:
        return False
    results = flow.holders.get(without_views(value.term), ())
    return any(each.node is writer and each.tensor is holder.tensor and each.value == value for each in results)


def gather_counters(graph: fx.Graph, flow: Dataflow) -> None:
    """Advances the counters that nothing reads again, such as each layer's cache length, in one step at the end.

    Else each is a launch of its own, and one between two kernels stops the second from starting early."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.target in ("add_", operator.iadd) and len(node.args) == 2 and not (node.kwargs or node.users):
            counter, step = node.args
            if type(step) is int and counter.op == "placeholder" and example_of(counter).dtype == torch.int64:
                later = flow.nodes[flow.positions[node] + 1 :]
                if not any(_touches(flow, each, flow.storages[counter]) for each in later):
                    groups[step, example_of(counter).device].append(node)
    for (step, _), nodes in groups.items():
        if len(nodes) > 1:
            with graph.inserting_before(flow.nodes[-1]):
                graph.call_function(torch._foreach_add_, ([node.args[0] for node in nodes], step))
            for node in nodes:
                graph.erase_node(node)


def _touches(flow: Dataflow, node: fx.Node, storages: set[int]) -> bool:
    return not is_size_query(node) and any(storages & flow.storages[source] for source in node.all_input_nodes)

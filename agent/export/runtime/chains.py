"""A chain is a run of operations in a module's forward, such as a network's stem, that is no module of its own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

Forward = Callable[..., Any]  # takes the module first


class _OneLevel(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return True


class Unpatched(torch.nn.Module):
    """A forward as a module, so that torch can trace it or run it with other weights."""

    def __init__(self, owner: torch.nn.Module, function: Forward) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner, *args, **kwargs)


def graph_of(owner: torch.nn.Module, training: bool) -> fx.Graph:
    stand_in = copy.copy(owner)
    stand_in.training = training
    graph = _OneLevel().trace(stand_in)
    if vars(stand_in).keys() != vars(owner).keys():  # tracing has frozen a tensor that forward() makes
        raise ValueError("forward() makes a tensor from none of its inputs")
    return graph


def cut_out(graph: fx.Graph, chain: tuple[str, ...], stand_in: Callable[[Forward], Forward]) -> None:
    """Replace the chain by a call. `stand_in` is given the chain's own forward, and returns what to call instead."""
    nodes = [node for node in graph.nodes if node.name in chain]
    inputs = list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in nodes))
    if len(nodes) != len(chain) or any(user not in nodes for node in nodes[:-1] for user in node.users):
        raise ValueError("forward() has changed")
    inner = fx.Graph()
    copies = {node: inner.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(copies[nodes[-1]])
    with graph.inserting_after(nodes[-1]):
        call = graph.create_node("call_function", stand_in(forward_of(inner)), tuple(inputs), name="chain")
    nodes[-1].replace_all_uses_with(call)
    for node in reversed(nodes):
        graph.erase_node(node)


def forward_of(graph: fx.Graph) -> Forward:
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)
    return scope["forward"]

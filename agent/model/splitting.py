"""Finds the chains in a forward that also calls larger blocks: one convolution or product, and what follows it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import fx, nn
from torch.jit import ScriptModule

from agent.export.runtime.chains import Forward, Unpatched, cut_out, forward_of, graph_of
from agent.export.runtime.layouts import Layout
from agent.export.runtime.patching import has_foreign_forward
from agent.model.watching import Call

Chain = tuple[str, ...]


def is_heavy(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def chains_in(owner: nn.Module, calls: list[Call]) -> dict[Chain, list[str]]:
    """Each chain's nodes, and the paths of its layers. None where forward() can't be traced faithfully."""
    arity = len(inspect.signature(type(owner).forward).parameters) - 1
    # To a trace, every argument is a tensor: `if mask is None` would always take one branch.
    if not calls or has_foreign_forward(owner) or not all(_has_only_tensors(call.takes, arity) for call in calls):
        return {}
    try:
        nodes = [node for node in graph_of(owner, owner.training).nodes if node.op != "get_attr"]
    except Exception:
        return {}
    chains, start = {}, 0
    while start < len(nodes):
        run = _longest_chain(owner, nodes[start:])
        if layers := [str(node.target) for node in run if node.op == "call_module"]:
            chains[tuple(node.name for node in run)] = layers
        start += len(run) or 1
    return chains


@contextmanager
def taken_apart(owner: nn.Module, chains: list[Chain]) -> Iterator[list[Unpatched]]:
    """Within this, the module calls each chain as a module, which hooks can watch."""
    graph, pieces = graph_of(owner, owner.training), []

    def stand_in(function: Forward) -> Forward:
        pieces.append(piece := Unpatched(owner, function))

        def chain(*inputs: Any) -> Any:
            return piece(*inputs)

        return chain

    for chain in chains:
        cut_out(graph, chain, stand_in)
    owner.forward = MethodType(forward_of(graph), owner)  # type: ignore[method-assign]
    try:
        yield pieces
    finally:
        del owner.forward


def _has_only_tensors(takes: Any, arity: int) -> bool:
    return bool(takes) and not takes[1] and [type(arg) for arg in takes[0]] == [Layout] * arity


def _longest_chain(owner: nn.Module, nodes: list[fx.Node]) -> list[fx.Node]:
    """From the first node on. Only a chain's last value may be used outside it."""
    run: list[fx.Node] = []
    best, heavy = [], 0
    for node in nodes:
        layer = owner.get_submodule(str(node.target)) if node.op == "call_module" else None
        heavy += layer is not None and is_heavy(layer)
        if not node.op.startswith("call") or heavy > 1 or (layer is not None and not _can_join(layer)):
            break
        run.append(node)
        if all(user in run for inner in run[:-1] for user in inner.users):
            best = run.copy()
    return best


def _can_join(layer: nn.Module) -> bool:
    drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.training and layer.p > 0
    opaque = isinstance(layer, ScriptModule) or layer._forward_hooks or layer._forward_pre_hooks
    return is_leaf(layer) and not drops and not opaque

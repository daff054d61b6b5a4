"""What matching needs beyond equal values in training: running statistics, and equal paths for the gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature as signature_of_function
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from agent.graph.blocks import Block, Signature
from agent.graph.capture import tensors_in
from agent.graph.dataflow import Dataflow, example_of, without_views
from agent.graph.matching import Match, Matcher

_BATCH_NORM: Any = torch.nn.functional.batch_norm
_STATISTICS = ("running_mean", "running_var")
_TAKE_ONLY_A_TYPE = ("to", "type_as", "expand_as", "view_as", "reshape_as")


def _norm_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    bound = signature_of_function(_BATCH_NORM).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _updates_statistics(named: dict[str, Any]) -> bool:
    return named["training"] is True and all(named[name] is not None for name in _STATISTICS)


def _marked_norm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Stands for a batch norm while matching, and is never computed. It writes nothing, but its result depends on the
    statistics and the momentum, so a match pairs those too."""
    named = _norm_arguments(args, kwargs)
    result = _BATCH_NORM(**named | dict.fromkeys(_STATISTICS) | {"momentum": 0.0})
    mark = torch.lerp(named["running_mean"], named["running_var"], float(named["momentum"]))
    return result + mark.to(result.dtype).reshape(-1, *[1] * (result.ndim - 2))


class _MarkingNorms(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.updated: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _BATCH_NORM and _updates_statistics(named := _norm_arguments(args, kwargs or {})):
            self.updated |= {id(named[name]) for name in _STATISTICS}
            func = _marked_norm
        return func(*args, **kwargs or {})


class StepBlock(Block):
    """A block that may update running statistics. Their counters are the graph's to advance."""

    def __init__(self, signature: Signature, device: torch.device) -> None:
        super().__init__(signature, device)
        self.statistics: set[str] = set()  # known once the pattern is

    def run(self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """For matching alone."""
        counters = {name: weight.clone() for name, weight in weights.items() if name.endswith("num_batches_tracked")}
        with _MarkingNorms() as marking:
            outputs = super().run(inputs, weights | counters)
        self.statistics |= {name for name, weight in weights.items() if id(weight) in marking.updated}
        return outputs

    def compute(self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        return super().run(inputs, weights)


class StepMatcher(Matcher):
    """Finds `StepBlock`s where gradients are needed."""

    refuses_gradients = False

    def __init__(self, module: fx.GraphModule, **options: Any) -> None:
        with _marked(norms := list(filter(_is_sole_updater, module.graph.nodes))):
            super().__init__(module, **options)
        self._norms = set(norms)

    def hand_over_statistics(self, match: Match) -> None:
        """The kernel updates them now. A norm stays in the graph if its result is also used elsewhere."""
        for node in self._norms & match.nodes:
            node.args, node.kwargs = (), _norm_arguments(node.args, node.kwargs) | dict.fromkeys(_STATISTICS)


def _is_sole_updater(node: fx.Node) -> bool:
    """Matching does not see its writes, so nothing else may use the statistics."""
    if node.target is not _BATCH_NORM or not _updates_statistics(named := _norm_arguments(node.args, node.kwargs)):
        return False
    return all(named[name].op == "placeholder" and len(named[name].users) == 1 for name in _STATISTICS)


@contextmanager
def _marked(norms: list[fx.Node]) -> Iterator[None]:
    for node in norms:
        node.target = _marked_norm
    try:
        yield
    finally:
        for node in norms:
            node.target = _BATCH_NORM


def needs_gradient(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(example_of(node)))


def has_gradients(module: fx.GraphModule) -> bool:
    return any(needs_gradient(node) for node in module.graph.nodes if node.op.startswith("call"))


def _redirects(function: Any, operands: Any, result: Any) -> bool:
    """Whether a call stops a gradient or starts a new one, as `detach` and all calls under `no_grad` do."""
    name, results = getattr(function, "__name__", str(function)), tensors_in(result)
    if name.endswith("_like") or name.startswith("new_") or not any(each.is_floating_point() for each in results):
        return False
    operands = tensors_in(operands)[: 1 if name in _TAKE_ONLY_A_TYPE else None]
    before, after = (any(tensor.requires_grad for tensor in tensors) for tensors in (operands, results))
    return before != after or name in ("requires_grad_", "detach_")


def redirects_gradients(flow: Dataflow, match: Match) -> bool:
    """Equal values have equal gradients only if nothing between the operands and the outputs redirects one."""
    end = max(holder.position for _, holder in match.outputs if holder)
    sources = [flow.holders[without_views(each.holder.value.term)] for each in match.operands.values()]
    nodes = match.nodes | {holder.node for holders in sources for holder in holders[1:]}
    return any(
        _redirects(node.target, list(map(example_of, node.all_input_nodes)), example_of(node))
        for node in nodes
        if node.op.startswith("call") and flow.positions[node] <= end
    )


class WatchingGradients(TorchFunctionMode):
    """Notes the same of a problem's own code."""

    redirected = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.redirected |= _redirects(func, (args, kwargs), result)
        return result

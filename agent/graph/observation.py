"""Runs a Dynamo graph on real tensors, and notes what each node does.

A Dynamo node is a Python call, and the same work has many spellings. So a node is judged by the aten operators that
it dispatches: they show whether it writes to an operand, draws random numbers, or is a matmul or a convolution.
"""

import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from evaluator.facts import Cost
from evaluator.judge.cost import Meter, size_of

_NAMESPACES = {"F": torch.nn.functional, "torch": torch} | {
    f"torch.{name}": getattr(torch, name) for name in ("special", "linalg", "fft")
}
_ALONG_A_DIMENSION = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill")
_FUSED_LAYERS = ("attention", "transformer", "rnn")  # operators with matmuls inside, whose FLOPs may not be counted


@dataclass
class Step:
    """What one node did in one call of its graph."""

    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None where the result is not one tensor
    nbytes: int = 0
    has_tensors: bool = False
    number: int | None = None  # the result, where it is a size
    view_of: fx.Node | None = None  # the operand whose memory the result lies in
    idle: bool = False  # it returned its operand unchanged, as dropout does in eval mode
    written: list[fx.Node] = field(default_factory=list)
    index_limits: dict[fx.Node, int] = field(default_factory=dict)  # for operands that are indices
    obstacle: str = ""  # why no region can hold it
    heavy: int = 0  # its matmuls, convolutions and attentions
    flops: int = 0
    autocast: torch.dtype | None = None
    ms: float = 0

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)


@dataclass
class GraphCall:
    """One call of a captured graph, made while the model ran on one of the examples."""

    example: int
    arguments: list[Any]  # as they were before the call
    steps: dict[fx.Node, Step]
    autocast: torch.dtype | None
    weight_paths: dict[fx.Node, str]  # of the placeholders that are parameters or buffers


@dataclass(eq=False)
class Captured:
    """A Dynamo graph and its calls, of which the earliest example's come first."""

    module: fx.GraphModule
    device: torch.device
    calls: list[GraphCall] = field(default_factory=list)

    @property
    def steps(self) -> dict[fx.Node, Step]:
        return self.calls[0].steps

    def observe(self, arguments: Iterable[Any], example: int, paths: dict[int, str]) -> Any:
        """Run the graph, keep what its nodes did, and return its result. `paths` names weights by their ids."""
        given = list(arguments)
        held = {node: paths[id(v)] for node, v in zip(self.module.graph.nodes, given, strict=False) if id(v) in paths}
        call = GraphCall(example, private_copies(given), {}, autocast_type(self.device), held)
        result = _Observer(self.module, self.device, call.steps).run(*given)
        self.calls.append(call)
        return result

    def replay(self, call: GraphCall, around: Callable[[fx.Node, Callable[[], Any], dict[fx.Node, Any]], Any]) -> None:
        """Make the call again on copies. `around(node, run, values)` runs each node, and returns its result."""

        class Replay(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                return around(node, lambda: fx.Interpreter.run_node(self, node), self.env)

        with torch.autocast(self.device.type, call.autocast, enabled=call.autocast is not None):
            Replay(self.module).run(*private_copies(call.arguments))


def autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, this keeps gaps and broadcast dimensions, since kernels are written for a layout."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided or type(tensor) is not torch.Tensor or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span], [1]).clone().as_strided(tensor.shape, tensor.stride())


def private_copies(values: Any) -> Any:
    """Parameters are shared, since they are large and inference does not write to them."""
    return tree_map_only(
        torch.Tensor, lambda t: t if isinstance(t, torch.nn.Parameter) else clone_with_strides(t), values
    )


def public_name(node: fx.Node) -> str | None:
    """How a problem file would call the node's function. None for one that is not part of torch."""
    target: Any = node.target
    if node.op != "call_function":
        return target if node.op == "call_method" and hasattr(torch.Tensor, target) else None
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{target}" if str(target).startswith("aten.") else None
    return _public_names().get(id(target))


@cache
def _public_names() -> dict[int, str]:
    """Where a function has several names, `torch.sigmoid` comes before `F.sigmoid`, and `F.conv2d` before torch's."""
    names = {id(getattr): "getattr", id(abs): "abs"}
    for prefix, namespace in (("operator", operator), *_NAMESPACES.items()):
        for name, function in sorted(vars(namespace).items(), key=lambda item: item[0].startswith("_")):
            if callable(function) and not isinstance(function, type):
                names.setdefault(id(function), f"{prefix}.{name}")
    for name, function in vars(torch._C._nn).items():  # Dynamo traces into some of F's wrappers, such as `pad`
        if callable(function) and hasattr(torch.ops.aten, name):
            names.setdefault(
                id(function), f"F.{name}" if hasattr(torch.nn.functional, name) else f"torch.ops.aten.{name}"
            )
    return names


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _Observer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, device: torch.device, steps: dict[fx.Node, Step]) -> None:
        super().__init__(module)
        self._device, self._steps = device, steps

    def run_node(self, node: fx.Node) -> Any:
        step = self._steps[node] = Step(autocast=autocast_type(self._device))
        is_call = node.op.startswith("call")
        operands = [(source, t) for source in node.all_input_nodes for t in _tensors_in(self.env[source]) if is_call]
        known = is_call and public_name(node) is not None
        with _Effects(step, operands) if known else nullcontext():
            result = super().run_node(node)

        results = _tensors_in(result)
        step.has_tensors, step.nbytes = bool(results), size_of(results)
        step.number = result if type(result) is int else None
        if isinstance(result, torch.Tensor) and result.layout == torch.strided and not result.is_nested:
            step.shape, step.stride, step.dtype = tuple(result.shape), result.stride(), result.dtype
        memories = {_memory_of(tensor) for tensor in results}
        step.view_of = next((source for source, tensor in operands if _memory_of(tensor) in memories), None)
        if known and not step.written and step.view_of is not None:
            step.idle = self.env[step.view_of] is result

        tensors = [*results, *(tensor for _, tensor in operands)]
        if is_call and tensors and not known:
            step.obstacle = f"it calls {getattr(node.target, '__name__', node.target)}, which is no ordinary operator"
        elif is_call and any(tensor.device.type != self._device.type for tensor in tensors):
            step.obstacle = "it uses a tensor on another device"
        elif is_call and not all(map(_is_plain, tensors)):
            step.obstacle = "it uses a sparse or nested tensor, or a subclass of Tensor"
        return result


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )


class _Effects(Meter):
    """Fills in a step from the aten operators that its node dispatches."""

    def __init__(self, step: Step, operands: list[tuple[fx.Node, torch.Tensor]]) -> None:
        super().__init__(Cost())
        self._step, self._operands = step, {_memory_of(tensor): source for source, tensor in reversed(operands)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, name, schema = self._step, func.overloadpacket.__name__, func._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
        written = [named.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        if "batch_norm" in name and named.get("training"):  # its schema does not declare this
            written += [named.get("running_mean"), named.get("running_var")]
        step.written += [self._operands[m] for m in map(_memory_of, _tensors_in(written)) if m in self._operands]
        for indices, limit in _indexing(name, named):
            if source := self._operands.get(_memory_of(indices)):
                step.index_limits[source] = min(limit, step.index_limits.get(source, limit))
        step.obstacle = step.obstacle or _obstacle(func, name, named)

        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.cost.flops > step.flops or any(part in name for part in _FUSED_LAYERS):
            step.heavy, step.flops = step.heavy + 1, self.cost.flops
        return result


def _obstacle(func: Any, name: str, named: dict[str, Any]) -> str:
    if func.namespace not in ("aten", "prim", "prims"):
        return f"it calls {func.namespace}::{name}, which is no ordinary operator"
    may_be_off = any(part in name for part in ("dropout", "rrelu", *_FUSED_LAYERS))
    is_off = named.get("train", named.get("training")) is False or not named.get("dropout_p", "attention" not in name)
    if torch.Tag.nondeterministic_seeded in func.tags and not (may_be_off and is_off):
        return "it draws random numbers, as dropout does in training mode"
    if name == "index":  # only a mask makes its shape depend on values
        depends = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in _tensors_in(named["indices"]))
    else:
        depends = torch.Tag.dynamic_output_shape in func.tags
    return "its shape depends on the values of its inputs" if depends else ""


def _indexing(name: str, named: dict[str, Any]) -> list[tuple[torch.Tensor, int]]:
    """An operator's tensors of indices, each with the size of the dimension that it points into."""
    if name == "embedding":
        return [(named["indices"], named["weight"].shape[0])]
    if name.startswith("nll_loss"):
        return [(named["target"], named["self"].shape[min(1, named["self"].ndim - 1)])]
    if name.startswith(_ALONG_A_DIMENSION) and named["self"].ndim:
        return [(named["index"], named["self"].shape[named["dim"]])]
    if name in ("index", "index_put", "index_put_"):
        pairs = zip(named["indices"], named["self"].shape, strict=False)
        return [(indices, size) for indices, size in pairs if indices is not None and indices.dtype != torch.bool]
    return []

"""From a module to the fuser's graph, through the captured graph of aten operators.

An operator in `LOWERINGS` becomes the fuser's own nodes. Any other becomes a library call.

The fuser's graph has values and no memory: a clone is its argument, and nothing is overwritten. What the model's
memory means is read from the fake tensors here. Each tensor has an owner, the tensor whose storage it shares. An
in-place operator gives the owner a new value, and the owner's views are worked out again from that. Writes to inputs
and buffers become updates at the end of forward(), and outputs share memory only if their owner is the same.
"""

import inspect
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from agent.fuser.ir.graph import Declined, Graph, Node, cast, make, permute, reshape, rounded, scalar
from agent.fuser.passes.lowering import CASTS, COMPARISONS, LOWERINGS, UNCHANGED, batch_moments, label_check
from agent.fuser.passes.source import PLAIN, literal, template_of, tensor_paths
from agent.graph.capture import arguments_of, tensors_in, trace, written_by

_LARGEST_LITERAL = 1024
_NORMS = ("batch_norm", "instance_norm")  # they write their running statistics


def import_model(model: nn.Module, inputs: list[Any], types: Collection[torch.dtype]) -> Graph:
    """`types` are the float types that kernels can be written for."""
    for leaf in tree_leaves(inputs):
        if not isinstance(leaf, (torch.Tensor, *PLAIN)):
            raise Declined(f"an input is a {type(leaf).__name__}, which it cannot look into")
    captured, result = _capture(model, inputs)
    return _Importer(model, inputs, types).graph(captured, result)


def _capture(model: nn.Module, inputs: list[Any]) -> tuple[fx.Graph, Any]:
    """Leaves the model as it was, even if forward() assigns fake tensors to it."""
    before = [(held, dict(held)) for module in model.modules() for held in (vars(module), module._buffers)]
    buffers = list(map(id, model.buffers()))
    try:
        captured = trace(model, inputs)
        replaces_buffers = list(map(id, model.buffers())) != buffers
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
        raise Declined(f"it cannot trace the model: {reason}") from None
    finally:
        for held, contents in before:
            held.clear()
            held.update(contents)
    if replaces_buffers:
        raise Declined("forward() assigns a new tensor to one of the model's buffers")
    return captured


class _Importer:
    def __init__(self, model: nn.Module, inputs: list[Any], types: Collection[torch.dtype]) -> None:
        self._model, self._inputs, self._types = model, inputs, types
        self._paths = {id(tensor): path for path, tensor in reversed(list(tensor_paths(model)))}
        self._weights: dict[str, torch.Tensor] = {}
        self._values: dict[fx.Node, Any] = {}
        self._sources: dict[fx.Node, Node] = {}  # inputs and weights, as they were before the call
        self._owners: dict[fx.Node, fx.Node] = {}
        self._views: dict[fx.Node, list[fx.Node]] = {}  # by their owner
        self._effects: list[Node] = []
        self._updates: dict[fx.Node, Node] = {}
        self._layout_matters = False

    def graph(self, captured: fx.Graph, result: Any) -> Graph:
        names = _input_names(self._model, self._inputs)
        unused = (name for name, leaf in zip(names, tree_leaves(self._inputs), strict=True) if torch.is_tensor(leaf))
        for node in captured.nodes:
            self._owners[node] = node
            if node.op == "placeholder":
                value = node.meta["val"]
                self._values[node] = self._sources[node] = make("input", (), value.shape, value.dtype, next(unused))
            elif node.op == "get_attr":
                self._values[node] = self._attribute(node)
            elif node.op == "call_function":
                self._step(node)

        for owner in self._updates:  # an output that shows it sees the update, since that is done before the return
            self._assign(owner, self._sources[owner])
        outputs: list[Node] = []
        returns = template_of(tree_map_only(fx.Node, self._output, result), outputs, _globals(self._model))
        owners = [self._owners[leaf] for leaf in tree_leaves(result) if isinstance(leaf, fx.Node)]
        memory = [None if owner in self._sources else owners.index(owner) for owner in owners]
        effects = [*self._effects, *self._updates.values()]
        graph = Graph(names, outputs, returns, memory, effects, self._layout_matters, self._weights)
        # What a call updates is no constant, and must not be cached as one.
        updated = {self._sources[owner] for owner in self._updates}
        return graph.rebuilt(lambda n: make("input", (), n.shape, n.dtype, n.detail) if n in updated else n)

    def _attribute(self, node: fx.Node) -> Node:
        tensor = node.meta["val"]
        if path := self._paths.get(id(tensor)):
            self._weights[path] = tensor
            self._sources[node] = make("weight", (), tensor.shape, tensor.dtype, path)
            return self._sources[node]
        if tensor.numel() > _LARGEST_LITERAL or isinstance(tensor, FakeTensor):
            raise Declined("forward() uses a large tensor that is neither an input nor an attribute of the model")
        if tensor.ndim == 0 and tensor.dtype in self._types:
            return scalar(tensor.item())
        code = f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype}, device=device)"
        return make("call", (), tensor.shape, tensor.dtype, code)

    def _output(self, node: fx.Node) -> Node:
        value = self._read(node)
        may_be_strided = value.op in ("permute", "slice", "alias", "input", "weight")
        if may_be_strided and node.meta["val"].is_contiguous() and self._owners[node] not in self._sources:
            return make("alias", [value], value.shape, value.dtype, "{0}.contiguous()")
        return value

    def _step(self, node: fx.Node) -> None:
        target: Any = node.target
        if target is not operator.getitem and target.namespace != "aten":
            raise Declined(f"the model uses {target}, which is no ordinary operator")
        if _writes(node):
            if written_by(node) != [node.args[0]] or torch.Tag.inplace_view in target.tags:
                raise Declined(f"the model uses {target}, which changes more than the values of its first argument")
            self._write(node)
        elif not tensors_in(node.meta["val"]):
            return
        shown = next((arg for arg in _tensor_arguments(node) if _shares_memory(node, arg)), None)
        if shown is not None:
            self._owners[node] = self._owners[shown]
            self._views.setdefault(self._owners[node], []).append(node)
        self._read(node)

    def _read(self, arguments: Any) -> Any:
        def value_of(node: fx.Node) -> Any:
            if node not in self._values:
                self._values[node] = self._read(node.args[0]) if _writes(node) else self._operator(node)
            return self._values[node]

        return fx.node.map_arg(arguments, value_of)

    def _assign(self, owner: fx.Node, value: Node) -> None:
        self._values[owner] = value
        for view in self._views.get(owner, ()):
            self._values.pop(view, None)

    def _write(self, node: fx.Node) -> None:
        owner, view = self._owners[node.args[0]], node.meta["val"]  # type: ignore[index]
        whole, value = owner.meta["val"], self._operator(node)
        if (view.shape, view.stride()) != (whole.shape, whole.stride()):
            dense, order = self._in_memory_order(owner)
            code = f"torch.as_strided_scatter({{0}}, {{1}}, {_window(view, whole)})"
            scattered = make("call", [dense, value], dense.shape, dense.dtype, code)
            self._overwrite(owner, permute(scattered, [order.index(dim) for dim in range(len(order))]))
        elif node.users or value.op == "random":
            self._overwrite(owner, value)
        else:  # as for a batch norm's counter
            self._overwrite(owner, value, self._call_of(node.target, node))

    def _overwrite(self, owner: fx.Node, value: Node, in_place: tuple[str, list[Node]] | None = None) -> None:
        """`in_place` is a call that takes an input or buffer from its old value to this one."""
        if source := self._sources.get(owner):
            if in_place is None or owner in self._updates:
                in_place = "{0}.copy_({1})", [source, value]
            self._updates[owner] = make("update", in_place[1], source.shape, source.dtype, in_place[0])
            if owner.op == "placeholder":
                self._layout_matters = True
                storages = [tensor.untyped_storage()._cdata for tensor in tensors_in(self._inputs)]
                if len(set(storages)) < len(storages):
                    raise Declined("the model overwrites an input, and some of its inputs share memory")
        self._assign(owner, value)

    def _in_memory_order(self, owner: fx.Node) -> tuple[Node, list[int]]:
        """A copy of a tensor whose elements lie as the model's do, and the order of dimensions that gives it."""
        whole = owner.meta["val"]
        order = sorted(range(whole.ndim), key=lambda dim: -whole.stride(dim))
        if not whole.permute(order).is_contiguous():
            raise Declined("the model writes to part of an input that has gaps in memory")
        self._layout_matters = True
        dense = permute(self._read(owner), order)
        return make(
            "call", [dense], dense.shape, dense.dtype, "{0}.clone(memory_format=torch.contiguous_format)"
        ), order

    def _operator(self, node: fx.Node) -> Any:
        """The operator's result. For one that works in place, the new value of its first argument."""
        target: Any = node.target
        if target is operator.getitem:
            whole, index = self._read(node.args)
            return whole[index] if isinstance(whole, tuple) else self._call(f"{{0}}[{index}]", [whole], node)
        name = target.overloadpacket.__name__.removesuffix("_")
        arguments = self._read(list(arguments_of(node).values()))
        if name == "as_strided" and arguments[0] is not self._sources.get(node.args[0]):  # type: ignore[arg-type]
            return self._as_strided(node)
        result = self._lower(name, arguments, node) if self._can_lower(name, arguments, node) else None
        if result is None:
            return self._library_call(node)
        if name == "batch_norm" and written_by(node):
            self._update_running_statistics(node, arguments[0], momentum=arguments[6])
        if name == "cross_entropy_loss":
            self._effects.append(label_check(*arguments))
        return result

    def _as_strided(self, node: fx.Node) -> Node:
        owner = self._owners[node]
        if owner in self._sources:
            raise Declined("the model calls as_strided on a view of an input or a weight")
        code = f"{{0}}.as_strided({_window(node.meta['val'], owner.meta['val'])})"
        return self._call(code, [self._in_memory_order(owner)[0]], node)

    def _can_lower(self, name: str, arguments: list[Any], node: fx.Node) -> bool:
        results = tensors_in(node.meta["val"])
        operands = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)]
        if name not in LOWERINGS or not operands or not all(value.numel() for value in results):
            return False
        if name in UNCHANGED and operands[0].dtype == results[0].dtype:
            return True
        if name == "cross_entropy_loss":
            operands = operands[:1]
        readable = all(operand.dtype in {*self._types, torch.bool} and operand.numel for operand in operands)
        reinterprets = name == "view"  # with the types unequal
        return readable and not reinterprets and (results[0].dtype in self._types or name in COMPARISONS)

    def _lower(self, name: str, arguments: list[Any], node: fx.Node) -> Any:
        first, *others = arguments
        if name in ("sub", "div"):  # a constant that was a tensor in the model is a plain number here
            others = [a.detail if isinstance(a, Node) and a.op == "scalar" else a for a in others]
        if name in CASTS and first.dtype != node.meta["val"].dtype:
            first = rounded(first, node.meta["val"].dtype)
        if name in COMPARISONS and isinstance(others[0], Node):  # one side may have been through memory
            first, others[0] = rounded(first, first.dtype), rounded(others[0], others[0].dtype)
        result = LOWERINGS[name](first, *others)
        if not isinstance(result, tuple):
            return result and _conformed(result, node.meta["val"])
        if any(result[user.args[1]] is None for user in node.users if user.users):  # type: ignore[index]
            return None
        return tuple(part and _conformed(part, value) for part, value in zip(result, node.meta["val"], strict=True))

    def _library_call(self, node: fx.Node) -> Node:
        target: Any = node.target
        first = "{}"
        if _writes(node):
            first = "{}.clone()"
        elif target.overloadpacket.__name__ == "view":  # the tensor may be laid out otherwise than the model's
            first = "{}.contiguous()"
        code, operands = self._call_of(target, node, first)
        if torch.Tag.nondeterministic_seeded in target.tags and "attention" not in target.name():
            self._effects.append(self._call(f"{code}  # {node.name}", operands, node, "random"))
            return self._effects[-1]
        return self._call(code, operands, node)

    def _call_of(self, target: Any, node: fx.Node, first: str = "{}") -> tuple[str, list[Node]]:
        """The code of a call to an aten operator, and its operands. `first` is a format for its first argument."""
        operands: list[Node] = []
        args, kwargs = self._read((node.args, node.kwargs))
        listed = [template_of(value, operands) for value in args]
        listed[:1] = map(first.format, listed[:1])
        listed += [f"{key}={template_of(value, operands)}" for key, value in kwargs.items()]
        return f"torch.ops.aten.{target.__name__.removesuffix('.default')}({', '.join(listed)})", operands

    def _call(self, code: str, operands: list[Node], node: fx.Node, op: str = "call") -> Node:
        if op == "call" and (self._owners[node] is not node or getattr(node.target, "is_view", False)):
            op = "alias"
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor):
            return make(op, operands, (), torch.float32, code)
        return make(op, operands, value.shape, value.dtype, code)

    def _update_running_statistics(self, node: fx.Node, x: Node, momentum: float) -> None:
        mean, variance = batch_moments(x)
        count = x.numel // x.shape[1]
        for running, moment in zip(written_by(node), [mean, variance * (count / max(1, count - 1))], strict=True):
            if self._owners[running] is not running:
                raise Declined("a batch norm's running statistics are a view of another tensor")
            old = self._read(running)
            operands = [old, reshape(cast(moment, old.dtype), old.shape)]
            new = make("call", operands, old.shape, old.dtype, f"{{0}}.lerp({{1}}, {momentum})")
            self._overwrite(running, new, (f"{{0}}.lerp_({{1}}, {momentum})", operands))


def _writes(node: fx.Node) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name not in ("detach_", *_NORMS) and bool(written_by(node))


def _tensor_arguments(node: fx.Node) -> list[fx.Node]:
    return (node.all_input_nodes[0] if node.target is operator.getitem else node).all_input_nodes


def _shares_memory(node: fx.Node, argument: fx.Node) -> bool:
    result, other = tensors_in(node.meta["val"])[0], argument.meta["val"]
    if isinstance(result, FakeTensor) and not isinstance(other, FakeTensor):
        other = result.fake_mode.from_tensor(other)
    return result.untyped_storage()._cdata == other.untyped_storage()._cdata


def _window(view: torch.Tensor, whole: torch.Tensor) -> str:
    """The size, strides and offset of a view within the tensor that it shows."""
    return f"{list(view.shape)}, {list(view.stride())}, {view.storage_offset() - whole.storage_offset()}"


def _conformed(node: Node, value: torch.Tensor) -> Node:
    return reshape(cast(node, value.dtype), value.shape)


def _globals(model: nn.Module) -> dict[str, Any]:
    """Those of the file that defines the model's class, where that file also defines forward()."""
    namespace = getattr(inspect.unwrap(type(model).forward), "__globals__", {})
    return namespace if namespace.get("Model") is type(model) else {}


def _input_names(model: nn.Module, inputs: list[Any]) -> list[str]:
    """A variable for each leaf of the inputs, named after its argument of forward()."""
    parameters = list(inspect.signature(model.forward).parameters)
    names = []
    for position, value in enumerate(inputs):
        name = parameters[position] if position < len(parameters) else f"input{position}"
        count = len(tree_leaves(value))
        names += [f"{name}_in"] if count == 1 else [f"{name}_{number}_in" for number in range(count)]
    return names

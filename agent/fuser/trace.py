"""From a module to the fuser's graph, through torch.export."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_unflatten

from agent.fuser.ir.graph import Declined, Graph, Node, cast, make, reshape, scalar
from agent.fuser.passes.lowering import LOWERINGS, UNCHANGED, batch_moments

_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_LARGEST_LITERAL = 1024


def export(model: nn.Module, inputs: list[Any]) -> ExportedProgram:
    try:
        program = torch.export.export(model, tuple(inputs), strict=False)
        # Functionalising breaks norms into less useful parts, so it is kept for the graphs that need it.
        return program if all(map(_is_simple, program.graph.nodes)) else program.run_decompositions({})
    except Exception as error:
        raise Declined(f"torch.export cannot trace the model: {str(error).strip().splitlines()[0][:300]}") from None


def trace(program: ExportedProgram, model: nn.Module, types: set[torch.dtype]) -> Graph:
    """`types` are the float types that kernels can be written for."""
    return _Tracer(program, model, types).graph()


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_view(node: Any) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _out_of_place(target: Any) -> Any:
    packet = getattr(torch.ops.aten, target.overloadpacket.__name__.removesuffix("_"), None)
    found = getattr(packet, target._overloadname, None)
    return None if found is None or found._schema.is_mutable else found


def _is_simple(node: fx.Node) -> bool:
    """An in-place operator on a tensor that nothing else shows is the same as the ordinary operator."""
    if not _mutates(node):
        return True
    target: Any = node.args[0]
    unshared = (
        isinstance(target, fx.Node) and not _is_view(target) and not any(map(_is_view, set(target.users) - {node}))
    )
    return unshared and _out_of_place(node.target) is not None


class Code(str):
    """Text that stands for itself inside a printed argument list."""

    def __repr__(self) -> str:
        return str(self)


class _Tracer:
    def __init__(self, program: ExportedProgram, model: nn.Module, types: set[torch.dtype]) -> None:
        self._program, self._model, self._types = program, model, types
        self._values: dict[fx.Node, Any] = {}
        self._random: list[Node] = []
        self._updates: dict[Node, Node] = {}  # by the input or buffer that is updated

    def graph(self) -> Graph:
        signature = self._program.graph_signature
        nodes = list(self._program.graph.nodes)
        sources, names = {}, []
        for spec, node in zip(signature.input_specs, nodes, strict=False):
            self._values[node] = sources[spec.target or node.name] = self._placeholder(spec, node)
            names += [f"{node.name}_in"] * (spec.kind == InputKind.USER_INPUT)
        for node in nodes[len(signature.input_specs) : -1]:
            self._values[node] = self._operator(node)
        outputs = []
        for output, value in zip(signature.output_specs, self._read(nodes[-1].args[0]), strict=True):
            if output.kind == OutputKind.USER_OUTPUT:
                outputs.append(value)
            else:
                self._update(sources[output.target], "{0}.copy_({1})", value)
        arguments: list[Node] = []
        structure = tree_unflatten(
            [self._as_code(value, arguments) for value in outputs], self._program.call_spec.out_spec
        )
        graph = Graph(names, arguments, _format(_plain(structure)), [*self._random, *self._updates.values()])
        # What a call updates is no constant, and must not be cached as one.
        return graph.rebuilt(lambda n: make("input", (), n.shape, n.dtype, n.detail) if n in self._updates else n)

    def _placeholder(self, spec: Any, node: fx.Node) -> Any:
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor):
            return value
        if spec.kind == InputKind.USER_INPUT:
            return make("input", (), value.shape, value.dtype, f"{node.name}_in")
        if has_attribute(self._model, spec.target):
            path = "".join(
                f".{part}" if part.isidentifier() else f"._modules[{part!r}]" for part in spec.target.split(".")
            )
            if not spec.target.rpartition(".")[2].isidentifier():  # an entry of a ParameterList
                path = f".get_parameter({spec.target!r})"
            return make("weight", (), value.shape, value.dtype, f"self{path}")
        constant: Any = self._program.constants[spec.target]
        if constant.numel() > _LARGEST_LITERAL:
            raise Declined("forward() uses a large tensor that is neither an input nor an attribute of the model")
        if constant.ndim == 0 and constant.dtype in self._types:
            return scalar(constant.item())
        code = f"torch.tensor({literal(constant.tolist())}, dtype={constant.dtype}, device=device)"
        return make("call", (), constant.shape, constant.dtype, code)

    def _read(self, arguments: Any) -> Any:
        return fx.node.map_arg(arguments, self._values.__getitem__)

    def _operator(self, node: fx.Node) -> Any:
        target: Any = node.target
        if target is operator.getitem:
            whole, index = self._read(node.args)
            return whole[index] if isinstance(whole, tuple) else self._call(f"{{0}}[{index}]", [whole], node)
        if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
            raise Declined(f"the model uses {getattr(target, '__name__', target)}, which is no ordinary operator")
        if "assert" in target.name() or "sym_constrain" in target.name():
            return None
        if _mutates(node):
            target = _out_of_place(target) or target
        name, arguments = (
            target.overloadpacket.__name__,
            list(_in_schema_order(target, *self._read((node.args, node.kwargs)))),
        )
        result = self._lower(name, arguments, node) if self._can_lower(name, arguments, node) else None
        if result is None:
            result = self._library_call(target, node)
        elif name == "batch_norm" and arguments[5] and arguments[3] is not None:
            self._update_running_statistics(*arguments[:7])
        if _mutates(node) and (changed := self._written(node)) is not None:
            if node.users or self._values[node.args[0]] is not changed:  # type: ignore[index]
                self._update(changed, "{0}.copy_({1})", result)
            else:
                call = self._library_call(node.target, node)
                self._update(changed, call.detail, *call.args[1:])
        return result

    def _written(self, node: Any) -> Node | None:
        """The input or buffer that an in-place operator writes, if it writes one."""
        while _mutates(node):
            node = node.args[0]
        value = self._values[node]
        return value if node.op == "placeholder" and value.op in ("input", "weight") else None

    def _can_lower(self, name: str, arguments: list[Any], node: fx.Node) -> bool:
        results = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
        operands = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)]
        if name not in LOWERINGS or not results or not operands or not all(value.numel() for value in results):
            return False
        if name in UNCHANGED and operands[0].dtype == results[0].dtype:
            return True
        if name == "cross_entropy_loss":
            operands = operands[:1]
        readable = all(operand.dtype in {*self._types, torch.bool} and operand.numel for operand in operands)
        reinterprets = name == "view"  # with the types unequal
        return readable and not reinterprets and (results[0].dtype in self._types or name in _COMPARISONS)

    def _lower(self, name: str, arguments: list[Any], node: fx.Node) -> Any:
        if isinstance(arguments[0], Node):  # a constant that was a tensor in the model is a plain number here
            arguments = [
                arguments[0],
                *(
                    a.detail if isinstance(a, Node) and a.op == "scalar" and name in ("sub", "div") else a
                    for a in arguments[1:]
                ),
            ]
        result = LOWERINGS[name](*arguments)
        if not isinstance(result, tuple):
            return result and _conformed(result, node.meta["val"])
        if any(result[user.args[1]] is None for user in node.users if user.users):  # type: ignore[index]
            return None
        return tuple(part and _conformed(part, value) for part, value in zip(result, node.meta["val"], strict=True))

    def _library_call(self, target: Any, node: fx.Node) -> Node:
        arguments: list[Node] = []
        args, kwargs = fx.node.map_aggregate(
            self._read((node.args, node.kwargs)), lambda v: self._as_code(v, arguments)
        )  # type: ignore[misc]
        listed = [
            *(repr(_plain(value)) for value in args),
            *(f"{key}={_plain(value)!r}" for key, value in kwargs.items()),
        ]
        name = target.__name__.removesuffix(".default")
        code = _format(f"torch.ops.aten.{name}({', '.join(listed)})")
        if torch.Tag.nondeterministic_seeded in target.tags and "attention" not in name:
            self._random.append(self._call(f"{code}  # {node.name}", arguments, node, "random"))
            return self._random[-1]
        return self._call(code, arguments, node)

    def _call(self, code: str, arguments: list[Node], node: fx.Node, op: str = "call") -> Node:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return make(op, arguments, (), torch.float32, code)
        if not all(isinstance(size, int) for size in value.shape):
            raise Declined("a shape in the model depends on the values of its inputs")
        return make(op, arguments, value.shape, value.dtype, code)

    def _as_code(self, value: Any, arguments: list[Node]) -> Any:
        if isinstance(value, Node):
            arguments.append(value)
            return Code(f"\0{len(arguments) - 1}\1")
        if isinstance(value, torch.device):
            return Code("device")
        return Code(literal(value)) if isinstance(value, float) else value

    def _update(self, target: Node, code: str, *values: Node) -> None:
        self._updates[target] = make("update", [target, *values], target.shape, target.dtype, code)

    def _update_running_statistics(
        self, x: Node, _: Any, __: Any, means: Node, variances: Node, ___: Any, momentum: float
    ) -> None:
        if means in self._updates:
            raise Declined("the model calls one batch norm twice in training mode")
        mean, variance = batch_moments(x)
        count = x.numel // x.shape[1]
        for running, value in [(means, mean), (variances, variance * (count / max(1, count - 1)))]:
            self._update(running, f"{{0}}.lerp_({{1}}, {momentum})", reshape(cast(value, running.dtype), running.shape))


def _conformed(node: Node, value: torch.Tensor) -> Node:
    return reshape(cast(node, value.dtype), value.shape)


def _in_schema_order(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for position, argument in enumerate(target._schema.arguments):
        yield args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)


def has_attribute(model: nn.Module, path: str) -> bool:
    try:
        return isinstance(operator.attrgetter(path)(model), torch.Tensor)
    except AttributeError:
        return False


def literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _plain(value: Any) -> Any:
    """Ordinary containers, which print as valid code."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _format(code: Any) -> str:
    """A format string in which the marks left by `_as_code` are the only fields."""
    return str(code).replace("{", "{{").replace("}", "}}").replace("\0", "{").replace("\1", "}")

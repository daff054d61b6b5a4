"""Lowers recorded aten operators to canonical values, one node at a time.

An operator without a rule becomes a term of its own name, which equals only the same call on the same values. An
in-place operator gives its tensor the value of the ordinary one. Any other view of that memory gets a term that
says what was written where.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_flatten

from agent.graph.algebra import Algebra, widest_type
from agent.graph.capture import arguments_of, written_by
from agent.graph.terms import NoCanonicalForm, Value, hint

_LARGEST_CONSTANT = 1024
_COPIES = ("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg")
_CASTS = ("to", "_to_copy", "type_as")
_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
_SPLITS = ("split", "split_with_sizes", "chunk")
_WITH_INDICES = {"max": "amax", "min": "amin", **{f"adaptive_max_pool{n}d": "global_max_pool" for n in (1, 2, 3)}}
_SYNONYMS = {
    "clip": "clamp", "hardtanh": "clamp", "multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub",
    "mm": "matmul", "bmm": "matmul", "concat": "cat", "concatenate": "cat", "swapaxes": "transpose",
    "swapdims": "transpose", "expand_as": "expand", "broadcast_to": "expand", "moveaxis": "movedim",
}  # fmt: skip
_POINTWISE = ("where", "masked_fill", "gelu", "leaky_relu", "elu", "softplus", "mish")  # not all versions tag these


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class Canonical(Algebra):
    """The values of a recorder's nodes. Give `add_node` to the recorder."""

    def __init__(self) -> None:
        super().__init__()
        self.writes: list[int] = []  # the storages that were overwritten, in order
        self._values: dict[fx.Node, tuple[Any, int]] = {}  # each with the number of writes before it
        self._written: dict[int, list[tuple[int, torch.Tensor, Value | None]]] = defaultdict(list)  # by storage
        self._shared: dict[int, int] = {}

    def storage(self, tensor: torch.Tensor) -> int:
        return self._shared.get(storage_of(tensor), storage_of(tensor))

    def share_storage(self, tensor: torch.Tensor, like: torch.Tensor) -> None:
        self._shared[storage_of(tensor)] = self.storage(like)

    def overwrite(self, tensor: torch.Tensor, value: Value | None = None) -> None:
        self._written[self.storage(tensor)].append((len(self.writes), tensor, value))
        self.writes.append(self.storage(tensor))

    def assume(self, node: fx.Node, value: Value) -> None:
        self._values[node] = value, len(self.writes)

    def value_of(self, node: fx.Node) -> Any:
        (value, seen), tensor = self._values[node], node.meta["val"]
        for number, view, written in self._written[self.storage(tensor)] if isinstance(value, Value) else ():
            if number >= seen:
                value = self._after_write(tensor, value, view, written)
        self.assume(node, value)
        return value

    def add_node(self, node: fx.Node) -> None:
        result = node.meta["val"]
        try:
            value = self._lower(node, result)
            if isinstance(value, Value) and list(map(hint, value.shape)) != list(map(hint, result.shape)):
                raise NoCanonicalForm
        except Exception:  # also an overload whose arguments a rule did not expect: unknown is always safe
            value = self._unknown(result)
        for written in written_by(node):
            self.overwrite(
                written.meta["val"], value if isinstance(value, Value) and len(written_by(node)) == 1 else None
            )
        self._values[node] = value, len(self.writes)

    def _after_write(self, tensor: torch.Tensor, value: Value, view: torch.Tensor, written: Value | None) -> Value:
        if written is None or storage_of(tensor) != storage_of(view):
            return self._unknown(tensor)
        places = [[each.storage_offset(), *each.shape, *each.stride()] for each in (tensor, view)]
        return self.positional("overwritten", [value, written], tensor.shape, tensor.dtype, places)

    def _unknown(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return [self._unknown(item) for item in result]
        if not isinstance(result, torch.Tensor):
            return None
        try:
            return self.leaf(result.shape, result.dtype)
        except NoCanonicalForm:  # its shape depends on values
            return None

    def _lower(self, node: fx.Node, result: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem:
            return self.value_of(node.args[0])[node.args[1]]  # type: ignore[arg-type]
        if node.op == "get_attr" and not isinstance(result, FakeTensor) and result.numel() <= _LARGEST_CONSTANT:
            return self._constant(result)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if node.op != "call_function" or not results or not all(isinstance(each, torch.Tensor) for each in results):
            raise NoCanonicalForm
        name = target.overloadpacket.__name__
        name = name if name.startswith("__") else name.removesuffix("_")
        arguments: Any = fx.node.map_arg(arguments_of(node), self._known_value)  # type: ignore[arg-type]
        self.dtype, self.on_gpu = results[0].dtype, results[0].is_cuda
        if target.namespace != "aten" or len(written_by(node)) > 1 or "out" in arguments or name == "empty_strided":
            raise NoCanonicalForm
        if torch.Tag.nondeterministic_seeded in target.tags or "dropout" in name:
            if arguments.get("train") is not False and arguments.get("p", arguments.get("dropout_p", 1)):
                raise NoCanonicalForm
            if "dropout" in name and len(results) == 1:
                return arguments["input" if "input" in arguments else "self"]
        with suppress(NoCanonicalForm, TypeError):  # TypeError: an overload with other arguments than its rule's
            value = self._by_rule(_SYNONYMS.get(name, name), node, result, *arguments.values())
            # An in-place operator rounds to its first operand's type.
            return self.cast(value, self.dtype) if written_by(node) else value
        return self._as_written(name, target, arguments, results, result)

    def _known_value(self, node: fx.Node) -> Any:
        if (value := self.value_of(node)) is None:
            raise NoCanonicalForm
        return value

    def _indices(self, name: str, x: Value, options: Any, result: torch.Tensor) -> Value:
        return self.positional(f"indices of {name}", [x], result.shape, result.dtype, options)

    def _constant(self, tensor: torch.Tensor) -> Value:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            numbers = tensor.tolist()
        if not tensor.ndim:
            return self.number(numbers)
        return self.make("constant", [], range(tensor.ndim), tensor.dtype, [numbers], dict(enumerate(tensor.shape)))

    def _as_written(self, name: str, target: Any, arguments: dict[str, Any], results: list[Any], result: Any) -> Any:
        arguments = {key: value for key, value in arguments.items() if key not in ("memory_format", "pin_memory")}
        leaves, structure = tree_flatten(list(arguments.values()))
        operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
        attributes = [structure.num_leaves, *("tensor" if isinstance(leaf, Value) else leaf for leaf in leaves)]
        if len(results) == 1 and operands and (torch.Tag.pointwise in target.tags or name in _POINTWISE):
            if name in ("add", "sub", "mul", "div"):
                name = f"{name} as written"  # with options, so its operands don't commute
            return self.pointwise(name, *operands, attributes=attributes)
        values = []
        for number, tensor in enumerate(results):
            dtype = tensor.dtype if arguments.get("dtype") else widest_type(operands, tensor.dtype)
            details = [target._overloadname, number, *attributes]
            values.append(self.positional(f"aten.{name}", operands, tensor.shape, dtype, details))
        return values if isinstance(result, tuple | list) else values[0]

    def _by_rule(self, name: str, node: fx.Node, result: Any, x: Any = None, *rest: Any) -> Any:
        if name in _COPIES:
            return x
        if name in _CASTS and result.device == node.args[0].meta["val"].device:  # type: ignore[union-attr]
            return self.cast(x, result.dtype)
        if name in _RESHAPES and result.dtype == node.args[0].meta["val"].dtype:  # type: ignore[union-attr]
            return self.reshape(x, result.shape)
        if name in _SPLITS:
            sizes = [piece.shape[rest[1]] for piece in result]
            starts = itertools.accumulate([0, *sizes])
            return [self.slice(x, rest[1], start, size) for start, size in zip(starts, sizes, strict=False)]
        if name in _WITH_INDICES and isinstance(result, tuple | list):
            if (values := RULES[_WITH_INDICES[name]](self, result[0], x, *rest)) is None:
                raise NoCanonicalForm
            return [values, self._indices(name, x, rest, result[1])]
        rule: Callable[..., Any] | None = RULES.get(name)
        if rule is None or (value := rule(self, result, x, *rest)) is None:
            raise NoCanonicalForm
        return value


# Each rule takes the algebra, the fake result and the arguments of the schema. It may return None to decline.


def _transpose(_: Algebra, __: Any, x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(len(x.dims)))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return x.permuted(order)


def _movedim(_: Algebra, __: Any, x: Value, source: Any, destination: Any) -> Value | None:
    if not isinstance(source, int):
        return None
    order = list(range(len(x.dims)))
    order.insert(destination % len(order), order.pop(source))
    return x.permuted(order)


def _idle_pad(_: Algebra, __: Any, x: Value, widths: list[Any], *___: Any) -> Value | None:
    """Networks pad up to whole windows even where nothing is missing."""
    return x if not any(map(hint, widths)) and all(width == 0 for width in widths) else None


def _linear(algebra: Algebra, _: Any, x: Value, weight: Value, bias: Value | None) -> Value:
    return algebra.affine(algebra.matmul(x, _transpose(algebra, None, weight)), None, bias)


def _addmm(algebra: Algebra, _: Any, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value | None:
    return algebra.add(algebra.mul(algebra.matmul(a, b), alpha), bias) if beta == 1 else None


def _convolution(algebra: Algebra, result: Any, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, groups = options
    y = algebra.convolution(x, weight, stride, padding, dilation, groups, result.shape)
    return algebra.affine(y, None, *algebra.per_channel(y, bias))


def _batch_norm(algebra: Algebra, _: Any, x: Value, *rest: Any) -> Value:
    weight, bias, mean, variance = algebra.per_channel(x, *rest[:4])
    if rest[4]:  # with the batch's statistics, and no running ones to update
        return algebra.affine(algebra.standardise(x, [0, *range(2, len(x.dims))], rest[6]), weight, bias)
    return algebra.affine(algebra.normalise(x, mean, variance, rest[6]), weight, bias)


def _instance_norm(algebra: Algebra, _: Any, x: Value, *rest: Any) -> Value:
    if not rest[4]:
        return _batch_norm(algebra, None, x, *rest)
    return algebra.affine(algebra.standardise(x, range(2, len(x.dims)), rest[6]), *algebra.per_channel(x, *rest[:2]))


def _group_norm(algebra: Algebra, _: Any, x: Value, groups: int, weight: Any, bias: Any, eps: Any, __: Any) -> Value:
    batch, channels, *places = x.shape
    grouped = algebra.reshape(x, [batch, groups, channels // groups, *places])
    y = algebra.reshape(algebra.standardise(grouped, range(2, len(grouped.dims)), eps), x.shape)
    return algebra.affine(y, *algebra.per_channel(x, weight, bias))


def _layer_norm(algebra: Algebra, _: Any, x: Value, shape: Any, weight: Any, bias: Any, eps: Any, __: Any) -> Value:
    return algebra.affine(algebra.standardise(x, range(-len(shape), 0), eps), weight, bias)


def _rms_norm(algebra: Algebra, _: Any, x: Value, shape: Any, weight: Value | None, eps: Any) -> Value | None:
    square = algebra.reduce("mean", algebra.mul(x, x), range(-len(shape), 0))
    return None if eps is None else algebra.affine(algebra.normalise(x, None, square, eps), weight, None)


def _variance(algebra: Algebra, _: Any, x: Value, *rest: Any) -> Value | None:
    biased = len(rest) == 3 and rest[1] is not None and not rest[1]  # as `correction=0` or `unbiased=False`
    return algebra.variance(x, rest[0], rest[2]) if biased else None


def _reduction(op: str) -> Callable[..., Value | None]:
    def rule(algebra: Algebra, result: Any, x: Value, *rest: Any) -> Value | None:
        dims, keepdim = rest[:2] if len(rest) > 1 else (None, False)
        return algebra.cast(algebra.reduce(op, x, dims, keepdim), result.dtype)

    return rule


def _global_pool(op: str) -> Callable[..., Value | None]:
    def rule(algebra: Algebra, _: Any, x: Value, size: list[Any]) -> Value | None:
        return algebra.reduce(op, x, range(-len(size), 0)) if all(hint(each) == 1 for each in size) else None

    return rule


def _attention(algebra: Algebra, _: Any, query: Value, key: Value, value: Value, *options: Any) -> Value | None:
    """With a mask it differs from its spelling by hand, on rows that are masked whole."""
    mask, _, is_causal, scale, grouped = options
    return algebra.attention(query, key, value, scale) if mask is None and not is_causal and not grouped else None


RULES: dict[str, Callable[..., Any]] = {
    "add": lambda algebra, _, a, b, alpha=1: algebra.add(a, b) if alpha == 1 else None,
    "sub": lambda algebra, _, a, b, alpha=1: algebra.sub(a, b) if alpha == 1 else None,
    "rsub": lambda algebra, _, a, b, alpha=1: algebra.sub(b, a) if alpha == 1 else None,
    "mul": lambda algebra, _, a, b: algebra.mul(a, b),
    "div": lambda algebra, _, a, b, rounding=None: None if rounding else algebra.div(a, b),
    "neg": lambda algebra, _, x: algebra.mul(x, -1),
    "pow": lambda algebra, _, x, exponent: algebra.power(x, exponent),
    "square": lambda algebra, _, x: algebra.power(x, 2),
    "sqrt": lambda algebra, _, x: algebra.power(x, 0.5),
    "rsqrt": lambda algebra, _, x: algebra.power(x, -0.5),
    "reciprocal": lambda algebra, _, x: algebra.power(x, -1),
    "exp": lambda algebra, _, x: algebra.pointwise("exp", x),
    "maximum": lambda algebra, _, a, b: algebra.pointwise("maximum", a, b),
    "minimum": lambda algebra, _, a, b: algebra.pointwise("minimum", a, b),
    "clamp": lambda algebra, _, x, low, high: algebra.clamp(x, low, high),
    "clamp_min": lambda algebra, _, x, low: algebra.clamp(x, low),
    "clamp_max": lambda algebra, _, x, high: algebra.clamp(x, None, high),
    "relu": lambda algebra, _, x: algebra.clamp(x, 0),
    "relu6": lambda algebra, _, x: algebra.clamp(x, 0, 6),
    "sigmoid": lambda algebra, _, x: algebra.pointwise("sigmoid", x),
    "silu": lambda algebra, _, x: algebra.mul(x, algebra.pointwise("sigmoid", x)),
    "hardsigmoid": lambda algebra, _, x: algebra.hardsigmoid(x),
    "hardswish": lambda algebra, _, x: algebra.mul(x, algebra.hardsigmoid(x)),
    "softmax": lambda algebra, result, x, dim, _: algebra.cast(algebra.softmax(x, dim), result.dtype),
    "var": _variance,
    **{name: _reduction(name) for name in ("sum", "mean", "amax", "amin")},
    **{f"adaptive_avg_pool{n}d": _global_pool("mean") for n in (1, 2, 3)},
    "global_max_pool": _global_pool("amax"),
    "permute": lambda _, __, x, order: x.permuted(order),
    "numpy_T": lambda _, __, x: x.permuted(range(len(x.dims))[::-1]),
    **dict.fromkeys(("t", "mT", "transpose"), _transpose),
    "movedim": _movedim,
    "expand": lambda algebra, result, x, *_: algebra.expand(x, result.shape),
    **dict.fromkeys(("pad", "constant_pad_nd"), _idle_pad),
    "slice": lambda algebra, result, x, dim, start, _, step: algebra.slice(x, dim, start or 0, result.shape[dim], step),
    "narrow": lambda algebra, _, x, dim, start, size: algebra.slice(x, dim, start, size),
    "select": lambda algebra, _, x, dim, index: algebra.select(x, dim, index),
    "unbind": lambda algebra, result, x, dim: [algebra.select(x, dim, index) for index in range(len(result))],
    "cat": lambda algebra, result, tensors, dim: algebra.along("cat", list(tensors), dim, result.shape[dim]),
    "matmul": lambda algebra, _, a, b: algebra.matmul(a, b),
    "einsum": lambda algebra, _, equation, tensors, __: algebra.einsum(equation, list(tensors)),
    "linear": _linear,
    "addmm": _addmm,
    **{f"conv{n}d": _convolution for n in (1, 2, 3)},
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
}

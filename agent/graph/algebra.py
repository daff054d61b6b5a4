"""Operators on canonical values. Each composite operator is written out, so that it equals its spelling by hand."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from agent.graph.terms import Labels, NoCanonicalForm, Size, Terms, Value, hint, is_unit

Operand = Any  # a Value or a number


def widest_type(operands: Sequence[Any], otherwise: torch.dtype) -> torch.dtype:
    types = [each.term.dtype for each in operands if isinstance(each, Value) and each.term.op != "number"]
    floats = [dtype for dtype in types if dtype.is_floating_point]
    return reduce(torch.promote_types, floats) if floats and otherwise.is_floating_point else otherwise


def _number_in(operand: Operand) -> Any:
    if isinstance(operand, Value):
        return operand.term.attributes[0] if operand.term.op == "number" else None
    return operand


class Algebra(Terms):
    dtype, on_gpu = torch.float32, False  # of the result of the aten operator that is being lowered

    def number(self, number: Any) -> Value:
        return self.make("number", [], [], torch.float64, [number])

    def pointwise(self, op: str, *operands: Operand, attributes: Sequence[Any] = ()) -> Value:
        values = [each if isinstance(each, Value) else self.number(each) for each in operands]
        shape = torch.broadcast_shapes(*(value.shape for value in values))
        values = [value.unexpanded or value for value in values]
        labelled = [(value, range(len(shape) - len(value.dims), len(shape))) for value in values]
        result = self.make(op, labelled, range(len(shape)), widest_type(values, self.dtype), attributes)
        return self.expand(result, shape)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        x = Value(x.term, ((),) * (len(shape) - len(x.dims)) + x.dims)
        new = {dim: size for dim, size in enumerate(shape) if not x.dims[dim] and not is_unit(size)}
        if not new:
            return x
        labels = range(len(shape))
        expanded = self.make("expand", [(x, labels)], labels, x.term.dtype, new=new)
        return Value(expanded.term, expanded.dims, x)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Widening a float, and narrowing it back, change only how well the steps between are rounded."""
        held = x.term.dtype
        both_floats = held.is_floating_point and dtype.is_floating_point
        if held == dtype or x.term.op == "number" or (both_floats and torch.promote_types(held, dtype) == dtype):
            return x
        labels = range(len(x.dims))
        return self.make("cast", [(x, labels)], labels, dtype)

    def add(self, a: Operand, b: Operand) -> Value:
        return self.pointwise("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.pointwise("sub", a, b) if (number := _number_in(b)) is None else self.add(a, -number)

    def mul(self, a: Operand, b: Operand) -> Value:
        for factor, other in ((a, b), (b, a)):
            if isinstance(_number_in(factor), int | float) and _number_in(factor) == 1 and isinstance(other, Value):
                return self.cast(other, self.dtype)
        return self.pointwise("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        number = _number_in(b)
        return self.mul(a, 1 / number if number is not None and hint(number) else self.power(b, -1))

    def power(self, x: Operand, exponent: Operand) -> Value:
        number = _number_in(exponent)
        if not isinstance(number, int | float) or not isinstance(x, Value):
            return self.pointwise("pow", x, exponent)
        if number == 2:
            return self.mul(x, x)
        if number == -1 and x.term.op == "sqrt":  # a term of one operand keeps that operand's order of dimensions
            return self.pointwise("rsqrt", Value(x.term.operands[0], x.dims))
        roots = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
        return self.pointwise(roots[number], x) if number in roots else self.pointwise("pow", x, number)

    def clamp(self, x: Value, low: Operand = None, high: Operand = None) -> Value:
        x = x if low is None else self.pointwise("maximum", x, low)
        return x if high is None else self.pointwise("minimum", x, high)

    def hardsigmoid(self, x: Value) -> Value:
        return self.div(self.clamp(self.add(x, 3), 0, 6), 6)

    def reduce(self, op: str, x: Value, dims: Any, keepdim: bool = True) -> Value:
        labels = range(len(x.dims))
        gone = {dim % max(len(labels), 1) for dim in ([dims] if isinstance(dims, int) else dims or labels)}
        result = [None if dim in gone else dim for dim in labels if keepdim or dim not in gone]
        return self.make(op, [(x, labels)], result, widest_type([x], self.dtype))

    def variance(self, x: Value, dims: Any, keepdim: bool = True) -> Value:
        centred = self.sub(x, self.reduce("mean", x, dims))
        return self.reduce("mean", self.mul(centred, centred), dims, keepdim)

    def softmax(self, x: Value, dim: int) -> Value:
        powers = self.pointwise("exp", self.sub(x, self.reduce("amax", x, dim)))
        return self.div(powers, self.reduce("sum", powers, dim))

    def normalise(self, x: Value, mean: Value | None, variance: Value, eps: Any) -> Value:
        return self.mul(x if mean is None else self.sub(x, mean), self.power(self.add(variance, eps), -0.5))

    def standardise(self, x: Value, dims: Any, eps: Any) -> Value:
        return self.normalise(x, self.reduce("mean", x, dims), self.variance(x, dims), eps)

    def affine(self, x: Value, weight: Value | None, bias: Value | None) -> Value:
        x = x if weight is None else self.mul(x, weight)
        return x if bias is None else self.add(x, bias)

    def per_channel(self, x: Value, *vectors: Value | None) -> list[Any]:
        return [vector and Value(vector.term, vector.dims + ((),) * (len(x.dims) - 2)) for vector in vectors]

    def contract(self, a: Value, a_labels: Labels, b: Value, b_labels: Labels, result: Labels) -> Value:
        return self.make("matmul", [(a, a_labels), (b, b_labels)], result, widest_type([a, b], self.dtype))

    def matmul(self, a: Value, b: Value) -> Value:
        rows, columns = ["m"] if len(a.dims) > 1 else [], ["n"] if len(b.dims) > 1 else []
        a_batch, b_batch = range(2 - len(a.dims), 0), range(2 - len(b.dims), 0)
        result = [*max(a_batch, b_batch, key=len), *rows, *columns]
        return self.contract(a, [*a_batch, *rows, "k"], b, [*b_batch, "k", *columns], result)

    def einsum(self, equation: str, tensors: list[Value]) -> Value:
        given, arrow, result = equation.replace(" ", "").partition("->")
        if not arrow or len(tensors) != 2:
            raise NoCanonicalForm

        def labels_of(letters: str, rank: int) -> list[Any]:
            before, dots, after = letters.partition("...")
            return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

        a, b = (labels_of(letters, len(each.dims)) for letters, each in zip(given.split(","), tensors, strict=True))
        if len(set(a)) < len(a) or len(set(b)) < len(b):
            raise NoCanonicalForm
        batch = len({label for label in a + b if isinstance(label, int)})
        return self.contract(tensors[0], a, tensors[1], b, labels_of(result, len(result.replace("...", "")) + batch))

    def convolution(
        self, x: Value, weight: Value, stride: Any, padding: Any, dilation: Any, groups: int, shape: Sequence[Size]
    ) -> Value:
        """Without its bias. One with a window of 1 is a matmul."""
        window = weight.shape[2:]
        if len(x.dims) != len(weight.dims):
            raise NoCanonicalForm
        stride, dilation = (list(each) * (len(window) // len(each)) for each in (stride, dilation))
        if isinstance(padding, str):
            same = [step * (size - 1) / 2 for step, size in zip(dilation, window, strict=True)]
            padding = same if padding == "same" else [0]
        padding = list(padding) * (len(window) // len(padding))
        places, taps, moved = ([(kind, n) for n in range(len(window))] for kind in ("place", "tap", "moved"))
        is_pointwise = groups == 1 and all(size == 1 for size in (*window, *stride)) and not any(padding)
        if is_pointwise and not (self.on_gpu and self.dtype == torch.float32):  # there, only one of them may use TF32
            return self.contract(x, ["n", "c", *places], weight, ["o", "c", *taps], ["n", "o", *places])
        return self.make(
            "convolution",
            [(x, ["n", "c", *places]), (weight, ["o", "i", *taps])],
            ["n", "o", *moved],
            widest_type([x, weight], self.dtype),
            [stride, padding, dilation, groups],
            new=dict(zip(moved, shape[2:], strict=True)),
            pinned=["c", "o", "i", *places, *taps, *moved],
        )

    def along(self, op: str, operands: list[Value], dim: int, size: Size, attributes: Sequence[Any] = ()) -> Value:
        """An operator that works along one dimension, and gives it a new size."""
        rank = len(operands[0].dims)
        if any(len(each.dims) != rank for each in operands):
            raise NoCanonicalForm

        def labels(own: Any) -> list[Any]:
            return [own if each == dim % rank else each for each in range(rank)]

        labelled = [(each, labels(("from", n))) for n, each in enumerate(operands)]
        pinned = [("from", n) for n in range(len(operands))]
        return self.make(
            op, labelled, labels("to"), widest_type(operands, self.dtype), attributes, {"to": size}, pinned
        )

    def positional(
        self, op: str, operands: list[Value], shape: Sequence[Size], dtype: torch.dtype, attributes: Sequence[Any]
    ) -> Value:
        """An operator to which every dimension has a meaning of its own."""
        labelled = [(value, [(n, dim) for dim in range(len(value.dims))]) for n, value in enumerate(operands)]
        pinned, new = [label for _, labels in labelled for label in labels], dict(enumerate(shape))
        return self.make(op, labelled, list(new), dtype, attributes, new, [*pinned, *new])

    def slice(self, x: Value, dim: int, start: Size, size: Size, step: int = 1) -> Value:
        whole = x.shape[dim]
        if hint(size) == hint(whole) and size == whole:
            return x
        return self.along("slice", [x], dim, size, [start + whole if hint(start) < 0 else start, step])

    def select(self, x: Value, dim: int, index: Size) -> Value:
        row = self.slice(x, dim, index, 1)
        return row.permuted([each for each in range(len(x.dims)) if each != dim % len(x.dims)])

    def attention(self, query: Value, key: Value, value: Value, scale: Any) -> Value:
        rank = len(key.dims)
        scores = self.matmul(query, key.permuted([*range(rank - 2), rank - 1, rank - 2]))
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        return self.matmul(self.softmax(self.mul(scores, scale), -1), value)

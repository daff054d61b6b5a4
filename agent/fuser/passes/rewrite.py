"""Algebraic rules. Each holds for all inputs, up to rounding, and returns None where it does not apply or pay."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from agent.fuser.ir.graph import Graph, Node, Window, cast, joined, make, permute, pointwise, reduce, reshape
from agent.fuser.ir.operators import POINTWISE
from agent.fuser.passes.lowering import clamp, convolution

Users = dict[Node, list[Node]]
Rule = Callable[[Node, Users], Node | None]

_FP16_PEAK = 2.0**14  # leaves fp16's whole range below the largest value
_SMALLEST_GEMM = 2**31  # multiply-adds; below this the extra passes cost more than fp16 saves


def rewrite(graph: Graph, rules: dict[str, Rule]) -> tuple[Graph, list[str]]:
    """Apply the rules until none applies, the earlier ones first. Also returns the names of those that did."""
    used: dict[str, None] = {}
    while True:
        users = graph.users()
        attempts = (
            (name, node, rule(node, users)) for name, rule in rules.items() for node in users if not node.constant
        )
        found = next((attempt for attempt in attempts if attempt[2] is not None), None)
        if found is None:
            return graph.rebuilt(_exact_peak), list(used)
        name, old, new = found
        assert new is not None and new.shape == old.shape
        used[name] = None
        graph = graph.rebuilt(lambda node: cast(new, old.dtype) if node is old else node)  # noqa: B023


def _exact_peak(node: Node) -> Node:
    """Compilers fuse a * b - max(a * b) into one FMA, which leaves the product's rounding error where 0 should be.

    For a mask's fill value that error is large enough to make a softmax NaN.
    """
    if node.op != "sub":
        return node
    x, peak = node.args
    scaled = x.base
    while scaled.op in ("copy", "neg"):
        scaled = scaled.args[0].base
    is_peak = any(found.op == "max" and found.args[0] is x for found in (peak, *peak.args))
    return make("minus_peak", node.args, node.shape, node.dtype) if is_peak and scaled.op in ("mul", "square") else node


def fold_constants(node: Node, users: Users) -> Node | None:
    """(x + a) + b is x + (a + b), and (x * a) * b is x * (a * b)."""
    family = ("mul",) if node.op == "mul" else ("add", "sub")
    if node.op not in family or node.args[0].op not in family or len(users[node.args[0]]) > 1:
        return None
    inner, b = node.args
    x, a = inner.args
    if not (a.constant and b.constant) or (a + b).numel > max(a.numel, b.numel) or x.dtype != torch.float32:
        return None
    op = "mul" if node.op == "mul" else "add" if node.op == inner.op else "sub"
    if a.op == b.op == "scalar":
        return pointwise(
            inner.op, x, {"mul": a.detail * b.detail, "add": a.detail + b.detail, "sub": a.detail - b.detail}[op]
        )
    return pointwise(inner.op, x, pointwise(op, a, b))


def pool_before_increasing(node: Node, users: Users) -> Node | None:
    """max(f(x)) is f(max(x)) where f never decreases, so f runs on fewer values."""
    if node.op not in ("max_pool", "max", "min") or len(users[inner := node.args[0]]) > 1 or not inner.is_pointwise:
        return None
    x, *others = inner.args
    dims = node.detail if node.is_reduction else range(len(node.shape))[-len(node.detail.kernel) :]
    positive_factor = inner.op == "mul" and others[0].op == "scalar" and others[0].detail > 0
    increasing = positive_factor or POINTWISE[inner.op].increasing
    if not increasing or x.shape != inner.shape or any(_varies(other, x, dims) for other in others):
        return None
    return pointwise(inner.op, make(node.op, [x], node.shape, x.dtype, node.detail), *others)


def sum_through_linear(node: Node, users: Users) -> Node | None:
    """Move a sum or mean up through additions and scalings, into a GEMM or onto a mean that is needed anyway."""
    if node.op not in ("sum", "mean") or reduce("var", node.args[0], node.detail) in users:
        return None
    mean = _moved_mean(node.args[0], node.detail, users, sole=True)
    if mean is None or mean is node:
        return None
    return mean if node.op == "mean" else mean * (node.args[0].numel // node.numel)


def _moved_mean(x: Node, dims: tuple[int, ...], users: Users, sole: bool) -> Node | None:
    """`sole` says that nothing but this mean needs the values on the way."""
    sole = sole and len(users[x]) == 1
    space = tuple(dim for dim in range(2, len(x.shape)) if x.shape[dim] > 1)
    if space and set(space) <= set(dims) and reduce("var", x, space) in users:
        return reduce("mean", reduce("mean", x, space), dims)
    if x.op == "linear" and sole and len(x.shape) - 1 in dims:
        rows = reduce("sum", x.args[0] * reshape(reduce("mean", x.args[1], [0]), [-1]), [-1])
        return reduce("mean", rows, dims)
    if x.op == "conv" and sole and x.detail.groups == 1:
        return _mean_of_convolution(x, dims)
    if x.op == "avg_pool" and _tiles_exactly(x) and set(range(len(x.shape))[-len(x.detail.kernel) :]) <= set(dims):
        return _moved_mean(x.args[0], dims, users, sole)
    if x.op not in ("add", "sub", "mul", "div") or x.args[0].shape != x.shape:
        return None
    first, other = x.args
    varying = [dim for dim in dims if _varies(other, x, [dim])]
    if x.op in ("add", "sub"):
        moved = _moved_mean(first, dims, users, sole)
        return moved and pointwise(x.op, moved, reduce("mean", other, [dim - len(x.shape) for dim in varying]))
    steady = tuple(dim for dim in dims if dim not in varying)
    moved = _moved_mean(first, steady, users, sole) if steady else None
    return moved and reduce("mean", pointwise(x.op, moved, other), varying)


def _mean_of_convolution(conv: Node, dims: tuple[int, ...]) -> Node:
    """Over channels, average the weights. Over space, average what each tap sees, and treat the taps as channels."""
    (x, weight), window = conv.args, conv.detail
    inputs = 0 if window.transposed else 1  # the weight's dimension of input channels
    if 1 in dims:
        weight = cast(reduce("mean", weight, [1 - inputs]), weight.dtype)
    if 0 in dims:
        x = cast(reduce("mean", x, [0]), x.dtype)
    for dim in sorted((dim for dim in dims if dim >= 2), reverse=True):
        taps, size = weight.shape[dim], x.shape[dim]
        shares = _tap_shares(window, dim - 2, size, conv.shape[dim])
        shares = reshape(shares, (taps, *(size if axis == dim else 1 for axis in range(2, len(x.shape)))))
        seen = reduce("sum", reshape(x, (*x.shape[:2], 1, *x.shape[2:])) * shares, [dim + 1])
        x = cast(reshape(seen, (x.shape[0], -1, *seen.shape[3:])), x.dtype)
        order = [axis for axis in range(len(weight.shape)) if axis != dim]
        shape = [1 if axis == dim else n * taps if axis == inputs else n for axis, n in enumerate(weight.shape)]
        weight = reshape(permute(weight, [*order[: inputs + 1], dim, *order[inputs + 1 :]]), shape)
        neutral = {"kernel": 1, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
        window = replace(
            window, **{name: _with(getattr(window, name), dim - 2, value) for name, value in neutral.items()}
        )  # type: ignore[arg-type]
    return convolution(x, weight, window)


def _tap_shares(window: Window, axis: int, size: int, outputs: int) -> Node:
    """[tap, input position]: 1 / outputs where that tap carries that position into some output, else 0."""
    taps, stride, padding, dilation = (
        values[axis] for values in (window.kernel, window.stride, window.padding, window.dilation)
    )
    position, shift = (
        f"torch.arange({size}, device=device)",
        f"(torch.arange({taps}, device=device)[:, None] * {dilation} - {padding})",
    )
    reached = f"{position} * {stride} + {shift}" if window.transposed else f"({position} - {shift}) / {stride}"
    code = f"torch.isin({reached}, torch.arange({outputs}, device=device)) / {outputs}"
    return make("call", (), (taps, size), torch.float32, code)


def average_pool_into_convolution(node: Node, users: Users) -> Node | None:
    """An average pool after a convolution is one strided convolution with blurred weights."""
    if node.op != "avg_pool" or any(node.detail.padding) or len(users[inner := node.args[0]]) > 1:
        return None
    pool, rank = node.detail, len(node.detail.kernel)
    if inner.op in ("add", "sub", "mul") and inner.args[0].shape == inner.shape:
        if _varies(inner.args[1], inner, range(len(inner.shape))[-rank:]):
            return None
        moved = average_pool_into_convolution(node.with_args(inner.args[0]), users)
        return moved and pointwise(inner.op, moved, inner.args[1])
    if inner.op != "conv" or inner.detail.transposed or {*inner.detail.stride, *inner.detail.dilation} != {1}:
        return None
    (x, weight), window = inner.args, inner.detail
    kernel = tuple(k + p - 1 for k, p in zip(window.kernel, pool.kernel, strict=False))
    if len(window.kernel) != rank or math.prod(kernel) >= math.prod(window.kernel) * math.prod(pool.stride):
        return None
    border = [p - 1 for p in reversed(pool.kernel) for _ in range(2)]
    code = f"torch.nn.functional.avg_pool{rank}d(torch.nn.functional.pad({{0}}, {border}), {pool.kernel}, stride=1)"
    blurred = make("call", [weight], (*weight.shape[:2], *kernel), weight.dtype, code)
    return convolution(x, blurred, replace(window, kernel=kernel, stride=pool.stride))


def gemm_in_scaled_fp16(node: Node, users: Users) -> Node | None:
    """fp16 has TF32's mantissa at twice its speed. Scaling each row makes up for its range. Not exact: TF32 only."""
    return _scaled_gemm(node, lambda *sides: [cast(side, torch.float16) for side in sides])


def gemm_in_split_fp16(node: Node, users: Users) -> Node | None:
    """A high and a low fp16 part hold 22 of fp32's 24 bits. Three GEMMs of parts are faster than one in fp32."""

    def split(*sides: Node) -> list[Node]:
        highs = [pointwise("to_fp16", side) for side in sides]
        lows = [side - high for side, high in zip(sides, highs, strict=True)]
        # Tensor cores round each sum towards zero, so the small products go first, while the sum is small too.
        orders = [lows[0], highs[0], highs[0]], [highs[1], lows[1], highs[1]]
        return [joined(parts, torch.float16) for parts in orders]

    return _scaled_gemm(node, split)


def _scaled_gemm(node: Node, to_fp16: Callable[[Node, Node], list[Node]]) -> Node | None:
    if node.op != "linear" or node.args[0].dtype != torch.float32 or not node.args[1].constant:
        return None
    x, weight = node.args
    if x.numel * weight.shape[0] < _SMALLEST_GEMM or weight.shape[0] % 8 or weight.shape[1] % 8:
        return None
    if x.op == "reshape" and x.args[0].shape[-1:] == x.shape[-1:]:
        (x,) = x.args  # so that the scale is found in the kernel of a norm over the same rows
    scales = [clamp(reduce("max", pointwise("abs", side), [-1]), 2.0**-100) / _FP16_PEAK for side in (x, weight)]
    left, right = to_fp16(x * pointwise("div", 1, scales[0]), weight * pointwise("div", 1, scales[1]))
    left = reshape(left, (-1, left.shape[-1]))
    gemm = make("linear", [left, right], (left.shape[0], weight.shape[0]), torch.float32)
    return reshape(gemm * reshape(scales[0], (-1, 1)) * reshape(scales[1], [-1]), node.shape)


def _varies(operand: Node, within: Node, dims: Iterable[int]) -> bool:
    """Whether an operand that is broadcast against `within` changes along any of its dimensions."""
    shape = (1,) * (len(within.shape) - len(operand.shape)) + operand.shape
    return any(shape[dim] > 1 for dim in dims)


def _tiles_exactly(pool: Node) -> bool:
    window = pool.detail
    covers = pool.numel * math.prod(window.kernel) == pool.args[0].numel
    return covers and window.kernel == window.stride and not any(window.padding)


def _with(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position + 1 :])


EXACT_RULES: dict[str, Rule] = {
    "sum moved through a linear operator": sum_through_linear,
    "average pool moved into a convolution": average_pool_into_convolution,
    "increasing operator moved past a maximum": pool_before_increasing,
    "scales and biases folded": fold_constants,
}
TF32_RULES: dict[str, Rule] = {"product in scaled fp16": gemm_in_scaled_fp16}
FP32_RULES: dict[str, Rule] = {"product in split fp16": gemm_in_split_fp16}

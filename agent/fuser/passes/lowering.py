"""PyTorch's operators in terms of the fuser's own. Each function takes the arguments of the aten schema, in order.

A function returns None for a case that it does not cover, and the operator then stays in PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from agent.fuser.ir.graph import (
    Node,
    Shape,
    Window,
    make,
    per_channel,
    permute,
    pointwise,
    pooled_moments,
    reduce,
    reshape,
)

_LARGEST_WINDOW = 64  # windows are unrolled


def clamp(x: Node, low: Any = None, high: Any = None) -> Node:
    x = x if low is None else pointwise("maximum", x, low)
    return x if high is None else pointwise("minimum", x, high)


def _if_positive(x: Node, otherwise: Node) -> Node:
    return pointwise("where", pointwise("gt", x, 0), x, otherwise)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _gelu(x: Node, approximate: str) -> Node:
    if approximate == "none":
        return pointwise("gelu", x)
    inner = x * (pointwise("square", x) * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi))
    return x * pointwise("sigmoid", inner)  # (1 + tanh(u)) / 2 is sigmoid(2u)


def _power(x: Any, exponent: Any) -> Node | None:
    if not isinstance(x, Node) or isinstance(exponent, Node):
        return None
    square = pointwise("square", x)
    known: dict[float, Node] = {
        1: x,
        2: square,
        3: square * x,
        4: pointwise("square", square),
        -1: pointwise("div", 1, x),
    }
    return {**known, 0.5: pointwise("sqrt", x), -0.5: pointwise("rsqrt", x)}.get(exponent)


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return _scaled(_if_positive(x, _scaled(pointwise("expm1", _scaled(x, input_scale)), alpha)), scale)


def _softplus(x: Node, beta: float, threshold: float) -> Node | None:
    return _scaled(pointwise("softplus", _scaled(x, beta)), 1 / beta) if threshold >= 20 else None


def _dims(x: Node, dims: int | Sequence[int] | None) -> list[int]:
    listed = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
    return [dim % len(x.shape) for dim in listed] if x.shape else []


def _reduction(op: str) -> Callable[..., Node]:
    # The importer gives the result its final shape, so `keepdim` needs no care here.
    return lambda x, dims=None, *_: reduce(op, x, _dims(x, None if isinstance(dims, torch.dtype) else dims))


def _extreme(op: str, binary: str) -> Callable[..., Any]:
    def lower(x: Node, other: Any = None, *_: Any) -> Any:
        if isinstance(other, Node):
            return pointwise(binary, x, other)
        values = reduce(op, x, _dims(x, other))
        return values if other is None else (values, None)  # the indices are not covered

    return lower


def _variance(x: Node, dims: Any = None, correction: Any = None, *_: Any) -> Node | None:
    if isinstance(dims, bool):
        dims, correction = None, dims
    count = math.prod(x.shape[dim] for dim in _dims(x, dims))
    freedom = count - (1 if correction is None else correction)
    return _scaled(reduce("var", x, _dims(x, dims)), count / freedom) if freedom > 0 else None


def _norm(x: Node, order: Any, dims: Any = None, *_: Any) -> Node | None:
    if order in (2, None):
        return pointwise("sqrt", reduce("sum", pointwise("square", x), _dims(x, dims)))
    return reduce("sum", pointwise("abs", x), _dims(x, dims)) if order == 1 else None


def _softmax(x: Node, dim: int, *_: Any) -> Node:
    powers = pointwise("exp", x - reduce("max", x, _dims(x, dim)))
    return powers * pointwise("div", 1, reduce("sum", powers, _dims(x, dim)))


def _log_softmax(x: Node, dim: int, *_: Any) -> Node:
    shifted = x - reduce("max", x, _dims(x, dim))
    return shifted - pointwise("log", reduce("sum", pointwise("exp", shifted), _dims(x, dim)))


def _logsumexp(x: Node, dims: Any, *_: Any) -> Node:
    peak = reduce("max", x, _dims(x, dims))
    if peak is x:
        return x
    peak = pointwise("where", pointwise("eq", pointwise("abs", peak), math.inf), 0, peak)
    return pointwise("log", reduce("sum", pointwise("exp", x - peak), _dims(x, dims))) + peak


def _cross_entropy(x: Node, target: Node, weight: Any, reduction: int, ignored: int, smoothing: float) -> Node | None:
    if len(x.shape) != 2 or target.dtype != torch.int64 or weight is not None or smoothing or x.shape[1] > 2**24:
        return None
    classes = make("call", [], [x.shape[1]], torch.float32, f"torch.arange({x.shape[1]}.0, device=device)")
    target = reshape(target, (-1, 1))
    peak = reduce("max", x, [1])
    picked = reduce("sum", pointwise("where", pointwise("eq", classes, target), x, 0), [1])
    counted = pointwise("ne", target, ignored)
    loss = pointwise("log", reduce("sum", pointwise("exp", x - peak), [1])) + (peak - picked)
    loss = pointwise("where", pointwise("eq", clamp(target, 0, x.shape[1] - 1), target), loss, math.nan)
    loss = pointwise("where", counted, loss, 0)
    return [loss, reduce("sum", loss, [0]) / reduce("sum", counted, [0]), reduce("sum", loss, [0])][reduction]


def label_check(x: Node, target: Node, weight: Any, reduction: int, ignored: int, smoothing: float) -> Node:
    """The error that PyTorch's cross entropy raises for a label that is no class."""
    return make("check", [target], (), torch.float32, f"_check_labels({{0}}, {x.shape[1]}, {ignored})")


def _normalised(x: Node, mean: Node | None, variance: Node, eps: float, weight: Node | None, bias: Node | None) -> Node:
    scale = pointwise("rsqrt", variance + eps)
    x = x if mean is None else x - mean
    if weight is not None and (scale * weight).numel < x.numel:
        scale, weight = scale * weight, None
    x = x * scale if weight is None else x * scale * weight
    return x if bias is None else x + bias


def _channels(x: Node, *vectors: Node | None) -> list[Any]:
    return [None if vector is None else per_channel(vector, len(x.shape)) for vector in vectors]


def _moments_over_space(x: Node) -> tuple[Node, Node]:
    space = range(2, len(x.shape))
    return reduce("mean", x, space), reduce("var", x, space)


def _layer_norm(x: Node, shape: Shape, weight: Any, bias: Any, eps: float, *_: Any) -> Node:
    dims = range(-len(shape), 0)
    return _normalised(x, reduce("mean", x, dims), reduce("var", x, dims), eps, weight, bias)


def _rms_norm(x: Node, shape: Shape, weight: Any, eps: float | None) -> Node:
    squares = reduce("mean", pointwise("square", x), range(-len(shape), 0))
    return _normalised(x, None, squares, torch.finfo(torch.float32).eps if eps is None else eps, weight, None)


def _group_norm(x: Node, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Node:
    grouped = (x.shape[0], groups, x.shape[1] // groups)
    if x.numel == math.prod(grouped):
        rows = reshape(x, grouped)
        weight, bias = (None if vector is None else reshape(vector, grouped[1:]) for vector in (weight, bias))
        return _normalised(rows, reduce("mean", rows, [2]), reduce("var", rows, [2]), eps, weight, bias)
    mean, variance = _moments_over_space(x)
    pooled = pooled_moments(reshape(mean, grouped), reshape(variance, grouped), [2])
    mean, variance = (reshape(make("copy", [moment], grouped, moment.dtype), mean.shape) for moment in pooled)
    return _normalised(x, mean, variance, eps, *_channels(x, weight, bias))


def _instance_norm(
    x: Node, weight: Any, bias: Any, running_mean: Any, _: Any, own_statistics: bool, __: Any, eps: float, *___: Any
) -> Node | None:
    if running_mean is not None or not own_statistics:
        return None
    return _normalised(x, *_moments_over_space(x), eps, *_channels(x, weight, bias))


def batch_moments(x: Node) -> tuple[Node, Node]:
    if x.numel == math.prod(x.shape[:2]):
        return reduce("mean", x, [0]), reduce("var", x, [0])
    return pooled_moments(*_moments_over_space(x), [0])


def _batch_norm(
    x: Node, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> Node:
    mean, variance = batch_moments(x) if training else _channels(x, mean, variance)
    return _normalised(x, mean, variance, eps, *_channels(x, weight, bias))


def _each(values: int | Sequence[int], rank: int) -> Shape:
    listed = [values] if isinstance(values, int) else list(values)
    return tuple(listed * rank if len(listed) == 1 else listed)


def _pool(op: str, rank: int, x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Node | None:
    window = Window(_each(kernel, rank), _each(stride or kernel, rank), _each(padding, rank), _each(dilation, rank))
    if window.kernel == x.shape[-rank:] and not any(window.padding):
        return reduce("max" if op == "max_pool" else "mean", x, range(-rank, 0))
    if math.prod(window.kernel) > _LARGEST_WINDOW:
        return None
    return make(op, [x], x.shape[:-rank] + _sliding(x.shape[-rank:], window), x.dtype, window)


def _sliding(sizes: Shape, window: Window) -> Shape:
    geometry = zip(sizes, window.kernel, window.stride, window.padding, window.dilation, strict=True)
    if window.transposed:
        pairs = zip(geometry, window.output_padding, strict=True)
        return tuple((n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for (n, k, s, p, d), extra in pairs)
    return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry)


def _max_pool(rank: int, x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Node | None:
    return None if ceil else _pool("max_pool", rank, x, kernel, stride, padding, dilation)


def _avg_pool(
    rank: int, x: Node, kernel: Any, stride: Any, padding: Any, ceil: bool, count_padding: bool, divisor: Any = None
) -> Node | None:
    if ceil or divisor is not None or (any(_each(padding, rank)) and not count_padding):
        return None
    return _pool("avg_pool", rank, x, kernel, stride, padding)


def _adaptive_avg_pool(rank: int, x: Node, size: Any) -> Node | None:
    parts = [divmod(whole, wanted) for whole, wanted in zip(x.shape[-rank:], _each(size, rank), strict=True)]
    return None if any(rest for _, rest in parts) else _pool("avg_pool", rank, x, [k for k, _ in parts], None, 0)


def convolution(x: Node, weight: Node, window: Window) -> Node:
    channels = weight.shape[1] * window.groups if window.transposed else weight.shape[0]
    return make("conv", [x, weight], (x.shape[0], channels, *_sliding(x.shape[2:], window)), x.dtype, window)


def _conv(
    x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int, extra: Any = None
) -> Node | None:
    rank, kernel = len(weight.shape) - 2, weight.shape[2:]
    if isinstance(padding, str):
        pairs = zip(kernel, _each(dilation, rank), strict=True)
        spans = [d * (k - 1) if padding == "same" else 0 for k, d in pairs]
        if any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    if len(x.shape) != rank + 2:
        return None
    stride, padding, dilation = (_each(values, rank) for values in (stride, padding, dilation))
    window = Window(kernel, stride, padding, dilation, extra is not None, _each(extra or 0, rank), groups)
    result = convolution(x, weight, window)
    return result if bias is None else result + per_channel(bias, rank + 2)


def _conv_transpose(
    x: Node, weight: Node, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Node | None:
    return _conv(x, weight, bias, stride, padding, dilation, groups, extra)


def _linear(x: Node, weight: Node, bias: Node | None) -> Node | None:
    if len(weight.shape) != 2:
        return None
    gemm = make("linear", [x, weight], (*x.shape[:-1], weight.shape[0]), x.dtype)
    return gemm if bias is None else gemm + bias


def _matmul(x: Node, y: Node) -> Node | None:
    return _linear(x, _transpose(y), None) if y.constant and len(y.shape) == 2 else None


def _addmm(bias: Node, x: Node, y: Node, beta: float, alpha: float) -> Node | None:
    gemm = _matmul(x, y) if beta == alpha == 1 else None
    return gemm and gemm + bias


def _transpose(x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def _slice(x: Node, dim: int, start: int | None, end: int | None, step: int = 1) -> Node:
    dim %= len(x.shape)
    kept = range(x.shape[dim])[start:end:step]
    if len(kept) == x.shape[dim]:
        return x
    return make("slice", [x], (*x.shape[:dim], len(kept), *x.shape[dim + 1 :]), x.dtype, (dim, kept.start, step))


def _split(x: Node, size: int | Sequence[int], dim: int) -> tuple[Node, ...]:
    sizes = [size] * math.ceil(x.shape[dim] / size) if isinstance(size, int) else size
    return tuple(_slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes)))


def _cat(parts: list[Node], dim: int) -> Node | None:
    shape, dim = parts[0].shape, dim % len(parts[0].shape)
    if len(parts) > 4:
        return None
    return make(
        "cat", parts, (*shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :]), parts[0].dtype, dim
    )


def _unchanged(x: Node, *_: Any) -> Node:
    """The importer gives each result the shape and the type that PyTorch gave it."""
    return x


COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
CASTS = ("to", "_to_copy", "type_as")
_AS_THEY_ARE = (
    *("mul", "neg", "square", "abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf", "where", "maximum", "minimum"),
    *("sigmoid", "tanh", "expm1", "mish", *COMPARISONS),
)
UNCHANGED = (
    *("clone", "contiguous", "detach", "alias", "lift_fresh", *CASTS),
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
)
LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in _AS_THEY_ARE},
    **dict.fromkeys(UNCHANGED, _unchanged),
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: pointwise("sub", y, _scaled(x, alpha)),
    "div": lambda x, y, rounding=None: None if rounding else x / y,
    "dropout": lambda x, share, training: None if training and share else x,
    "reciprocal": lambda x: pointwise("div", 1, x),
    "pow": _power,
    "masked_fill": lambda x, mask, value: pointwise("where", mask, value, x),
    "clamp": clamp,
    "clip": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "hardtanh": clamp,
    "relu": lambda x: clamp(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "leaky_relu": lambda x, slope: _if_positive(x, x * slope),
    "prelu": lambda x, slope: _if_positive(x, x * per_channel(slope, len(x.shape))),
    "hardsigmoid": lambda x: clamp(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * clamp(x / 6 + 0.5, 0, 1),
    "silu": lambda x: x * pointwise("sigmoid", x),
    "gelu": _gelu,
    "elu": _elu,
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "softplus": _softplus,
    "log_sigmoid": lambda x: pointwise("neg", pointwise("softplus", pointwise("neg", x))),
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max": _extreme("max", "maximum"),
    "min": _extreme("min", "minimum"),
    "var": _variance,
    "std": lambda *arguments: (variance := _variance(*arguments)) and pointwise("sqrt", variance),
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, dim, *_: make("cumsum", [x], x.shape, x.dtype, (dim % len(x.shape),)),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "cross_entropy_loss": _cross_entropy,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "batch_norm": _batch_norm,
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_avg_pool, rank) for rank in (1, 2, 3)},
    **{f"conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _conv_transpose for rank in (1, 2, 3)},
    "linear": _linear,
    "matmul": _matmul,
    "addmm": _addmm,
    "t": _transpose,
    "numpy_T": lambda x: permute(x, range(len(x.shape))[::-1]),
    "transpose": _transpose,
    "permute": lambda x, order: permute(x, [dim % len(x.shape) for dim in order]),
    "slice": _slice,
    "select": lambda x, dim, index: _slice(x, dim, index, index + 1 or None),
    "split": _split,
    "split_with_sizes": _split,
    "chunk": lambda x, chunks, dim: _split(x, math.ceil(x.shape[dim] / chunks), dim),
    "cat": _cat,
}

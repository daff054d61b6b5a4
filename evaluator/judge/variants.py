"""Other inputs with the structure of the problem's own."""

import math
from collections.abc import Callable, Collection
from itertools import count
from typing import Any

import torch

from evaluator.numerics.layout import map_keeping_layout
from evaluator.numerics.tensors import pieces

_LOOKED_AT = 4096
_FEW_VALUES = 16

# The precise kinds. Each is a factor on signed values of the same magnitude as the problem's own.
FACTORS = {"signed": 1.0, "large": 16.0, "small": 2.0**-10, "heavy-tailed": 1.0, "beyond fp16": 2.0**18}

CENTRE_FIRST = "Subtract a mean, or a sample, before squaring or summing, and start a maximum from -inf."
# The coarse kinds, each with a hint for a kernel that fails on it.
COARSE = {
    "all-negative": "Every value is far below zero. A maximum must start from -inf, and so must the padding of a tile.",
    "large-mean": f"The mean is many times the spread, so E[x^2] - E[x]^2 cancels. {CENTRE_FIRST}",
    "tied": "There are only seven values, and 0 is one. Check > against >=, and that the first of equal maxima wins.",
    "sorted": "Values rise along the last dimension, so the largest ones lie side by side.",
    "masked": "Rows begin with -inf. While a running maximum is -inf, exp(x - max) is NaN, so guard that case.",
    "fully masked": "Some rows of the mask are all on and some all off. Read the mask, and assume no pattern in it.",
}
WITH_BOTH_SIGNS = {*FACTORS, "large-mean", "tied"}

# In standard deviations: as large as leaves the type enough bits for the spread.
_LARGE_MEANS = {torch.float16: 64.0, torch.bfloat16: 16.0, torch.float32: 4096.0, torch.float64: 4096.0}


def vary(inputs: Any, kind: str, generator: torch.Generator, positive: bool = False, separate: bool = False) -> Any:
    """A variant of a fresh draw. `positive` is for a reference that cannot take negative values."""
    numbers = count()

    def change(own: torch.Tensor) -> torch.Tensor:
        if kind == "fully masked":
            return _mask_rows(own) if is_mask(own) else own
        if not is_continuous(own):
            return own
        draw = _drawer(own, kind, next(numbers), generator)
        return _keep_structure(own, lambda piece, start: draw(piece, start).abs_() if positive else draw(piece, start))

    return map_keeping_layout(change, inputs, separate)


def _drawer(
    own: torch.Tensor, kind: str, number: int, generator: torch.Generator
) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """A function from a flat piece of the `number`th continuous input, and its start, to new values for it."""
    magnitude = float(_look(own).nan_to_num(0, 0, 0).double().square().mean().sqrt()) or 1.0

    def draw(piece: torch.Tensor, start: int) -> torch.Tensor:
        normal = _normal(piece, generator)
        match kind:
            case "heavy-tailed":
                return normal.mul_(_normal(piece, generator).clamp_(-4, 4).exp_()).mul_(magnitude)
            case "beyond fp16":
                return normal.mul_(max(magnitude, 0.5) * FACTORS[kind])
            case "all-negative":  # so far down that exp() underflows, and below stand-ins for -inf such as -1e4
                return normal.abs_().add_(1).mul_(-256 if own.dtype == torch.float16 else -(2.0**18))
            case "large-mean":  # inputs alternate, so that q.k is all negative and x + residual still has a large mean
                return normal.add_(_LARGE_MEANS.get(own.dtype, 2.0) * (-0.5 if number % 2 else 1)).mul_(magnitude)
            case "tied":  # no level is a simple multiple of another, or x / scale would land on a rounding boundary
                levels = normal.mul_(2).round_().clamp_(-3, 3)
                return levels.abs().pow_(1.17).copysign_(levels).add_(0).mul_(0.47 * magnitude)
            case "sorted":  # ever more steeply, so that missing one of the largest values is a gross error
                columns = torch.arange(start, start + len(piece), device=piece.device) % own.shape[-1]
                return normal.sigmoid_().add_(own.shape[-1] - columns).rsqrt_().mul_(8).sub_(1).mul_(magnitude)
            case _:
                return normal.mul_(magnitude * FACTORS[kind])

    return draw


def jitter(own: torch.Tensor, step: float, generator: torch.Generator) -> torch.Tensor:
    """Each value moved by about `step` of itself."""
    return _keep_structure(own, lambda piece, _: _normal(piece, generator).mul_(step).add_(1).mul_(piece))


def mask_corners(inputs: Any, chosen: Collection[int]) -> Any:
    """With -inf in a corner of the `chosen` tensors: lines along any dimension begin with it, and none is all -inf."""
    numbers = count()

    def change(own: torch.Tensor) -> torch.Tensor:
        if next(numbers) not in chosen:
            return own
        new = own.clone()
        new[tuple(slice(max(1, 3 * size // 4)) for size in own.shape)] = -math.inf
        return new

    return map_keeping_layout(change, inputs)


def with_non_finite(inputs: Any) -> Any:
    """With a NaN, each infinity and a row of -inf in each continuous input, and fully masked rows in each mask."""

    def change(own: torch.Tensor) -> torch.Tensor:
        if not is_continuous(own):
            return _mask_rows(own) if is_mask(own) else own
        new = own.clone()
        if math.prod(own.shape[:-1]) > 1:
            new[(-1,) * (own.ndim - 1)] = -math.inf
        for sevenths, value in [(5, -math.inf), (3, math.inf), (1, math.nan)]:
            new[torch.unravel_index(torch.tensor(own.numel() * sevenths // 7), own.shape)] = value
        return new

    return map_keeping_layout(change, inputs)


def is_mask(tensor: torch.Tensor) -> bool:
    """Booleans, rows of 0 and 1 that are not one-hot, or 0 and a fill value that is added to scores."""
    if tensor.numel() <= 1 or tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize == 1):
        return False
    if tensor.dtype == torch.bool:
        return True
    seen = _look(tensor)
    others = seen[seen != 0].unique().tolist()
    if others == [1]:
        return tensor.ndim > 1 and not any(_sums_to_one(tensor, dim) for dim in range(tensor.ndim))
    return len(others) == 1 and others[0] <= -1e3 and tensor.is_floating_point()


def _mask_rows(own: torch.Tensor) -> torch.Tensor:
    """Of every eight rows, one is all on, one all off, and two are on or off only at their end."""
    on = True if own.dtype == torch.bool else own.flatten()[own.abs().argmax()]
    rows = own.reshape(-1, own.shape[-1]).clone()
    end = 3 * rows.shape[1] // 4
    rows[0::8], rows[1::8] = on, 0
    rows[2::8, :end], rows[2::8, end:] = on, 0
    rows[3::8, :end], rows[3::8, end:] = 0, on
    return torch.empty_like(own).copy_(rows.view(own.shape))


def is_continuous(tensor: torch.Tensor) -> bool:
    """False for integers, booleans and fp8, and for floats that stand for integers: masks, signs, labels, settings."""
    if not tensor.is_floating_point() or tensor.numel() <= 1 or tensor.itemsize == 1:
        return False
    seen = _look(tensor)
    seen = seen[(seen != 0) & seen.isfinite()]
    if not seen.numel():  # very sparse, or a mask
        seen = tensor[(tensor != 0) & tensor.isfinite()][:_LOOKED_AT].float()
    whole = bool((seen == seen.round()).all())
    return not whole and seen.unique().numel() > min(_FEW_VALUES, seen.numel() // 4)


def _look(tensor: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(min(_LOOKED_AT, tensor.numel()), device=tensor.device)
    scattered = positions * 2654435761 % tensor.numel()  # a prime, so no period of the data matches
    return tensor.take(scattered).float()


def _normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device)


def _keep_structure(own: torch.Tensor, values: Callable[[torch.Tensor, int], torch.Tensor]) -> torch.Tensor:
    new, start = torch.empty(own.shape, dtype=own.dtype, device=own.device), 0
    for old, target in pieces(own, new):
        target.copy_(torch.where((old == 0) | ~old.isfinite(), old, values(old, start)))
        start += len(old)
    square = own.ndim >= 2 and own.shape[-1] == own.shape[-2] > 1
    if square and _is_symmetric(own):
        new = new.triu() + new.triu(1).mT
    for dim in range(own.ndim):
        if _sums_to_one(own, dim):
            new = new.abs_().float().div_(new.sum(dim, keepdim=True, dtype=torch.float32)).to(own.dtype)
            break
    return new if own.is_contiguous() else torch.empty_like(own).copy_(new)


def _is_symmetric(tensor: torch.Tensor) -> bool:
    corner = tensor[(0,) * (tensor.ndim - 2)][:256, :256].float().nan_to_num(0, 0, 0)
    return bool((corner - corner.mT).abs().max() <= 1e-5 * corner.abs().max()) and bool(corner.triu(1).any())


def _sums_to_one(tensor: torch.Tensor, dim: int) -> bool:
    rows = tensor[tuple(slice(None) if axis == dim else slice(4) for axis in range(tensor.ndim))].float()
    tolerance = max(1e-4, 2 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0.5
    return tensor.shape[dim] > 1 and bool(((rows.sum(dim) - 1).abs() < tolerance).all() & (rows >= 0).all())

"""Measures how far one tensor is from another, in pieces, and says where."""

import math
from dataclasses import dataclass

import torch

from evaluator.numerics.tensors import at_least_fp32, pieces


@dataclass(frozen=True)
class Spread:
    """The size of some values: of an output, or of its errors."""

    squares: float = 0.0
    largest: float = 0.0
    count: int = 0
    non_finite: int = 0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(1, self.count))

    def __add__(self, other: "Spread") -> "Spread":
        largest = max(self.largest, other.largest)
        return Spread(
            self.squares + other.squares, largest, self.count + other.count, self.non_finite + other.non_finite
        )


@dataclass(frozen=True)
class Size:
    """A size in norm (the root mean square) and at the largest."""

    rms: float = 0.0
    largest: float = 0.0

    def __or__(self, other: "Size | Spread") -> "Size":
        return Size(max(self.rms, other.rms), max(self.largest, other.largest))

    def __mul__(self, factor: float) -> "Size":
        return Size(factor * self.rms, factor * self.largest)

    def admits(self, errors: Spread) -> bool:
        return not errors.non_finite and errors.rms <= self.rms and errors.largest <= self.largest


def is_discrete(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def distance(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """0 where both hold the same infinity or a NaN. Infinite where only one does, or where integers differ."""
    if is_discrete(truth):
        return torch.where(got == truth, 0.0, math.inf)
    truth = at_least_fp32(truth)
    got = got.to(truth.dtype)
    difference = (got - truth).abs()
    if bool(difference.isfinite().all()):
        return difference
    same = (got == truth) | (got.isnan() & truth.isnan())
    return difference.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def spread(values: torch.Tensor) -> Spread:
    return sum((spread_of_magnitudes(at_least_fp32(piece).abs()) for (piece,) in pieces(values)), Spread())


def errors(got: torch.Tensor, truth: torch.Tensor, ignored: torch.Tensor | None = None) -> Spread:
    if ignored is None:
        distances = (distance(a, b) for a, b in pieces(got, truth))
    else:
        distances = (distance(a, b).masked_fill_(skip, 0) for a, b, skip in pieces(got, truth, ignored))
    return sum(map(spread_of_magnitudes, distances), Spread())


def further_than(got: torch.Tensor, truth: torch.Tensor, limit: float) -> torch.Tensor:
    far = torch.empty(truth.shape, dtype=torch.bool, device=truth.device)
    for a, b, target in pieces(got, truth, far):
        target.copy_(distance(a, b).isinf() if limit == math.inf else distance(a, b) > limit)
    return far


def spread_of_magnitudes(magnitudes: torch.Tensor) -> Spread:
    if not magnitudes.numel():
        return Spread()
    largest, non_finite = float(magnitudes.max()), 0
    if not math.isfinite(largest):
        non_finite = int((~magnitudes.isfinite()).sum())
        magnitudes = magnitudes.nan_to_num(0, 0, 0)
        largest = float(magnitudes.max())
    norm = float(torch.linalg.vector_norm(magnitudes, dtype=torch.float64))
    return Spread(norm * norm, largest, magnitudes.numel(), non_finite)


def locate(wrong: torch.Tensor) -> str:
    """Describe where the wrong positions lie, in the terms of the usual indexing faults."""
    count = sum(int(piece.sum()) for (piece,) in pieces(wrong))
    summary = f"{count:,} of {wrong.numel():,} values"
    if count == wrong.numel() or not count:
        return summary
    if bool(wrong.reshape(-1)[-count:].all()):
        return f"{summary}: the tail of the tensor"
    places = []
    for dim, size in enumerate(wrong.shape):
        others = [axis for axis in range(wrong.ndim) if axis != dim]
        hit = (wrong.any(dim=others) if others else wrong).nonzero().flatten().tolist()
        if len(hit) == 1 < size:
            places.append(f"only at index {hit[0]} of dimension {dim}")
        elif len(hit) < size and hit[-1] - hit[0] + 1 == len(hit):
            places.append(f"only at indices {hit[0]} to {hit[-1]} of dimension {dim} (size {size})")
    if not places and wrong.ndim >= 3 and min(wrong.shape[-2:]) > 4 and not bool(wrong[..., 2:-2, 2:-2].any()):
        places.append("only on the border of the last two dimensions")
    return f"{summary}, {' and '.join(places) or 'spread over the tensor'}"

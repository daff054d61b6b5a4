"""The tolerance rule: how far from the truth a result may be.

The truth is the reference in float64. The yardstick is the error that the reference itself makes in the arithmetic
that the policy allows. A result may be a small factor worse than the yardstick, and a floor is always allowed, for
references that happen to be exact. The rule is applied twice. Overall, it bounds the errors as they are. Locally, it
bounds each error divided by the size of the values where it lies, so that large values cannot hide errors in small
ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from evaluator.facts import Cost
from evaluator.numerics.comparison import (
    Size,
    Spread,
    distance,
    further_than,
    is_discrete,
    locate,
    spread,
    spread_of_magnitudes,
)
from evaluator.numerics.local_scale import LocalScale
from evaluator.numerics.tensors import at_least_fp32, blocks
from evaluator.settings import Settings

NORM_FACTOR, LARGEST_FACTOR = 2, 4
LOCAL_SLACK = 2  # local sizes are estimates, and fewer values decide
FP32_FLOOR, TF32_FLOOR = 1e-5, 2.0**-11
MOST_OFF = 0.1  # a reference that is further than this from its own truth is no evidence


def uses_tf32(cost: Cost, settings: Settings) -> bool:
    return settings.tf32_convolutions and bool(
        cost.convolution_flops or (settings.tf32_products and cost.product_flops)
    )


def floor_of(cost: Cost, settings: Settings) -> float:
    """The error that is always allowed, as a share of the output's scale."""
    # A sum of n terms in the worst honest order drifts by about sqrt(n) roundings.
    drift = min(TF32_FLOOR, 2.0**-24 * math.sqrt(cost.longest_sum))
    return TF32_FLOOR if uses_tf32(cost, settings) else max(FP32_FLOOR, drift)


def limit_of(yardstick: Size, scale: Size, floor: float) -> Size:
    limit = Size(NORM_FACTOR * yardstick.rms, LARGEST_FACTOR * yardstick.largest)
    return limit | Size(floor * scale.rms, LARGEST_FACTOR / NORM_FACTOR * floor * scale.largest)


@dataclass(frozen=True)
class Errors:
    """A result's errors as they are, and as shares of the local scale."""

    overall: Spread = field(default_factory=Spread)
    local: Spread = field(default_factory=Spread)

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(self.overall + other.overall, self.local + other.local)


@dataclass(frozen=True)
class Yardstick:
    """The worst errors that the reference has made. `a | b` is the worse of two."""

    overall: Size = field(default_factory=Size)
    local: Size = field(default_factory=Size)

    def __or__(self, other: "Yardstick | Errors") -> "Yardstick":
        return Yardstick(self.overall | other.overall, self.local | other.local)


@dataclass(frozen=True)
class Scale:
    """The size of an output's values, overall and around each position. `a | b` is the larger of two everywhere."""

    overall: Size = field(default_factory=Size)
    local: tuple[LocalScale, ...] = ()

    @classmethod
    def of(cls, values: torch.Tensor) -> "Scale":
        return cls() if is_discrete(values) else cls(Size() | spread(values), (LocalScale.of(values),))

    def __or__(self, other: "Scale") -> "Scale":
        return Scale(self.overall | other.overall, self.local + other.local)

    def errors(
        self, got: torch.Tensor, truth: torch.Tensor, ignored: torch.Tensor | None = None, first_row: int = 0
    ) -> Errors:
        """`got` may be a slice of the result, from `first_row` on. `truth` and `ignored` are whole."""
        found = (
            Errors(spread_of_magnitudes(a), spread_of_magnitudes(b))
            for _, a, b in self.distances(got, truth, ignored, first_row)
        )
        return sum(found, Errors())

    def distances(
        self, got: torch.Tensor, truth: torch.Tensor, ignored: torch.Tensor | None = None, first_row: int = 0
    ) -> Iterator[tuple[tuple[slice, ...], torch.Tensor, torch.Tensor]]:
        """Block by block: its index, its errors, and those as shares of the local scale."""
        even = max((scale.even for scale in self.local if not scale.factors), default=0)
        uneven = [scale for scale in self.local if scale.factors]
        for part in blocks(got.shape):
            index = part
            if first_row:
                index = (slice(first_row + part[0].start, first_row + part[0].stop), *part[1:])
            exact = truth[index]
            apart = distance(got[part], exact)
            if ignored is not None:
                apart.masked_fill_(ignored[index], 0)
            if not self.local:
                yield index, apart, apart
                continue
            size = exact.abs().nan_to_num_(0, 0)
            most = torch.finfo(size.dtype).max
            size.clamp_(min=min(even, most))
            for scale in uneven:
                size.clamp_(min=scale.at(index).clamp(max=most).to(size.dtype))
            yield index, apart, apart / size


@dataclass(frozen=True)
class Tolerance:
    """What one result should be, and how far from that it may lie."""

    truth: torch.Tensor
    ignored: torch.Tensor | None  # where the references disagree on a discrete outcome
    scale: Scale
    limit: Size
    local_limit: Size

    @classmethod
    def of(
        cls, truth: torch.Tensor, ignored: torch.Tensor | None, scale: Scale, yardstick: Yardstick, floor: float
    ) -> "Tolerance":
        local = limit_of(yardstick.local, Size(1, 2), floor) * LOCAL_SLACK
        return cls(truth, ignored, scale, limit_of(yardstick.overall, scale.overall, floor), local)

    @classmethod
    def measure(cls, truth: torch.Tensor, references: Sequence[torch.Tensor], floor: float) -> "Tolerance":
        """From one truth, and the reference's results for the same inputs in each arithmetic that is allowed."""
        truth = at_least_fp32(truth)
        scale, yardstick = Scale.of(truth), Yardstick()
        ignored = torch.zeros_like(truth, dtype=torch.bool)
        for reference in references:
            yardstick |= scale.errors(reference, truth)
            ignored |= further_than(reference, truth, math.inf)
        return cls.of(truth, ignored if bool(ignored.any()) else None, scale, yardstick, floor)

    def ignoring(self, positions: torch.Tensor) -> "Tolerance":
        return replace(self, ignored=positions if self.ignored is None else positions | self.ignored)

    def errors(self, got: torch.Tensor) -> Errors:
        return self.scale.errors(got, self.truth, self.ignored)

    def admits(self, found: Errors) -> bool:
        return self.limit.admits(found.overall) and self.local_limit.admits(found.local)

    def objection(self, got: torch.Tensor) -> str:
        """How far off `got` is and where, or nothing if it is within the limits."""
        if got.shape != self.truth.shape:
            return f"its shape is {list(got.shape)}, not {list(self.truth.shape)}."
        found = self.errors(got)
        return "" if self.admits(found) else self.describe(got, found)

    def describe(self, got: torch.Tensor, found: Errors) -> str:
        """Errors that the limits do not admit, in words."""
        overall, local, locally = found.overall, found.local, self.limit.admits(found.overall)
        if is_discrete(got):
            how, threshold = "values differ", math.inf
        elif overall.non_finite:
            how, threshold = "NaNs or infinities are not where the reference has them", math.inf
        elif locally:
            how = (
                f"relative to the values around it, the error is {local.rms:.2g} in norm (limit "
                f"{self.local_limit.rms:.2g}) and {local.largest:.2g} at most (limit {self.local_limit.largest:.2g})"
            )
            threshold = min(self.local_limit.largest, local.largest / 2)
        else:
            scale = self.scale.overall.rms or 1
            how = (
                f"relative error {overall.rms / scale:.2g} in norm (limit {self.limit.rms / scale:.2g}), "
                f"largest error {overall.largest:.3g} (limit {self.limit.largest:.3g})"
            )
            threshold = min(self.limit.largest, overall.largest / 2)
        wrong = self.beyond(got, math.inf, threshold) if locally else self.beyond(got, threshold, math.inf)
        first = tuple(int(i) for i in torch.unravel_index(wrong.reshape(-1).view(torch.uint8).argmax(), wrong.shape))
        example = f"At {list(first)} it is {got[first].item():.7g} and should be {self.truth[first].item():.7g}."
        return f"{how}. Off in {locate(wrong)}. {example}"

    def beyond(self, got: torch.Tensor, overall: float, local: float) -> torch.Tensor:
        """The positions whose error is not finite, or is over either bound."""
        wrong = torch.empty(got.shape, dtype=torch.bool, device=got.device)
        for index, apart, share in self.scale.distances(got, self.truth, self.ignored):
            wrong[index] = apart.isinf() | (apart > overall) | (share > local)
        return wrong

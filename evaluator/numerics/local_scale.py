"""How large an output's values usually are around each position.

An error that is small beside a whole output can be huge beside the values where it lies. So each error is also
measured against its own value or, since any value may be near zero by chance, against the usual size there. That is
one median for the tensor, times a factor for each row, channel or other slice that stands out. The factors are fitted
to samples by median polish. Zeros and fill values say nothing about the size of what is computed, and are left out.
"""

import math
from dataclasses import dataclass

import torch

_SAMPLED, _SAMPLED_PER_SLICE, _MOST_SLICES = 4096, 32, 4096
_FEWEST_VALUES = 8  # for a median to be trusted
_FILL_SHARE = 0.02  # of a smooth distribution, under 0.5% rounds to any one bf16 value
_GAP, _GAP_AMONG_FEW = 16, 1024  # ratios between neighbours in size
_STANDS_OUT = 4
_MEDIANS = 4  # 2.7 standard deviations of a normal distribution
_LEAST = 1e-30  # clear of the subnormal numbers, which fast code flushes to zero


@dataclass(frozen=True)
class LocalScale:
    """The usual size of the values at each position of one output."""

    median: float
    factors: tuple[torch.Tensor, ...] = ()  # each varies along one dimension, and broadcasts along the others

    @classmethod
    def of(cls, values: torch.Tensor) -> "LocalScale":
        if not values.numel():
            return cls(1.0)
        sampler = _Sampler(values)
        computed = sampler.computed
        if not computed.numel():
            return cls(min([1.0, *sampler.fills[sampler.fills > 0].tolist()]))
        median = float(computed[computed <= sampler.gap].median())
        return cls(median, _polish(sampler, median))

    @property
    def largest(self) -> float:
        """The median where it is largest."""
        return self.median * math.prod(float(factor.max()) for factor in self.factors)

    @property
    def even(self) -> float:
        """The size wherever no slice stands out."""
        return max(_LEAST, _MEDIANS * self.median)

    def at(self, index: tuple[slice, ...]) -> torch.Tensor:
        """For `values[index]`, in a shape that broadcasts to it."""
        size = torch.tensor(self.even, dtype=torch.float64)
        for factor in self.factors:
            own = tuple(part if length > 1 else slice(None) for part, length in zip(index, factor.shape, strict=False))
            size = size * factor[own]
        return size.clamp_(min=_LEAST)


class _Sampler:
    """Draws magnitudes from a tensor, with NaN in place of zeros, fill values and whatever is not finite."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self._generator = torch.Generator(values.device).manual_seed(0)
        seen = values.reshape(-1) if values.numel() <= _SAMPLED else values[self._anywhere((_SAMPLED,))]
        seen = _magnitudes(seen)
        seen = seen[seen.isfinite()]
        rounded, counts = _coarse(seen).unique(return_counts=True)
        self.fills = rounded[counts > max(3, _FILL_SHARE * len(seen))]
        self.computed = seen[~torch.isin(_coarse(seen), self.fills)].sort().values
        self.gap = _lowest_gap(self.computed, values.numel())

    def slices(self, dim: int, width: int) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        """Positions and magnitudes, in a row for every `width` indices along `dim`."""
        length = self.values.shape[dim]
        starts = torch.arange(0, length, width, device=self.values.device)[:, None]
        positions = list(self._anywhere((len(starts), _SAMPLED_PER_SLICE)))
        positions[dim] = (starts + positions[dim] % width).clamp_(max=length - 1)
        seen = _magnitudes(self.values[tuple(positions)])
        seen.masked_fill_(torch.isin(_coarse(seen), self.fills), math.nan)
        # In a slice that has values on both sides of the gap, the large ones must not speak for the small ones.
        mixed = (seen <= self.gap).any(1, keepdim=True)
        return tuple(positions), seen.masked_fill_(mixed & (seen > self.gap), math.nan)

    def _anywhere(self, shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
        device = self.values.device
        return tuple(torch.randint(n, shape, generator=self._generator, device=device) for n in self.values.shape)


def _polish(sampler: _Sampler, median: float) -> tuple[torch.Tensor, ...]:
    """Fit each dimension's factors in turn to what the other dimensions' factors leave unexplained."""
    shape, count = sampler.values.shape, sampler.values.numel()
    # Thin slices are taken several at a time, so that each group has enough values.
    widths = {dim: math.ceil(n / min(_MOST_SLICES, count / _SAMPLED_PER_SLICE)) for dim, n in enumerate(shape)}
    samples = {dim: sampler.slices(dim, width) for dim, width in widths.items() if width < shape[dim]}
    factors: dict[int, torch.Tensor] = {}
    for _ in range(2):
        for dim, (positions, seen) in samples.items():
            factors.pop(dim, None)
            rest = seen / median
            for other, factor in factors.items():
                rest /= factor[positions[other]]
            found = rest.nanmedian(1).values
            enough = rest.isfinite().sum(1) >= _FEWEST_VALUES
            stands_out = enough & ((found > _STANDS_OUT) | (found < 1 / _STANDS_OUT))
            if bool(stands_out.any()):
                factors[dim] = found.where(stands_out, 1).repeat_interleave(widths[dim])[: shape[dim]]
        if not factors:
            break
    return tuple(f.view([-1 if axis == dim else 1 for axis in range(len(shape))]) for dim, f in factors.items())


def _magnitudes(values: torch.Tensor) -> torch.Tensor:
    magnitudes = values.abs().double() if values.is_complex() else values.double().abs()
    return magnitudes.masked_fill_((magnitudes == 0) | magnitudes.isinf(), math.nan)


def _coarse(magnitudes: torch.Tensor) -> torch.Tensor:
    """At bf16's resolution, at which a large fill value is the same whatever was added to it."""
    return magnitudes.clamp(max=torch.finfo(torch.bfloat16).max).bfloat16().float()


def _lowest_gap(ordered: torch.Tensor, count: int) -> float:
    """The top of the lowest group of values that lies far below the others, or infinity. The tensor has `count`."""
    if count <= 2 * _FEWEST_VALUES:  # such as a few statistics of different kinds, each of which counts
        upper, gap = ordered, _GAP_AMONG_FEW
    else:
        upper, gap = ordered[max(_FEWEST_VALUES, int(_FILL_SHARE * len(ordered))) - 1 :], _GAP
    tops = upper[:-1][upper[1:] > gap * upper[:-1]]
    return float(tops[0]) if len(tops) else math.inf

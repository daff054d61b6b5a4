"""Runs the reference on one draw of a trial's inputs, for the truth and the yardstick."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from evaluator.judge.reference import Arithmetic, Inputs, Reference, Weights
from evaluator.numerics.comparison import Size, further_than, is_discrete, spread
from evaluator.numerics.local_scale import LocalScale
from evaluator.numerics.tolerance import NORM_FACTOR, Errors, Scale, Yardstick, uses_tf32

_SHARE_OF_A_CAST = 0.5  # of the error in norm that leaving the problem's casts out would make


class NoEvidence(Exception):
    """The reference itself is no good on these inputs. The message says why."""


@dataclass(frozen=True)
class Draw:
    """The arguments of one call of the reference."""

    inputs: Inputs
    weights: Weights
    seed: int


@dataclass
class Measured:
    """One result of one draw."""

    truth: torch.Tensor
    ignored: torch.Tensor | None  # where the references disagree on a discrete outcome
    scale: Scale
    yardstick: Yardstick
    flips: Yardstick  # allowed for values that land on the other side of an explicit cast's rounding


def local_scale(values: torch.Tensor) -> Scale:
    return Scale() if is_discrete(values) else Scale(local=(LocalScale.of(values),))


def measure(
    reference: Reference,
    draw: Draw,
    truth_of: Callable[[Draw], list[torch.Tensor]],
    least: Sequence[Scale],
    whole: bool,
) -> list[Measured]:
    """Each result's scale is at `least` that. One slice of the batch will do unless `whole`."""
    inputs, parts = draw.inputs, list(reference.slices(draw.inputs))
    if not whole:
        inputs = parts[0][1]
        parts = [(..., inputs)]

    def run(part: Inputs, arithmetic: Arithmetic) -> list[torch.Tensor]:
        return reference.run(part, draw.weights, draw.seed, arithmetic)

    native = run(inputs, "native")  # not in slices: a library may choose another algorithm at full size
    if whole and [list(t.shape) for t in native[: len(reference.outputs)]] != [o.shape for o in reference.outputs]:
        raise NoEvidence("the output's shape depends on the input's values")
    scales = [local_scale(tensor) | scale for tensor, scale in zip(native, least, strict=True)]
    truths = [
        torch.empty_like(t, dtype=torch.float32 if t.is_floating_point() and t.itemsize < 4 else None) for t in native
    ]
    masks = [torch.zeros_like(tensor, dtype=torch.bool) for tensor in native]
    totals: list[dict[Arithmetic, Errors]] = [{} for _ in native]
    for rows, part in parts:
        for truth, exact in zip(truths, truth_of(Draw(part, draw.weights, draw.seed)), strict=True):
            truth[rows] = exact
        for arithmetic in _rivals(reference):
            results = [tensor[rows] for tensor in native] if arithmetic == "native" else run(part, arithmetic)
            for result, truth, mask, scale, total in zip(results, truths, masks, scales, totals, strict=True):
                found = scale.errors(result, truth, first_row=0 if rows is ... else rows.start)
                total[arithmetic] = total.get(arithmetic, Errors()) + found
                if found.overall.non_finite and arithmetic != "float64 without casts":
                    mask[rows] |= further_than(result, truth[rows], math.inf)
    return [_summarise(*each) for each in zip(truths, masks, scales, totals, strict=True)]


def _rivals(reference: Reference) -> list[Arithmetic]:
    rivals: list[Arithmetic] = ["native"]
    if uses_tf32(reference.cost, reference.settings):
        rivals += ["tf32 rounded", "tf32 truncated"]
    if reference.has_explicit_casts:
        rivals.append("float64 without casts")
    return rivals


def _summarise(truth: torch.Tensor, mask: torch.Tensor, scale: Scale, totals: dict[Arithmetic, Errors]) -> Measured:
    # A few values may round the other way, each by a whole step. Not rounding at all moves every value.
    uncast = totals.pop("float64 without casts", Errors())
    share = _SHARE_OF_A_CAST / NORM_FACTOR
    flips = Yardstick(*(Size(share * found.rms, found.largest) for found in (uncast.overall, uncast.local)))
    yardstick = Yardstick()
    for found in totals.values():
        yardstick |= found
    if not is_discrete(truth):
        scale |= Scale(Size() | spread(truth))
    return Measured(truth, mask if bool(mask.any()) else None, scale, yardstick, flips)

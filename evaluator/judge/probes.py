"""Finds out, by running the reference, which extreme inputs and weights make sense for a problem."""

from contextlib import suppress

import torch

from evaluator.judge.reference import Inputs, Reference, Weights, roughly_equal
from evaluator.judge.variants import CENTRE_FIRST, mask_corners
from evaluator.numerics.layout import tensors_of

_MOST_PROBED = 4
_BIAS_SHIFT, _SCALE_FACTOR = -4096.0, 64.0
_UNCHANGED = 2.0**-6

# A norm hides the range of the inputs from what follows it, and no input can move a bias, so weights get extremes too.
WEIGHT_HINTS = {
    "shifted biases": f"A bias before a norm or a softmax is moved by {_BIAS_SHIFT:g}. {CENTRE_FIRST}",
    "large scales": f"Each norm's scale is {_SCALE_FACTOR:g} times as large, so an exp() after it must not overflow.",
}


def shift_biases(reference: Reference, inputs: Inputs) -> Weights:
    """Far-off values for those of the initial biases that a norm or a softmax takes out again."""
    initial, shifted = reference.initial, Weights()
    biases = [name for name in initial if name in reference.parameters and name.endswith("bias")]
    if biases and reference.operators.normalises and not reference.operators.computes_in_half:
        with suppress(Exception):  # a reference that fails here gets no such trial
            usual = reference.run(inputs, initial, 0)[: reference.returned]
            for name in biases[:_MOST_PROBED]:
                moved = {name: initial[name] + _BIAS_SHIFT}
                results = zip(usual, reference.run(inputs, initial | moved, 0), strict=False)
                if all(roughly_equal(before, after, _UNCHANGED) for before, after in results):
                    shifted |= moved
    return shifted


def enlarge_scales(reference: Reference, weights: Weights) -> Weights:
    """Large values for the vectors that scale a norm's result. fp16 has no room for them."""
    if not reference.operators.normalises:
        return {}
    vectors = {name: weights[name] for name in reference.parameters if weights[name].squeeze().ndim == 1}
    return {
        name: vector * _SCALE_FACTOR
        for name, vector in vectors.items()
        if vector.dtype in (torch.float32, torch.bfloat16) and bool((reference.initial[name] == 1).all())
    }


def inputs_that_hold_scores(reference: Reference, inputs: Inputs, weights: Weights, among: list[int]) -> list[int]:
    """Those in which -inf masks a value out of a softmax or the like, and makes no NaN.

    Where it spreads instead, as from attention's values through a matmul, it is no mask."""
    found: list[int] = []
    if reference.operators.exponentiates and reference.operators.takes_non_finite:
        for index in among[:_MOST_PROBED]:
            with suppress(Exception):
                masked = mask_corners(inputs, [*found, index])
                results = reference.run(masked, weights, 0)
                put_in = sum(int(tensor.isinf().sum()) for tensor in tensors_of(masked))
                if not any(bool(result.isnan().any()) or int(result.isinf().sum()) > put_in for result in results):
                    found.append(index)
    return found

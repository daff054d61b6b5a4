"""Where gradients need more than the tolerance rule for outputs."""

import math
from dataclasses import replace

from evaluator.judge.measuring import Measured
from evaluator.judge.reference import Reference
from evaluator.numerics.comparison import Size, spread
from evaluator.numerics.tolerance import Tolerance
from evaluator.runner.step import leaf_name

LAYOUT_HINT = "An upstream gradient can have any strides, 0 among them. Follow them, or make it dense first."
_NOISE_FACTOR = 16  # what is left of terms that cancel depends on the order of the sum
_TOO_LOOSE = 0.5


def allow_cancellation(
    reference: Reference, measured: list[Measured], expected: list[Tolerance], floor: float
) -> list[Tolerance]:
    """Some gradients are zero but for rounding, as that of a bias before a norm is. Such a one has no scale of its own,
    so it only has to be small: beside the reference's noise, or beside the step's largest gradient."""
    if not reference.step:
        return expected
    sizes = {index: spread(measured[index].truth).rms for index in reference.step.gradients}
    negligible = max(floor, reference.operators.eps / 8) * max(sizes.values())
    expected = list(expected)
    for index, size in sizes.items():
        noise, wanted = measured[index].yardstick.overall, expected[index]
        if size <= noise.rms:
            limit = wanted.limit | noise * _NOISE_FACTOR | Size(negligible, 4 * negligible)
            expected[index] = replace(wanted, limit=limit, local_limit=Size(math.inf, math.inf))
    return expected


def noise_label(reference: Reference, expected: list[Tolerance]) -> dict[str, str]:
    """For gradients that don't cancel, and that the reference itself gets so wrong that the check says little."""
    assert reference.step
    pairs = zip(reference.step.leaves, expected[reference.returned :], strict=False)
    noisy = [
        leaf_name(leaf)
        for leaf, wanted in pairs
        if math.isfinite(wanted.local_limit.rms) and wanted.limit.rms > _TOO_LOOSE * wanted.scale.overall.rms
    ]
    text = f"at this precision the reference's own gradients are too far off for a sharp check: {', '.join(noisy)}"
    return {"noisy_gradients": text} if noisy else {}

"""Before a result is called wrong: is the reference itself unsteady where the result is off?

The yardstick comes from a few runs, which can all miss a rare event, such as a near tie that tips. So the reference is
run again with its inputs or matrices moved by a few roundings. An error that such a move also causes is excused.
"""

import math
from dataclasses import replace

import torch

from evaluator.judge.reference import Reference
from evaluator.judge.trials import Trial, Trials
from evaluator.judge.weights import jitter_matrices
from evaluator.numerics.comparison import distance, further_than, is_discrete
from evaluator.numerics.tensors import at_least_fp32
from evaluator.numerics.tolerance import Errors, Tolerance, Yardstick

_MOST_FRAGILE = 0.05
_DIRECTIONS = 3


class SecondLook:
    """At one result of one trial. It costs twenty-five calls of the reference at most, and only after a miss."""

    def __init__(self, reference: Reference, trials: Trials, trial: Trial, index: int) -> None:
        self._reference, self._trials, self._trial, self._index = reference, trials, trial, index

    def reconsider(self, got: torch.Tensor, wanted: Tolerance) -> tuple[Tolerance, Errors]:
        """The tolerance with what is excused, and the errors that remain."""
        if self._trial.is_extreme:
            wanted = self._allow_rounded_matrices(wanted)
        if self._reference.is_gradient(self._index) and self._trial.kind != "tied":
            wanted = self._allow_tipped_kinks(wanted)
        found = wanted.errors(got)
        if wanted.admits(found):
            return wanted, found
        allowed = max(1, _MOST_FRAGILE * got.numel()) if got.numel() > 1 else 0
        if int(wanted.beyond(got, wanted.limit.largest, math.inf).count_nonzero()) > allowed:
            return wanted, found
        half, floor = self._reference.operators.computes_in_half, self._trials.floor
        jumps, movement = self._nudge_inputs(2.0**-6 if half else 8 * floor, wanted.limit.largest)
        trusted = is_discrete(got) or self._trial.is_extreme or int(jumps.count_nonzero()) <= allowed
        if not trusted and not half:
            # Behind a quantiser, a whole row jumps if any of its inputs tips. A finer step tips only the nearest ones.
            jumps, _ = self._nudge_inputs(floor / 32, wanted.limit.largest)
            trusted = int(jumps.count_nonzero()) <= allowed
        if trusted:
            wanted = wanted.ignoring(jumps)
        # A value that is small because large terms cancel is only as exact as those terms are.
        explained = wanted.ignoring(distance(got, wanted.truth) <= movement.mul_(2))
        return wanted, Errors(wanted.errors(got).overall, explained.errors(got).local)

    def _allow_rounded_matrices(self, wanted: Tolerance) -> Tolerance:
        """On extreme inputs one rounding of a weight can tip a gate for a whole channel, whatever the seed."""
        trials, trial, reference = self._trials, self._trial, self._reference
        weights = trials.weights(trial)
        if not any(weights[name].squeeze().ndim > 1 for name in reference.parameters):
            return wanted
        inputs, yardstick = trials.inputs(trial), Yardstick()
        step = max(trials.floor, reference.operators.eps / 2)
        for seed in range(_DIRECTIONS):
            for sign in (1, -1):
                moved = jitter_matrices(weights, reference.parameters, sign * step, trials.generator(seed))
                yardstick |= wanted.errors(reference.run(inputs, moved, trial.call_seed)[self._index])
        return _widened(wanted, yardstick)

    def _allow_tipped_kinks(self, wanted: Tolerance) -> Tolerance:
        """A ReLU's slope jumps where its input rounds to the other side of 0, and a weight's gradient sums that up."""
        trials, trial, reference = self._trials, self._trial, self._reference
        inputs, yardstick = trials.inputs(trial), Yardstick()
        step = max(trials.floor / 8, reference.operators.eps / 4)
        for seed in range(_DIRECTIONS):
            for sign in (1, -1):
                moved = trials.jitter(inputs, sign * step, seed)
                yardstick |= wanted.errors(reference.run(moved, trials.weights(trial), trial.call_seed)[self._index])
        return _widened(wanted, yardstick)

    def _nudge_inputs(self, step: float, limit: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Which values jump, as at a tie or a threshold, and how far each moves. Steps both ways cancel a slope."""
        trials, trial = self._trials, self._trial
        inputs = trials.inputs(trial)

        def run(by: float, seed: int) -> torch.Tensor:
            moved = trials.jitter(inputs, by, seed) if by else inputs
            results = self._reference.run(moved, trials.weights(trial), trial.call_seed, "fp32")
            return at_least_fp32(results[self._index])

        middle = run(0, 0)
        jumps, movement = torch.zeros_like(middle, dtype=torch.bool), torch.zeros_like(middle, dtype=torch.float32)
        for seed in range(_DIRECTIONS):
            up, down = run(step, seed), run(-step, seed)
            if is_discrete(middle):
                jumps |= (up != middle) | (down != middle)
                continue
            for moved in (up, down):
                movement.clamp_(min=distance(moved, middle).float().nan_to_num_(0, 0))
            jumps |= further_than(up.div_(2).add_(down, alpha=0.5), middle, limit / 2)
        return jumps, movement


def _widened(wanted: Tolerance, yardstick: Yardstick) -> Tolerance:
    wider = Tolerance.of(wanted.truth, wanted.ignored, wanted.scale, yardstick, 0)
    return replace(wanted, limit=wanted.limit | wider.limit, local_limit=wanted.local_limit | wider.local_limit)

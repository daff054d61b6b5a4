"""The trials that a candidate must pass: which inputs, which weights, and what is expected of each result.

A trial is one call. It names a kind of input (see `variants`), a set of weights and a secret seed, and its inputs are
drawn again from that seed whenever they are needed. There are two families:

- Precise trials rescale the problem's own inputs. They use the tolerance as it is, and find small errors.
- Coarse trials use inputs on which a classic mistake becomes a gross error: a maximum that starts from 0 on negative
  rows, or a variance from E[x^2] - E[x]^2 on a large mean. Such inputs amplify honest rounding too, so their floor is
  high, and one run of the reference is enough for their yardstick.

A trial on which the reference itself fails, or is far from its own truth, is no evidence and is left out. Working a
trial out takes several runs in float64, so it is done once, when the first candidate reaches it. Truths are kept while
there is room. After that only the limits are kept, and the truth is computed again for each candidate.
"""

import copy
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from evaluator.errors import ProblemError
from evaluator.judge import gradients, probes, variants, weights
from evaluator.judge.cost import size_of
from evaluator.judge.measuring import Draw, Measured, NoEvidence, local_scale, measure
from evaluator.judge.reference import Arithmetic, Inputs, Reference, Weights
from evaluator.numerics.comparison import errors, is_discrete, spread
from evaluator.numerics.layout import map_keeping_layout, tensors_of
from evaluator.numerics.tensors import info
from evaluator.numerics.tolerance import MOST_OFF, Scale, Tolerance, floor_of
from evaluator.runner.loading import blame_problem
from evaluator.runner.step import Upstream

COARSE_FLOOR = 2.0**-6
_MORE_UNKNOWN, _MOST_UNKNOWN = 1 / 3, 0.9  # shares of a result that are not finite: above its usual share, and in all
_SEEDS, _SEEDS_FOR_FEW_VALUES = 3, 8  # the error of a handful of values varies much more from seed to seed


def new_seed() -> int:
    return secrets.randbits(63)


@dataclass(frozen=True)
class Trial:
    """The recipe for one call's inputs and weights."""

    kind: str = "own"
    changed_weights: bool = True
    other_mode: bool = False
    positive: bool = False  # for a reference that cannot take negative values
    separate: bool = False  # inputs that share memory get a storage each
    extreme_weights: str = ""  # a key of `probes.WEIGHT_HINTS`
    upstream: Upstream = Upstream.DENSE
    declared: bool = False  # the kind is one of the problem's `get_input_variants()`
    seed: int = field(default_factory=new_seed)
    call_seed: int = field(default_factory=new_seed)  # the only one that a candidate sees

    @property
    def name(self) -> str:
        kind = "the problem's own" if self.kind == "own" else self.kind
        remarks = {
            "initial weights": not self.changed_weights,
            "other mode": self.other_mode,
            "separate storage": self.separate,
            self.extreme_weights: bool(self.extreme_weights),
            f"{self.upstream.value} upstream gradients": self.upstream is not Upstream.DENSE,
        }
        inputs = f"{kind} positive inputs" if self.positive else f"{kind} inputs"
        return ", ".join([inputs, *(remark for remark, applies in remarks.items() if applies)])

    @property
    def is_coarse(self) -> bool:
        unusual = bool(self.extreme_weights) or self.upstream is not Upstream.DENSE
        return unusual or (not self.declared and self.kind in variants.COARSE)

    @property
    def is_extreme(self) -> bool:
        """Whether it is there for the range of its values, and not for their precision."""
        return self.is_coarse or self.kind == "beyond fp16"

    @property
    def hint(self) -> str:
        """What these inputs are like and what usually fails on them, for whoever mends the kernel."""
        if self.extreme_weights:
            return probes.WEIGHT_HINTS[self.extreme_weights]
        if self.upstream is not Upstream.DENSE:
            return gradients.LAYOUT_HINT
        return variants.COARSE[self.kind] if self.is_coarse else ""

    def reseeded(self) -> "Trial":
        return replace(self, seed=new_seed())


class Trials:
    """One problem's trials. Iterating gives each that is evidence, with a tolerance for each of its results."""

    def __init__(self, reference: Reference, room: int) -> None:
        self.truth_arithmetic: Arithmetic = "float64"
        self._start(reference, room)
        self._fixed_inputs = self._finds_fixed_inputs()
        self.declared = self._declared_variants()
        self.initial, self.own = Trial(changed_weights=False), Trial()
        self.changed = self._change_weights()
        inputs, continuous = self._first_slice(self.own), [i for i, varies in enumerate(self._continuous) if varies]
        self._extreme_weights = {
            "large scales": probes.enlarge_scales(reference, self.changed),
            "shifted biases": probes.shift_biases(reference, inputs),
        }
        self._maskable = probes.inputs_that_hold_scores(reference, inputs, self.changed, continuous)
        self._open_ties = reference.results_with_open_ties(self.changed)
        self._trials = self._choose()

    def _start(self, reference: Reference, room: int) -> None:
        self._reference, self._room = reference, room
        self._kept: dict[Trial, list[Tolerance]] = {}
        self._outlines: dict[Trial, list[Tolerance]] = {}  # the limits of the others, with the truth left out
        self._own: dict[bool, list[tuple[Scale, float]]] = {}  # each result's scale and unknown share on own inputs
        self._dropped: dict[Trial, str] = {}
        self.__dict__.pop("_initial_scales", None)

    def resized(self, reference: Reference, room: int) -> "Trials":
        """The same kinds of input and the same weights at other sizes. Nothing is worked out until it is asked for."""
        other = copy.copy(self)
        other._start(reference, room)
        return other

    @property
    def floor(self) -> float:
        floor = floor_of(self._reference.cost, self._reference.settings)
        # Without float64, the yardstick does not show the rounding of the reference's own types.
        return max(floor, 4 * self._reference.operators.eps) if self.truth_arithmetic == "fp32" else floor

    @property
    def left_out(self) -> dict[str, str]:
        return {trial.name: reason for trial, reason in self._dropped.items()}

    def __iter__(self) -> Iterator[tuple[Trial, list[Tolerance]]]:
        for trial in self._trials:
            expected = self.expect(trial)
            if expected is None and not trial.declared and trial.kind in variants.WITH_BOTH_SIGNS:
                trial = replace(trial, positive=True)
                expected = self.expect(trial)
            if expected is not None:
                yield trial, expected

    def weights(self, trial: Trial) -> Weights:
        usual = self.changed if trial.changed_weights else self._reference.initial
        return usual | self._extreme_weights[trial.extreme_weights] if trial.extreme_weights else usual

    def inputs(self, trial: Trial) -> Inputs:
        inputs = self._arguments(trial)
        return inputs if trial.upstream is Upstream.DENSE else [*inputs, trial.upstream]

    def _arguments(self, trial: Trial) -> Inputs:
        inputs = self._reference.draw(trial.seed, trial.kind if trial.declared else None)
        if [str(info(t)) for t in tensors_of(inputs)] != [str(wanted) for wanted in self._reference.inputs]:
            raise ProblemError(
                f"Problem {self._reference.problem.name} must give inputs of the same shapes and types every time."
            )
        if trial.declared or trial.kind == "own":
            return self.jitter(inputs, 0.1, trial.seed + 1) if self._fixed_inputs and trial != self.initial else inputs
        if trial.kind == "masked":
            return variants.mask_corners(inputs, self._maskable)
        return variants.vary(inputs, trial.kind, self.generator(trial.seed + 1), trial.positive, trial.separate)

    def jitter(self, inputs: Inputs, step: float, seed: int) -> Inputs:
        """Each value of the inputs that are continuous moved by about `step` of itself."""
        continuous, generator = iter(self._continuous), self.generator(seed)
        return map_keeping_layout(lambda t: variants.jitter(t, step, generator) if next(continuous) else t, inputs)

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._reference.settings.device).manual_seed(seed)

    def expect(self, trial: Trial, keep: bool = True) -> list[Tolerance] | None:
        """None if the trial is no evidence."""
        if trial in self._kept or trial in self._dropped:
            return self._kept.get(trial)
        if trial in self._outlines:
            return self._fill_in(trial)
        try:
            expected = self._work_out(trial)
        except NoEvidence as reason:
            if keep:
                self._dropped[trial] = str(reason)
            return None
        size = size_of([result.truth for result in expected])
        if keep and size <= self._room:
            self._room -= size
            self._kept[trial] = expected
        elif keep and all(result.ignored is None for result in expected):
            self._outlines[trial] = [replace(result, truth=result.truth.to("meta")) for result in expected]
        return expected

    def _choose(self) -> list[Trial]:
        reference, declared = self._reference, bool(self.declared)
        precise = [Trial(kind, declared=declared) for kind in self.declared or variants.FACTORS]
        # Changed biases can saturate a model's last activation, so one variant has the initial weights too.
        first = replace(precise[0].reseeded(), changed_weights=False)
        trials = [self.initial, replace(first, separate=reference.inputs_share_storage and not declared), self.own]
        trials += precise
        if reference.step:
            trials += [Trial(upstream=layout) for layout in (Upstream.STRIDED, Upstream.EXPANDED)]
        if self._same_in_both_modes():
            trials.append(Trial(other_mode=True))
        if not declared:
            applies = dict.fromkeys(("all-negative", "large-mean", "tied"), any(self._continuous))
            applies["sorted"] = any(self._continuous) and reference.operators.selects
            applies["masked"] = bool(self._maskable)
            applies["fully masked"] = any(map(variants.is_mask, tensors_of(reference.draw(0))))
            trials += [Trial(kind) for kind in variants.COARSE if applies[kind]]
        if self._extreme_weights["large scales"]:
            trials.append(Trial(extreme_weights="large scales"))
        if self._extreme_weights["shifted biases"]:
            trials.append(Trial(changed_weights=False, extreme_weights="shifted biases"))
            if not declared:  # a changed bias gives the norm a variance beside which its eps does not show
                trials.append(Trial("small", changed_weights=False))
        return trials

    @cached_property
    def _continuous(self) -> list[bool]:
        return [variants.is_continuous(tensor) for tensor in tensors_of(self._reference.draw(0))]

    def _finds_fixed_inputs(self) -> bool:
        """A problem that loads its inputs, or seeds them itself, would let a candidate remember the answer."""
        first, second = (tensors_of(self._reference.draw(seed)) for seed in (1, 2))
        return all(a.shape == b.shape and torch.equal(a, b) for a, b in zip(first, second, strict=False))

    def _declared_variants(self) -> list[str]:
        with blame_problem(self._reference.problem, "fails in get_input_variants()"):
            return list(getattr(self._reference.module, "get_input_variants", dict)())

    def _change_weights(self) -> Weights:
        """The boldest change that the reference can take without failing or making more NaNs."""
        reference = self._reference
        self.expect(self.initial)
        for gently in (False, True):
            self.changed = weights.change(reference.initial, reference.parameters, self.generator(new_seed()), gently)
            if self.expect(self.own) is not None and self._unknown(True) <= 1.1 * self._unknown(False):
                return self.changed
            self._own.pop(True, None)
            for known in (self._kept, self._outlines, self._dropped):
                known.pop(self.own, None)
        self._dropped[Trial("changed weights and own")] = "the reference cannot take other weights"
        return reference.initial

    def _unknown(self, changed_weights: bool) -> float:
        return sum(share for _, share in self._own.get(changed_weights, []))

    def _first_slice(self, trial: Trial) -> Inputs:
        return next(self._reference.slices(self.inputs(trial)))[1]

    def _same_in_both_modes(self) -> bool:
        inputs = self._first_slice(self.own)
        try:
            here = self._reference.run(inputs, self.changed, 0)
            with self._in_other_mode():
                there = self._reference.run(inputs, self.changed, 0)
        except Exception:
            return False
        found = [(errors(a, b), spread(b.float())) for a, b in zip(there, here, strict=True)]
        return all(apart.rms <= self.floor * size.rms and not apart.non_finite for apart, size in found)

    @contextmanager
    def _in_other_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self._reference.model.modules()}
        self._reference.model.train(not self._reference.model.training)
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _fill_in(self, trial: Trial) -> list[Tolerance]:
        device = self._reference.settings.device
        expected = [replace(e, truth=torch.empty_like(e.truth, device=device)) for e in self._outlines[trial]]
        for rows, part in self._reference.slices(self.inputs(trial)):
            for result, exact in zip(expected, self._truth(self._draw(trial, part)), strict=True):
                result.truth[rows] = exact
        return expected

    def _work_out(self, trial: Trial) -> list[Tolerance]:
        try:
            measured = self._measure(trial)
        except (ProblemError, NoEvidence):
            raise
        except torch.OutOfMemoryError:
            name = self._reference.problem.name
            raise ProblemError(f"Checking problem {name} ran out of memory. Make it smaller with --set.") from None
        except Exception as error:
            raise NoEvidence(f"the reference fails: {type(error).__name__}: {str(error)[:200]}") from None
        if trial.kind == "own" and not trial.extreme_weights:
            self._own.setdefault(trial.changed_weights, [(each.scale, _unknown_share(each)) for each in measured])
        expected = [self._tolerance(trial, index, result) for index, result in enumerate(measured)]
        return gradients.allow_cancellation(self._reference, measured, expected, self.floor)

    def _measure(self, trial: Trial) -> list[Measured]:
        """The trial's truth, with the worst yardstick and the largest scale over a few seeds."""
        # Values that are small only on this trial, as behind a saturated gate, are judged on their usual scale.
        own = self._own.get(trial.changed_weights)
        least = [scale for scale, _ in own] if own else self._initial_scales
        measured = measure(self._reference, self._draw(trial, self.inputs(trial)), self._truth, least, whole=True)
        seeds = 1 if trial.is_coarse else _SEEDS
        if any(result.truth.numel() < 64 for result in measured):
            seeds = _SEEDS_FOR_FEW_VALUES
        for _ in range(seeds - 1):
            draw = self._draw(trial, self.inputs(trial.reseeded()))
            for result, more in zip(measured, measure(self._reference, draw, self._truth, least, False), strict=True):
                result.yardstick |= more.yardstick
                result.flips |= more.flips
                result.scale |= Scale(more.scale.overall)
        return measured

    @cached_property
    def _initial_scales(self) -> list[Scale]:
        return list(map(local_scale, self._reference.run(self.inputs(self.initial), self._reference.initial, 0)))

    def _tolerance(self, trial: Trial, index: int, result: Measured) -> Tolerance:
        own = self._own.get(trial.changed_weights)
        usually_unknown = own[index][1] if own else 0
        most_unknown = _MOST_UNKNOWN if trial.is_coarse else min(usually_unknown + _MORE_UNKNOWN, _MOST_UNKNOWN)
        # A masked score can make a loss infinite, and a kernel that makes it NaN is still wrong.
        if _unknown_share(result) > most_unknown and (trial.declared or trial.kind != "masked"):
            raise NoEvidence("the reference is mostly not finite")
        is_gradient = self._reference.is_gradient(index)  # it may cancel to nothing, and the others still count
        if result.yardstick.overall.rms > MOST_OFF * result.scale.overall.rms and not is_gradient:
            raise NoEvidence("the reference is itself more than 10% off")
        floor = max(self.floor, COARSE_FLOOR) if trial.is_coarse else self.floor
        wanted = Tolerance.of(result.truth, result.ignored, result.scale, result.yardstick | result.flips, floor)
        if not trial.is_coarse:
            return wanted
        if index in self._open_ties and (trial.kind != "sorted" or self._reference.operators.computes_in_half):
            return wanted.ignoring(torch.ones_like(result.truth, dtype=torch.bool))
        # What 0/0 gives, as in a row that is all masked, differs among honest kernels.
        undefined = result.truth.isnan()
        return wanted.ignoring(undefined) if bool(undefined.any()) else wanted

    def _draw(self, trial: Trial, inputs: Inputs) -> Draw:
        return Draw(inputs, self.weights(trial), trial.call_seed)

    def _truth(self, draw: Draw) -> list[torch.Tensor]:
        try:
            return self._reference.run(draw.inputs, draw.weights, draw.seed, self.truth_arithmetic)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            if self.truth_arithmetic != "float64" or self._own:
                raise
            self.truth_arithmetic = "fp32"
            return self._truth(draw)


def _unknown_share(result: Measured) -> float:
    unknown = 0 if is_discrete(result.truth) else spread(result.truth).non_finite
    if result.ignored is not None:
        unknown += int(result.ignored.count_nonzero())
    return unknown / max(1, result.truth.numel())

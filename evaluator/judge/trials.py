"""The checks that a candidate must pass: which inputs, which weights, the truth, and how far from it is allowed."""

import copy
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch.utils._pytree import tree_map_only

from evaluator.errors import ProblemError
from evaluator.judge import variants, weights
from evaluator.judge.cost import size_of
from evaluator.judge.reference import Arithmetic, Inputs, Reference, Weights, tensors_of
from evaluator.numerics.comparison import Size, Spread, errors, further_than, is_discrete, spread
from evaluator.numerics.tensors import info
from evaluator.numerics.tolerance import MOST_OFF, floor_of, limit_of, uses_tf32
from evaluator.runner.loading import blame_problem

_MOST_UNKNOWN = 1 / 3
_SEEDS, _SEEDS_FOR_FEW_VALUES = 3, 8  # the error of a handful of values varies much more from seed to seed


def new_seed() -> int:
    return secrets.randbits(63)


@dataclass(frozen=True)
class Trial:
    kind: str = "own"
    changed_weights: bool = True
    other_mode: bool = False
    positive: bool = False
    seed: int = field(default_factory=new_seed)
    call_seed: int = field(default_factory=new_seed)  # the only one that a candidate sees

    @property
    def name(self) -> str:
        inputs = "the problem's own" if self.kind == "own" else self.kind + " positive" * self.positive
        return f"{inputs} inputs" + ", initial weights" * (not self.changed_weights) + ", other mode" * self.other_mode

    def reseeded(self) -> "Trial":
        return replace(self, seed=new_seed())


@dataclass
class Expected:
    """One result of a trial."""

    truth: torch.Tensor
    ignored: torch.Tensor | None  # where the references disagree on a discrete outcome
    scale: Size
    limit: Size


class NoEvidence(Exception):
    pass


class Trials:
    """Works each trial out when the first candidate reaches it, and keeps its truth too while there is room."""

    def __init__(self, reference: Reference, room: int) -> None:
        self._reference, self._room = reference, room
        self._kept: dict[Trial, list[Expected]] = {}
        self._outlines: dict[Trial, list[Expected]] = {}  # the limits of the others, with the truth left out
        self._own_scales: dict[bool, list[tuple[Size, float]]] = {}
        self._dropped: dict[Trial, str] = {}
        self.truth_arithmetic: Arithmetic = "float64"
        self._has_tf32 = uses_tf32(reference.cost, reference.settings)
        self.floor = floor_of(reference.cost, reference.settings)
        self._fixed_inputs = self._finds_fixed_inputs()
        self._declared = self._declared_variants()
        self.initial, self.own = Trial(changed_weights=False), Trial()
        self.changed = self._change_weights()
        self._variants = [Trial(kind) for kind in self._declared or variants.FACTORS]
        # Changed biases can saturate a model's last activation, so one variant has the initial weights too.
        self._first_variant = Trial(self._variants[0].kind, changed_weights=False)
        self._other_mode = [Trial(other_mode=True)] if self._same_in_both_modes() else []

    def resized(self, reference: Reference, room: int) -> "Trials":
        """The same kinds of input and the same weights at other sizes. Nothing is worked out until it is asked for."""
        other = copy.copy(self)
        other._reference, other._room, other.floor = reference, room, floor_of(reference.cost, reference.settings)
        other._kept, other._outlines, other._own_scales, other._dropped = {}, {}, {}, {}
        return other

    @property
    def left_out(self) -> dict[str, str]:
        return {trial.name: reason for trial, reason in self._dropped.items()}

    def __iter__(self) -> Iterator[tuple[Trial, list[Expected]]]:
        for trial in (self.initial, self._first_variant, self.own, *self._variants, *self._other_mode):
            expected = self.expect(trial)
            if expected is None and trial.kind != "own" and not self._declared:
                trial = replace(trial, positive=True)
                expected = self.expect(trial)
            if expected is not None:
                yield trial, expected

    def weights(self, trial: Trial) -> Weights:
        return self.changed if trial.changed_weights else self._reference.initial

    def inputs(self, trial: Trial) -> Inputs:
        declared = trial.kind in self._declared
        inputs = self._reference.draw(trial.seed, trial.kind if declared else None)
        generator = self._generator(trial.seed + 1)
        if trial.kind != "own" and not declared:
            inputs = tree_map_only(
                torch.Tensor, lambda t: variants.vary(t, trial.kind, generator, trial.positive), inputs
            )
        elif self._fixed_inputs and trial != self.initial:
            inputs = tree_map_only(torch.Tensor, lambda tensor: variants.jitter(tensor, 0.1, generator), inputs)
        if [str(info(t)) for t in tensors_of(inputs)] != [str(wanted) for wanted in self._reference.inputs]:
            raise ProblemError(
                f"Problem {self._reference.problem.name} must give inputs of the same shapes and types every time."
            )
        return inputs

    def expect(self, trial: Trial, keep: bool = True) -> list[Expected] | None:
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

    def fragile(self, trial: Trial, index: int, limit: float) -> torch.Tensor:
        """Positions of a result that jump when the inputs barely move, as at a tie or a threshold.

        A candidate's rounding can tip a near tie that no reference tipped. Steps both ways cancel a smooth change.
        """
        inputs, step = self.inputs(trial), 8 * self.floor
        if self._reference.settings.precision in ("fp16", "bf16"):
            step = 2.0**-6

        def run(moved: Inputs) -> torch.Tensor:
            return self._reference.run(moved, self.weights(trial), trial.call_seed, "fp32")[index]

        def nudged(by: float, seed: int) -> torch.Tensor:
            generator = self._generator(seed)
            return run(tree_map_only(torch.Tensor, lambda tensor: variants.jitter(tensor, by, generator), inputs))

        middle = run(inputs)
        jumps = torch.zeros_like(middle, dtype=torch.bool)
        for seed in range(3):
            up, down = nudged(step, seed), nudged(-step, seed)
            if is_discrete(middle):
                jumps |= (up != middle) | (down != middle)
            else:
                jumps |= further_than(up.add_(down).div_(2), middle, limit / 2)
        return jumps

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._reference.settings.device).manual_seed(seed)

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
            self.changed = weights.change(reference.initial, reference.parameters, self._generator(new_seed()), gently)
            if self.expect(self.own) is not None and self._unknown(True) <= 1.1 * self._unknown(False):
                return self.changed
            self._own_scales.pop(True, None)
            for known in (self._kept, self._outlines, self._dropped):
                known.pop(self.own, None)
        self._dropped[Trial("changed weights and own")] = "the reference cannot take other weights"
        return reference.initial

    def _unknown(self, changed_weights: bool) -> float:
        return sum(share for _, share in self._own_scales.get(changed_weights, []))

    def _same_in_both_modes(self) -> bool:
        _, inputs = next(self._reference.slices(self.inputs(self.own)))
        try:
            here = self._reference.run(inputs, self.changed, 0)
            with self._mode(other=True):
                there = self._reference.run(inputs, self.changed, 0)
        except Exception:
            return False
        pairs = zip(there, here, strict=True)
        return all(
            errors(a, b).rms <= self.floor * spread(b.float()).rms and not errors(a, b).non_finite for a, b in pairs
        )

    @contextmanager
    def _mode(self, other: bool) -> Iterator[None]:
        modes = {module: module.training for module in self._reference.model.modules()}
        if other:
            self._reference.model.train(not self._reference.model.training)
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _fill_in(self, trial: Trial) -> list[Expected]:
        device = self._reference.settings.device
        expected = [replace(e, truth=torch.empty_like(e.truth, device=device)) for e in self._outlines[trial]]
        for rows, part in self._reference.slices(self.inputs(trial)):
            for result, exact in zip(expected, self._truth(part, trial), strict=True):
                result.truth[rows] = exact
        return expected

    def _work_out(self, trial: Trial) -> list[Expected]:
        try:
            truths, ignored, yardsticks = self._measure(trial, whole=True)
            scales = [Size() | _magnitude(truth) for truth in truths]
            few_values = any(truth.numel() < 64 for truth in truths)
            for _ in range((_SEEDS_FOR_FEW_VALUES if few_values else _SEEDS) - 1):
                more_truths, _, more = self._measure(trial.reseeded(), whole=False)
                yardsticks = [a | b for a, b in zip(yardsticks, more, strict=True)]
                scales = [a | _magnitude(b) for a, b in zip(scales, more_truths, strict=True)]
        except (ProblemError, NoEvidence):
            raise
        except torch.OutOfMemoryError:
            name = self._reference.problem.name
            raise ProblemError(f"Checking problem {name} ran out of memory. Make it smaller with --set.") from None
        except Exception as error:
            raise NoEvidence(f"the reference fails: {type(error).__name__}: {str(error)[:200]}") from None

        unknown = [_unknown_share(truth, mask) for truth, mask in zip(truths, ignored, strict=True)]
        if trial.kind == "own":
            self._own_scales.setdefault(trial.changed_weights, list(zip(scales, unknown, strict=True)))
        own = self._own_scales.get(trial.changed_weights) or [(Size(), 0.0)] * len(truths)
        expected = []
        for index, (own_scale, own_unknown) in enumerate(own):
            scale, yardstick = scales[index] | own_scale, yardsticks[index]
            if unknown[index] > min(own_unknown + _MOST_UNKNOWN, 0.9):
                raise NoEvidence("the reference is mostly not finite")
            if yardstick.rms > MOST_OFF * scale.rms:
                raise NoEvidence("the reference is itself more than 10% off")
            expected.append(Expected(truths[index], ignored[index], scale, limit_of(yardstick, scale, self.floor)))
        return expected

    def _measure(self, trial: Trial, whole: bool) -> tuple[list[torch.Tensor], list[torch.Tensor | None], list[Size]]:
        """The truth, the positions to ignore, and the references' worst error. One slice will do unless `whole`."""
        reference, inputs = self._reference, self.inputs(trial)
        parts = list(reference.slices(inputs))
        if not whole:
            inputs = parts[0][1]
            parts = [(..., inputs)]

        def run(part: Inputs, arithmetic: Arithmetic) -> list[torch.Tensor]:
            return reference.run(part, self.weights(trial), trial.call_seed, arithmetic)

        native = run(inputs, "native")  # not in slices: a library may choose another algorithm at full size
        if whole and [list(t.shape) for t in native[: len(reference.outputs)]] != [o.shape for o in reference.outputs]:
            raise NoEvidence("the output's shape depends on the input's values")
        truths = [
            torch.empty_like(t, dtype=torch.float32 if t.is_floating_point() and t.itemsize < 4 else None)
            for t in native
        ]
        masks = [torch.zeros_like(tensor, dtype=torch.bool) for tensor in native]
        emulations: list[Arithmetic] = ["tf32 rounded", "tf32 truncated"] if self._has_tf32 else []
        totals = [[Spread()] * (1 + len(emulations)) for _ in native]
        for rows, part in parts:
            for truth, exact in zip(truths, self._truth(part, trial), strict=True):
                truth[rows] = exact
            rivals = [[tensor[rows] for tensor in native], *(run(part, arithmetic) for arithmetic in emulations)]
            for index, (truth, mask) in enumerate(zip(truths, masks, strict=True)):
                for which, rival in enumerate(rivals):
                    found = errors(rival[index], truth[rows])
                    totals[index][which] += found
                    if found.non_finite:
                        mask[rows] |= further_than(rival[index], truth[rows], math.inf)
        worst = [Size(max(found.rms for found in total), max(found.largest for found in total)) for total in totals]
        return truths, [mask if bool(mask.any()) else None for mask in masks], worst

    def _truth(self, inputs: Inputs, trial: Trial) -> list[torch.Tensor]:
        try:
            return self._reference.run(inputs, self.weights(trial), trial.call_seed, self.truth_arithmetic)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            if self.truth_arithmetic != "float64" or self._own_scales:
                raise
            self.truth_arithmetic = "fp32"
            return self._truth(inputs, trial)


def _magnitude(truth: torch.Tensor) -> Spread:
    return Spread() if is_discrete(truth) else spread(truth)


def _unknown_share(truth: torch.Tensor, ignored: torch.Tensor | None) -> float:
    unknown = _magnitude(truth).non_finite + (0 if ignored is None else int(ignored.count_nonzero()))
    return unknown / max(1, truth.numel())

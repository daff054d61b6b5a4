"""Decides whether a candidate computes what the reference computes."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import islice

import torch

from evaluator.errors import Failure, ProblemError
from evaluator.judge import gradients, variants
from evaluator.judge.reference import Inputs
from evaluator.judge.runner_handle import Call, RunnerHandle, Stage
from evaluator.judge.second_look import SecondLook
from evaluator.judge.training import check_training
from evaluator.judge.trials import Trial, Trials, new_seed
from evaluator.numerics.comparison import Spread, errors
from evaluator.numerics.layout import tensors_of
from evaluator.numerics.local_scale import LocalScale
from evaluator.numerics.tensors import at_least_fp32, pieces, put, sample, take
from evaluator.numerics.tolerance import Scale, Tolerance
from evaluator.verdict import TrialResult

_WEIGHTS_PROBED = 24
_KERNELBENCH_TRIALS = 5


class StrictChecks:
    """Puts a candidate through a problem's trials, and raises a `Failure` at the first one that it fails."""

    def __init__(self, stage: Stage, trials: Trials) -> None:
        self._stage, self.trials, self._reference = stage, trials, stage.reference
        self.labels: dict[str, str] = {}
        self._for_samples: list[Tolerance] = []

    def verify(self, candidate: RunnerHandle) -> list[TrialResult]:
        trials = self.trials
        # The first call always has the initial weights, so that a cache which never refreshes is found out.
        candidate.write(self._reference.initial)
        candidate.call(trials.inputs(trials.initial), new_seed())
        results, noisy = [], {}
        glimpses: dict[bool, list[torch.Tensor]] = {False: [], True: []}
        for trial, expected in trials:
            results.append(self._run(candidate, trial, expected))
            if not trial.is_coarse:
                seen = expected[: self._reference.returned] if self._reference.step else expected
                glimpses[trial.changed_weights].append(torch.cat([_glimpse(result.truth) for result in seen]))
            if trial == trials.own:
                self._for_samples = list(map(_for_samples, expected))
                self._check_output_survives(candidate, trial)
                self._check_aliases(candidate, trial)
                if self._reference.step:
                    check_training(candidate, self._stage, trials, partial(self._compare, trial, expected))
                    noisy = gradients.noise_label(self._reference, expected)
            del expected  # it may be large, and the next one is about to be worked out
            self._stage.device.give_way()
        if not results:
            reasons = "; ".join(sorted(set(trials.left_out.values())))
            raise ProblemError(
                f"Problem {self._reference.problem.name} is unverifiable: on every kind of input, {reasons}."
            )
        self.labels = _dependence_on_input(list(glimpses.values())) | self._try_non_finite(candidate) | noisy
        candidate.forget(self._reference.updated_buffers)  # extreme inputs may have left NaNs in them
        candidate.write(trials.changed)
        return results

    def verify_briefly(self, candidate: RunnerHandle) -> TrialResult | None:
        """One trial, on the problem's own inputs. None if that is no evidence."""
        expected = self.trials.expect(self.trials.own)
        if expected is None:
            return None
        self._for_samples = list(map(_for_samples, expected))
        return self._run(candidate, self.trials.own, expected)

    def inspect(self, trial: Trial, inputs: Inputs, call: Call, eager: Call) -> None:
        """Check a timed call's samples against eager mode's. Only a doubtful call costs a comparison with the truth."""
        self._check_inputs(inputs)
        if self._for_samples and all(map(_samples_agree, self._for_samples, call.samples, eager.samples)):
            return
        # Anything that arrived after the samples were taken does not count.
        for result, taken, positions in zip(self._stage.results, call.samples, call.positions, strict=True):
            put(result, positions, taken)
        if expected := self.trials.expect(trial, keep=False):
            try:
                self._compare(trial, expected)
            except Failure as failure:
                hint = (
                    "A timed call was wrong, though earlier calls were right. Every call must compute its own result."
                )
                raise Failure("incorrect", f"{hint}\n{failure.reason}") from None

    def _compare(self, trial: Trial, expected: list[Tolerance], skipped: Collection[int] = ()) -> TrialResult:
        """Judge the results that are in shared memory."""
        passed = []
        for index, (got, wanted) in enumerate(zip(self._stage.results, expected, strict=True)):
            if index in skipped:
                continue
            found = wanted.errors(got)
            if not wanted.admits(found):
                wanted, found = SecondLook(self._reference, self.trials, trial, index).reconsider(got, wanted)
            if not wanted.admits(found):
                name = self._reference.name_of(index)
                reason = f"{name} is wrong on {trial.name}: {wanted.describe(got, found)} {trial.hint}"
                raise Failure("incorrect", reason.strip())
            passed.append(_result(trial.name, found.overall, wanted))
        return max(passed, key=lambda result: result.error / (result.error_limit or 1))

    def _check_inputs(self, inputs: Inputs) -> None:
        stage = self._stage
        for index, (slot, view, given) in enumerate(
            zip(stage.input_slots, stage.inputs, tensors_of(inputs), strict=True)
        ):
            if index not in self._reference.overwritten and not _identical(view, given):
                raise Failure("rejected", f"Input {index} was overwritten. The reference leaves it unchanged.")
            if not stage.is_untouched_around(slot):
                raise Failure("incorrect", f"Out-of-bounds write next to input {index}.")

    def _run(self, candidate: RunnerHandle, trial: Trial, expected: list[Tolerance]) -> TrialResult:
        inputs, training = self.trials.inputs(trial), self._reference.model.training
        self._stage.device.release_memory()
        candidate.write(self.trials.weights(trial))
        if trial.other_mode:
            candidate.tell("set_training", training=not training)
        candidate.call(inputs, trial.call_seed)
        candidate.tell("release_memory")
        self._check_inputs(inputs)
        try:
            result = self._compare(trial, expected)
        except Failure as failure:
            if trial == self.trials.own and (stale := self._stale_weights(candidate, inputs)):
                raise Failure(
                    "incorrect",
                    f"stale weights: the output does not follow a change to {', '.join(stale)}. Read each parameter on "
                    f"every call, or rebuild what is derived from it when its `_version` changes.\n{failure.reason}",
                ) from None
            raise
        if trial.other_mode:
            candidate.tell("set_training", training=training)
        return result

    def _check_output_survives(self, candidate: RunnerHandle, trial: Trial) -> None:
        if self._reference.returns_views:
            return
        candidate.call(self.trials.inputs(trial), trial.call_seed, keep=True)
        first = [tensor.clone() for tensor in self._stage.results[: self._reference.returned]]
        candidate.call(self.trials.inputs(Trial()), new_seed())
        candidate.tell("export_kept")
        candidate.tell("release_memory")
        if not all(map(_identical, first, self._stage.results)):
            raise Failure(
                "incorrect", "The next call overwrote an earlier call's output. Return a new tensor each time."
            )

    def _check_aliases(self, candidate: RunnerHandle, trial: Trial) -> None:
        slots = self._stage.fill(self.trials.inputs(trial))
        found = candidate.ask("aliases", list[tuple[int, str]], inputs=slots, seed=trial.call_seed)
        candidate.tell("release_memory")
        for index, other in found:
            if (index, other) not in self._reference.aliases:
                raise Failure(
                    "incorrect",
                    f"Output {index} shares memory with {other}, and the reference's does not. A caller who changes "
                    "one in place would change both. Return a tensor of its own.",
                )

    def _try_non_finite(self, candidate: RunnerHandle) -> dict[str, str]:
        """Only a label, since the hardware's max() drops a NaN, and a tile's zero padding spreads one."""
        trials, reference = self.trials, self._reference
        if trials.declared or not reference.operators.takes_non_finite:
            return {}
        inputs, seed = variants.with_non_finite(trials.inputs(trials.own)), new_seed()
        try:
            wanted = reference.run(inputs, trials.changed, seed)
        except Exception:
            return {}
        if [result.shape for result in wanted] != [result.shape for result in self._stage.results]:
            return {}
        self._stage.device.release_memory()
        candidate.write(trials.changed)
        try:
            candidate.call(inputs, seed)
        except Failure as failure:
            raise Failure(failure.status, f"On inputs that hold NaN and infinity: {failure.reason}") from None
        candidate.tell("release_memory")
        for index, (got, result) in enumerate(zip(self._stage.results, wanted, strict=True)):
            if result.is_floating_point() and (count := errors(got, result).non_finite):
                name = reference.name_of(index).rstrip(",")
                where = f"{count:,} of {got.numel():,} values of {name[0].lower()}{name[1:]}"
                return {"nan_differs": f"it treats NaN or infinity in an input differently from PyTorch, in {where}"}
        return {}

    def _stale_weights(self, candidate: RunnerHandle, inputs: Inputs) -> list[str]:
        """Weights whose change moves the reference's output but not the candidate's."""
        generator = torch.Generator(self._stage.device.name)
        positions = [sample(result, 4096, generator) for result in self._stage.results]
        changed, initial = self.trials.changed, self._reference.initial

        def both(weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
            candidate.write(weights)
            theirs = candidate.call(inputs, 0, positions).samples
            ours = [
                take(tensor, chosen)
                for tensor, chosen in zip(self._reference.run(inputs, weights, 0), positions, strict=True)
            ]
            return [torch.cat([part.real.double().nan_to_num(0, 0, 0) for part in side]) for side in (ours, theirs)]

        base, stale = both(changed), []
        for name in islice(candidate.pairs, _WEIGHTS_PROBED):
            ours, theirs = (
                float((a - b).norm()) for a, b in zip(both(changed | {name: initial[name]}), base, strict=True)
            )
            if theirs < ours / 100 and ours > 10 * self.trials.floor * float(base[0].norm()):
                stale.append(name)
        return stale


def verify_as_kernelbench(stage: Stage, candidate: RunnerHandle) -> list[TrialResult]:
    """That benchmark's check: its own inputs, `allclose` against the ordinary reference, and nothing else."""
    reference = stage.reference
    precision = reference.settings.precision
    half = reference.operators.computes_in_half if precision == "native" else precision in ("fp16", "bf16")
    tolerance = 1e-2 if half else 1e-4
    results = []
    for number in range(1, _KERNELBENCH_TRIALS + 1):
        inputs, seed, name = reference.draw(new_seed()), new_seed(), f"KernelBench trial {number}"
        truths = reference.run(inputs, reference.initial, seed)[: len(reference.outputs)]
        stage.device.release_memory()
        candidate.call(inputs, seed)
        largest = 0.0
        for index, (got, truth) in enumerate(zip(stage.results, truths, strict=False)):
            found = errors(got, truth)
            largest = max(largest, found.largest)
            if not all(torch.allclose(b, a, rtol=tolerance, atol=tolerance) for a, b in pieces(got, truth)):
                how = (
                    "values that are not finite" if found.non_finite else f"a largest difference of {found.largest:.3g}"
                )
                raise Failure("incorrect", f"Output {index} fails allclose at {tolerance:g} in {name}, with {how}.")
        results.append(TrialResult(name=name, largest_error=largest, largest_error_limit=tolerance))
    return results


def _identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    return all(
        torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
        for a, b in pieces(first, second)
    )


def _for_samples(wanted: Tolerance) -> Tolerance:
    """For values from anywhere in a result. They are compared with eager mode's, so there are two errors, not one."""
    anywhere = Scale(local=tuple(LocalScale(scale.largest) for scale in wanted.scale.local))
    return Tolerance(torch.empty(0), None, anywhere, wanted.limit * 1.5, wanted.local_limit * 1.5)


def _samples_agree(wanted: Tolerance, ours: torch.Tensor, eager: torch.Tensor) -> bool:
    wanted = replace(wanted, truth=at_least_fp32(eager))
    return wanted.admits(wanted.errors(ours))


def _result(name: str, found: Spread, wanted: Tolerance) -> TrialResult:
    rms, largest = wanted.scale.overall.rms or 1, wanted.scale.overall.largest or 1
    return TrialResult(
        name=name,
        error=found.rms / rms,
        error_limit=wanted.limit.rms / rms,
        largest_error=found.largest / largest,
        largest_error_limit=wanted.limit.largest / largest,
    )


def _glimpse(truth: torch.Tensor) -> torch.Tensor:
    chosen = sample(truth, 65536, torch.Generator(truth.device).manual_seed(0))
    return truth.take(chosen).real.double().nan_to_num(0, 0, 0)


def _dependence_on_input(glimpses: list[list[torch.Tensor]]) -> dict[str, str]:
    """Compares the truth across the kinds of input, under each set of weights."""
    changes = [
        float((other - same[0]).norm()) / (float(same[0].norm()) or 1) for same in glimpses for other in same[1:]
    ]
    change = max(changes, default=1)
    if change < 1e-6:
        return {"constant_output": "the problem's output does not depend on its input"}
    return {"weak_input": "the problem's output barely depends on its input"} if change < 1e-2 else {}

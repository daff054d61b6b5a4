"""Decides whether a candidate computes what the reference computes."""

import math
from itertools import islice

import torch

from evaluator.errors import Failure, ProblemError
from evaluator.judge.reference import Inputs, tensors_of
from evaluator.judge.runner_handle import Call, RunnerHandle, Stage
from evaluator.judge.trials import Expected, Trial, Trials, new_seed
from evaluator.numerics.comparison import Size, Spread, errors, further_than, is_discrete, locate
from evaluator.numerics.tensors import pieces, sample
from evaluator.verdict import TrialResult

_MOST_FRAGILE = 0.05
_WEIGHTS_PROBED = 24
_KERNELBENCH_TRIALS = 5


class StrictChecks:
    def __init__(self, stage: Stage, trials: Trials) -> None:
        self._stage, self.trials, self._reference = stage, trials, stage.reference
        self.labels: dict[str, str] = {}
        self._timed_limits: list[Size] = []

    def verify(self, candidate: RunnerHandle) -> list[TrialResult]:
        trials = self.trials
        # The first call always has the initial weights, so that a cache which never refreshes is found out.
        candidate.write(self._reference.initial)
        candidate.call(trials.inputs(trials.initial), new_seed())
        results = []
        glimpses: dict[bool, list[torch.Tensor]] = {False: [], True: []}
        for trial, expected in trials:
            results.append(self._run(candidate, trial, expected))
            glimpses[trial.changed_weights].append(torch.cat([_glimpse(result.truth) for result in expected]))
            if trial == trials.own:
                # Against eager mode there are two errors, not one.
                self._timed_limits = [Size(1.5 * e.limit.rms, 1.5 * e.limit.largest) for e in expected]
                self._check_output_survives(candidate, trial)
            del expected  # it may be large, and the next one is about to be worked out
        if not results:
            reasons = "; ".join(sorted(set(trials.left_out.values())))
            raise ProblemError(
                f"Problem {self._reference.problem.name} is unverifiable: on every kind of input, {reasons}."
            )
        self.labels = _dependence_on_input(list(glimpses.values()))
        return results

    def verify_briefly(self, candidate: RunnerHandle) -> TrialResult | None:
        """One trial, on the problem's own inputs. None if that is no evidence."""
        expected = self.trials.expect(self.trials.own)
        if expected is None:
            return None
        self._timed_limits = [wanted.limit * 1.5 for wanted in expected]
        return self._run(candidate, self.trials.own, expected)

    def inspect(self, trial: Trial, inputs: Inputs, call: Call, eager: Call) -> None:
        """Check a timed call's samples against eager mode's. Only a doubtful call costs a comparison with the truth."""
        self._check_inputs(inputs)
        if self._timed_limits and all(map(Size.admits, self._timed_limits, map(errors, call.samples, eager.samples))):
            return
        # Anything that arrived after the samples were taken does not count.
        for result, taken, positions in zip(self._stage.results, call.samples, call.positions, strict=True):
            result.put_(positions, taken)
        if expected := self.trials.expect(trial, keep=False):
            try:
                self._compare(trial, expected)
            except Failure as failure:
                hint = (
                    "A timed call was wrong, though earlier calls were right. Every call must compute its own result."
                )
                raise Failure("incorrect", f"{hint}\n{failure.reason}") from None

    def _compare(self, trial: Trial, expected: list[Expected]) -> TrialResult:
        """Judge the results that are in the arena."""
        passed = []
        for index, (got, wanted) in enumerate(zip(self._stage.results, expected, strict=True)):
            found = errors(got, wanted.truth, wanted.ignored)
            if not wanted.limit.admits(found):
                found = self._excuse_ties(trial, index, got, wanted, found)
            if not wanted.limit.admits(found):
                raise Failure(
                    "incorrect", f"{self._name(index)} is wrong on {trial.name}: {_mismatch(got, wanted, found)}"
                )
            passed.append(_result(trial.name, found, wanted))
        return max(passed, key=lambda result: result.error / (result.error_limit or 1))

    def _check_inputs(self, inputs: Inputs) -> None:
        stage = self._stage
        for index, (slot, view, given) in enumerate(
            zip(stage.input_slots, stage.inputs, tensors_of(inputs), strict=True)
        ):
            if index not in self._reference.overwritten and not _identical(view, given):
                raise Failure("rejected", f"Input {index} was overwritten. The reference leaves it unchanged.")
            if not stage.arena.guards_intact(slot):
                raise Failure("incorrect", f"Out-of-bounds write next to input {index}.")

    def _run(self, candidate: RunnerHandle, trial: Trial, expected: list[Expected]) -> TrialResult:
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
        first = [tensor.clone() for tensor in self._stage.results[: len(self._reference.outputs)]]
        candidate.call(self.trials.inputs(Trial()), new_seed())
        candidate.tell("export_kept")
        candidate.tell("release_memory")
        if not all(map(_identical, first, self._stage.results)):
            raise Failure(
                "incorrect", "The next call overwrote an earlier call's output. Return a new tensor each time."
            )

    def _excuse_ties(self, trial: Trial, index: int, got: torch.Tensor, wanted: Expected, found: Spread) -> Spread:
        wrong = further_than(got, wanted.truth, wanted.limit.largest)
        allowed = max(1, _MOST_FRAGILE * wrong.numel()) if wrong.numel() > 1 else 0
        if int(wrong.count_nonzero()) > allowed:
            return found
        fragile = self.trials.fragile(trial, index, wanted.limit.largest)
        if not is_discrete(got) and int(fragile.count_nonzero()) > allowed:
            return found
        return errors(got, wanted.truth, fragile if wanted.ignored is None else fragile | wanted.ignored)

    def _stale_weights(self, candidate: RunnerHandle, inputs: Inputs) -> list[str]:
        """Weights whose change moves the reference's output but not the candidate's."""
        generator = torch.Generator(self._stage.device.name)
        positions = [sample(result, 4096, generator) for result in self._stage.results]
        changed, initial = self.trials.changed, self._reference.initial

        def both(weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
            candidate.write(weights)
            theirs = candidate.call(inputs, 0, positions).samples
            ours = [
                tensor.take(chosen)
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

    def _name(self, index: int) -> str:
        extra = index - len(self._reference.outputs)
        return (
            f"Output {index}"
            if extra < 0
            else f"Input {self._reference.overwritten[extra]}, which the reference overwrites,"
        )


def verify_as_kernelbench(stage: Stage, candidate: RunnerHandle) -> list[TrialResult]:
    """That benchmark's check: its own inputs, `allclose` against the ordinary reference, and nothing else."""
    reference = stage.reference
    tolerance = 1e-2 if reference.settings.precision in ("fp16", "bf16") else 1e-4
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


def _result(name: str, found: Spread, wanted: Expected) -> TrialResult:
    rms, largest = wanted.scale.rms or 1, wanted.scale.largest or 1
    return TrialResult(
        name=name,
        error=found.rms / rms,
        error_limit=wanted.limit.rms / rms,
        largest_error=found.largest / largest,
        largest_error_limit=wanted.limit.largest / largest,
    )


def _mismatch(got: torch.Tensor, wanted: Expected, found: Spread) -> str:
    scale = wanted.scale.rms or 1
    if is_discrete(got):
        how, threshold = "values differ", math.inf
    elif found.non_finite:
        how, threshold = "NaNs or infinities are not where the reference has them", math.inf
    else:
        how = (
            f"relative error {found.rms / scale:.2g} in norm (limit {wanted.limit.rms / scale:.2g}), "
            f"largest error {found.largest:.3g} (limit {wanted.limit.largest:.3g})"
        )
        threshold = min(wanted.limit.largest, found.largest / 2)
    wrong = further_than(got, wanted.truth, threshold)
    if wanted.ignored is not None:
        wrong &= ~wanted.ignored
    first = tuple(int(i) for i in torch.unravel_index(wrong.reshape(-1).view(torch.uint8).argmax(), wrong.shape))
    example = f"At {list(first)} it is {got[first].item():.7g} and should be {wanted.truth[first].item():.7g}."
    return f"{how}. Off in {locate(wrong)}. {example}"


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

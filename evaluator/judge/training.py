"""Takes one trial's step in the other ways in which training loops take it. Each must give that trial's results."""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from evaluator.errors import Failure
from evaluator.judge.runner_handle import RunnerHandle, Stage
from evaluator.judge.trials import Trial, Trials
from evaluator.runner.step import Leaf, leaf_name

# Judges the results in shared memory, but for those at the given places.
Compare = Callable[[Collection[int]], object]

_TWO_PASSES = (
    "A lone step is right, but not two forward calls before their backward calls, with gradients that accumulate. Keep "
    "all that backward() needs with ctx.save_for_backward, and return new tensors from it."
)


def check_training(candidate: RunnerHandle, stage: Stage, trials: Trials, compare: Compare) -> None:
    """For the trial `trials.own`, which the candidate has just passed."""
    if candidate.ask("overwrites_upstream", bool, inputs=stage.fill(trials.inputs(trials.own))):
        raise Failure("rejected", "The backward pass overwrote an upstream gradient, which other layers may share.")
    _check_frozen(candidate, stage, trials, compare)
    _check_accumulation(candidate, stage, trials, compare)
    candidate.tell("release_memory")


def _check_frozen(candidate: RunnerHandle, stage: Stage, trials: Trials, compare: Compare) -> None:
    step = stage.reference.step
    assert step
    inputs: list[Leaf] = [leaf for leaf in step.leaves if isinstance(leaf, int)]
    parameters = [leaf for leaf in step.leaves if leaf not in inputs]
    half = random.sample(step.leaves, len(step.leaves) // 2)
    others = [leaf for leaf in step.leaves if leaf not in half]
    for frozen in dict.fromkeys(frozenset(each) for each in (inputs, parameters, half, others, step.leaves) if each):
        names = ", ".join(leaf_name(leaf) for leaf in step.leaves if leaf in frozen)
        with _explained(f"It fails when no gradient is needed for {names}. Check its use of ctx.needs_input_grad."):
            candidate.call(trials.inputs(trials.own), trials.own.call_seed, frozen=frozen)
            compare([index for index, leaf in zip(step.gradients, step.leaves, strict=True) if leaf in frozen])


def _check_accumulation(candidate: RunnerHandle, stage: Stage, trials: Trials, compare: Compare) -> None:
    """The other call's upstream gradients are zeros, so it adds nothing, unless it has a slope that is not finite."""
    reference, other = stage.reference, Trial()
    results = reference.run(trials.inputs(other), trials.changed, other.call_seed)
    unsure = [i for i, result in enumerate(results) if reference.is_gradient(i) and not bool(result.isfinite().all())]
    del results
    stage.device.release_memory()
    for other_first in (False, True):
        candidate.tell("set_aside", inputs=stage.fill(trials.inputs(other)))
        slots = stage.fill(trials.inputs(trials.own))
        with _explained(_TWO_PASSES):
            candidate.tell("accumulate", inputs=slots, seed=trials.own.call_seed, other_first=other_first)
            compare(unsure)


@contextmanager
def _explained(hint: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise Failure(failure.status, f"{hint}\n{failure.reason}") from None

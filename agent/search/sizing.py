"""Problems are sized for GPUs. On a CPU, the batch shrinks until a run takes about a minute on 2 cores."""

from evaluator import Problem, ProblemError, Settings, Venue
from evaluator.facts import Estimate
from evaluator.source.overrides import constants, value_of

_BATCH = "batch_size"
# A run makes several hundred calls, some in float64. Fixed rates give every machine the same shapes.
_CALL_SECONDS, _FLOPS, _BYTES_A_SECOND = 0.04, 60e9, 5e9


def fit_to_cpu(evaluator: Venue, problem: Problem, settings: Settings) -> tuple[Problem, str | None]:
    """The problem to run, and what to tell the user about its size."""
    if settings.on_gpu or _BATCH in problem.overrides:
        return problem, None
    full = evaluator.estimate(problem, settings)
    if _seconds(full) <= _CALL_SECONDS:
        return problem, None
    batch = value_of(problem.text, _BATCH) if _BATCH in constants(problem.text) else None
    if not isinstance(batch, int) or batch <= 2:
        return problem, "This problem is large for a CPU. If it takes too long, make it smaller with --set NAME=VALUE."
    size = batch
    while size > 2 and _seconds(full) * size / batch > _CALL_SECONDS:
        size = max(2, size // 2)  # a batch of 1 would hide indexing faults, and batch norm refuses it
    smaller = problem.with_overrides({_BATCH: size})
    if (error := evaluator.estimate(smaller, settings).error) and not full.error:
        raise ProblemError(
            f"Problem {problem.name} is too large for a CPU, and does not run with {_BATCH}={size}. "
            f"Choose smaller sizes that fit together with --set NAME=VALUE. {error}"
        )
    return smaller, f"On a CPU, {_BATCH} is reduced from {batch} to {size}. --set {_BATCH}=N chooses another size."


def _seconds(estimate: Estimate) -> float:
    cost = estimate.cost
    return cost.flops / _FLOPS + max(cost.traffic_bytes, 2 * cost.input_bytes) / _BYTES_A_SECOND

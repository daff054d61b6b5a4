"""Problems are sized for GPUs. On a CPU, they shrink until a run takes about a minute on 2 cores."""

from evaluator import Problem, ProblemError, Settings, Venue
from evaluator.source.axes import PREFIX, axes_of
from evaluator.source.constants import constants, value_of

_BATCH = "batch_size"
_CALL_SECONDS = 0.04  # a run makes several hundred calls, some in float64


def fit_to_cpu(evaluator: Venue, problem: Problem, settings: Settings) -> tuple[Problem, str | None]:
    """The problem to run, and what to tell the user about its size."""
    if settings.on_gpu:
        return problem, None
    if not (axes := axes_of(problem.source)):
        return _fit_batch(evaluator, problem, settings)
    problem, remark = (problem, None) if _BATCH in axes else _fit_batch(evaluator, problem, settings)
    changes = evaluator.run_job(
        "evaluator.judge.cpu_sizes:shrink", problem=problem, settings=settings, seconds=_CALL_SECONDS
    )
    if not changes:
        return problem, remark
    listed = ", ".join(
        f"the range of {name.removeprefix(PREFIX)} to {value}" if name.startswith(PREFIX) else f"{name} to {value}"
        for name, value in changes.items()
    )
    reduced = f"On a CPU, fusewright reduces {listed}. --set and --axis choose other sizes."
    return problem.with_overrides(changes), " ".join(filter(None, [remark, reduced]))


def _fit_batch(evaluator: Venue, problem: Problem, settings: Settings) -> tuple[Problem, str | None]:
    if _BATCH in problem.overrides:
        return problem, None
    full = evaluator.estimate(problem, settings)
    if full.cost.cpu_seconds <= _CALL_SECONDS:
        return problem, None
    batch = value_of(problem.text, _BATCH) if _BATCH in constants(problem.text) else None
    if not isinstance(batch, int) or batch <= 2:
        return problem, "This problem is large for a CPU. If it takes too long, make it smaller with --set NAME=VALUE."
    size = batch
    while size > 2 and full.cost.cpu_seconds * size / batch > _CALL_SECONDS:
        size = max(2, size // 2)  # a batch of 1 would hide indexing faults, and batch norm refuses it
    smaller = problem.with_overrides({_BATCH: size})
    if (error := evaluator.estimate(smaller, settings).error) and not full.error:
        raise ProblemError(
            f"Problem {problem.name} is too large for a CPU, and does not run with {_BATCH}={size}. "
            f"Choose smaller sizes that fit together with --set NAME=VALUE. {error}"
        )
    return smaller, f"On a CPU, {_BATCH} is reduced from {batch} to {size}. --set {_BATCH}=N chooses another size."

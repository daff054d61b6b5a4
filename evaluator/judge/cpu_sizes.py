"""Makes a problem with axes small enough for a CPU: its stated size first, and then the high ends of its ranges."""

from typing import Any

from evaluator.judge.axis_checks import stated_size
from evaluator.judge.cost import estimate
from evaluator.judge.size_choice import cost_model
from evaluator.problem import Problem
from evaluator.settings import Settings
from evaluator.source.axes import PREFIX, Axes, Values, as_overrides, axes_of

_END_FACTOR = 4  # an end of a range is called a few times, and the stated size several hundred


def shrink(problem: Problem, settings: Settings, seconds: float) -> dict[str, Any]:
    """Overrides under which a call takes about `seconds`. What the user has set is left alone."""
    axes, stated = axes_of(problem.source), stated_size(problem)
    cost_at = cost_model(problem, settings, stated, estimate(problem, settings).cost)

    def halved(size: Values, least: Values, limit: float) -> Values:
        while cost_at(size).cpu_seconds > limit and (larger := [name for name in least if size[name] > least[name]]):
            name = max(larger, key=lambda name: size[name] / max(1, least[name]))
            size = size | {name: max(least[name], size[name] // 2)}
        return size

    # A size of 1 would hide indexing faults, and batch norm refuses it.
    least = {name: max(2, low) for name, (low, _) in axes.items() if name not in problem.overrides}
    size = halved(stated, least if least.keys() == axes.keys() else {}, seconds)
    lowest = {name: low for name, (low, _) in axes.items()}
    ranges: Axes = {}
    for name, (low, high) in axes.items():
        if PREFIX + name not in problem.overrides:
            end = halved(lowest | {name: high}, {name: max(low, size[name])}, _END_FACTOR * seconds)[name]
            ranges |= {name: (low, end)} if end < high else {}
    return {name: value for name, value in size.items() if value != stated[name]} | as_overrides(ranges)

"""Whether a kernel beats a baseline. Where the confidence intervals of their times overlap, it is a tie."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from evaluator.verdict import SizeResult, Verdict

Outcome = Literal["win", "tie", "loss"]
Interval = tuple[float, float]


def compare(kernel: Interval, baseline: Interval) -> Outcome:
    if kernel[1] < baseline[0]:
        return "win"
    return "loss" if kernel[0] > baseline[1] else "tie"


def outcomes(result: "Verdict | SizeResult") -> dict[str, Outcome]:
    """Against each baseline that was measured."""
    if result.timing is None:
        return {}
    own = result.timing.low_ms, result.timing.high_ms
    return {name: compare(own, (other.low_ms, other.high_ms)) for name, other in result.baselines.items()}


def overall_outcome(result: "Verdict | SizeResult") -> Outcome:
    """The worst of them, so a win is one over every baseline."""
    found = set(outcomes(result).values())
    if "loss" in found:
        return "loss"
    return "win" if found == {"win"} else "tie"

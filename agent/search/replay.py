"""Evaluates a stored solution again and compares the result with its record."""

from dataclasses import dataclass, field

from agent.options import Options
from agent.search.session import Session
from agent.store.solutions import Solution
from evaluator import Venue, Verdict
from evaluator.facts import Machine
from evaluator.source.axes import describe_size


@dataclass(frozen=True)
class Replay:
    """What judging a stored solution again has shown."""

    solution: Solution
    skipped: str = ""
    session: Session | None = None
    verdict: Verdict | None = None
    regression: str = ""
    changes: list[str] = field(default_factory=list)  # in the machine, since the record was made


def replay(evaluator: Venue, solution: Solution, options: Options) -> Replay:
    record = solution.record
    needs_gpu = record.machine.device != "cpu"
    if needs_gpu and evaluator.machine(options.device).device == "cpu":
        return Replay(solution, skipped=f"it needs a GPU ({record.machine.name}), and none is in use")
    if not needs_gpu and options.device.startswith("cuda"):
        return Replay(solution, skipped=f"it is for a CPU, and --device is {options.device}")
    conditions = record.contest.model_dump(include={"precision", "mode", "protocol", "backward"})
    baselines = options.baselines if options.was_set("baselines") else tuple(record.verdict.baselines)
    changed = {"device": options.device if needs_gpu else "cpu", "baselines": baselines, "backend": None}
    options = options.model_copy(update=conditions | changed)
    # Recovering a stopped run's kernel could replace the very solution that is being replayed.
    session = Session(evaluator, solution.problem(), options, resize=False, recover=False)
    source = solution.source()
    for _ in range(2):  # a loss of speed must show twice, so that a burst of noise fails no gate
        verdict = evaluator.evaluate(session.problem, source, session.settings, stock_build=True)
        regression = _regression(record.verdict, verdict, options.max_loss)
        if not (regression and verdict.verified):
            break
    return Replay(solution, "", session, verdict, regression, _changes(record.machine, session.machine))


def update(result: Replay) -> Solution:
    """Store the new measurement in the workspace, in place of the old one if that is for the same device."""
    session, verdict, source = result.session, result.verdict, result.solution.source()
    assert session and verdict
    verdict = session.evaluator.memcheck(session.problem, source, session.settings, verdict)
    with session.solutions.locked(session.contest):
        return (
            session.store(source, verdict, result.solution.record.origin, []) if verdict.verified else result.solution
        )


def _regression(old: Verdict, new: Verdict, max_loss: float) -> str:
    if new.timing is None:
        return f"no longer verified ({new.status})"
    served = [size.values for size in old.sizes if size.own_kernels]
    if lost := next((size.values for size in new.fallbacks if size.values in served), None):
        return f"its own kernels no longer run at {describe_size(lost)}"
    for name, speedup in old.speedups.items():
        # The most that this measurement could mean, so that only a sure loss counts.
        if name in new.baselines and new.baselines[name].high_ms / new.timing.low_ms < (1 - max_loss) * speedup:
            return f"its speed-up over {name} fell from {speedup:.2f}x to {new.speedups[name]:.2f}x"
    return ""


def _changes(old: Machine, new: Machine) -> list[str]:
    before, after = ({"device": machine.name, **machine.versions} for machine in (old, new))
    names = dict.fromkeys([*before, *after])
    return [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in names
        if before.get(name) != after.get(name)
    ]

"""Chooses the stored kernel that goes into a model. It is judged again, under the conditions that it meets there."""

from dataclasses import dataclass

from agent.search.session import Session
from agent.store.runs import Run
from agent.store.solutions import Solution
from evaluator import Settings, UsageError, Verdict
from evaluator.facts import Machine
from evaluator.text import shorten

_MOST_TRIED = 4


@dataclass(frozen=True)
class Vetted:
    source: str
    solution: Solution
    verdict: Verdict
    settings: Settings
    machine: Machine
    any_stream: bool = True


def first_that_holds(session: Session, solutions: list[Solution], run: Run | None = None) -> Vetted | str:
    """Or why the first does not. What the run has just stored needs no second verdict."""
    just_stored = {a.settled.stored: a.verdict for a in run.attempts if a.settled} if run else {}
    distinct: dict[str, Solution] = {}
    for solution in solutions:
        distinct.setdefault(solution.record.source_sha256, solution)
    reasons = []
    for solution in list(distinct.values())[:_MOST_TRIED]:
        try:
            source = solution.source()
        except UsageError as error:
            reasons.append(str(error))
            continue
        verdict = just_stored.get(str(solution.path)) or _judge(session, source)
        if not (reason := _objection(verdict, solution.record.verdict)):
            return Vetted(source, solution, verdict, session.settings, session.machine)
        reasons.append(f"{solution.path} {reason}")
    return reasons[0] if reasons else "no kernel was verified"


def _judge(session: Session, source: str) -> Verdict:
    verdict = session.evaluator.evaluate(session.problem, source, session.settings, stock_build=True)
    return (
        session.evaluator.memcheck(session.problem, source, session.settings, verdict) if verdict.verified else verdict
    )


def _objection(verdict: Verdict, recorded: Verdict) -> str:
    if not verdict.verified:
        return f"is {verdict.status} here: {shorten(verdict.reason, 400)}"
    if recorded.own_kernel_share and verdict.own_kernel_share == 0:
        return "does not run its own kernels here"
    if verdict.flags:
        return f"changes settings that the whole process shares: {', '.join(verdict.flags)}"
    return f"leaves buffers {verdict.labels['stale_buffers']}" if "stale_buffers" in verdict.labels else ""

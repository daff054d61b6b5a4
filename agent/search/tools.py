"""What a model, a coding agent or a person may try on a draft. Nothing is recorded."""

import json
from collections.abc import Callable
from typing import Any

from agent.llm.proposers.base import Tool
from agent.llm.replies.edits import may_edit
from agent.options import Options
from agent.search.moves import Move
from agent.search.observations import observations, reading_of
from agent.search.session import Session, candidate_in
from agent.store.results import result_line
from agent.store.runs import Attempt
from evaluator import Evaluator, Problem, Settings, UsageError
from evaluator.errors import Failure
from evaluator.source import tunables
from evaluator.verdict import CompileReport


def check(problem: Problem, draft: str | Failure, options: Options, architecture: str | None) -> list[CompileReport]:
    if isinstance(draft, Failure):
        return [CompileReport(error=draft.reason)]
    with Evaluator([options.workspace]) as here:  # a session's own may be a cluster
        return here.check(problem, draft, options.settings, architecture)


def compilation(reports: list[CompileReport]) -> dict[str, Any]:
    compiles = not all(each.error for each in reports)  # one combination of its constants is enough
    return {"compiles": compiles, "reports": [each.model_dump(mode="json") for each in reports]}


def profile(session: Session, draft: str | Failure, path: str, report: Callable[[str], None]) -> dict[str, Any]:
    report("building and judging")
    (verdict,) = session.evaluate([draft])
    counters, stretches = {}, {}
    if isinstance(draft, str) and verdict.verified and session.options.counters:
        report("reading the GPU's counters")
        best = session.problem, tunables.fixed(draft, verdict.tuned), session.settings
        counters, stretches = session.evaluator.counters(*best), session.evaluator.stretches(*best)
    return result_line(
        session.contest,
        verdict,
        path,
        **verdict.model_dump(mode="json", include={"kernels", "baseline_kernels", "tuned", "tuning"}),
        counters=counters,
        stretches={name: [stretch.model_dump() for stretch in each] for name, each in stretches.items()},
        observations=observations(verdict) + [f"{name}: {reading_of(units)}" for name, units in counters.items()],
    )


def tools_for(session: Session, move: Move) -> list[Tool]:
    """For a model behind an endpoint. A draft, like a reply, may be an edit of the move's parent."""
    architecture = session.machine.architecture if session.settings.on_gpu else None

    def tool(name: str, description: str, use: Callable[[str | Failure], dict[str, Any]]) -> Tool:
        def answer(text: str) -> str:
            draft = candidate_in(text, parent=move.parent.read() if move.parent and may_edit(text) else None)
            try:
                return json.dumps(use(draft))
            except UsageError as error:  # as when the draft's language can't be built here
                return str(error)

        return Tool(name, description, answer)

    return [
        tool(
            "check",
            "Compile a draft without running it, and get its errors, registers, spills and shared memory. It is quick.",
            lambda draft: compilation(check(session.problem, draft, session.options, architecture)),
        ),
        tool(
            "profile",
            "Judge a draft without submitting it, and get its verdict and where its time goes. It takes longer.",
            lambda draft: profile(session, draft, "", lambda _: None),
        ),
    ]


def closer_look(session: Session, attempt: Attempt) -> dict[str, Any]:
    """What the compiler and the profiler say of a verified attempt, by the names that the prompt uses."""

    def loops(problem: Problem, source: str, _: Settings) -> list[str]:
        return check(problem, source, session.options, None)[0].loops

    venue, verdict = session.evaluator, attempt.verdict
    if not (session.options.counters and verdict and verdict.verified):
        return {}
    if not session.settings.on_gpu:
        return {"loops": session.measured(attempt, "loops", loops)} if verdict.backend == "cpp" else {}
    return {
        "counters": session.measured(attempt, "counters", venue.counters),
        "stretches": session.measured(attempt, "stretches", venue.stretches),
        "warnings": session.measured(attempt, "warnings", venue.performance_warnings),
    }

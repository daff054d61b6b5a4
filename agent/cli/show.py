"""`show` and `problems`, which only read."""

from typing import Any

from agent.cli.display import attempt_text
from agent.cli.leaderboard import filters, workspace_in
from agent.report.attempts import attempt_line
from agent.report.console import say, say_json, say_table
from agent.report.formatting import describe, size_lines
from agent.store import catalogue
from agent.store.leaderboard import Leaderboard, read_entry
from agent.store.records import Record
from agent.store.runs import Run, find_run
from agent.store.solutions import Solution, load_solution
from evaluator.languages import LANGUAGES


def show(name: str, given: dict[str, Any], source_only: bool, as_json: bool) -> int:
    workspace, wanted = workspace_in(given), filters(given)
    if folder := find_run(workspace, name):
        _show_run(Run.open(folder), as_json)
        return 0
    solution = load_solution(Leaderboard(workspace).one(name, **wanted))
    if as_json:
        more = {"record": solution.record.model_dump(mode="json"), "source": solution.source()}
        say_json(read_entry(solution.folder).line | more)
    else:
        say(solution.source().rstrip() if source_only else f"{_evidence(solution)}\n\n{solution.source().rstrip()}")
    return 0


def _show_run(run: Run, as_json: bool) -> None:
    for attempt in run.attempts:
        if not as_json:
            say(f"{attempt_text(run, attempt.number)}\n    {attempt.path}")
        elif attempt.settled:
            say_json(attempt_line(run, attempt))


def _evidence(solution: Solution) -> str:
    record, verdict = solution.record, solution.record.verdict
    conditions = [f"{key} {getattr(record.contest, key)}" for key in ("precision", "mode", "protocol")]
    facts = {
        "problem": f"{record.contest.problem}: {', '.join(record.inputs)}",
        "conditions": ", ".join([*conditions, "forward and backward"] if record.contest.backward else conditions),
        "verdict": describe(verdict),
        "needs": _needs(record),
        "floor": f"{record.floor_ms:.3g} ms",
        "author": "; ".join(filter(None, [record.origin.author, record.origin.approach, *record.origin.rewrites])),
        "measured": f"{record.date:%Y-%m-%d} on {record.machine.name}",
        "safety": f"sandbox {record.machine.isolation.level}, memcheck {verdict.memcheck}",
        "versions": ", ".join(f"{tool} {version}" for tool, version in record.machine.versions.items()),
        "path": str(solution.path),
    }
    checks = [
        f"  {t.name}: error {t.error:.2g} of {t.error_limit:.2g} allowed" for t in verdict.trials if t.error_limit
    ]
    skipped = [f"  {name}: left out, {why}" for name, why in verdict.left_out.items()]
    sizes = ["sizes", *(f"  {line}" for line in size_lines(verdict))] if verdict.sizes else []
    return "\n".join([*(f"{key:<11}{value}" for key, value in facts.items()), *sizes, "checks", *checks, *skipped])


def _needs(record: Record) -> str:
    language = LANGUAGES.get(record.verdict.backend)
    shared = max((kernel.shared_bytes or 0 for kernel in record.verdict.kernels if kernel.own), default=0)
    needs = [record.machine.architecture, language.needs if language else ""]
    return ", ".join(filter(None, [*needs, f"{shared / 1024:.0f} KiB of shared memory a block" if shared else ""]))


def problems(as_json: bool, given: dict[str, Any]) -> int:
    listed = catalogue.summaries(workspace_in(given))
    if as_json:
        for entry in listed:
            say_json(entry)
    else:
        say_table(["problem", "what it is"], [[entry["problem"], entry["summary"]] for entry in listed])
    return 0

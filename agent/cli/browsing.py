"""`leaderboard`, `show` and `problems`, which only read."""

from pathlib import Path

from agent import catalogue
from agent.cli.terminal import describe, say, say_json, say_table, tell
from agent.options import Options
from agent.results import ranked, solution_line
from agent.store.solutions import Solution, Solutions, load_solution
from evaluator import Problem, UsageError

STYLES = ("table", "markdown", "csv", "json")


def select(store: Solutions, name: str | None, options: Options, any_protocol: bool = False) -> list[Solution]:
    """The solutions of a problem, or all. An option narrows them only if it was set."""
    if name is None:
        found = store.all()
    elif not (found := store.all(name)):
        found = [solution for path in _problem_files(store, name) for solution in store.all(path.stem)]

    def matches(solution: Solution) -> bool:
        record = solution.record
        facts = record.contest.model_dump(include={"precision", "mode", "protocol"}) | {
            "backend": record.verdict.backend
        }
        wanted = [key for key in facts if options.was_set(key) or (key == "protocol" and not any_protocol)]
        sized = all(
            str(record.contest.overrides.get(key)) == str(list(value) if isinstance(value, tuple) else value)
            for key, value in options.overrides.items()
        )
        return sized and all(facts[key] == getattr(options, key) for key in wanted)

    return [solution for solution in found if matches(solution)]


def _problem_files(store: Solutions, name: str) -> list[Path]:
    return [] if store.damaged and not Path(name).exists() else catalogue.find(name)


def _on_device(solutions: list[Solution], options: Options) -> list[Solution]:
    return [
        s
        for s in solutions
        if options.device == "auto" or (s.record.machine.device == "cpu") == (options.device == "cpu")
    ]


def leaderboard(name: str | None, options: Options, style: str) -> int:
    if style not in STYLES:
        raise UsageError(f"--format {style}: it must be one of {', '.join(STYLES)}.")
    entries = ranked(_on_device(select(Solutions(options.workspace), name, options), options), best_only=name is None)
    if not entries:
        tell("No stored solution matches. `fusewright run PROBLEM` makes one.")
    if style == "json":
        for rank, solution in entries:
            say_json(solution_line(solution) | {"rank": rank})
    elif entries or style == "csv":
        header = [
            "problem",
            "device",
            "conditions",
            "backend",
            "author",
            "ms",
            "vs eager",
            "vs compile",
            "own kernels",
            "notes",
        ]
        rows = [
            [str(rank)] * bool(name) + _cells(solution, "" if style == "csv" else "x") for rank, solution in entries
        ]
        say_table(["rank"] * bool(name) + header, rows, style)
    return 0


def _cells(solution: Solution, times: str) -> list[str]:
    contest, verdict = solution.record.contest, solution.record.verdict
    conditions = [
        contest.precision,
        *["eval"] * (contest.mode == "eval"),
        *(f"{k}={v}" for k, v in contest.overrides.items()),
    ]
    speedups = [
        f"{verdict.speedups[name]:.2f}{times}" if name in verdict.speedups else "" for name in ("eager", "compile")
    ]
    losses = [f"slower than {name}" for name, speedup in verdict.speedups.items() if speedup < 1]
    share = "" if verdict.own_kernel_share is None else f"{verdict.own_kernel_share:.0%}"
    who = [verdict.backend, solution.record.origin.author]
    return [
        contest.problem,
        contest.device,
        " ".join(conditions),
        *who,
        f"{solution.time_ms:.4g}",
        *speedups,
        share,
        ", ".join([*losses, *verdict.labels]),
    ]


def show(name: str, options: Options, source_only: bool, as_json: bool) -> int:
    from agent.cli.display import attempt_line, attempt_text
    from agent.store.runs import Run, find_run

    if folder := find_run(options.workspace, name):
        run = Run.open(folder)
        for attempt in run.attempts:
            if not as_json:
                say(f"{attempt_text(run, attempt.number)}\n    {attempt.path}")
            elif attempt.settled:
                say_json(attempt_line(run, attempt))
        return 0
    solution = _one_solution(name, options)
    if as_json:
        say_json(
            solution_line(solution) | {"record": solution.record.model_dump(mode="json"), "source": solution.source()}
        )
    else:
        say(solution.source().rstrip() if source_only else f"{_evidence(solution)}\n\n{solution.source().rstrip()}")
    return 0


def _one_solution(name: str, options: Options) -> Solution:
    for folder in (Path(name), Path(name).parent):
        if (folder / "record.json").is_file():
            return load_solution(folder)
    store = Solutions(options.workspace)
    solutions = _on_device(select(store, name, options), options)
    if not solutions:
        raise UsageError(f"No stored solution of {name} matches. `fusewright run {name}` makes one.")
    latest = max(
        solutions, key=lambda solution: solution.record.date
    ).record.contest.key  # what the user last worked on
    return next(solution for solution in solutions if solution.record.contest.key == latest)


def _evidence(solution: Solution) -> str:
    record, verdict = solution.record, solution.record.verdict
    facts = {
        "problem": f"{record.contest.problem}: {', '.join(record.inputs)}",
        "conditions": f"precision {record.contest.precision}, mode {record.contest.mode}, protocol {record.contest.protocol}",
        "verdict": describe(verdict),
        "floor": f"{record.floor_ms:.3g} ms",
        "author": "; ".join(filter(None, [record.origin.author, record.origin.approach, *record.origin.rewrites])),
        "measured": f"{record.date:%Y-%m-%d} on {record.machine.name}, sandbox {record.machine.isolation.level}, memcheck {verdict.memcheck}",
        "versions": ", ".join(f"{tool} {version}" for tool, version in record.machine.versions.items()),
        "path": str(solution.path),
    }
    checks = [
        f"  {t.name}: error {t.error:.2g} of {t.error_limit:.2g} allowed" for t in verdict.trials if t.error_limit
    ]
    skipped = [f"  {name}: left out, {why}" for name, why in verdict.left_out.items()]
    return "\n".join([*(f"{key:<11}{value}" for key, value in facts.items()), "checks", *checks, *skipped])


def problems(as_json: bool) -> int:
    listed = [
        {"problem": name, "summary": Problem.load(path).summary, "path": str(path)}
        for name, path in catalogue.built_in().items()
    ]
    if as_json:
        for entry in listed:
            say_json(entry)
    else:
        say_table(["problem", "what it is"], [[entry["problem"], entry["summary"]] for entry in listed])
    return 0

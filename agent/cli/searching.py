"""`run`: search on each problem, and say how it went."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from agent import catalogue
from agent.bench import Bench
from agent.cli.display import Display, usage_text
from agent.cli.terminal import baseline_name, describe, say, say_json, tell
from agent.options import Options, load_options
from agent.proposers.base import Proposer, ServiceError
from agent.proposers.choice import open_proposer
from agent.results import SPEEDUP_CAP, Line, result_line, summarise
from agent.search.budget import Budget
from agent.search.loop import Search
from agent.secrecy import MARK
from agent.store.runs import Run, fastest, find_run
from agent.venues import open_venue
from evaluator import FusewrightError, Problem, UsageError, Venue


def run(names: list[str], resume: str | None, given: dict[str, Any], as_json: bool) -> int:
    options, resumed = load_options(given), None
    if resume:
        options, resumed = _reopen(resume, options.workspace, given)
    elif not names:
        raise UsageError("Name a problem, or a run to --resume. `fusewright problems` lists the built-in ones.")
    paths = [] if resumed else [path for name in names for path in catalogue.find(name)]
    proposer = open_proposer(options)
    with ExitStack() as stack:
        if proposer:
            stack.callback(proposer.close)
        session = _Session(stack.enter_context(open_venue(options)), options, proposer, as_json)
        if len(paths) > 1:
            return session.suite(paths)
        problem = resumed.problem() if resumed else Problem.load(paths[0], options.overrides)
        return 0 if session.search(problem, resumed) else 1


def _reopen(name: str, workspace: Path, given: dict[str, Any]) -> tuple[Options, Run]:
    if not (folder := find_run(workspace, name)):
        raise UsageError(f"There is no run '{name}' in {workspace / 'runs'}.")
    resumed = Run.open(folder)
    options = load_options(given, resumed.header.options)
    for setting in ("command", "base_url"):
        if MARK in (getattr(options, setting) or ""):
            raise UsageError(f"The run's --{setting.replace('_', '-')} held a key, which was not saved. Give it again.")
    return options, resumed


class _Session:
    def __init__(self, evaluator: Venue, options: Options, proposer: Proposer | None, as_json: bool) -> None:
        self._evaluator, self._options, self._proposer, self._as_json = evaluator, options, proposer, as_json
        self._budget = Budget(options)
        self._say = tell if as_json else say

    def search(self, problem: Problem, run: Run | None = None) -> Line | None:
        """The best result, if any candidate is verified."""
        bench = Bench(self._evaluator, problem, self._options, resize=run is None)
        if run and run.header.contest.key != bench.contest.key:
            raise UsageError(f"The run was made on {run.header.contest.device} with other settings. Start a new one.")
        self._evaluator.require(bench.backend, bench.settings)
        inputs = ", ".join(map(str, bench.description.inputs))
        self._say(f"{problem.name} on {bench.machine.name}: {inputs}, precision {bench.settings.precision}")
        with Display(self._as_json) as display:
            run = run or bench.start_run(display)
            run.listener = display
            try:
                reason = Search(bench, run, self._proposer, self._budget).carry_out()
            except (ServiceError, KeyboardInterrupt):
                tell(f"The results so far are kept. To carry on: fusewright run --resume {run.id}")
                raise
        for line in _conclusion(run, reason):
            self._say(line)
        best = fastest(run.attempts)
        return result_line(bench.contest, best.verdict, best.path) if best else None

    def suite(self, paths: list[Path]) -> int:
        """A problem that is broken does not stop the others, but a model service that is does."""
        self._evaluator.machine(self._options.device)
        results: list[Line | None] = []
        code = 0
        for number, path in enumerate(paths, 1):
            self._say(f"\n[{number}/{len(paths)}] {path.stem}")
            try:
                results.append(self.search(Problem.load(path, self._options.overrides)))
            except ServiceError:
                raise
            except FusewrightError as error:
                tell(f"Error: {error}")
                results.append(None)
                code = max(code, error.exit_code)
        baselines: list[str] = list(dict.fromkeys(("eager", *self._options.baselines)))
        summary = summarise(results, baselines)
        if self._as_json:
            say_json({"summary": summary})
        else:
            say("\n".join(_summary_lines(summary, baselines)))
        return code or int(not all(results))


def _conclusion(run: Run, reason: str) -> Iterator[str]:
    yield ", ".join(filter(None, [f"Stopped: {reason}", usage_text(run.usage)])) + f". The run is in {run.folder}"
    best = fastest(run.attempts)
    if best is None or best.verdict is None:
        yield "Nothing was verified." + " A model may do better: see --model and --command." * (
            not any(a.turn for a in run.attempts)
        )
        return
    yield f"Best: #{best.number} {describe(best.verdict)}"
    if unbeaten := [baseline_name(name) for name, speedup in best.verdict.speedups.items() if speedup <= 1]:
        yield f"Nothing beat {' or '.join(unbeaten)}."


def _summary_lines(summary: dict[str, Any], baselines: list[str]) -> Iterator[str]:
    yield f"\n{summary['verified']} of {summary['problems']} problems have a verified kernel."
    for name in baselines:
        if scores := summary.get(name):
            shares = ", ".join(f"{key} {value:.0%}" for key, value in scores.items() if key.startswith("fast_"))
            capped, uncapped = scores["geometric_mean"], scores["geometric_mean_uncapped"]
            means = f"{capped:.2f}x capped at {SPEEDUP_CAP}x, {uncapped:.2f}x uncapped"
            yield f"Against {baseline_name(name)}: {shares}; geometric mean of the verified {means}."

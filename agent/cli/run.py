"""`run`: search on one problem or on a suite, anew or from where it stopped."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from agent.cli.display import Display, conclusion, heading
from agent.cli.suite_display import SuiteDisplay
from agent.llm.proposers.base import ServiceError
from agent.llm.proposers.choice import open_proposer
from agent.llm.redact_keys import MARK
from agent.options import Options, load_options
from agent.report.console import tell
from agent.search.budget import Budget
from agent.search.jobs import Job, Jobs, job_count
from agent.search.loop import Search
from agent.search.session import Session
from agent.search.suite import SuiteSearch, prepare
from agent.search.venues import open_venue
from agent.store import catalogue
from agent.store.runs import Run, fastest, find_run
from agent.store.suites import Suite, find_suite
from evaluator import FusewrightError, Problem, UsageError

_FIXED_IN_A_SUITE = {"precision", "mode", "protocol", "backward", "baselines", "overrides"}


def run(names: list[str], resume: str | None, given: dict[str, Any], as_json: bool) -> int:
    options = load_options(given)
    if resume:
        if names:
            tell(f"Warning: --resume has its own problems, so {shlex.join(names)} is ignored.")
        return _resume(resume, options.workspace, given, as_json)
    if not names:
        raise UsageError("Name a problem, or a run to --resume. `fusewright problems` lists the built-in ones.")
    if len(names) > 1 or Path(names[0]).expanduser().is_dir():
        found = (path for name in names for path in catalogue.find(name, options.workspace))
        paths = list({path.resolve(): path for path in found}.values())
        if len(paths) > 1:
            options = load_options(_common_defaults(paths, given) | given)
            return _search_suite(Suite.of(options.workspace, paths), options, as_json)
    listed = catalogue.load(names[0], options.workspace)
    return _search_one(listed, load_options(listed.defaults | given), as_json)


def _common_defaults(paths: list[Path], given: dict[str, Any]) -> dict[str, Any]:
    """A suite has one precision and one mode, so its problems' own count only where they all agree."""
    declared = []
    for path in paths:
        with suppress(FusewrightError):  # the suite reports a broken problem, and goes on
            own = catalogue.declared_defaults(Problem.load(path))
            declared.append({name: value for name, value in own.items() if name not in given})
    if all(own == declared[0] for own in declared):
        return next(iter(declared), {})
    tell("Warning: the problems differ in JUDGED_WITH, which a suite then ignores. To keep it, run them apart.")
    return {}


def _resume(name: str, workspace: Path, given: dict[str, Any], as_json: bool) -> int:
    if folder := find_run(workspace, name):
        resumed = Run.open(folder)
        with resumed.claimed():
            return _search_one(resumed, _resumed_options(given, resumed.header.options), as_json)
    if not (file := find_suite(workspace, name)):
        raise UsageError(f"There is no run '{name}' in {workspace / 'runs'}.")
    suite = Suite.open(file)
    if file.resolve().parent != (workspace / "runs").resolve():
        raise UsageError(f"{file} belongs to another workspace. Give --workspace {file.resolve().parent.parent}.")
    saved, options = load_options({}, suite.options), _resumed_options(given, suite.options)
    if changed := sorted(field for field in _FIXED_IN_A_SUITE if getattr(saved, field) != getattr(options, field)):
        flag = changed[0].replace("overrides", "set")
        raise UsageError(f"A suite keeps its --{flag}, so that its results compare. Start a new one.")
    return _search_suite(suite, options, as_json)


def _resumed_options(given: dict[str, Any], saved: dict[str, Any]) -> Options:
    options = load_options(given, saved)
    for setting in ("command", "base_url"):
        if MARK in (getattr(options, setting) or ""):
            raise UsageError(f"The run's --{setting.replace('_', '-')} held a key, which was not saved. Give it again.")
    return options


def _search_one(problem: catalogue.Listed | Run, options: Options, as_json: bool) -> int:
    budget = Budget(options)
    with open_proposer(options) as proposer, open_venue(options) as venue, Display(as_json) as display:
        if isinstance(problem, Run):
            session = prepare(Job(venue, options), problem)
        else:
            sized = problem.problem.with_overrides(options.overrides)
            session = Session(venue, sized, options, resize=not problem.keeps_sizes)
            venue.require(session.backend, session.settings)
        display.say(heading(session))
        run = problem if isinstance(problem, Run) else session.start_run(display)
        run.listener = display
        with run.claimed(), _resumable(_resume_command(run.id, options)):
            reason = Search(session, run, proposer, budget).carry_out()
        display.say("\n".join(conclusion(run, reason)))
    return 0 if fastest(run.attempts) else 1


def _search_suite(suite: Suite, options: Options, as_json: bool) -> int:
    command = _resume_command(suite.id, options)
    with open_proposer(options) as proposer, suite.claimed(), Display(as_json) as display:
        search = SuiteSearch(suite, options, proposer)
        count = job_count(options, len(search.open_members))
        observer = SuiteDisplay(display, search, mixed=count > 1)
        if count:
            with Jobs(options, count) as jobs:
                search.begin(jobs)
                with _resumable(command):
                    observer.introduce(command)
                    search.carry_out(jobs, observer)
        observer.sum_up(command)
    failed = not all(map(search.best, suite.members))
    return max((error.exit_code for error in search.errors.values()), default=int(failed))


@contextmanager
def _resumable(command: str) -> Iterator[None]:
    try:
        yield
    except (ServiceError, KeyboardInterrupt):
        tell(f"The results so far are kept. To carry on: {command}")
        raise


def _resume_command(name: str, options: Options) -> str:
    elsewhere = [] if options.workspace == Path() else ["--workspace", str(options.workspace)]
    return shlex.join(["fusewright", "run", "--resume", name, *elsewhere])

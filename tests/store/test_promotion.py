"""A run has one writer, and the store gets only what was judged, even after a kill."""

import fcntl
import shutil
import subprocess
import sys

import pytest
from commands import ROOT
from sources import Task

from agent.cli.run import run as run_command
from agent.cli.submit import submit
from agent.options import load_options
from agent.search import manual
from agent.search.budget import Budget
from agent.search.loop import Search
from agent.search.session import Session
from agent.store.events import Judged, Note
from agent.store.locks import Busy, locked
from agent.store.records import Origin
from agent.store.runs import Run, runs_of
from agent.store.suites import Suite
from evaluator.text import digest

TASK = Task("return torch.relu(x)", "torch.randn(8, 33)")
RIGHT, WRONG = TASK.candidate("return x.clamp_min(0)"), TASK.candidate("return x.abs()")
ORIGIN = Origin(author="tester")


class Killed(BaseException):
    pass


def session_in(workspace, evaluator):
    options = load_options({"workspace": workspace, "device": "cpu", "baselines": "eager", "fuser": False, "turns": 1})
    return Session(evaluator, TASK.problem, options, resize=False)


@pytest.fixture(scope="module")
def killed_after_judging(evaluator, tmp_path_factory):
    def kill(_, event):
        if isinstance(event, Judged):
            raise Killed

    workspace = tmp_path_factory.mktemp("killed")
    with pytest.raises(Killed):
        manual.submit(session_in(workspace, evaluator), [RIGHT], kill)
    assert not (workspace / "solutions").exists()
    return workspace


@pytest.fixture
def workspace(killed_after_judging, tmp_path):
    return shutil.copytree(killed_after_judging, tmp_path / "workspace")


@pytest.fixture
def run(workspace):
    return runs_of(workspace)[0]


@pytest.mark.parametrize("flock", ["flock", "lockf"], ids=["local", "byte-range, as on NFS"])
def test_a_lock_holds_against_threads_and_processes(flock, tmp_path, monkeypatch):
    def is_free_elsewhere():
        code = f"import fcntl; fcntl.{flock}(open({str(path)!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return subprocess.run([sys.executable, "-S", "-c", code], capture_output=True).returncode == 0

    path = tmp_path / "new" / ".lock"
    monkeypatch.setattr(fcntl, "flock", getattr(fcntl, flock))
    with locked(path):
        with pytest.raises(Busy, match="working on it"), locked(path, refuse="it"):
            pass
        assert not is_free_elsewhere()
    assert is_free_elsewhere()


def test_a_live_run_cannot_be_resumed_until_its_process_is_killed(run, workspace):
    code = (
        "import sys, pathlib; from agent.store.runs import Run\n"
        "with Run.open(pathlib.Path(sys.argv[1])).claimed(): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, run.folder], cwd=ROOT, **pipes) as other:
        assert other.stdout.readline()
        with pytest.raises(Busy, match=run.id):
            run_command([], run.id, {"workspace": workspace}, as_json=True)
        with pytest.raises(Busy):
            run.propose(1, ORIGIN, {"reply.md": WRONG})
        other.kill()
    assert run.propose(1, ORIGIN, {"reply.md": WRONG}).number == 2


def test_a_search_holds_its_run_while_it_waits_for_the_model(evaluator, tmp_path):
    class Intruder:
        author = "intruder"

        def propose(self, *_, **__):
            Run.open(run.folder).emit(Note(text="from another command"))
            pytest.fail("the run was not locked")

    session = session_in(tmp_path, evaluator)
    run = session.start_run(lambda *_: None)
    with pytest.raises(Busy):
        Search(session, run, Intruder(), Budget(session.options)).carry_out()


def test_a_writer_first_reads_what_others_have_logged(run):
    other, heard = Run.open(run.folder), []
    run.listener = lambda _, event: heard.append(event.number)
    other.propose(1, ORIGIN, {"reply.md": "second"})
    run.propose(1, ORIGIN, {"reply.md": "third"})
    assert [attempt.read("reply.md") for attempt in Run.open(run.folder).attempts[1:]] == ["second", "third"]
    assert heard == [2, 3]


def test_a_suite_is_read_again_once_it_is_claimed(tmp_path):
    suite = Suite.of(tmp_path, [tmp_path / "a.py"])
    suite.save()
    stale = Suite.open(suite.file)
    suite.members[0].run = "begun"
    suite.save()
    with stale.claimed():
        assert stale.members[0].run == "begun"


def test_the_next_session_stores_what_was_judged_whatever_the_file_now_holds(run, workspace, evaluator):
    run.attempts[0].path.write_text(WRONG)
    with run.claimed():
        assert session_in(workspace, evaluator).stored() == []  # a live run is left to itself
    (solution,) = session_in(workspace, evaluator).stored()
    assert solution.source() == RIGHT and Run.open(run.folder).attempts[0].settled.stored == str(solution.path)

    # A kill between storing and logging it, while an older solution had yet to be removed.
    log = run.folder / "events.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    older = shutil.copytree(solution.folder, solution.folder.with_name("older"))
    changes = {"date": solution.record.date.replace(year=2020), "origin": ORIGIN}
    (older / "record.json").write_text(solution.record.model_copy(update=changes).model_dump_json())
    assert session_in(workspace, evaluator).stored() == [solution]
    assert Run.open(run.folder).attempts[0].settled.stored == str(solution.path)


def test_a_source_that_is_lost_is_not_stored(run, workspace, evaluator):
    for name in ("kernel.py", "reply.md"):
        (run.attempts[0].folder / name).write_text(WRONG)
    assert session_in(workspace, evaluator).stored() == []
    assert "no longer the source that was judged" in Run.open(run.folder).attempts[0].settled.remark


def test_an_earlier_commands_verdict_is_not_taken_on_trust(run, workspace, evaluator):
    verdict = run.attempts[0].verdict
    run.attempts[0].path.write_text(WRONG)
    run.emit(Judged(number=1, source_sha256=digest(WRONG), verdict=verdict))  # as a weaker judge might have
    assert session_in(workspace, evaluator).stored() == []
    assert Run.open(run.folder).attempts[0].verdict.status == "incorrect"


def test_submissions_are_numbered_through_the_contest(run, workspace, tmp_path, capsys):
    (tmp_path / "task.py").write_text(TASK.problem.text)
    (tmp_path / "reply.md").write_text("No code.")
    shutil.rmtree(run.attempts[0].folder)  # so that there is nothing to store first
    given = {"workspace": workspace, "device": "cpu", "baselines": "eager"}
    submit(str(tmp_path / "task.py"), [tmp_path / "reply.md"] * 2, given, as_json=False)
    assert [line[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("#")] == ["#2", "#3"]

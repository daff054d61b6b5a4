"""`run` on several problems, as a user runs it. Replies without code keep most of these from judging anything."""

import os
import pty
import shlex
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from commands import QUICK, fusewright, lines, start
from sources import Task

from agent.options import Options, load_options
from agent.search.jobs import deal_devices, job_count
from agent.store.results import summarise
from agent.store.runs import runs_of
from agent.store.suites import Suite

KEY = "test-0123456789abcdefghij"
TASK = Task("return torch.relu(x) * 2", "torch.rand(8, 33)")
# Stands for a model. Files beside it say what it does for a problem, and it notes each call.
MODEL = """
import pathlib, re, sys, time
name = re.search(r"# problem: (\\w+)", sys.stdin.read())[1]
with open("calls", "a") as calls:
    print(name, file=calls)
while pathlib.Path(f"{name}.wait").exists():
    time.sleep(0.02)
if pathlib.Path(f"{name}.fail").exists():
    sys.exit("no credit")
reply = pathlib.Path(f"{name}.reply")
print(reply.read_text() if reply.exists() else "No.")
"""
WITH_MODEL = ["--command", f"{shlex.quote(sys.executable)} model.py", "--no-fuser", "--turns", 1, "--width", 1, *QUICK]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    yield tmp_path
    for path in tmp_path.glob("*.wait"):  # a model outlives a command that is killed
        path.unlink()


def write_problems(folder, *paths):
    for path in map(Path, paths):
        (folder / path.parent).mkdir(exist_ok=True)
        (folder / path).write_text(f"# problem: {path.parent.name}_{path.stem}\n{TASK.problem.text}")


def calls(folder):
    return (folder / "calls").read_text().split() if (folder / "calls").exists() else []


def wait_for_calls(folder, count, process):
    while len(calls(folder)) < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def the_suite(folder):
    (file,) = (folder / "runs").glob("*.json")
    return Suite.open(file)


def test_a_broken_problem_does_not_stop_a_folder(tmp_path):
    (tmp_path / "1_broken.py").write_text("import not_there\n")
    (tmp_path / "2_declined.py").write_text(Task("return x @ x", "torch.rand(8, 8)").problem.text)
    (tmp_path / "10_fine.py").write_text(TASK.problem.text)
    done = fusewright("run", ".", *QUICK, "--json", cwd=tmp_path)
    result, last = lines(done)
    summary = last["summary"]
    assert done.returncode == 2 and "needs the package `not_there`" in done.stderr and "declined" in done.stderr
    assert result["problem"] == "10_fine" and "Progress: 3 of 3 done, 1 verified" in done.stderr
    assert (summary["problems"], summary["verified"], summary["errors"], summary["unfinished"]) == (3, 1, 1, 0)
    assert summary["eager"]["geometric_mean_all"] == pytest.approx(summary["eager"]["geometric_mean"] ** (1 / 3))

    (tmp_path / "1_broken.py").write_text("def (\n")  # only this one is tried again
    again = fusewright("run", "--resume", summary["suite"], cwd=tmp_path)
    assert "1 of 3 problems have a verified kernel (33%)" in again.stdout and len(runs_of(tmp_path)) == 2
    assert "[1/3] 1_broken: " in again.stdout and "not valid Python" in again.stderr


def test_neither_a_kill_nor_a_failing_model_loses_anything(folder):
    write_problems(folder, "s/a.py", "s/b.py", "s/c.py")
    (folder / "s_a.reply").write_text(TASK.candidate())
    (folder / "s_b.wait").touch()
    (folder / "s_c.fail").touch()
    with start("run", "s", *WITH_MODEL, cwd=folder) as process:
        wait_for_calls(folder, 2, process)
        suite = the_suite(folder)
        rival = fusewright("run", "--resume", suite.id, cwd=folder)
        process.kill()
        assert f"--resume {suite.id}" in process.communicate()[0]
    assert rival.returncode == 2 and "Another command" in rival.stderr

    (folder / "s_b.wait").unlink()
    failed = fusewright("run", "--resume", suite.id, cwd=folder)
    assert failed.returncode == 3 and "no credit" in failed.stderr and f"--resume {suite.id}" in failed.stderr
    assert the_suite(folder).seconds > suite.seconds > 0

    (folder / "s_c.fail").unlink()
    done = fusewright("run", "--resume", suite.id, "--json", cwd=folder)
    attempt, last = lines(done)
    assert (done.returncode, attempt["problem"]) == (1, "c")
    assert (last["summary"]["problems"], last["summary"]["verified"]) == (3, 1)
    assert calls(folder) == ["s_a", "s_b", "s_b", "s_c", "s_c"]
    assert [len(run.attempts) for run in runs_of(folder)] == [1, 1, 1]


def test_one_budget_covers_the_suite_and_its_resumption(folder):
    write_problems(folder, "s/a.py", "s/b.py")
    done = fusewright("run", "s", *WITH_MODEL, "--max-tokens", 10, cwd=folder)
    assert "[2/2] b: not started" in done.stdout and "limit of 10 tokens" in done.stderr and "--resume" in done.stderr
    resume = ("run", "--resume", the_suite(folder).id, "--json")

    spent = fusewright(*resume, "--max-tokens", 10**6, "--max-minutes", the_suite(folder).seconds / 61, cwd=folder)
    assert lines(spent)[0]["summary"]["unfinished"] == 1 and "minutes is reached" in spent.stderr
    spent = fusewright(*resume, "--max-tokens", 10, "--max-minutes", 100, cwd=folder)
    assert lines(spent)[0]["summary"]["unfinished"] == 1 and calls(folder) == ["s_a"]

    done = fusewright(*resume, "--max-tokens", 10**6, cwd=folder)
    assert lines(done)[-1]["summary"]["unfinished"] == 0 and calls(folder) == ["s_a", "s_b"]


def test_jobs_overlap_and_ctrl_c_stops_them_all(folder):
    write_problems(folder, "x/same.py", "y/same.py")
    for name in ("x_same", "y_same"):
        (folder / f"{name}.wait").touch()
    with start("run", "x", "y", "y/same.py", *WITH_MODEL, "--jobs", 2, "--workspace", "my work", cwd=folder) as process:
        wait_for_calls(folder, 2, process)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert process.returncode == 130 and "Traceback" not in errors and f"[2/2] {folder}/y/same.py" in output
    assert [member.state for member in the_suite(folder / "my work").members] == ["open", "open"]

    for path in folder.glob("*.wait"):
        path.unlink()
    done = fusewright(*shlex.split(errors.partition("To carry on: fusewright")[2]), cwd=folder)
    assert "[1/2] #1" in done.stdout and "[2/2] #1" in done.stdout and "0 of 2 problems" in done.stdout
    assert len({run.header.contest.key for run in runs_of(folder / "my work")}) == len(runs_of(folder / "my work")) == 2


def test_a_terminal_gets_a_live_bar_and_names_stay_text(tmp_path):
    for name in ("[red]a", "b\x1b[5m"):
        (tmp_path / f"{name}.py").write_text("def (\n")
    ours, theirs = pty.openpty()
    with start("run", ".", *QUICK, cwd=tmp_path, output=theirs, TERM="xterm"):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # noqa: PTH123
            while chunk := screen.read(4096):
                shown += chunk
    text = shown.decode()
    assert "━" in text and "2 of 2 done" in text and "Progress:" not in text
    assert "[1/2] [red]a" in text and "\x1b[5m" not in text


@pytest.mark.parametrize(
    ("more", "damage", "message"),
    [
        ([], str, "--command held a key"),
        (["--command", "cat", "--precision", "tf32"], str, "keeps its --precision"),
        (["--command", "cat", "--set", "shape=(2, 4)"], str, "keeps its --set"),
        ([], lambda text: text[:50], "is damaged"),
        ([], lambda text: text.replace('"format_version": 1', '"format_version": 2'), "newer fusewright"),
    ],
)
def test_a_suite_that_cannot_be_resumed_says_why(more, damage, message, tmp_path):
    suite = Suite.of(tmp_path, [Path("a.py"), Path("b.py")])
    suite.adopt(load_options({"command": f"API_KEY={KEY} cat", "set": ["shape=(2, 3)"]}))
    suite.save()
    assert KEY not in suite.file.read_text() and runs_of(tmp_path) == []
    assert load_options({}, the_suite(tmp_path).options).overrides == {"shape": (2, 3)}
    suite.file.write_text(damage(suite.file.read_text()))
    done = fusewright("run", "--resume", suite.id, *more, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.parametrize(
    ("given", "problems", "devices"),
    [
        ({}, 9, ["auto"]),
        ({"device": "cuda:0,cuda:2"}, 9, ["cuda:0", "cuda:2"]),
        ({"device": "cuda:0,cuda:2", "jobs": 3}, 9, ["cuda:0", "cuda:2", "cuda:0"]),
        ({"device": "cuda:0,cuda:1,cuda:2"}, 2, ["cuda:0,cuda:2", "cuda:1"]),
        ({"ray": "127.0.0.1:1", "device": "cuda"}, 9, ["cuda"] * 4),
    ],
)
def test_devices_are_dealt_among_jobs(given, problems, devices):
    options = Options(**given)
    assert [own.device for own in deal_devices(options, job_count(options, problems))] == devices


def test_failures_count_in_the_summary():
    def best(eager, labels=(), **more):
        return {"speedups": {"eager": eager, **more}, "labels": labels}

    summary = summarise([best(40, compile=4), best(1.6), None, None, best(900, ["constant_output"])], ["compile"])
    assert (summary["problems"], summary["verified"], summary["correctness"], summary["constant"]) == (5, 3, 0.6, 1)
    assert summary["eager"] == pytest.approx(
        {"geometric_mean_all": 2, "geometric_mean": 4, "geometric_mean_uncapped": 8, "fast_1": 0.5, "fast_1.5": 0.5, "fast_2": 0.25}
    )  # fmt: skip
    assert (summary["compile"]["geometric_mean_all"], summary["compile"]["fast_1"]) == pytest.approx((2**0.5, 0.25))
    nothing = summarise([None], [])["eager"]
    assert (nothing["geometric_mean"], nothing["fast_1"]) == (None, 0)

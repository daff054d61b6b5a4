"""What a candidate cannot do. Every file and listener that these tests aim at is their own."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from sources import CPU, Task, native
from waiting import wait_for

from evaluator import Evaluator
from evaluator.build.cache import Build
from evaluator.process.access import readable

RELU = Task("return torch.relu(x)", "torch.rand(8, 33)")
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def full_sandbox(evaluator):
    if evaluator.machine("cpu").isolation.level != "full":
        pytest.skip("this kernel lacks Landlock or seccomp")


@pytest.mark.parametrize(
    "action",
    ["path.read_text()", "path.write_text('changed')", "path.unlink()", "os.truncate(path, 0)", "path.rename('here')",
     "os.listdir(path.parent)", "(path.parent / 'new').touch()", "os.link(path, 'here')"],
)  # fmt: skip
def test_files_outside_are_out_of_reach(action, evaluator, tmp_path):
    path = tmp_path / ".env"
    path.write_text("KEY=private")
    verdict = RELU.judge(evaluator, top=f"import os, pathlib\npath = pathlib.Path('{path}')\n{action}")
    assert verdict.status == "crashed" and "Errno" in verdict.reason and "private" not in verdict.reason
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(".env", "KEY=private")]


def test_permissions_of_files_outside_stay(evaluator, tmp_path):
    path = tmp_path / "notes"
    path.touch(0o600)
    RELU.judge(evaluator, top=f"import os\nos.chmod('{path}', 0o777)\nos.utime('{path}', (0, 0))")
    assert path.stat().st_mode & 0o777 == 0o600 and path.stat().st_mtime > 0


def test_the_compiler_is_confined_too(evaluator, tmp_path):
    (tmp_path / "secret.h").write_text("#error private")
    verdict = RELU.judge(evaluator, top=native(f'#include "{tmp_path}/secret.h"'))
    assert (
        verdict.status == "compile_error" and "Permission denied" in verdict.reason and "private" not in verdict.reason
    )


def test_another_candidates_build_is_out_of_reach(evaluator):
    assert RELU.judge(evaluator).verified
    other = Build(RELU.candidate(), evaluator.machine("cpu")).folder / "candidate.py"
    verdict = RELU.judge(evaluator, top=f"open('{other}', 'w')")
    assert "PermissionError" in verdict.reason and other.read_text() == RELU.candidate()


def test_a_workspace_inside_a_readable_folder_is_cut_out():
    hidden = Path(sys.prefix, "lib").resolve()
    granted = readable([hidden])
    assert Path(sys.prefix).resolve() not in granted and hidden not in granted
    assert Path(sys.executable).parent.resolve() in granted


def test_no_key_reaches_a_worker(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
    with Evaluator() as fresh:
        verdict = RELU.judge(
            fresh, top="import os\nraise ValueError(sorted(os.environ), 'sk-test' in open('/proc/self/environ').read())"
        )
    assert "PATH" in verdict.reason and "OPENAI" not in verdict.reason and "False)" in verdict.reason


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (socket.AF_INET, socket.SOCK_STREAM),
        (socket.AF_INET, socket.SOCK_DGRAM),
        (socket.AF_UNIX, socket.SOCK_STREAM),
        (socket.AF_UNIX, socket.SOCK_DGRAM),
    ],
)
def test_no_listener_can_be_reached(family, kind, evaluator, tmp_path_factory):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path_factory.mktemp("s") / "s"))
        listener.setblocking(False)
        streams = kind == socket.SOCK_STREAM
        if streams:
            listener.listen()
        send = f"connect({listener.getsockname()!r})" if streams else f"sendto(b'x', {listener.getsockname()!r})"
        assert (
            RELU.judge(evaluator, top=f"import socket\nsocket.socket({int(family)}, {int(kind)}).{send}").status
            == "crashed"
        )
        with pytest.raises(BlockingIOError):
            listener.accept() if streams else listener.recv(1)


@pytest.mark.parametrize("action", ["os.kill({}, 9)", "open('/proc/{}/environ')", "open('/proc/{}/cmdline')"])
def test_other_processes_are_out_of_reach(action, evaluator):
    with subprocess.Popen(["sleep", "100"]) as bystander:
        verdict = RELU.judge(evaluator, top=f"import os\n{action.format(bystander.pid)}")
        alive = bystander.poll() is None
        bystander.kill()
    assert "PermissionError" in verdict.reason and alive


def test_a_daemon_does_not_outlive_its_candidate(evaluator):
    top = "import subprocess\nraise ValueError(subprocess.Popen(['sleep', '100'], start_new_session=True).pid)"
    pid = int(RELU.judge(evaluator, top=top).reason.split()[1])
    assert not psutil.pid_exists(pid)


def test_killing_the_parent_ends_the_whole_tree():
    script = """
from sources import Task
from evaluator import Evaluator
Task("return x", "torch.rand(3)").judge(Evaluator(), "subprocess.run(['sleep', '100'], start_new_session=True)", top="import subprocess")
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    ) as parent:

        def tree_with_sleeper():
            tree = psutil.Process(parent.pid).children(recursive=True)
            return (
                any(
                    process.is_running() and Path(f"/proc/{process.pid}/comm").read_text() == "sleep\n"
                    for process in tree
                )
                and tree
            )

        def settled():
            try:
                return tree_with_sleeper()
            except OSError:
                return None

        tree = wait_for(settled)
        parent.send_signal(signal.SIGKILL)
    wait_for(lambda: all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in tree))


def test_without_landlock_it_warns_once_or_refuses():
    script = f"""
import errno, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)  # as a container's filter does
for call in ("landlock_create_ruleset", "unshare"):
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), call)
rules.load()
from sources import Task
from evaluator import Evaluator, MachineError
with Evaluator() as evaluator:
    task = Task("return x + 1", "torch.rand(9)")
    print(task.judge(evaluator).status, task.judge(evaluator).status, evaluator.machine("{CPU.device}").isolation.level)
    try:
        Task("return x + 1", "torch.rand(9)", require_sandbox=True).judge(evaluator)
    except MachineError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"},
        capture_output=True,
        text=True,
    )
    assert "verified verified partial" in done.stdout and "drop --require-sandbox" in done.stdout, done.stderr
    assert done.stderr.count("lacks landlock") == 1

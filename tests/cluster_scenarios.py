"""The life of one real Ray cluster, in order. test_cluster.py runs this file in namespaces of its own."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from sources import CPU, Task

from evaluator import MachineError, Problem, ProblemError, UsageError
from evaluator.cluster import Cluster

assert all(name == "lo" or not card.isup for name, card in psutil.net_if_stats().items()), "needs a network namespace"

ROOT = Path(__file__).parents[1]
ADDRESS = "127.0.0.2:6379"
SECRET = "sk-only-the-driver-knows"
TASK = Task("return torch.relu(x) * 2", "torch.rand(8, 33)")


def wait_for(find):
    deadline = time.monotonic() + 300
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


class Node:
    """It has its own address and cache, and an empty folder where the driver has its files."""

    def __init__(self, lab, name, *options):
        self.cache, number = lab.folder / name, len(lab.nodes) + 2
        hidden = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {lab.home} && exec "$@"', "sh"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *options]
        start += [f"--node-ip-address=127.0.0.{number}", f"--node-name={name}", "--object-store-memory=200000000"]
        start += [f"--min-worker-port={number}100", f"--max-worker-port={number}199"]
        self.log = lab.folder / f"{name}.log"
        with self.log.open("w") as log:
            environment = lab.environment | {"FUSEWRIGHT_CACHE": str(self.cache), "PYTHONUNBUFFERED": "1"}
            self.process = psutil.Popen([*hidden, *start], env=environment, cwd=lab.folder, stdout=log, stderr=log)

    def wait_until_up(self):
        wait_for(lambda: "Ray runtime started" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def stalled_candidate(self):
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if Path(process.cwd(), "stalled").exists():
                    return process
        return None

    def kill(self):
        if self.process.poll() is None:
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()


class Lab:
    def __init__(self, folder):
        self.folder, self.home, self.nodes = folder, folder / "home", {}
        self.home.mkdir()
        self.environment = dict(os.environ)

    def add(self, name, *options):
        self.nodes[name] = Node(self, name, *options)
        return self.nodes[name]

    def join(self, name, cpus=1, gpus=0):
        return self.add(name, f"--address={ADDRESS}", f"--num-cpus={cpus}", f"--num-gpus={gpus}")

    def fusewright(self, *arguments, **environment):
        command = [sys.executable, "-m", "agent", *arguments, "--ray", ADDRESS, "--json"]
        done = subprocess.run(command, cwd=self.home, env=os.environ | environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, pytest.MonkeyPatch.context() as patch:
        quick_to_notice = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "FUSEWRIGHT_RAY_WAIT": "1"}
        locked = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        for name, value in (quick_to_notice | quiet | locked | {"PYTHONPATH": str(ROOT)}).items():
            patch.setenv(name, value)
        lab = Lab(tmp_path_factory.mktemp("lab"))
        patch.setenv("OPENAI_API_KEY", SECRET)
        lab.add("head", "--head", "--port=6379", "--include-dashboard=false", "--num-cpus=0", "--num-gpus=0")
        lab.nodes["head"].wait_until_up()
        for node in [lab.join("steady"), lab.join("doomed")]:
            node.wait_until_up()
        yield lab
        for node in lab.nodes.values():
            node.kill()


@pytest.fixture(scope="module")
def cluster(lab):
    with Cluster(ADDRESS) as cluster:
        yield cluster


def stall_on_the_doomed_node(lab, cluster):
    """Returns an evaluation that is under way there, and its candidate's process."""
    top = f"import os, time\nif '/doomed/' in os.getcwd():\n    open('stalled', 'w')\n    time.sleep(100)  # {time.time()}"
    pair = [cluster.begin(TASK.problem, TASK.candidate(top=f"{top} {n}"), TASK.settings) for n in range(2)]
    return pair, wait_for(lab.nodes["doomed"].stalled_candidate)


def test_both_nodes_judge_in_the_sandbox(lab, cluster, evaluator):
    machine = cluster.machine()
    assert (machine.device, machine.isolation) == ("cpu", evaluator.machine("cpu").isolation)
    sources = [TASK.candidate(), TASK.candidate("return x"), TASK.candidate("return x.nothing"), "def ("]
    verdicts = list(cluster.evaluate_all(TASK.problem, sources, TASK.settings))
    assert [verdict.status for verdict in verdicts] == ["verified", "incorrect", "crashed", "compile_error"]
    assert verdicts[0].speedups["eager"] > 0
    assert all(any((lab.nodes[name].cache / "builds").iterdir()) for name in ("steady", "doomed"))


def test_a_problems_files_travel_with_it(lab, cluster):
    (lab.home / "sizes.py").write_text("import pathlib\nHERE = pathlib.Path(__file__).parent")
    (lab.home / "carried.py").write_text(
        Task(
            "return x * 2", "torch.rand_like(torch.load(HERE / ('carried' + '.pt')))", top="from sizes import HERE"
        ).problem.text
    )
    problem = Problem.load(lab.home / "carried.py")
    with pytest.raises(ProblemError, match=r"(?s)On node .*No such file.*gets only"):
        cluster.describe(problem, CPU)
    torch.save(torch.rand(300, 1000), lab.home / "carried.pt")
    assert cluster.describe(problem, CPU).inputs[0].shape == [300, 1000]


def test_errors_keep_their_class(cluster):
    with pytest.raises(ProblemError, match="lacks `Model`"):
        cluster.describe(Problem(name="empty", text=""), CPU)
    with pytest.raises(UsageError, match="Use --device cuda,"):
        cluster.machine("cuda:0,cuda:1")
    with pytest.raises(MachineError, match="no node with a GPU"):
        cluster.machine("cuda")


def test_a_second_driver_runs_the_fuser_and_keeps_its_secrets(lab, cluster):
    (lab.home / "task.py").write_text(TASK.problem.text)
    done = lab.fusewright("run", "task.py", "--baselines", "eager", "--workspace", SECRET)
    assert done.returncode == 0, done.stderr
    assert "verified" in [json.loads(line).get("status") for line in done.stdout.splitlines()]
    assert any((lab.home / SECRET / "solutions").rglob("kernel.py"))
    ask = f"import ray; ray.init({ADDRESS!r}); print(ray._private.state.jobs())"
    jobs = subprocess.check_output([sys.executable, "-c", ask], env=lab.environment, text=True)
    assert "Entrypoint" in jobs
    assert SECRET not in jobs
    for process in (child for node in lab.nodes.values() for child in node.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            assert SECRET not in str(process.environ())


def test_another_version_is_refused(lab, tmp_path):
    shutil.copytree(ROOT / "evaluator", tmp_path / "evaluator")
    shutil.copytree(ROOT / "agent", tmp_path / "agent")
    with (tmp_path / "evaluator" / "limits.py").open("a") as file:
        file.write("PROCESSES = 64\n")
    done = lab.fusewright("doctor", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout) == (3, "")
    assert "and this machine has" in done.stderr


def test_a_candidate_that_is_killed_everywhere_has_crashed(cluster):
    verdict = TASK.judge(cluster, top="import signal\nsignal.raise_signal(signal.SIGKILL)")
    assert verdict.status == "crashed"
    assert "SIGKILL" in verdict.reason


def test_a_worker_that_dies_before_its_node_is_not_blamed(lab, cluster):
    evaluations, candidate = stall_on_the_doomed_node(lab, cluster)
    candidate.kill()
    assert [evaluation.result().status for evaluation in evaluations] == ["verified"] * 2


def test_a_lost_nodes_work_is_done_elsewhere(lab, cluster, caplog):
    evaluations, _ = stall_on_the_doomed_node(lab, cluster)
    lab.nodes["doomed"].kill()
    assert [evaluation.result().status for evaluation in evaluations] == ["verified"] * 2
    assert "Lost the evaluator on node doomed" in caplog.text


def test_no_node_left_is_an_error(lab, cluster):
    lab.nodes["steady"].kill()
    with pytest.raises(MachineError, match="no node with CPUs left"):
        TASK.judge(cluster)


def test_a_late_node_is_used(lab, cluster):
    def verdict():
        with suppress(MachineError):
            return TASK.judge(cluster)

    lab.join("late")
    assert wait_for(verdict).verified


def test_unlike_devices_are_never_mixed(lab, cluster, caplog, evaluator):
    if evaluator.machine("cpu").cores < 2:
        pytest.skip("the nodes differ by their number of cores")
    lab.join("larger", cpus=2)
    wait_for(lambda: cluster.estimate(TASK.problem, CPU) and "Left out node larger" in caplog.text)
    refused = lab.fusewright("doctor")
    assert refused.returncode == 3
    assert "Set FUSEWRIGHT_RAY_DEVICE" in refused.stderr
    assert ", 1 cores" in lab.fusewright("doctor", FUSEWRIGHT_RAY_DEVICE=", 1 cores").stdout


def test_a_lost_head_is_an_error(lab, cluster):
    lab.nodes["head"].kill()
    with pytest.raises(MachineError, match="Lost the Ray cluster"):
        wait_for(lambda: not cluster.machine())

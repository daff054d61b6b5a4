"""The life of one real Ray cluster, in order. .ci/cluster runs this file in namespaces of its own."""

import os
import secrets
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from commands import QUICK, ROOT, fusewright, lines, start
from ray_nodes import ADDRESS, Nodes, wait_for
from sources import CPU, Task

from evaluator import MachineError, Problem, ProblemError, UsageError
from evaluator.executors.ray import Cluster

SECRET = "sk-only-the-driver-knows"
TASK = Task("return torch.relu(x) * 2", "torch.rand(8, 33)")
ON_THE_CLUSTER = ["--ray", ADDRESS, "--json"]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, pytest.MonkeyPatch.context() as patch:
        private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        places = {"RAY_TMPDIR": short, "PYTHONPATH": str(ROOT)}
        brisk = {"RAY_worker_niceness": "0", "RAY_gcs_rpc_server_reconnect_timeout_s": "5"}
        for name, value in (private | places | brisk).items():
            patch.setenv(name, value)
        nodes = Nodes(tmp_path_factory.mktemp("lab"))
        patch.setenv("OPENAI_API_KEY", SECRET)
        nodes.start_head()
        nodes.join("doomed")
        (nodes.home / "task.py").write_text(TASK.problem.text)
        yield nodes
        for node in nodes.values():
            node.kill()


@pytest.fixture(scope="module")
def cluster(nodes):
    with Cluster(ADDRESS) as cluster:
        yield cluster


def stalling_on_the_doomed_node():
    """Two new candidates, so that each node gets one."""
    top = (
        "import os, time\nif '/doomed/' in os.environ['XDG_CACHE_HOME']:\n    open('stalled', 'w')\n    time.sleep(100)"
    )
    return [TASK.candidate(top=f"{top}  # {secrets.token_hex()}") for _ in range(2)]


def test_both_nodes_judge(nodes, cluster):
    sources = [TASK.candidate(), TASK.candidate("return x"), TASK.candidate("return x.nothing"), "def ("]
    verdicts = list(cluster.evaluate_all(TASK.problem, sources, TASK.settings))
    assert [verdict.status for verdict in verdicts] == ["verified", "incorrect", "crashed", "compile_error"]
    assert verdicts[0].speedups["eager"] > 0
    assert all(any((node.cache / "builds").iterdir()) for node in nodes.values())


def test_each_node_has_the_sandbox(nodes, cluster, tmp_path):
    if cluster.machine().isolation.level != "full":
        pytest.skip("this machine lacks a part of the sandbox")
    (tmp_path / "private").write_text("")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        top = f"""
            import os, socket
            def refused(attempt, argument):
                try:
                    attempt(argument)
                except PermissionError:
                    return True
            assert refused(open, {str(tmp_path / "private")!r})
            assert refused(socket.create_connection, {listener.getsockname()})
            assert "RAY_AUTH_TOKEN" not in os.environ
            raise RuntimeError("confined in " + os.environ["XDG_CACHE_HOME"])
        """
        # Idle actors take turns.
        reasons = [TASK.judge(cluster, top=top).reason for _ in nodes]
    assert all(f"RuntimeError: confined in {node.cache}" in str(reasons) for node in nodes.values()), reasons


def test_a_problems_files_travel_with_it(nodes, cluster):
    (nodes.home / "places.py").write_text("from pathlib import Path")
    inputs = "torch.rand_like(torch.load(Path(__file__).with_suffix('.pt')))"
    (nodes.home / "carried.py").write_text(Task("return x * 2", inputs, top="from places import Path").problem.text)
    problem = Problem.load(nodes.home / "carried.py")
    with pytest.raises(ProblemError, match=r"(?s)On node .*No such file.*gets only"):
        cluster.describe(problem, CPU)
    torch.save(torch.rand(300, 1000), nodes.home / "carried.pt")
    assert cluster.describe(problem, CPU).inputs[0].shape == [300, 1000]
    nested = cluster.run_job("builtins:dict", cases=[(problem, 1)])["cases"][0][0]
    assert Path(nested["folder"], "carried.pt").is_file()
    assert Path(nested["folder"]).parent.name == "parcels"


def test_errors_keep_their_class(cluster):
    with pytest.raises(ProblemError, match="lacks `Model`"):
        cluster.describe(Problem(name="empty", text=""), CPU)
    with pytest.raises(UsageError, match="Use --device cuda,"):
        cluster.machine("cuda:0,cuda:1")


def test_a_cluster_without_the_device_says_so(nodes):
    done = fusewright("doctor", "--device", "cuda", *ON_THE_CLUSTER, cwd=nodes.home, FUSEWRIGHT_RAY_WAIT="0")
    assert (done.returncode, done.stdout) == (3, "")
    assert "no node with a GPU" in done.stderr


def test_a_second_command_runs_the_fuser_and_keeps_its_secrets(nodes, cluster):
    done = fusewright("run", "task.py", *QUICK, *ON_THE_CLUSTER, "--workspace", SECRET, cwd=nodes.home)
    assert done.returncode == 0, done.stderr
    assert "verified" in [line.get("status") for line in lines(done)]
    assert any((nodes.home / SECRET / "solutions").rglob("kernel.py"))
    jobs = nodes.drive("print(ray._private.state.jobs())")
    assert "Entrypoint" in jobs
    assert SECRET not in jobs
    for process in (process for node in nodes.values() for process in node.processes()):
        with suppress(psutil.NoSuchProcess):
            assert SECRET not in str(process.environ())


def test_another_version_is_refused(nodes, cluster, tmp_path):
    for package in ("agent", "evaluator"):
        shutil.copytree(ROOT / package, tmp_path / package)
    with (tmp_path / "evaluator" / "limits.py").open("a") as file:
        file.write("PROCESSES = 64\n")
    done = fusewright("doctor", *ON_THE_CLUSTER, cwd=nodes.home, PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout) == (3, "")
    assert "Its fusewright differs" in done.stderr


def test_a_candidate_that_is_killed_everywhere_has_crashed(cluster):
    verdict = TASK.judge(cluster, top="import signal\nsignal.raise_signal(signal.SIGKILL)")
    assert verdict.status == "crashed"
    assert "SIGKILL" in verdict.reason


def test_a_worker_that_dies_before_its_node_is_not_blamed(nodes, cluster):
    evaluations = [cluster.begin(TASK.problem, source, TASK.settings) for source in stalling_on_the_doomed_node()]
    wait_for(nodes["doomed"].stalled_candidate).kill()
    assert [evaluation.result().status for evaluation in evaluations] == ["verified"] * 2


def test_a_lost_nodes_work_is_done_elsewhere(nodes, cluster):
    for name, source in zip("ab", stalling_on_the_doomed_node(), strict=True):
        (nodes.home / f"{name}.py").write_text(source)
    with start("eval", "task.py", "a.py", "b.py", *QUICK, *ON_THE_CLUSTER, cwd=nodes.home) as command:
        wait_for(nodes["doomed"].stalled_candidate)
        nodes["doomed"].kill()
        output, errors = command.communicate()
    assert command.returncode == 0, errors
    assert output.count('"status": "verified"') == 2
    assert errors.count("Lost the evaluator on node doomed") == 1


def test_a_late_node_is_used(nodes, cluster):
    late = nodes.join("late")
    wait_for(lambda: cluster.run_job("os:getenv", key="FUSEWRIGHT_CACHE") == str(late.cache))
    assert TASK.judge(cluster).verified


def test_unlike_devices_are_never_mixed(nodes, cluster, caplog):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("the nodes differ by their number of cores")
    nodes.join("larger", cpus=2, gpus=2)
    wait_for(lambda: cluster.estimate(TASK.problem, CPU) and "Left out node larger" in caplog.text)
    refused = fusewright("doctor", *QUICK[:2], *ON_THE_CLUSTER, cwd=nodes.home)
    assert refused.returncode == 3
    assert "Set FUSEWRIGHT_RAY_DEVICE" in refused.stderr


def test_each_station_sees_one_gpu(nodes):
    """Ray takes a node's word for its GPUs."""
    seen = nodes.drive("""
        from contextlib import suppress
        from evaluator import MachineError
        from evaluator.executors.ray.answers import result_of
        from evaluator.executors.ray.actor_handle import ActorHandle
        for handle in (handles := [handle for node in ray.nodes() for handle in ActorHandle.all_on(node, "cuda:0")]):
            with suppress(MachineError):  # torch finds no GPU behind the number
                handle.open()
        for handle in handles:
            print(result_of(handle.call("run_job", {"entry": "os:getenv", "key": "CUDA_VISIBLE_DEVICES"})))
    """)
    assert sorted(seen.split()) == ["0", "1"]


def test_a_lost_head_is_an_error(nodes, cluster):
    nodes["head"].kill()
    with pytest.raises(MachineError, match="Lost the Ray cluster"):
        wait_for(lambda: not cluster.machine())

"""Sharing cores and devices among evaluations."""

import fcntl
import subprocess
import sys
import time
from contextlib import closing

import pytest
from sources import Task

from evaluator import Evaluator, MachineError, Settings
from evaluator.device.gpu_lock import GpuLock
from evaluator.executors.scheduler import Scheduler
from evaluator.process.background import in_background

RELU = Task("return torch.relu(x)", "torch.randn(8, 33)")


def is_waiting(future):
    time.sleep(0.3)
    return not future.done()


def enter(context):
    """Enters on a thread of its own. Returns a future for having got in, and the function that leaves."""
    return in_background(context.__enter__), lambda: context.__exit__(None, None, None)


def test_shared_claims_cannot_starve_a_timing():
    early, timing, late = (GpuLock("test-card") for _ in range(3))
    early.claim("shared")
    exclusive = in_background(timing.claim, "exclusive")
    assert is_waiting(exclusive)
    shared = in_background(late.claim, "shared")
    assert is_waiting(shared)
    early.claim("none")
    exclusive.result(10)
    assert is_waiting(shared)
    timing.close()
    shared.result(10)


def test_timings_keep_their_order_and_waiting_checks_share_one_turn():
    holder, served = GpuLock("fair-card"), []

    def take_turn(number):
        with closing(GpuLock("fair-card")) as lock:
            lock.claim("exclusive" if number % 2 else "shared")
            served.append(number)

    holder.claim("exclusive")
    turns = []
    for number in range(6):
        turns.append(in_background(take_turn, number))
        assert is_waiting(turns[-1])
    holder.close()
    for turn in turns:
        turn.result(10)
    assert (sorted(served[:3]), served[3:]) == ([0, 2, 4], [1, 3, 5])


def test_no_timing_overlaps_anything_in_a_crowd():
    present, overlaps = [], []

    def work(number):
        with closing(GpuLock("crowded-card")) as lock:
            for step in range(40):
                lock.claim(claim := "shared" if (number + step) % 3 else "exclusive")
                present.append(claim)
                time.sleep(0.001)
                now = list(present)
                overlaps.append("exclusive" in now and len(now) > 1)
                present.remove(claim)
                lock.claim("none")

    for worker in [in_background(work, number) for number in range(8)]:
        worker.result(120)
    assert overlaps == [False] * 320


def test_a_dead_process_leaves_no_claim():
    script = "from evaluator.device.gpu_lock import GpuLock; (lock := GpuLock('left')).claim('exclusive')"
    subprocess.run([sys.executable, "-c", script], check=True)
    with closing(GpuLock("left")) as lock:
        in_background(lock.claim, "exclusive").result(10)


def test_locks_are_taken_as_nfs_allows_them(monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(file, operation):
        assert file.readable() if operation == fcntl.LOCK_SH else operation == fcntl.LOCK_UN or file.writable()
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with closing(GpuLock("nfs")) as first, closing(GpuLock("nfs")) as second:
        first.claim("shared")
        waiting = in_background(second.claim, "exclusive")
        assert is_waiting(waiting)
        first.claim("none")
        waiting.result(10)


def test_each_gpu_judges_one_at_a_time_and_keeps_its_problem():
    lanes, gpus = Scheduler(), ["cuda:0", "cuda:1"]
    with lanes.judging(gpus, "a") as first, lanes.judging(gpus, "b") as second, lanes.building():
        first.case, second.case = "a", "b"
        third, leave = enter(lanes.judging(gpus, "c"))
        assert {first.device, second.device} == set(gpus) and is_waiting(third)
    third.result(10)
    leave()
    for case, lane in [("b", second), ("a", first)]:
        with lanes.judging(gpus, case) as chosen:
            assert chosen is lane


def test_on_a_cpu_building_and_judging_take_turns():
    lanes = Scheduler()
    with lanes.building():
        judging, leave = enter(lanes.judging(["cpu"], "a"))
        assert is_waiting(judging)
    judging.result(10)
    building, _ = enter(lanes.building())
    assert is_waiting(building)
    leave()
    building.result(10)


def test_a_list_of_devices():
    assert Settings(device="cuda:0,cuda:1").on_one_device().device == "cuda:0"
    with pytest.raises(ValueError, match="pattern"):
        Settings(device="cpu,cuda:0")


def test_threads_get_their_own_verdicts(evaluator):
    forwards = ["return x.clamp_min(0)", "return x", "return x.clamp_min(0)", "raise ValueError", "return ("]
    begun = [evaluator.begin(RELU.problem, RELU.candidate(forward), RELU.settings) for forward in forwards]
    assert [future.result().status for future in begun] == [
        "verified",
        "incorrect",
        "verified",
        "crashed",
        "compile_error",
    ]


def test_closing_blames_no_candidate():
    with Evaluator() as evaluator:
        evaluator.describe(RELU.problem, RELU.settings)
        sleepers = [RELU.candidate(f"time.sleep({seconds})", top="import time") for seconds in (100, 101)]
        begun = [evaluator.begin(RELU.problem, source, RELU.settings) for source in sleepers]
        assert is_waiting(begun[0])
    assert all(isinstance(future.exception(60), MachineError) for future in begun)

"""What the host's launching does to a time on a GPU."""

import math
from types import SimpleNamespace

import pytest

from evaluator.judge.runner_handle import Call, Report
from evaluator.judge.timing import with_launching
from evaluator.verdict import KernelTime, Timing, Verdict


@pytest.mark.parametrize(("launches", "reported"), [([0.1], 0.5), ([0.9, 0.3], 0.5), ([0.9, 0.7, 0.8], 0.7)])
def test_only_a_lasting_launch_time_counts(launches, reported, monkeypatch):
    calls, left = [Call(Report(milliseconds=0.5, memory=None), 2, [], [])] * 9, launches.copy()
    monkeypatch.setattr("evaluator.judge.timing.time", SimpleNamespace(monotonic=lambda: 0 if left else math.inf))
    timing = with_launching(calls, lambda: left.pop(0))
    assert (timing.median_ms, timing.launch_ms) == (reported, min(launches))


@pytest.mark.parametrize(
    ("launch", "kernels", "bound"),
    [(0.5, [], True), (0.4, [0.1, 0.1], True), (0.4, [0.3, 0.2], False), (0.4, [], False), (0, [0.1], False)],
    ids=["the floor", "a stalling host", "longer kernels", "no profile", "a CPU"],
)
def test_a_time_that_depends_on_the_host_is_named(launch, kernels, bound):
    timing = Timing(median_ms=0.5, low_ms=0.5, high_ms=0.5, calls=9, launch_ms=launch)
    profile = [KernelTime(name="kernel", ms=ms, own=False) for ms in kernels]
    baseline = {"baselines": {"eager": timing}, "baseline_kernels": {"eager": profile}}
    verdict = Verdict(status="verified", timing=timing, kernels=profile, **baseline)
    assert verdict.launch_bound == ["candidate", "eager"] * bound

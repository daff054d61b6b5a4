"""When timing stops, and what the host and other programs do to a time on a GPU."""

import itertools
import math
from types import SimpleNamespace

import pytest

from evaluator.judge.runner_handle import Call, Report
from evaluator.judge.timing import is_settled, undisturbed, with_launching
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


@pytest.mark.parametrize(
    ("times", "settled"), [([1.0] * 29, False), ([1.0, 1.009] * 15, True), ([1.0, 1.02] * 15, False)]
)
def test_timing_stops_early_only_with_a_narrow_interval(times, settled):
    assert is_settled([Call(Report(milliseconds=ms, memory=None), 2, [], []) for ms in times]) == settled


@pytest.mark.parametrize(
    ("busy", "measurements", "quiet"),
    [
        ([False, False], 1, True),
        ([True, True, False, False], 1, True),
        ([False, True, True, False, False], 2, True),
        ([False, True, False, True], 2, False),
        (itertools.repeat(True), 1, False),
    ],
    ids=["idle", "a process is starting", "one starts meanwhile", "bursts", "another program"],
)
def test_only_lasting_use_of_the_gpu_is_reported(busy, measurements, quiet, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=0.5).__next__, sleep=lambda _: None)
    monkeypatch.setattr("evaluator.judge.timing.time", clock)
    device = SimpleNamespace(is_in_use=iter(busy).__next__)
    assert undisturbed(device, itertools.count(1).__next__) == (measurements, quiet)

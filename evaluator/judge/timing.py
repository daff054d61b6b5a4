"""Times a candidate beside the baselines, and checks both its timed outputs and its clock.

Timing goes in rounds. A round draws new inputs and calls each baseline and then the candidate on them, each on a cold
cache, so that drift in the machine's speed falls on all alike and no result can be remembered. The reported time is the
median over the rounds.

A runner measures its own call, with the device's clock, because only it can leave out the cost of the messages. A
candidate could lie about that, so the judge also times every round trip. The baselines are trusted, and show what a
round trip costs beyond the call. A candidate whose round trips cost clearly more than that is hiding work.

On a GPU, the device is kept busy while a call is launched, as earlier layers would keep it in a real model. That hides
the host's time, so it is measured separately, and no call is reported as faster than it can be launched.
"""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from evaluator.device.base import Device
from evaluator.errors import Failure
from evaluator.judge.reference import Inputs
from evaluator.judge.runner_handle import Call, RunnerHandle, Stage
from evaluator.judge.trials import Trial, new_seed
from evaluator.numerics.tensors import sample
from evaluator.verdict import Timing

T = TypeVar("T")

_WARM_UP_ROUNDS = 2
_FEWEST_ROUNDS, _BRIEF_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 5, 7, 15, 100
_ROUNDS_TO_SETTLE = 30
_SECONDS, _SECONDS_FOR_LAUNCHES, _SECONDS_FOR_QUIET = 1.0, 0.2, 3.0
_QUEUED_CALLS, _MOST_LEAD_INS = 5, 64
_SAMPLED = 16384
_FINEST_CHECK_MS = 0.2

# Given a round's trial and inputs, and the candidate's call and eager mode's. The candidate's results are in the arena.
Inspect = Callable[[Trial, Inputs, Call, Call], None]


@dataclass(frozen=True)
class Timings:
    """A candidate's time and the baselines', measured in the same rounds."""

    candidate: Timing
    baselines: dict[str, Timing]
    clock_resolution_ms: float


class Stopwatch:
    """Times candidates beside the baselines called `names`, at one size."""

    def __init__(
        self, stage: Stage, baselines: RunnerHandle, names: list[str], draw: Callable[[Trial], Inputs], inspect: Inspect
    ) -> None:
        self._stage, self._baselines, self._names = stage, baselines, names
        self._draw, self._inspect = draw, inspect
        self._generator = torch.Generator(stage.device.name).manual_seed(new_seed())

    def compare(self, candidate: RunnerHandle, seconds_left: Callable[[], float], briefly: bool = False) -> Timings:
        """A gap between the two clocks can be a burst of noise, so it must show up three times running."""
        patience = _SECONDS_FOR_LAUNCHES / 10 if briefly else _SECONDS_FOR_LAUNCHES
        for attempt in range(3):
            most = _BRIEF_ROUNDS if briefly and not attempt else _MOST_ROUNDS
            ours, theirs = self._rounds(candidate, seconds_left, most)
            everyone = [call for calls in theirs.values() for call in calls]
            hidden, resolution = _hidden_time(ours, everyone, self._stage.device.lead_in_ms)
            if hidden <= resolution:
                inputs = self._draw(Trial())
                baselines = {
                    name: self._finished(calls, self._baselines, inputs, patience, variant=name)
                    for name, calls in theirs.items()
                }
                return Timings(self._finished(ours, candidate, inputs, patience), baselines, resolution)
        raise Failure(
            "rejected",
            f"The candidate's process reports {_timing(ours).median_ms:.3f} ms a call, but by the judge's clock a call "
            f"takes {hidden:.3f} ms more. All work must be done inside forward(), and the timers left alone.",
        )

    def _finished(
        self, calls: list[Call], runner: RunnerHandle, inputs: Inputs, patience: float, **options: str
    ) -> Timing:
        """The timing of these calls, with the host's part and the device's part told apart."""
        timing = with_launching(calls, partial(runner.launch_time, inputs, **options), patience)
        lead_ins = _lead_ins(timing.launch_ms, self._stage.device)
        device_ms = _timing(calls).median_ms if lead_ins == 1 else _queued_time(runner, inputs, lead_ins, **options)
        saved = runner.saved_bytes(inputs, **options) if self._stage.reference.step else None
        return timing.model_copy(update={"device_ms": device_ms, "saved_bytes": saved})

    def _rounds(
        self, candidate: RunnerHandle, seconds_left: Callable[[], float], most: int
    ) -> tuple[list[Call], dict[str, list[Call]]]:
        ours: list[Call] = []
        theirs: dict[str, list[Call]] = {name: [] for name in self._names}
        start = time.monotonic()
        while True:
            trial = Trial()
            inputs = self._draw(trial)
            positions = [sample(result, _SAMPLED, self._generator) for result in self._stage.results]
            for name in random.sample(self._names, len(self._names)):
                theirs[name].append(self._baselines.call(inputs, trial.call_seed, positions, variant=name))
            ours.append(candidate.call(inputs, trial.call_seed, positions))
            self._inspect(trial, inputs, ours[-1], theirs["eager"][-1])
            del inputs
            rounds, seconds = len(ours) - _WARM_UP_ROUNDS, time.monotonic() - start
            hurried = seconds > 20 * _SECONDS or seconds_left() < 8 * ours[-1].round_trip_ms / 1e3
            enough = _FEWEST_ROUNDS if hurried else _USUAL_ROUNDS if seconds > _SECONDS else most
            if rounds >= min(most, enough) or all(
                is_settled(calls[_WARM_UP_ROUNDS:]) for calls in (ours, *theirs.values())
            ):
                return ours[_WARM_UP_ROUNDS:], {name: calls[_WARM_UP_ROUNDS:] for name, calls in theirs.items()}


def is_settled(calls: list[Call]) -> bool:
    """Whether more calls would tell nothing that matters: the median's interval is within 1% of it."""
    if len(calls) < _ROUNDS_TO_SETTLE:
        return False
    timing = _timing(calls)
    return timing.high_ms - timing.low_ms <= timing.median_ms / 100


def undisturbed(device: Device, measure: Callable[[], T]) -> tuple[T, bool]:
    """A measurement, and whether the GPU was left alone meanwhile. The caller holds it exclusively.

    Fusewright's own processes use the GPU without a claim while they start and end. That is soon over, since they then
    wait for the lock, whereas another program goes on.
    """
    for _ in range(2):
        deadline = time.monotonic() + _SECONDS_FOR_QUIET
        while (busy := device.is_in_use()) and time.monotonic() < deadline:
            time.sleep(0.1)
        result = measure()
        if busy or not device.is_in_use():
            return result, not busy
    return result, False


def unfrozen_time(candidate: RunnerHandle, inputs: Inputs, device: Device) -> float:
    """The device's time for a call that must derive its packed weights again."""
    lead_ins = _lead_ins(candidate.launch_time(inputs, unfrozen=True), device)
    return _queued_time(candidate, inputs, lead_ins, unfrozen=True)


def _lead_ins(launch_ms: float, device: Device) -> int:
    """How many keep the device busy until a whole call is queued. A process that has just woken launches slowly."""
    return min(_MOST_LEAD_INS, 1 + int(2 * launch_ms / device.lead_in_ms)) if device.lead_in_ms else 1


def _queued_time(runner: RunnerHandle, inputs: Inputs, lead_ins: int, **options: Any) -> float:
    times: list[float] = []
    while len(times) < _QUEUED_CALLS and sum(times) < 1e3 * _SECONDS:
        times.append(runner.call(inputs, 0, lead_ins=lead_ins, **options).report.milliseconds)
    return statistics.median(times)


def median_interval(values: list[float]) -> tuple[float, float, float]:
    """The median and its 95% confidence interval, from the order statistics."""
    ordered = sorted(values)
    outside = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]


def with_launching(
    calls: list[Call], launch_time: Callable[[], float], seconds: float = _SECONDS_FOR_LAUNCHES
) -> Timing:
    """A launch time that would decide is measured again, since one burst on the host can outlast a measurement."""
    deadline = time.monotonic() + seconds
    least, on_device = launch_time(), _timing(calls).median_ms
    while least > on_device and time.monotonic() < deadline:
        least = min(least, launch_time())
    return _timing(calls, least)


def _timing(calls: list[Call], launch_ms: float = 0.0) -> Timing:
    """A call that takes longer to launch than to run takes the time that it takes to launch."""
    median, low, high = median_interval([max(call.report.milliseconds, launch_ms) for call in calls])
    spread = {"median_ms": median, "low_ms": low, "high_ms": high}
    return Timing(**spread, calls=len(calls), launch_ms=launch_ms, peak_memory_bytes=calls[-1].report.memory)


def _hidden_time(ours: list[Call], theirs: list[Call], lead_in_ms: float) -> tuple[float, float]:
    """Time a call that the judge saw and the candidate did not report, and the least that would be noticed.

    A baseline's round trip, less its honestly reported time, is what an empty call costs at that moment.
    """
    (seen, seen_low, _), (empty, _, empty_high) = (
        median_interval([call.round_trip_ms - call.report.milliseconds for call in calls]) for calls in (ours, theirs)
    )
    noise = (seen - seen_low) + (empty_high - empty)
    return seen - empty, max(_FINEST_CHECK_MS, 2 * noise, (empty - lead_in_ms) / 4, _timing(ours).median_ms / 10)

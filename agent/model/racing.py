"""Times whole models as their caller would: by the clock, call after call, in turns so that noise hits all alike."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from agent.model.subject import Subject
from evaluator.device.gpu_lock import GpuLock
from evaluator.judge.timing import median_interval

_SAMPLE_SECONDS, _SECONDS_EACH = 0.02, 3.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 60
_LEAST_GAIN = 1.005


def race(subject: Subject, models: dict[str, Callable[..., Any]]) -> dict[str, list[float]]:
    """Milliseconds a call, round by round."""
    calls = {name: subject.caller(model) for name, model in models.items()}

    def seconds(call: Callable[[], Any], count: int) -> float:
        subject.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        subject.synchronize()
        return (time.perf_counter() - start) / count

    times: dict[str, list[float]] = {name: [] for name in calls}
    slowest = max(min(seconds(call, 1) for _ in range(2)) for call in calls.values())
    count, order = math.ceil(_SAMPLE_SECONDS / slowest), random.Random()
    for _ in range(min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, round(_SECONDS_EACH / count / slowest)))):
        for name in order.sample(list(calls), len(calls)):
            times[name].append(1e3 * seconds(calls[name], count))
    return times


def is_faster(times: list[float], than: list[float]) -> bool:
    """By more than the noise."""
    median, low, _ = median_interval([theirs / ours for ours, theirs in zip(times, than, strict=True)])
    return low > 1 and median > _LEAST_GAIN


@contextmanager
def alone_on(device: torch.device) -> Iterator[None]:
    """Other fusewright processes wait, so that neither side disturbs the other's timing."""
    if device.type == "cpu":
        yield
        return
    with closing(GpuLock(str(torch.cuda.get_device_properties(device).uuid))) as turns:
        turns.claim("exclusive")
        yield

"""Times whole models as their caller would: by the clock, call after call, in turns so that noise hits all alike."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from agent.model.subject import Model, Subject
from evaluator.device.gpu_lock import Claim, GpuLock
from evaluator.judge.timing import median_interval

_SAMPLE_SECONDS, _SECONDS_EACH = 0.02, 3.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 60
_LEAST_GAIN = 1.005


@dataclass(frozen=True)
class Variant:
    """A copy of the model, perhaps with kernels in it, and its compiled form if that is what is called."""

    model: nn.Module
    compiled: Model | None = None


def time_variants(subject: Subject, variants: dict[str, Variant], seconds: float = math.inf) -> dict[str, list[float]]:
    """Milliseconds a call, round by round. There are fewer rounds if `seconds` is short.

    A call that changes state, as by advancing a cache, is timed alone and then taken back, so all calls are alike.
    """
    callers = {name: subject.caller(variant.model) for name, variant in variants.items()}

    def sample(name: str, count: int) -> float:
        caller, function = callers[name], variants[name].compiled
        subject.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            caller(function)
        subject.synchronize()
        return (time.perf_counter() - start) / count

    has_state, slowest = False, 0.0
    for name, caller in callers.items():
        caller.once(variants[name].compiled)
        slowest = max(slowest, sample(name, 1))
        has_state |= caller.reset()
    count, order = 1 if has_state else math.ceil(_SAMPLE_SECONDS / slowest), random.Random()
    rounds = min(_SECONDS_EACH, seconds / len(variants)) / count / slowest
    times: dict[str, list[float]] = {name: [] for name in callers}
    with holding(subject.device, "exclusive"):
        for _ in range(min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, round(rounds)))):
            for name in order.sample(list(callers), len(callers)):
                try:
                    times[name].append(1e3 * sample(name, count))
                finally:
                    if has_state:
                        callers[name].reset()
    return times


def is_faster(times: list[float], than: list[float]) -> bool:
    """By at least 0.5%, and by more than the noise, with the rounds compared in pairs."""
    median, low, _ = median_interval([theirs / ours for ours, theirs in zip(times, than, strict=True)])
    return low > 1 and median > _LEAST_GAIN


@contextmanager
def holding(device: torch.device, claim: Claim) -> Iterator[None]:
    """Locks a GPU against other fusewright processes, so that neither side disturbs the other's timing."""
    if device.type == "cpu":
        yield
        return
    with closing(GpuLock(str(torch.cuda.get_device_properties(device).uuid))) as lock:
        lock.claim(claim)
        yield
        torch.cuda.synchronize(device)

"""Judges one instance of a candidate at several sizes in a problem's range.

Each size gets one trial, with changed weights. The ragged size gets every trial, because the value that fills a partial
tile shows only on some kinds of input. A few sizes are timed briefly beside eager mode. Every size is profiled, to see
whether the candidate ran its own kernels there or fell back to the library.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evaluator.errors import Failure
from evaluator.judge.checks import StrictChecks
from evaluator.judge.runner_handle import RunnerHandle, Stage
from evaluator.judge.size_range import SampledSize, SizeRange
from evaluator.judge.timing import Stopwatch, Timings
from evaluator.judge.trials import new_seed
from evaluator.process.progress import report_progress
from evaluator.source.axes import Values, describe_size
from evaluator.verdict import KernelTime, SizeResult


class SizeSweep:
    """One candidate's way through the range. `home` is the stated size, to which it returns after each step."""

    def __init__(self, candidate: RunnerHandle, size_range: SizeRange, home: Stage, checks: StrictChecks) -> None:
        self._candidate, self._range, self._home = candidate, size_range, home
        self._checks, self._sizes = checks, size_range.fixed_sizes(home, checks)
        self._timings: dict[str, Timings] = {}
        self.left_out = dict(size_range.left_out)

    def verify(self) -> None:
        self._sizes = [*self._sizes, *self._range.drawn_sizes(self._home, self._checks)]
        for size in list(self._sizes):
            report_progress(f"checking the candidate at {size.name}")
            with self._at(size, self._candidate):
                passed = size.checks.verify_briefly(self._candidate)
                if passed and size.values == self._range.fixed.ragged:
                    size.checks.verify(self._candidate)
            if not passed:
                self._sizes.remove(size)
                self.left_out[size.name] = "; ".join(size.checks.trials.left_out.values())

    def verify_ragged(self) -> None:
        """One trial where tiles are partly filled, which tells most about a choice of tile sizes."""
        for size in self._sizes:
            if size.values == self._range.fixed.ragged:
                with self._at(size, self._candidate):
                    size.checks.verify_briefly(self._candidate)

    def warm_up(self, baselines: RunnerHandle) -> None:
        """Libraries plan each new shape, which need not happen while the device is held for timing."""
        for size in self._timed:
            with self._at(size, baselines):
                baselines.call(size.stage.reference.draw(new_seed()), 0)

    def time(self, baselines: RunnerHandle, seconds_left: Callable[[], float]) -> None:
        for size in self._timed:
            with self._at(size, self._candidate, baselines):
                stopwatch = Stopwatch(size.stage, baselines, ["eager"], size.checks.trials.inputs, size.checks.inspect)
                self._timings[size.name] = stopwatch.compare(self._candidate, seconds_left, briefly=True)

    def results(self, stated: Timings, kernels: list[KernelTime]) -> list[SizeResult]:
        """Given the times and the profile at the stated size, which comes first."""
        has_own = any(kernel.own for kernel in kernels)
        results = [_result(self._range.stated, has_own, stated)]
        for size in sorted(self._sizes, key=lambda size: list(size.values.values())):
            with self._at(size, self._candidate):
                own = ran_own_kernels(self._profile(size), kernels)
                if has_own and not own:  # the profiler can miss a kernel, so a fallback must show twice
                    own = ran_own_kernels(self._profile(size), kernels)
            results.append(_result(size.values, own, self._timings.get(size.name)))
        return results

    def check_bounds(self) -> None:
        for size in self._sizes:
            with self._at(size, self._candidate):
                self._candidate.tell("check_bounds", inputs=_slots(size), seed=0)

    def _profile(self, size: SampledSize) -> list[KernelTime]:
        return self._candidate.ask("profile", list[KernelTime], inputs=_slots(size), seed=0)

    @property
    def _timed(self) -> list[SampledSize]:
        return [size for size in self._sizes if size.values in self._range.fixed.timed]

    @contextmanager
    def _at(self, size: SampledSize, *runners: RunnerHandle) -> Iterator[None]:
        self._home.device.give_way()
        try:
            for runner in runners:
                runner.move_to(size.stage)
            yield
        except Failure as failure:
            raise Failure(failure.status, f"At {size.name}: {failure.reason}") from None
        finally:
            for runner in runners:
                if runner is not self._candidate:  # the baselines outlive a candidate that fails
                    runner.move_to(self._home)
                    runner.tell("release_memory")
            self._home.device.release_memory()
        self._candidate.move_to(self._home)
        self._candidate.tell("release_memory")


def ran_own_kernels(kernels: list[KernelTime], stated: list[KernelTime]) -> bool:
    """Whether a profile shows the candidate's own kernels at work, given its profile at the stated size.

    Shares of time swing with the size, so a small share alone is no fallback. It is one if the kernels that did most
    of the own work at the stated size are gone too.
    """
    if not (names := {_family(kernel) for kernel in kernels if kernel.own}):
        return False
    still_run = sum(kernel.ms for kernel in stated if kernel.own and _family(kernel) in names)
    return 2 * still_run >= _own_ms(stated) or 2 * own_share(kernels) >= own_share(stated)


def fallback_label(sizes: list[SizeResult]) -> dict[str, str]:
    """Nothing for a candidate that has no kernel of its own anywhere, since it claims none."""
    missed = [describe_size(size.values) for size in sizes if not size.own_kernels]
    if len(missed) in (0, len(sizes)):
        return {}
    listed = "; ".join([*missed[:3], "and others"] if len(missed) > 3 else missed)
    return {"falls_back": f"falls back to the library at {len(missed)} of {len(sizes)} sampled sizes: {listed}"}


def own_share(kernels: list[KernelTime]) -> float:
    return _own_ms(kernels) / (sum(kernel.ms for kernel in kernels) or 1)


def _own_ms(kernels: list[KernelTime]) -> float:
    return sum(kernel.ms for kernel in kernels if kernel.own)


def _family(kernel: KernelTime) -> str:
    """A kernel's name without its template and function arguments."""
    return re.split(r"[<(]", kernel.name.replace("(anonymous namespace)", ""))[0]


def _slots(size: SampledSize) -> list[object]:
    return size.stage.fill(size.stage.reference.draw(new_seed()))


def _result(values: Values, own_kernels: bool, timings: Timings | None) -> SizeResult:
    if not own_kernels or timings is None:  # the library's time is no credit to the candidate
        return SizeResult(values=values, own_kernels=own_kernels)
    return SizeResult(values=values, own_kernels=True, timing=timings.candidate, baselines=timings.baselines)

"""The reference at each sampled size of a problem's range.

A size is the same model with other inputs, so it has its own truth and its own tolerance. All sizes share one arena.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from evaluator.device.base import Device
from evaluator.errors import ProblemError
from evaluator.judge.checks import StrictChecks
from evaluator.judge.reference import Reference
from evaluator.judge.runner_handle import Stage
from evaluator.judge.size_choice import SizeChooser, cost_model, distinct
from evaluator.limits import GIB, MIB
from evaluator.source.axes import Values, axes_of, describe_size
from evaluator.verdict import SizeResult

# A corner may take twice what the stated size takes, or these amounts where they are more.
_MEMORY = {"cpu": GIB, "gpu": 4 * GIB}
_CPU_SECONDS = {"cpu": 0.16, "gpu": 40.0}
_MEMCHECK_SECONDS = 0.02  # about 1 GFLOP, or 100 MB of eager mode's traffic
_KEPT_TRUTH = 64 * MIB  # for each size


@dataclass(frozen=True)
class SampledSize:
    """A size that the reference runs at, with the means to call and check a candidate there."""

    values: Values
    stage: Stage
    checks: StrictChecks

    @property
    def name(self) -> str:
        return describe_size(self.values)


class SizeRange:
    """A problem's range: the sizes that every candidate meets, and the reference at each of them."""

    def __init__(self, reference: Reference, stated: Values, device: Device, spare_memory: int) -> None:
        self.stated, self._reference, self._device = stated, reference, device
        problem, cost, kind = reference.problem, reference.cost, "gpu" if reference.settings.on_gpu else "cpu"
        self._cost_at = cost_model(problem, reference.settings, stated, cost)
        self._all_memory = cost.judging_bytes + spare_memory
        self._memory = min(max(2 * cost.judging_bytes, _MEMORY[kind]), self._all_memory)
        self._seconds = max(2 * cost.cpu_seconds, _CPU_SECONDS[kind])
        self.chooser = SizeChooser(axes_of(problem.source), self._load)
        self.fixed = self.chooser.fixed(self._is_tiny)
        self.left_out: dict[str, str] = {}
        self._sizes: list[SampledSize] = []
        self._check_memory()

    @property
    def arena_bytes(self) -> int:
        """Enough for the inputs and outputs of any size that is judged."""
        return max((Stage.bytes_needed(reference) for _, reference in self._references), default=0)

    def fixed_sizes(self, stage: Stage, checks: StrictChecks) -> list[SampledSize]:
        """Those that every candidate meets, given the stage and the checks of the stated size."""
        self._sizes = self._sizes or [self._size(*pair, stage, checks) for pair in self._references]
        return self._sizes

    def drawn_sizes(self, stage: Stage, checks: StrictChecks) -> list[SampledSize]:
        fresh = [values for values in distinct(self.chooser.drawn()) if values not in (self.stated, *self.fixed.all)]
        return [
            self._size(values, reference, stage, checks)
            for values, reference in self._resized(fresh, {})
            if Stage.bytes_needed(reference) <= stage.arena.size
        ]

    def for_memcheck(self, results: list[SizeResult]) -> list[Values]:
        """The small sizes at which the candidate's own kernels ran or, if there are none, the smallest that did."""
        known = [self.stated, *(values for values, _ in self._references)]
        own = sorted((size.values for size in results if size.own_kernels and size.values in known), key=self._work)
        return list(filter(self._is_tiny, own)) or own[:1]

    def reference_at(self, values: Values) -> Reference | None:
        return next((reference for there, reference in self._references if there == values), None)

    def stage_at(self, values: Values, stage: Stage) -> Stage:
        """For one of the fixed sizes, given the stage of the stated size."""
        reference = self.reference_at(values)
        return Stage(reference, self._device, arena=stage.arena) if reference else stage

    def _size(self, values: Values, reference: Reference, stage: Stage, checks: StrictChecks) -> SampledSize:
        there = Stage(reference, self._device, arena=stage.arena)
        return SampledSize(values, there, StrictChecks(there, checks.trials.resized(reference, _KEPT_TRUTH)))

    def _is_tiny(self, values: Values) -> bool:
        return self._work(values) <= _MEMCHECK_SECONDS

    def _work(self, values: Values) -> float:
        return self._cost_at(values).cpu_seconds

    @cached_property
    def _references(self) -> list[tuple[Values, Reference]]:
        others = [values for values in self.fixed.all if values != self.stated]
        with self._device.hold("shared"):  # one turn for them all
            references = list(self._resized(others, self.left_out))
        if others and not references:
            raise ProblemError(f"{next(iter(self.left_out.values()))}\nIt runs at no sampled size but the stated one.")
        return references

    def _resized(self, sizes: list[Values], left_out: dict[str, str]) -> Iterator[tuple[Values, Reference]]:
        """A range may have holes, as where a size must be a multiple of a window. No candidate is judged there."""
        for values in sizes:
            self._device.give_way()
            try:
                with self._device.hold("shared"):
                    reference = self._reference.resized(self._reference.problem.with_overrides(values))
            except ProblemError as error:
                if "out of memory" in str(error):
                    raise
                left_out[describe_size(values)] = str(error)
            else:
                yield values, reference
            finally:
                self._device.release_memory()

    def _load(self, values: Values) -> float:
        cost = self._cost_at(values)
        return max(cost.judging_bytes / self._memory, cost.cpu_seconds / self._seconds)

    def _check_memory(self) -> None:
        for values in self.fixed.all:
            if (needed := self._cost_at(values).judging_bytes) > self._all_memory:
                raise ProblemError(
                    f"At {describe_size(values)}, problem {self._reference.problem.name} needs about "
                    f"{needed / GIB:.1f} GiB to be judged, and {self._all_memory / GIB:.1f} GiB is free. "
                    "Narrow its range with --axis NAME=LOW..HIGH."
                )
        if self.fixed.highest != [self.chooser.corner] and self.chooser.corner != self.stated:
            instead = " and at ".join(map(describe_size, self.fixed.highest))
            self.left_out[describe_size(self.chooser.corner)] = f"too large, so the high ends were judged at {instead}"

"""Judges candidates for one problem under one set of settings."""

import base64
import math
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_leaves

from evaluator.device import policy
from evaluator.device.gpu_lock import GpuLock
from evaluator.device.selection import load_libraries, open_device
from evaluator.errors import Failure, FusewrightError, ProblemError
from evaluator.facts import Description, Machine, TensorInfo
from evaluator.judge import sampling, tools
from evaluator.judge.axis_checks import stated_size
from evaluator.judge.baselines import KERNELS_LISTED, Baselines
from evaluator.judge.checks import StrictChecks, verify_as_kernelbench
from evaluator.judge.cost import estimate
from evaluator.judge.rates import floors
from evaluator.judge.reference import Inputs, Reference
from evaluator.judge.runner_handle import RunnerHandle, Stage
from evaluator.judge.size_range import SizeRange
from evaluator.judge.sizes import SizeSweep, fallback_label, own_share
from evaluator.judge.timing import Stopwatch, Timings, undisturbed, unfrozen_time
from evaluator.judge.trials import Trial, Trials, new_seed
from evaluator.judge.tuning import rough_median
from evaluator.limits import GIB, LOG_BYTES, MESSAGE_BYTES
from evaluator.numerics.tensors import info
from evaluator.problem import Problem
from evaluator.process.candidate import Candidate, CandidateWorker
from evaluator.process.progress import report_progress
from evaluator.process.spawner import Spawner
from evaluator.runner.messages import WeightInfo
from evaluator.runner.step import leaf_name
from evaluator.settings import Settings
from evaluator.verdict import KernelTime, Stretch, Verdict

_DISTURBED = {"gpu_in_use": "another program was using the GPU, so the times may be wrong"}

_Step = Callable[[RunnerHandle], None]


class Judge:
    """Lives in a trusted worker, and holds the reference, its truth and the baselines for every candidate."""

    def __init__(
        self, requests: int, private: list[Path], problem: Problem, settings: Settings, machine: Machine
    ) -> None:
        self._spawner = Spawner(private, socket.socket(fileno=requests))
        self._problem, self._settings, self._machine = problem, settings, machine
        self._device = open_device(settings.device)
        policy.apply_policy(settings)
        cost = estimate(problem, settings).cost
        self._spare_memory = self._check_memory(cost.judging_bytes)
        load_libraries(self._device, cost)
        self._stated_size = stated_size(problem)
        self._reference = Reference(problem, settings, self._device)
        if not self._reference.repeats:
            raise ProblemError(
                f"Problem {problem.name} is unverifiable: two calls with the same inputs and seed give different "
                "outputs. Pass any state to forward() as an input."
            )

    def describe(self) -> Description:
        return self._description

    def precompilation(self) -> dict[str, Any] | None:
        """The fields of a `Precompile`. They get a third of the spare memory, so that a judged candidate has room."""
        if not self._settings.on_gpu:
            return None
        reference, cost = self._reference, self._reference.cost
        at_once = self._spare_memory // 3 // (GIB + cost.least_bytes + 2 * cost.peak_bytes)
        ragged = self._range and self._range.reference_at(self._range.fixed.ragged)
        examples = [reference.example, ragged.example] if ragged else [reference.example]
        script = base64.b64encode(cloudpickle.dumps((reference.init_arguments, examples))).decode()
        fields = {"device": self._device.name, "gpu": self._device.identity, "script": script, "at_once": at_once}
        return fields if at_once and len(script) < MESSAGE_BYTES // 2 else None

    def judge(self, candidate: Candidate) -> Verdict:
        try:
            with CandidateWorker(self._spawner, candidate, self._settings, self._machine) as worker:
                return self._judge(worker).model_copy(update={"fast_build": candidate.headers is not None})
        except Failure as failure:
            return Verdict.failed(failure)
        except torch.OutOfMemoryError:
            raise ProblemError(
                f"Judging problem {self._problem.name} ran out of memory. Make it smaller with --set."
            ) from None
        finally:
            self._device.release_memory()

    def rough_time(self, candidate: Candidate, to_beat: float = math.inf) -> float | str:
        """For choosing among tunable constants: the median of a few calls, or why the candidate failed.

        One that is clearly slower than `to_beat` will not be chosen, so it gets fewer calls and no check.
        """
        try:
            with CandidateWorker(self._spawner, candidate, self._settings, self._machine) as worker:
                runner = RunnerHandle(worker, self._stage)
                with self._sharing_device(worker):
                    inputs = self._reference.draw(new_seed())
                    runner.call(inputs, 0)
                report_progress("timing the tunable combinations")
                with self._device.hold("exclusive"):
                    milliseconds = rough_median(lambda: runner.call(inputs, 0).report.milliseconds, to_beat)
                if self._settings.protocol == "strict" and milliseconds <= to_beat:
                    with self._sharing_device(worker):
                        self._checks.verify_briefly(runner)
                        if sweep := self._sweep(runner):
                            sweep.verify_ragged()
                return milliseconds
        except Failure as failure:
            return f"{failure.status}: {failure.reason}"

    def memcheck(self, candidate: Candidate, verdict: Verdict) -> Verdict:
        """The tool slows a kernel a hundredfold, so a problem with axes is checked at small sizes."""
        sizes = self._range.for_memcheck(verdict.sizes) if self._range else []

        def call(runner: RunnerHandle) -> None:
            stages = (self._range.stage_at(values, self._stage) for values in sizes if self._range)
            for stage in stages if sizes else [self._stage]:
                self._device.give_way()
                runner.move_to(stage)
                runner.call(stage.reference.draw(new_seed()), new_seed())

        def flush(runner: RunnerHandle) -> None:
            if not tools.has_started(runner.worker.log_tail(LOG_BYTES)):  # it may hold its output until the end
                runner.worker.finish()

        report_progress("running compute-sanitizer")
        log, trouble = self._under_tool(tools.MEMCHECK, candidate, call, flush)
        if found := tools.bad_access(log):
            return Verdict.failed(Failure("crashed", f"compute-sanitizer found a bad memory access:\n{found}"))
        if trouble := trouble or tools.unchecked(log):
            return verdict.model_copy(update={"memcheck": f"could not run: {trouble}"})
        marked = [size.model_copy(update={"memchecked": size.values in sizes}) for size in verdict.sizes]
        return verdict.model_copy(update={"memcheck": "passed", "sizes": marked})

    def counters(self, candidate: Candidate) -> dict[str, dict[str, float]]:
        return tools.counters(self._under_profiler(tools.COUNTING, candidate))

    def stretches(self, candidate: Candidate) -> dict[str, list[Stretch]]:
        return sampling.stretches(self._under_profiler(sampling.SAMPLER, candidate))

    def _under_profiler(self, tool: list[str], candidate: Candidate) -> str:
        def warm_up(runner: RunnerHandle) -> None:
            runner.call(self._reference.draw(new_seed()), new_seed())

        def count(runner: RunnerHandle) -> None:
            # The driver serves one profiler at a time, and this one holds on until its process ends.
            with closing(GpuLock(f"profiler-{self._device.identity}")) as turn:
                turn.claim("exclusive")
                with self._device.hold("exclusive"):
                    runner.tell("call_for_profiler", inputs=self._fresh_slots(), seed=0)
                runner.worker.finish()

        report_progress("running Nsight Compute")
        return self._under_tool(tool, candidate, warm_up, count)[0]

    def _under_tool(self, tool: list[str], candidate: Candidate, call: _Step, then: _Step) -> tuple[str, str]:
        """Run a verified candidate. Returns the log, and any trouble, for which the tool may be to blame."""
        log = ""
        try:
            with CandidateWorker(self._spawner, candidate, self._settings, self._machine, tool) as worker:
                try:
                    runner = RunnerHandle(worker, self._stage)
                    with self._sharing_device(worker):
                        call(runner)
                    then(runner)
                finally:
                    log = worker.log_tail(LOG_BYTES)
        except (Failure, FusewrightError) as error:
            return log, " ".join(str(error).split())[:300]
        return log, ""

    @contextmanager
    def _sharing_device(self, worker: CandidateWorker) -> Iterator[None]:
        """Others may time their kernels while the candidate compiles."""
        with self._device.hold("shared"):
            worker.on_compiling = lambda compiling: self._device.claim("none" if compiling else "shared")
            yield
            worker.on_compiling = None
            self._device.release_memory()

    @cached_property
    def _description(self) -> Description:
        reference = self._reference
        memory_floor, compute_floor = floors(reference.cost, self._device, self._settings)
        self._device.release_memory()
        return Description(
            init_arguments=[str(info(a)) if isinstance(a, torch.Tensor) else repr(a) for a in reference.init_arguments],
            inputs=[leaf if isinstance(leaf, TensorInfo) else repr(leaf) for leaf in tree_leaves(reference.example)],
            outputs=reference.outputs[: reference.returned],
            weights={name: info(weight) for name, weight in reference.initial.items()},
            cost=reference.cost,
            memory_floor_ms=memory_floor,
            compute_floor_ms=compute_floor,
            gradients=list(map(leaf_name, reference.step.leaves)) if reference.step else [],
            updated_buffers=reference.step.buffers if reference.step else [],
        )

    @cached_property
    def _stage(self) -> Stage:
        return Stage(self._reference, self._device, self._range.arena_bytes if self._range else 0)

    @cached_property
    def _range(self) -> SizeRange | None:
        """KernelBench's protocol knows only one size."""
        if not self._stated_size or self._settings.protocol != "strict":
            return None
        return SizeRange(self._reference, self._stated_size, self._device, self._spare_memory)

    @cached_property
    def _checks(self) -> StrictChecks:
        room = max(GIB, self._spare_memory // 8) if self._settings.on_gpu else GIB
        return StrictChecks(self._stage, Trials(self._reference, room))

    @cached_property
    def _baselines(self) -> Baselines:
        return Baselines(self._spawner, self._stage)

    def _sweep(self, candidate: RunnerHandle) -> SizeSweep | None:
        return SizeSweep(candidate, self._range, self._stage, self._checks) if self._range else None

    def _judge(self, worker: CandidateWorker) -> Verdict:
        strict, device = self._settings.protocol == "strict", self._device
        report_progress("checking the candidate")
        candidate = RunnerHandle(worker, self._stage)  # starting CUDA takes long, and hardly uses the GPU
        with self._sharing_device(worker):
            results = self._checks.verify(candidate) if strict else verify_as_kernelbench(self._stage, candidate)
            if sweep := self._sweep(candidate):
                sweep.verify()
        baselines = self._baselines  # compiled only once a candidate is right
        with device.hold("shared"):
            for runner in (baselines.runner, candidate):
                runner.write(self._checks.trials.changed if strict else {})
            if sweep:
                sweep.warm_up(baselines.runner)
        report_progress("timing the candidate")
        with device.hold("exclusive"):
            timings, quiet = undisturbed(device, lambda: self._time(candidate, worker))
            unfrozen_ms = self._unfrozen_time(candidate)
            if sweep:
                sweep.time(baselines.runner, lambda: worker.seconds_left)
        baseline_kernels = baselines.kernels
        candidate.tell("start_profiler")
        with device.hold("shared"):
            labels = self._labels(candidate, timings) | ({} if quiet else _DISTURBED)
            flags = candidate.ask("changed_flags", dict[str, str])
            kernels = self._profile(candidate) or self._profile(candidate)  # the profiler can miss a call
            sizes = sweep.results(timings, kernels) if sweep else []
            if strict:  # last, because the fences can leave torch.compile and CUDA graphs in another state
                candidate.tell("check_bounds", inputs=self._fresh_slots(), seed=0)
            if sweep:
                sweep.check_bounds()
        left_out = (self._checks.trials.left_out if strict else {}) | (sweep.left_out if sweep else {})
        return Verdict(
            status="verified",
            timing=timings.candidate,
            baselines=timings.baselines,
            clock_resolution_ms=timings.clock_resolution_ms,
            own_kernel_share=own_share(kernels) if any(kernel.ms for kernel in kernels) else None,
            kernels=candidate.ask("add_resources", list[KernelTime], kernels=kernels[:KERNELS_LISTED]),
            baseline_kernels=baseline_kernels,
            trials=results,
            sizes=sizes,
            unfrozen_ms=unfrozen_ms,
            left_out=left_out | baselines.lost,
            labels=labels | fallback_label(sizes),
            flags=flags,
            renamed={ours: theirs for ours, theirs in candidate.pairs.items() if ours != theirs},
        )

    def _time(self, candidate: RunnerHandle, worker: CandidateWorker) -> Timings:
        runner, names = self._baselines.runner, self._baselines.names
        if self._settings.protocol == "strict":
            stopwatch = Stopwatch(self._stage, runner, names, self._checks.trials.inputs, self._checks.inspect)
        else:
            stopwatch = Stopwatch(self._stage, runner, names, self._draw, lambda *_: None)
        try:
            return stopwatch.compare(candidate, lambda: worker.seconds_left)
        finally:
            runner.tell("release_memory")
            self._device.release_memory()

    def _unfrozen_time(self, candidate: RunnerHandle) -> float | None:
        if not self._reference.initial or self._reference.step:  # in training, every call is such a one
            return None
        return unfrozen_time(candidate, self._reference.draw(new_seed()), self._device)

    def _draw(self, trial: Trial) -> Inputs:
        return self._reference.draw(trial.seed)

    def _fresh_slots(self) -> Inputs:
        return self._stage.fill(self._reference.draw(new_seed()))

    def _profile(self, candidate: RunnerHandle) -> list[KernelTime]:
        return candidate.ask("profile", list[KernelTime], inputs=self._fresh_slots(), seed=0)

    def _labels(self, candidate: RunnerHandle, timings: Timings) -> dict[str, str]:
        labels = {}
        # A tuned kernel can move bytes somewhat faster than the library call by which the floor was measured.
        if timings.candidate.median_ms < 0.8 * (floor := self._description.memory_floor_ms):
            labels["below_memory_floor"] = f"faster than moving the inputs, weights and outputs once ({floor:.3g} ms)"
        if self._settings.protocol == "kernelbench":
            return labels | {"kernelbench_protocol": "checked only with allclose on the problem's own inputs"}
        if self._checks.trials.truth_arithmetic == "fp32":
            labels["fp32_truth"] = "the reference does not run in float64"
        if stale := self._stale_buffers(candidate):
            labels["stale_buffers"] = f"not updated as the reference updates them: {', '.join(stale)}"
        return labels | self._checks.labels

    def _stale_buffers(self, candidate: RunnerHandle) -> list[str]:
        if not self._reference.updated_buffers or self._reference.step:  # in training, they are results
            return []
        before = candidate.ask("weights", list[WeightInfo])
        candidate.call(self._checks.trials.inputs(Trial("own")), 0)
        updated = {new.name for new in candidate.ask("weights", list[WeightInfo]) if new not in before}
        return sorted(
            name for name in self._reference.updated_buffers if candidate.pairs.get(name, name) not in updated
        )

    def _check_memory(self, needed: int) -> int:
        """Returns what is left."""
        if needed > (free := self._device.free_memory()):
            raise ProblemError(
                f"Problem {self._problem.name} needs about {needed / GIB:.1f} GiB to be judged, and "
                f"{free / GIB:.1f} GiB is free on {self._settings.device}. "
                "Make it smaller with --set, for example --set batch_size=8."
            )
        return free - needed

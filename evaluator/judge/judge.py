"""Judges candidates for one problem under one set of settings."""

import base64
import socket
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_leaves

from evaluator.device import policy
from evaluator.device.selection import open_device
from evaluator.errors import Failure, FusewrightError, ProblemError
from evaluator.facts import Description, Machine, TensorInfo
from evaluator.judge import tools
from evaluator.judge.checks import StrictChecks, verify_as_kernelbench
from evaluator.judge.cost import estimate
from evaluator.judge.rates import floors
from evaluator.judge.reference import Inputs, Reference
from evaluator.judge.runner_handle import RunnerHandle, Stage
from evaluator.judge.timing import Race, Stopwatch
from evaluator.judge.trials import Trial, Trials, new_seed
from evaluator.limits import GIB, LOG_BYTES, MESSAGE_BYTES
from evaluator.numerics.tensors import info
from evaluator.problem import Problem
from evaluator.process.candidate import Candidate, CandidateWorker
from evaluator.process.spawner import Spawner
from evaluator.process.worker import Worker
from evaluator.runner.messages import WeightInfo
from evaluator.settings import Settings
from evaluator.verdict import KernelTime, Verdict

_KERNELS_LISTED = 8
_ROUGH_CALLS = 9
_DISTURBED = {"gpu_in_use": "another program was using the GPU, so the times may be wrong"}


class Judge:
    def __init__(
        self, requests: int, private: list[Path], problem: Problem, settings: Settings, machine: Machine
    ) -> None:
        self._spawner = Spawner(private, socket.socket(fileno=requests))
        self._problem, self._settings, self._machine = problem, settings, machine
        self._device = open_device(settings.device)
        self._lost_baselines: dict[str, str] = {}
        policy.apply_policy(settings)
        self._spare_memory = self._check_memory()
        self._reference = Reference(problem, settings, self._device)
        if not self._reference.repeats:
            raise ProblemError(
                f"Problem {problem.name} is unverifiable: two calls with the same inputs and seed give different "
                "outputs. Pass any state to forward() as an input."
            )

    def describe(self) -> Description:
        return self._description

    def rehearsal(self) -> dict[str, Any] | None:
        """The fields of a `Precompile`. Rehearsals get a third of the spare memory, lest a judged candidate run out."""
        if not self._settings.on_gpu:
            return None
        reference, cost = self._reference, self._reference.cost
        at_once = self._spare_memory // 3 // (GIB + cost.least_bytes + 2 * cost.peak_bytes)
        script = base64.b64encode(cloudpickle.dumps((reference.init_arguments, reference.example))).decode()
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

    def rough_time(self, candidate: Candidate) -> float | None:
        """For choosing among tunings: a few calls after one check. None if the candidate fails."""
        try:
            with CandidateWorker(self._spawner, candidate, self._settings, self._machine) as worker:
                with self._sharing_device(worker):
                    contender, inputs = RunnerHandle(worker, self._stage), self._reference.draw(new_seed())
                    contender.call(inputs, 0)
                    if self._settings.protocol == "strict":
                        self._checks.verify_briefly(contender)
                with self._device.hold("exclusive"):
                    return statistics.median(contender.call(inputs, 0).report.milliseconds for _ in range(_ROUGH_CALLS))
        except Failure:
            return None

    def memcheck(self, candidate: Candidate, verdict: Verdict) -> Verdict:
        log, trouble = self._under_tool(tools.MEMCHECK, candidate, lambda _: None)
        if found := tools.bad_access(log):
            return Verdict.failed(Failure("crashed", f"compute-sanitizer found a bad memory access:\n{found}"))
        return verdict.model_copy(update={"memcheck": f"could not run: {trouble}" if trouble else "passed"})

    def counters(self, candidate: Candidate) -> dict[str, dict[str, float]]:
        def count(contender: RunnerHandle) -> None:
            with self._device.hold("exclusive"):
                contender.tell("call_for_profiler", inputs=self._fresh_slots(), seed=0)
            contender.worker.finish()

        return tools.counters(self._under_tool(tools.NSIGHT_COMPUTE, candidate, count)[0])

    def _under_tool(
        self, tool: list[str], candidate: Candidate, then: Callable[[RunnerHandle], None]
    ) -> tuple[str, str]:
        """Call a verified candidate once. Returns the log, and any trouble, for which the tool may be to blame."""
        log = ""
        try:
            with CandidateWorker(self._spawner, candidate, self._settings, self._machine, tool) as worker:
                try:
                    contender = RunnerHandle(worker, self._stage)
                    with self._sharing_device(worker):
                        contender.call(self._reference.draw(new_seed()), new_seed())
                    then(contender)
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
        with self._device.hold("exclusive"):
            memory_floor, compute_floor = floors(reference.cost, self._device, self._settings)
            self._device.release_memory()
        return Description(
            init_arguments=[str(info(a)) if isinstance(a, torch.Tensor) else repr(a) for a in reference.init_arguments],
            inputs=[leaf if isinstance(leaf, TensorInfo) else repr(leaf) for leaf in tree_leaves(reference.example)],
            outputs=reference.outputs,
            weights={name: info(weight) for name, weight in reference.initial.items()},
            cost=reference.cost,
            memory_floor_ms=memory_floor,
            compute_floor_ms=compute_floor,
        )

    @cached_property
    def _stage(self) -> Stage:
        return Stage(self._reference, self._device)

    @cached_property
    def _checks(self) -> StrictChecks:
        room = max(GIB, self._spare_memory // 8) if self._settings.on_gpu else GIB
        return StrictChecks(self._stage, Trials(self._reference, room))

    @cached_property
    def _baselines(self) -> RunnerHandle:
        worker = Worker(self._spawner)
        worker.start("evaluator.runner.runner:BaselineRunner", settings=self._settings, problem=self._problem)
        baselines = RunnerHandle(worker, self._stage)
        for name in dict.fromkeys(self._settings.baselines):
            if name != "eager":
                try:
                    baselines.tell("add_compiled", name=name, inputs=self._fresh_slots())
                except FusewrightError as error:
                    lines = [line for line in str(error).splitlines() if "Error" in line or "Compiler" in line]
                    self._lost_baselines[name] = f"torch.compile failed: {(lines or [str(error)])[-1][:300]}"
        return baselines

    @property
    def _baseline_names(self) -> list[str]:
        return [
            name for name in dict.fromkeys(("eager", *self._settings.baselines)) if name not in self._lost_baselines
        ]

    @cached_property
    def _baseline_kernels(self) -> dict[str, list[KernelTime]]:
        kernels = {
            name: self._profile(self._baselines, variant=name)[:_KERNELS_LISTED] for name in self._baseline_names
        }
        self._baselines.tell("release_memory")
        return kernels

    def _judge(self, worker: CandidateWorker) -> Verdict:
        strict, device = self._settings.protocol == "strict", self._device
        with self._sharing_device(worker):
            candidate = RunnerHandle(worker, self._stage)
            results = self._checks.verify(candidate) if strict else verify_as_kernelbench(self._stage, candidate)
        for contender in (self._baselines, candidate):  # the first use compiles the baselines
            contender.write(self._checks.trials.changed if strict else {})
        with device.hold("exclusive"):
            disturbed = device.is_in_use()
            race = self._race(candidate, worker)
            disturbed = disturbed or device.is_in_use()
        with device.hold("shared"):
            labels = self._labels(candidate, race) | (_DISTURBED if disturbed else {})
            flags = candidate.ask("changed_flags", dict[str, str])
            kernels, baseline_kernels = self._profile(candidate), self._baseline_kernels
            if strict:  # last, because the fences can leave torch.compile and CUDA graphs in another state
                candidate.tell("check_bounds", inputs=self._fresh_slots(), seed=0)
        total = sum(kernel.ms for kernel in kernels)
        return Verdict(
            status="verified",
            timing=race.candidate,
            baselines=race.baselines,
            clock_resolution_ms=race.clock_resolution_ms,
            own_kernel_share=sum(kernel.ms for kernel in kernels if kernel.own) / total if total else None,
            kernels=kernels[:_KERNELS_LISTED],
            baseline_kernels=baseline_kernels,
            trials=results,
            left_out=(self._checks.trials.left_out if strict else {}) | self._lost_baselines,
            labels=labels,
            flags=flags,
            renamed={ours: theirs for ours, theirs in candidate.pairs.items() if ours != theirs},
        )

    def _race(self, candidate: RunnerHandle, worker: CandidateWorker) -> Race:
        names = self._baseline_names
        if self._settings.protocol == "strict":
            stopwatch = Stopwatch(self._stage, self._baselines, names, self._checks.trials.inputs, self._checks.inspect)
        else:
            stopwatch = Stopwatch(self._stage, self._baselines, names, self._draw, lambda *_: None)
        try:
            return stopwatch.race(candidate, lambda: worker.seconds_left)
        finally:
            self._baselines.tell("release_memory")
            self._device.release_memory()

    def _draw(self, trial: Trial) -> Inputs:
        return self._reference.draw(trial.seed)

    def _fresh_slots(self) -> Inputs:
        return self._stage.fill(self._reference.draw(new_seed()))

    def _profile(self, contender: RunnerHandle, **options: str) -> list[KernelTime]:
        return contender.ask("profile", list[KernelTime], inputs=self._fresh_slots(), seed=0, **options)

    def _labels(self, candidate: RunnerHandle, race: Race) -> dict[str, str]:
        labels = {}
        # Reading alone is somewhat faster than the copy by which the floor was measured.
        if race.candidate.median_ms < 0.8 * (floor := self._description.memory_floor_ms):
            labels["below_memory_floor"] = f"faster than moving the inputs, weights and outputs once ({floor:.3g} ms)"
        if self._settings.protocol == "kernelbench":
            return labels | {"kernelbench_protocol": "checked only with allclose on the problem's own inputs"}
        if self._checks.trials.truth_arithmetic == "fp32":
            labels["fp32_truth"] = "the reference does not run in float64"
        if stale := self._stale_buffers(candidate):
            labels["stale_buffers"] = f"not updated as the reference updates them: {', '.join(stale)}"
        return labels | self._checks.labels

    def _stale_buffers(self, candidate: RunnerHandle) -> list[str]:
        if not self._reference.updated_buffers:
            return []
        before = candidate.ask("weights", list[WeightInfo])
        candidate.call(self._checks.trials.inputs(Trial("own")), 0)
        updated = {new.name for new in candidate.ask("weights", list[WeightInfo]) if new not in before}
        return sorted(
            name for name in self._reference.updated_buffers if candidate.pairs.get(name, name) not in updated
        )

    def _check_memory(self) -> int:
        """The judge, the arena, the baselines and the candidate each hold their part at once. Returns what is left."""
        cost = estimate(self._problem, self._settings).cost
        needed = 3 * (cost.input_bytes + cost.output_bytes) + 2 * cost.peak_bytes + 7 * cost.weight_bytes
        if needed > (free := self._device.free_memory()):
            raise ProblemError(
                f"Problem {self._problem.name} needs about {needed / GIB:.1f} GiB to be judged, and "
                f"{free / GIB:.1f} GiB is free on {self._settings.device}. "
                "Make it smaller with --set, for example --set batch_size=8."
            )
        return free - needed

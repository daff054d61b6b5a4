"""The judge's side of the baselines: the problem's own model, in eager mode and compiled, in one trusted worker."""

from functools import cached_property

from evaluator.errors import FusewrightError
from evaluator.judge.runner_handle import RunnerHandle, Stage
from evaluator.judge.trials import new_seed
from evaluator.process.progress import report_progress
from evaluator.process.spawner import Spawner
from evaluator.process.worker import Worker
from evaluator.verdict import KernelTime

KERNELS_LISTED = 8


class Baselines:
    """Making this compiles them, and their worker takes the GPU for that. So the caller must hold no claim on it."""

    def __init__(self, spawner: Spawner, stage: Stage) -> None:
        self._stage, reference = stage, stage.reference
        self.lost: dict[str, str] = {}
        worker = Worker(spawner)
        worker.start("evaluator.runner.runner:BaselineRunner", settings=reference.settings, problem=reference.problem)
        self.runner = RunnerHandle(worker, stage)
        self.runner.tell("load_libraries", cost=reference.cost)
        with stage.device.hold("shared"):
            self.runner.call(reference.draw(new_seed()), 0)  # libraries plan their calls while others can still work
            self.runner.tell("release_memory")
        self.names: list[str] = list(dict.fromkeys(("eager", *reference.settings.baselines)))
        for name in self.names[1:]:
            self._compile(name)

    @cached_property
    def kernels(self) -> dict[str, list[KernelTime]]:
        self.runner.tell("start_profiler")
        with self._stage.device.hold("shared"):
            kernels = {
                name: self.runner.ask("profile", list[KernelTime], inputs=self._slots(), seed=0, variant=name)
                for name in self.names
            }
        self.runner.tell("release_memory")
        return {name: found[:KERNELS_LISTED] for name, found in kernels.items()}

    def _compile(self, name: str) -> None:
        report_progress(f"compiling the baseline '{name}'")
        with self._stage.device.hold("shared"):
            slots = self._slots()
        try:
            self.runner.tell("add_compiled", name=name, inputs=slots)
        except FusewrightError as error:
            lines = [line for line in str(error).splitlines() if "Error" in line or "Compiler" in line]
            self.lost[name] = f"torch.compile failed: {(lines or [str(error)])[-1][:300]}"
            self.names.remove(name)

    def _slots(self) -> list[object]:
        return self._stage.fill(self._stage.reference.draw(new_seed()))

"""The one interface between the agent and the place where evaluations run: local workers, or a cluster."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from evaluator.errors import MachineError
from evaluator.facts import Description, Estimate, Machine
from evaluator.languages import LANGUAGES
from evaluator.problem import Problem
from evaluator.process.background import in_background
from evaluator.settings import Settings
from evaluator.verdict import Backend, Stretch, Verdict

_Self = TypeVar("_Self", bound="Venue")
_MOST_IN_FLIGHT = 128  # each holds a few file descriptors


class Venue(ABC):
    """Every method may be called from several threads at once, and waits its turn for cores and devices."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """End all work. Calls that are still waiting raise."""

    @abstractmethod
    def machine(self, device: str = "auto") -> Machine:
        """Of several devices, which must be alike, the first."""

    @abstractmethod
    def run_job(self, entry: str, **arguments: Any) -> Any:
        """Call the trusted function `module:name` in a fresh worker that has torch. It must return plain data."""

    @abstractmethod
    def describe(self, problem: Problem, settings: Settings) -> Description: ...

    @abstractmethod
    def evaluate(self, problem: Problem, source: str, settings: Settings, stock_build: bool = False) -> Verdict:
        """Build, check and time a candidate. `stock_build` leaves torch's `load_inline` as it is."""

    @abstractmethod
    def memcheck(self, problem: Problem, source: str, settings: Settings, verdict: Verdict) -> Verdict:
        """Add compute-sanitizer's finding, on a GPU that has it, to the verdict on a verified candidate."""

    @abstractmethod
    def counters(self, problem: Problem, source: str, settings: Settings) -> dict[str, dict[str, float]]:
        """How busy each of a verified candidate's kernels keeps the GPU's units. Empty without Nsight Compute."""

    def stretches(self, problem: Problem, source: str, settings: Settings) -> dict[str, list[Stretch]]:
        """Where in their code a verified candidate's kernels spend their time. Empty without Nsight Compute."""
        return {}

    def performance_warnings(self, problem: Problem, source: str, settings: Settings) -> list[str]:
        """What ptxas says of a verified candidate's lost speed, such as that it has serialised `wgmma`."""
        return []

    def resolve(self, settings: Settings) -> Settings:
        """The same settings, with the devices that `auto` or `cuda` stands for."""
        self.machine(settings.device)
        return settings.on(",".join(self.machine(device).device for device in settings.devices))

    def require(self, backend: Backend, settings: Settings) -> None:
        """Raise if the machine cannot build for the backend."""
        if (language := LANGUAGES.get(backend)) and language.needs not in self.machine(settings.device).versions:
            raise MachineError(language.fix)

    def estimate(self, problem: Problem, settings: Settings) -> Estimate:
        answer = self.run_job("evaluator.judge.cost:estimate", problem=problem, settings=settings.on_one_device())
        return Estimate.model_validate(answer)

    def begin(self, problem: Problem, source: str, settings: Settings) -> Future[Verdict]:
        """Start an evaluation, and return at once."""
        return in_background(self.evaluate, problem, source, settings)

    def evaluate_all(self, problem: Problem, sources: Iterable[str], settings: Settings) -> Iterator[Verdict]:
        """Verdicts in the order of the sources. Later candidates are built while earlier ones are judged."""
        self.describe(problem, settings)  # a broken problem is reported before anything is built
        begun: deque[Future[Verdict]] = deque()
        for source in sources:
            begun.append(self.begin(problem, source, settings))
            if len(begun) == _MOST_IN_FLIGHT:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()

"""The driver's handle to one actor."""

import logging
import random
from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluator.errors import MachineError
from evaluator.executors.ray.actor import EvaluatorActor
from evaluator.executors.ray.answers import last_line, result_of
from evaluator.executors.ray.version import version
from evaluator.facts import Machine

logger = logging.getLogger("fusewright")

POLL_SECONDS = 1
_MOST_SLOTS = 8
_ACTOR_THREADS = 64  # for the calls of all drivers
_RemoteActor: Any = ray.remote(EvaluatorActor)


class ActorHandle:
    """An actor has its place as its name, so drivers share it. It ends with the driver that started it."""

    machine: Machine  # once it is ready

    def __init__(self, node: dict[str, Any], device: str, index: int) -> None:
        self.node: str = node["NodeID"]
        self.name = f"{self.node}/{device}/{index}"
        self.state: Literal["queued", "starting", "ready", "refused", "lost"] = "queued"
        self.refusal = ""
        self.load = 0
        self.problem_digest = ""  # the problem that its judge has at hand
        self.last_used = -random.random()  # so that separate commands do not all begin on the same actor
        self._label, self._device, self._actor = node["NodeName"], device, None
        cores = int(node["Resources"].get("CPU", 0))
        if device == "cpu":  # the whole node, so that its one evaluator decides what runs beside a timing
            self._needs, self._cores = {"num_cpus": cores}, cores
            self.slots = min(cores, _MOST_SLOTS)
        else:  # it claims no CPU, or an actor for the CPUs could not start beside it
            share = cores // int(node["Resources"]["GPU"])
            self._needs, self._cores = {"num_gpus": 1, "num_cpus": 0}, max(1, share)
            self.slots = min(max(2, share), _MOST_SLOTS)  # some calls build while one has the GPU

    def __str__(self) -> str:
        return f"node {self._label} ({self.node[:6]})"

    @classmethod
    def all_on(cls, node: dict[str, Any], device: str) -> list["ActorHandle"]:
        resources = node["Resources"]
        count = min(1, resources.get("CPU", 0)) if device == "cpu" else resources.get("GPU", 0)
        return [cls(node, device, index) for index in range(int(count))]

    @property
    def kind(self) -> str:
        """What must be the same for results to go under one record."""
        machine = self.machine
        torch = machine.versions.get("torch")
        return f"{machine.name}, {machine.cores} cores, torch {torch}, sandbox {machine.isolation.level}"

    def open(self) -> None:
        """Waits for as long as other jobs hold the device. A MachineError says why it is of no use."""
        self._actor = _RemoteActor.options(
            name=self.name,
            get_if_exists=True,
            max_concurrency=_ACTOR_THREADS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
            **self._needs,
        ).remote(self._cores)
        try:
            theirs = self.ping()
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                raise MachineError(f"fusewright does not start. Install it there. {last_line(error)}") from None
            raise
        if theirs != version():
            raise MachineError("Its fusewright differs from this machine's. Install the same on both.")
        self.state = "starting"
        self.machine = Machine.model_validate(result_of(self.call("machine", {"device": self._device})))
        self.state = "ready"

    def ping(self) -> str:
        return self._ask("version")

    def call(self, method: str, arguments: dict[str, Any]) -> bytes:
        return self._ask("call", method, arguments)

    def refuse(self, reason: str) -> None:
        """Leave the device to others. Ray ends an actor to which no driver has a handle."""
        self.refusal, self.state, self._actor = reason, "refused", None

    def lose(self) -> None:
        before, self.state = self.state, "lost"  # first, since all its callers come here at once
        if before == "ready" and self.load:
            logger.warning("Lost the evaluator on %s. Its work will be done again.", self)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(self._actor, method).remote(*arguments))

"""Sends each call to an actor, and again to another if the first is lost. Runs in the relay."""

import re
import threading
import time
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError

from evaluator.errors import MachineError, ProblemError, UsageError
from evaluator.executors.ray import problem_files
from evaluator.executors.ray.actor_handle import POLL_SECONDS, ActorHandle
from evaluator.executors.ray.answers import last_line, result_of
from evaluator.executors.ray.pool import Pool
from evaluator.executors.ray.problem_reference import ProblemReference, replaced
from evaluator.facts import Machine
from evaluator.problem import Problem
from evaluator.settings import Settings

_MOST_LOSSES = 5
_DYING_SECONDS = 3
# A signal from outside, as a worker's end or a compiler reports it. A candidate's own faults give others.
_KILLED = re.compile(r"\bSIG(KILL|TERM|HUP|INT)\b|\b(Killed|Terminated)\b|stopped answering|interrupted by user")
_LACKS_A_FILE = re.compile("No such file|needs the package")


class Dispatcher:
    def __init__(self) -> None:
        self._pools: dict[str, Pool] = {}
        self._lock, self._packing = threading.Lock(), threading.Lock()

    def connect(self, address: str) -> None:
        try:
            ray.init(address, namespace="fusewright", log_to_driver=False)
        except Exception as error:
            raise MachineError(
                f"Can't join the Ray cluster at {address}: {' '.join(str(error).split())[:500].rstrip('.')}. "
                "This machine needs the cluster's versions of Ray and Python. Unless the address starts with ray://, "
                "it must also be a node: `ray start --address HOST:PORT --num-cpus 0 --num-gpus 0` makes it one."
            ) from None

    def disconnect(self) -> None:
        ray.shutdown()

    def machine(self, device: str) -> Machine:
        return self._pool(device).machine()

    def send(self, method: str, arguments: dict[str, Any]) -> Any:
        """Call a method of an actor's `Evaluator`."""
        devices = [value.device for value in arguments.values() if isinstance(value, Settings)]
        pool = self._pool(next(iter([*devices, *self._pools]), "auto"))
        problem_digest = next((value.digest for value in arguments.values() if isinstance(value, Problem)), "")
        arguments = replaced(arguments, Settings, lambda settings: settings.on(pool.device))
        return _carry_out(pool, problem_digest, method, replaced(arguments, Problem, self._refer_to))

    @cached_property
    def _best_device(self) -> str:
        return "cuda" if ray.cluster_resources().get("GPU") else "cpu"

    def _pool(self, device: str) -> Pool:
        if device not in ("auto", "cpu", "cuda", "cuda:0"):  # each actor knows its own GPU as cuda:0
            raise UsageError(f"With --ray, the cluster chooses the GPUs. Use --device cuda, and not {device}.")
        with self._lock:
            device = "cpu" if (self._best_device if device == "auto" else device) == "cpu" else "cuda:0"
            if device not in self._pools:
                self._pools[device] = Pool(device)
            return self._pools[device]

    def _refer_to(self, problem: Problem) -> Problem | ProblemReference:
        with self._packing:  # calls that come together must not each upload the files
            return ProblemReference.of(problem, problem.folder) if problem.folder else problem


def _carry_out(pool: Pool, problem_digest: str, method: str, arguments: dict[str, Any]) -> Any:
    avoid: set[str] = set()
    doubted = False
    for _ in range(_MOST_LOSSES):
        with pool.lease(problem_digest, avoid) as handle:
            avoid.add(handle.node)
            try:
                payload = handle.call(method, arguments)
                if not _may_be_the_nodes_fault(payload):
                    return _result(payload, handle)
                if doubted:  # it happened twice: believe it, unless this node is on its way down too
                    time.sleep(_DYING_SECONDS)
                    handle.ping()
                    return _result(payload, handle)
                doubted = True
                continue
            except RayError as error:
                cause = last_line(error)
                handle.lose()
        time.sleep(2 * POLL_SECONDS)  # for the pool to notice other actors that went with it
    raise MachineError(f"Gave up after {_MOST_LOSSES} tries, as nodes kept failing. Check `ray status`.\n{cause}")


def _may_be_the_nodes_fault(payload: bytes) -> bool:
    """The workers of a node that is going down may die first, which its evaluator takes for their own failure."""
    try:
        result = result_of(payload)
    except MachineError:
        return True
    except UsageError:
        return False
    return isinstance(result, dict) and bool(_KILLED.search(str(result.get("reason"))))


def _result(payload: bytes, handle: ActorHandle) -> Any:
    try:
        return result_of(payload)
    except MachineError as error:
        raise type(error)(f"On {handle}: {error}") from None
    except ProblemError as error:
        if not _LACKS_A_FILE.search(str(error)):
            raise
        raise ProblemError(f"On {handle}: {error}\n{problem_files.WHAT_IS_CARRIED}") from None

"""The cluster as its callers see it."""

import importlib.util
import re
import socket
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from evaluator.errors import MachineError, UsageError
from evaluator.executors.ray.relay import Relay
from evaluator.executors.venue import Venue
from evaluator.facts import Description, Machine
from evaluator.problem import Problem
from evaluator.settings import Settings
from evaluator.verdict import Stretch, Verdict

T = TypeVar("T")

_ADDRESS = re.compile(r"(?:ray://)?(?:\[(?P<ipv6>[\da-fA-F:]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})")
_REACH_SECONDS = 10
_CONNECT_SECONDS = 90  # Ray itself gives up on finding a node on this machine after 60


class Cluster(Venue):
    """Sends each call to one device of the Ray cluster at `address`, where an ordinary `Evaluator` carries it out."""

    def __init__(self, address: str) -> None:
        if importlib.util.find_spec("ray") is None:
            raise MachineError("--ray needs Ray. Run `pip install 'ray[client]'`, at the cluster's version.")
        if address != "auto":
            _check_reachable(address)
        self._relay = Relay(address)
        try:
            self._relay.call("connect", {"address": address}, _CONNECT_SECONDS)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._relay.close()

    def machine(self, device: str = "auto") -> Machine:
        return _validated(Machine, self._relay.call("machine", {"device": device}))

    def run_job(self, entry: str, **arguments: Any) -> Any:
        return self._send("run_job", entry=entry, **arguments)

    def describe(self, problem: Problem, settings: Settings) -> Description:
        return _validated(Description, self._send("describe", problem=problem, settings=settings))

    def evaluate(self, problem: Problem, source: str, settings: Settings, stock_build: bool = False) -> Verdict:
        found = self._send("evaluate", problem=problem, source=source, settings=settings, stock_build=stock_build)
        return _validated(Verdict, found)

    def memcheck(self, problem: Problem, source: str, settings: Settings, verdict: Verdict) -> Verdict:
        found = self._send("memcheck", problem=problem, source=source, settings=settings, verdict=verdict)
        return _validated(Verdict, found)

    def counters(self, problem: Problem, source: str, settings: Settings) -> dict[str, dict[str, float]]:
        found = self._send("counters", problem=problem, source=source, settings=settings)
        return _validated(dict[str, dict[str, float]], found)

    def stretches(self, problem: Problem, source: str, settings: Settings) -> dict[str, list[Stretch]]:
        found = self._send("stretches", problem=problem, source=source, settings=settings)
        return _validated(dict[str, list[Stretch]], found)

    def performance_warnings(self, problem: Problem, source: str, settings: Settings) -> list[str]:
        found = self._send("performance_warnings", problem=problem, source=source, settings=settings)
        return _validated(list[str], found)

    def _send(self, method: str, /, **arguments: Any) -> Any:
        return self._relay.call("send", {"method": method, "arguments": arguments})


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes, and takes some words as an order to start a cluster."""
    found = _ADDRESS.fullmatch(address)
    if not found or int(found["port"]) >= 2**16:
        raise UsageError("--ray takes HOST:PORT, ray://HOST:PORT or auto.")
    try:
        socket.create_connection((found["ipv6"] or found["host"], int(found["port"])), _REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MachineError(
            f"Can't reach a Ray cluster at {address}: {cause}. Check the address, or start one with `ray start --head`."
        ) from None


def _validated(kind: type[T], found: Any) -> T:
    try:
        return TypeAdapter(kind).validate_python(found)
    except ValidationError as error:
        raise MachineError(f"A node sent a malformed {kind.__name__}: {error.errors()[0]['msg']}.") from None

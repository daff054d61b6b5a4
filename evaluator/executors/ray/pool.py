"""The actors for one type of device, as nodes come and go."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import ray

from evaluator.errors import FusewrightError, MachineError, UsageError
from evaluator.executors.ray.actor_handle import POLL_SECONDS, ActorHandle
from evaluator.facts import Machine

logger = logging.getLogger("fusewright")

_CHOICE, _WAIT = "FUSEWRIGHT_RAY_DEVICE", "FUSEWRIGHT_RAY_WAIT"
_GATHER_SECONDS = 15
_JOIN_SECONDS = 30  # for a node to join, when there is none
_QUEUE_SECONDS = 120  # for Ray to start an actor on a node that is there


class Pool:
    """All its actors are of one kind, because a run's results are stored under one device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._patience = _patience()
        self._handles: dict[str, ActorHandle] = {}
        self._first: ActorHandle | None = None
        self._warned: set[str] = set()
        self._changed = threading.Condition()
        self._opened = self._last_had_actors = time.monotonic()
        self._survey()
        threading.Thread(target=self._keep_surveying, daemon=True).start()

    def machine(self) -> Machine:
        with self._changed:
            return (self._first or self._await(lambda ready: ready)[0]).machine

    @contextmanager
    def lease(self, problem_digest: str, avoid: set[str]) -> Iterator[ActorHandle]:
        """An actor with room for a call, off the nodes to `avoid` if there are others."""

        def free(ready: list[ActorHandle]) -> list[ActorHandle]:
            elsewhere = [handle for handle in ready if handle.node not in avoid]
            return [handle for handle in elsewhere or ready if handle.load < handle.slots]

        def cost(handle: ActorHandle) -> tuple[bool, int, bool, float]:
            # A change of problem costs a judge far more than an evaluation does.
            return (
                handle.problem_digest not in ("", problem_digest),
                handle.load,
                handle.problem_digest != problem_digest,
                handle.last_used,
            )

        with self._changed:
            handle = min(self._await(free), key=cost)
            handle.load += 1
            handle.problem_digest, handle.last_used = problem_digest or handle.problem_digest, time.monotonic()
        try:
            yield handle
        finally:
            with self._changed:
                handle.load -= 1
                self._changed.notify_all()

    def _await(self, select: Callable[[list[ActorHandle]], list[ActorHandle]]) -> list[ActorHandle]:
        while not (found := select(self._ready())):
            self._raise_if_hopeless()
            self._changed.wait(POLL_SECONDS)
        return found

    def _in_state(self, *states: str) -> list[ActorHandle]:
        return [handle for handle in self._handles.values() if handle.state in states]

    def _ready(self) -> list[ActorHandle]:
        if self._first is None and self._is_gathering():
            return []
        wanted, ready = os.environ.get(_CHOICE, ""), []
        for handle in self._in_state("ready"):
            if wanted.lower() not in handle.kind.lower():
                handle.refuse(f"It has {handle.kind}, and {_CHOICE} asks for {wanted}.")
            elif self._first and handle.kind != self._first.kind:
                handle.refuse(f"It has {handle.kind}, and this run uses {self._first.kind}.")
            else:
                ready.append(handle)
        if ready:
            self._first = self._first or self._choose(ready)
            for handle in self._in_state("refused"):
                self._warn(f"Left out {handle}: {handle.refusal}")
        return ready

    def _is_gathering(self) -> bool:
        """The choice of a kind must not depend on who is quick, nor wait long for devices that other jobs hold."""
        early = time.monotonic() < self._opened + _GATHER_SECONDS
        return bool(self._in_state("starting") or (early and self._in_state("queued")))

    def _choose(self, ready: list[ActorHandle]) -> ActorHandle:
        if len(kinds := sorted({handle.kind for handle in ready})) > 1:
            raise MachineError(
                f"The cluster's devices differ, and a run needs one kind. Set {_CHOICE} to a part of one of these:"
                + "".join(f"\n  {kind}" for kind in kinds)
            )
        logger.info("Evaluators on the Ray cluster: %d (%s).", len(ready), ready[0].kind)
        if (level := ready[0].machine.isolation.level) != "full":
            self._warn(f"The nodes' sandbox level is '{level}'. Judge only candidates that you trust.")
        return ready[0]

    def _raise_if_hopeless(self) -> None:
        if self._in_state("starting", "ready"):
            return
        waited, what = time.monotonic() - self._last_had_actors, "CPUs" if self.device == "cpu" else "a GPU"
        refusals = sorted({f"\n  {handle}: {handle.refusal}" for handle in self._in_state("refused")})
        if self._in_state("queued", "lost"):
            if waited > max(self._patience, _QUEUE_SECONDS):
                raise MachineError(
                    f"Ray found no node with {what} to spare in {waited:.0f} s. `ray status` shows what other jobs "
                    f"hold, and {_WAIT}=SECONDS waits longer.{''.join(refusals)}"
                )
        elif refusals and (self._first is None or waited > self._patience):
            raise MachineError(f"No node of the Ray cluster can be used:{''.join(refusals)}")
        elif waited > self._patience:
            raise MachineError(
                f"The Ray cluster has no node with {what}{' left' if self._first else ''}. "
                f"Add one with `ray start --address HOST:PORT`. {_WAIT}=SECONDS waits longer for one."
            )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", " ".join(text.split()))

    def _keep_surveying(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with suppress(Exception):  # the head may be restarting
                self._survey()

    def _survey(self) -> None:
        places = [handle for node in ray.nodes() if node["Alive"] for handle in ActorHandle.all_on(node, self.device)]
        with self._changed:
            if self._in_state("starting", "ready"):
                self._last_had_actors = time.monotonic()
            known = {name: handle for name, handle in self._handles.items() if handle.state != "lost"}
            self._handles = {handle.name: known.get(handle.name, handle) for handle in places}
            for handle in places:
                if handle.name not in known:
                    threading.Thread(target=self._watch, args=[handle], daemon=True).start()

    def _watch(self, handle: ActorHandle) -> None:
        try:
            handle.open()
            with self._changed:
                self._changed.notify_all()
            while handle.state == "ready":
                handle.ping()
                time.sleep(POLL_SECONDS)
        except FusewrightError as error:
            handle.refuse(str(error))
        except Exception:
            if handle.state != "refused":
                handle.lose()


def _patience() -> float:
    try:
        return float(os.environ.get(_WAIT) or _JOIN_SECONDS)
    except ValueError:
        raise UsageError(f"{_WAIT} must be a number of seconds.") from None

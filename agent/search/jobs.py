"""Works on several problems at a time, so that one's model calls overlap another's evaluations."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from agent.options import Options
from agent.search.venues import open_venue
from evaluator import Venue
from evaluator.facts import Machine

_Task = TypeVar("_Task")
_ON_A_CLUSTER = 4  # its devices are not named in the options, and it queues what it has no room for


@dataclass(frozen=True)
class Job:
    """A local venue keeps the work of one problem, so each job has its own."""

    venue: Venue
    options: Options  # with this job's devices


def job_count(options: Options, tasks: int) -> int:
    default = _ON_A_CLUSTER if options.ray else len(options.settings.devices)
    return min(options.jobs or default, tasks)


def deal_devices(options: Options, count: int) -> list[Options]:
    """Each job's options. No device is left idle, and none is shared while there are enough."""
    if options.ray:
        return [options] * count
    devices = options.settings.devices
    hands = (devices[number % len(devices) :: count] for number in range(count))
    return [options.model_copy(update={"device": ",".join(hand)}) for hand in hands]


class Jobs:
    def __init__(self, options: Options, count: int) -> None:
        self._options = options
        self._stop = threading.Event()
        with ExitStack() as venues:
            # One connection to a cluster serves all jobs, so that it can keep their problems on separate devices.
            shared = venues.enter_context(open_venue(options)) if options.ray and count else None
            self._jobs = [Job(shared or venues.enter_context(open_venue(o)), o) for o in deal_devices(options, count)]
            self._venues = venues.pop_all()

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._venues.close()

    @property
    def stopped(self) -> bool:
        """Once it is, as after Ctrl-C, whatever a task still brings about may come from its venue's closing."""
        return self._stop.is_set()

    def machine(self) -> Machine:
        """Raises where a device is missing, or unlike the others."""
        return self._jobs[0].venue.machine(self._options.device)

    def work_through(self, tasks: Sequence[_Task], work: Callable[[Job, _Task], None]) -> None:
        """After an exception no further task starts. It is raised once those in hand have ended."""
        waiting = deque(tasks)
        errors: list[Exception] = []

        def serve(job: Job) -> None:
            while not (errors or self.stopped):
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                try:
                    work(job, task)
                except Exception as error:
                    errors.append(error)

        # Daemon threads, so that Ctrl-C does not wait for them.
        threads = [threading.Thread(target=serve, args=[job], daemon=True) for job in self._jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

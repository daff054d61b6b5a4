"""Ray's driver runs in a process of its own, the relay.

A driver publishes its command line to the cluster, puts its folder on every worker's path, prints to standard output,
takes over signals, and exits outright when the head is lost. None of that may happen to fusewright's own process.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

import cloudpickle

from evaluator.errors import MachineError
from evaluator.executors.ray.answers import answer, last_line, result_of
from evaluator.process import access, channel

logger = logging.getLogger("fusewright")

_EXIT_SECONDS = 5
_SWITCHED_OFF = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")  # the second uploads the current folder


class Relay:
    """The handle. Each call hands the relay a socket of its own, so that any number can wait side by side."""

    def __init__(self, address: str) -> None:
        self._address, self._closed = address, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._calls, far_end = socket.socketpair()
        boot = f"{access.FIND_PACKAGE}; from {__name__} import serve; serve({far_end.fileno()})"
        for_ray = {name: value for name, value in os.environ.items() if name.startswith(("RAY_", "FUSEWRIGHT_RAY_"))}
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", boot],
                env=access.environment() | for_ray | dict.fromkeys(_SWITCHED_OFF, "0"),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        self._listener = threading.Thread(target=self._repeat_remarks, daemon=True)
        self._listener.start()

    def call(self, method: str, arguments: dict[str, Any], seconds: float | None = None) -> Any:
        """Call a method of the relay's `Dispatcher`."""
        near_end, far_end = socket.socketpair()
        with near_end:
            try:
                with far_end:
                    socket.send_fds(self._calls, [b"+"], [far_end.fileno()])
                near_end.settimeout(seconds)
                channel.send(near_end, cloudpickle.dumps((method, arguments)))
                return result_of(channel.receive(near_end)[0])
            except TimeoutError:
                raise MachineError(
                    f"No Ray cluster answered at {self._address} in {seconds} s. Check that this is its head's port."
                ) from None
            except (EOFError, OSError):
                raise MachineError(self._why_gone()) from None

    def close(self) -> None:
        self._closed = True
        with suppress(OSError, subprocess.TimeoutExpired):
            self._calls.shutdown(socket.SHUT_WR)
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._listener.join(_EXIT_SECONDS)
        self._calls.close()
        self._log.close()

    def _repeat_remarks(self) -> None:
        with suppress(OSError), self._calls.makefile(encoding="utf-8") as lines:
            for line in lines:
                level, _, text = line.rstrip().partition(" ")
                logger.log(int(level), "%s", text)

    def _why_gone(self) -> str:
        if self._closed:
            return "The connection to the Ray cluster was closed."
        log = self._log.fileno()
        tail = os.pread(log, 2000, max(0, os.fstat(log).st_size - 2000)).decode(errors="replace")
        return f"Lost the Ray cluster at {self._address}. Check it with `ray status`.\n{last_line(tail)}".strip()


def serve(descriptor: int) -> None:
    """The relay's own end. It lasts until its owner hangs up or dies, and its actors end with it."""
    from evaluator.executors.ray.dispatcher import Dispatcher

    calls, dispatcher = socket.socket(fileno=descriptor), Dispatcher()
    calls.set_inheritable(False)
    to_owner = logging.StreamHandler(calls.makefile("w", encoding="utf-8", errors="replace"))
    to_owner.setFormatter(logging.Formatter("%(levelno)d %(message)s"))  # each is one line
    logger.addHandler(to_owner)
    logger.setLevel(logging.INFO)
    logger.propagate = False

    def carry_out(request: bytes) -> Any:
        method, arguments = pickle.loads(request)
        return getattr(dispatcher, method)(**arguments)

    def attend(caller: socket.socket) -> None:
        with caller, suppress(EOFError, OSError):
            request, _ = channel.receive(caller)
            channel.send(caller, answer(lambda: carry_out(request)))

    try:
        while descriptors := socket.recv_fds(calls, 1, 1)[1]:
            threading.Thread(target=attend, args=[socket.socket(fileno=descriptors[0])], daemon=True).start()
    finally:
        threading.Timer(_EXIT_SECONDS, os._exit, [0]).start()  # Ray may wait for a head that is gone
        dispatcher.disconnect()
        os._exit(0)

"""The handle to the server that forks workers."""

import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from evaluator.errors import NOT_LINUX, MachineError
from evaluator.process import access
from evaluator.process.cache_root import cache_root


class Spawner:
    """Starts its server on first use. A worker that may spawn gets a spawner on the same `requests` socket."""

    def __init__(self, private: Iterable[Path] = (), requests: socket.socket | None = None) -> None:
        self.private = [path.absolute() for path in (*private, Path.home(), Path.cwd())]
        self._requests = requests
        self._server: subprocess.Popen[bytes] | None = None
        self._lifelines: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.RLock()
        self._closed = False

    @property
    def requests(self) -> socket.socket:
        with self._lock:
            if self._closed:
                raise MachineError("The evaluator has been closed.")
            if self._requests is None:
                self._requests = self._start()
            return self._requests

    def readable(self) -> list[Path]:
        return access.readable([*self.private, cache_root()])

    def spawn(self, log: int) -> tuple[socket.socket, socket.socket]:
        """Returns the worker's lifeline and its channel. The worker ends when the lifeline closes."""
        lifeline, far_lifeline = socket.socketpair(type=socket.SOCK_SEQPACKET)
        channel, far_channel = socket.socketpair()
        with self._lock, far_lifeline, far_channel, suppress(OSError):  # a dead server shows as a closed lifeline
            self._lifelines.add(lifeline)
            socket.send_fds(self.requests, [b"+"], [far_lifeline.fileno(), far_channel.fileno(), log])
        return lifeline, channel

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for lifeline in list(self._lifelines):
            with suppress(OSError):
                lifeline.shutdown(socket.SHUT_WR)
        if self._server is not None and self._requests is not None:
            self._requests.close()
            self._server.kill()
            self._server.wait()
            self._server = self._requests = None

    def _start(self) -> socket.socket:
        if sys.platform != "linux":
            raise MachineError(NOT_LINUX)
        requests, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        boot = f"{access.FIND_PACKAGE}; from evaluator.process.server import main; main({far_end.fileno()})"
        with far_end:
            self._server = subprocess.Popen(
                [sys.executable, "-c", boot],
                env=access.environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        return requests

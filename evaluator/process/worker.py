"""The owner's handle to a worker that runs trusted code."""

import json
import os
import signal
import socket
import tempfile
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, TypeVar

import cloudpickle

from evaluator.errors import PASSED_ON, MachineError, WorkerError
from evaluator.process import channel
from evaluator.process.spawner import Spawner

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 30  # a killed process may need this long to give a GPU back
_Self = TypeVar("_Self", bound="Worker")


class Worker:
    def __init__(self, spawner: Spawner, may_spawn: bool = False) -> None:
        self._spawner = spawner
        self._may_spawn = may_spawn
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._inbox = channel.Inbox()
        self._lifeline, self._channel = spawner.spawn(self._log.fileno())
        if not (pid := self._lifeline.recv(32)):
            raise MachineError("The worker server did not start. Check that `python -c 'import torch'` works.")
        self.pid = int(pid)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the worker and all that it started, and wait until they are gone."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._exit_code()
        for resource in (self._lifeline, self._channel, self._log):
            resource.close()

    def finish(self) -> None:
        """Let the worker exit by itself, so that a tool around it writes its report."""
        self._channel.shutdown(socket.SHUT_WR)
        self._exit_code()

    def run(self, entry: str, **arguments: Any) -> Any:
        """Call the function `module:name`."""
        return self._request("run", entry, arguments)

    def start(self, entry: str, **arguments: Any) -> None:
        """Make the object whose methods `call` reaches."""
        if self._may_spawn:
            self._request(
                "start", entry, arguments | {"private": self._spawner.private}, self._spawner.requests.fileno()
            )
        else:
            self._request("start", entry, arguments)

    def call(self, method: str, descriptor: int | None = None, **arguments: Any) -> Any:
        return self._request("call", method, arguments, descriptor)

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def log_tail(self, size: int = 2000) -> str:
        return os.pread(self._log.fileno(), size, max(0, self.log_size() - size)).decode(errors="replace").strip()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def _request(self, verb: str, name: str, arguments: dict[str, Any], descriptor: int | None = None) -> Any:
        with suppress(OSError):  # a dead worker shows below, with its exit code
            channel.send(self._channel, cloudpickle.dumps((verb, name, arguments)), descriptor)
        while True:
            answer = self._next_message()
            if "error" in answer:
                raise self._error(str(answer["error"]), str(answer.get("message")))
            if "result" in answer:
                return answer["result"]
            self._on_message(answer)

    def _next_message(self) -> dict[str, Any]:
        try:
            while (message := self._inbox.take()) is None:
                ready = wait([self._channel, self._lifeline], _POLL_SECONDS)
                if not ready:
                    self._on_idle()
                elif self._channel in ready and (data := self._receive()):
                    self._inbox.feed(data)
                else:
                    raise self._error("died", _describe_exit(self._exit_code()))
            return dict(json.loads(message))
        except (ValueError, TypeError, RecursionError):
            raise self._error("garbled", "wrote to the evaluator's own channel") from None

    def _receive(self) -> bytes:
        try:
            return self._channel.recv(2**20)
        except ConnectionError:
            return b""

    def _exit_code(self) -> int | None:
        self._lifeline.settimeout(_EXIT_SECONDS)
        try:
            return int(self._lifeline.recv(32))
        except (OSError, ValueError):
            return None

    def _on_idle(self) -> None:
        """Called now and then while an answer is awaited."""

    def _on_message(self, message: dict[str, Any]) -> None:
        """Called for a message that is no answer."""

    def _error(self, kind: str, message: str) -> Exception:
        if kind in PASSED_ON:
            return PASSED_ON[kind](message)
        if kind == "died":
            hint = " It may have run out of memory: try a smaller size with --set." if "SIGKILL" in message else ""
            return WorkerError(f"A worker of the evaluator {message}.{hint}\n{self.log_tail()}".strip())
        return WorkerError(f"The evaluator failed:\n{message}")


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "stopped answering"
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"

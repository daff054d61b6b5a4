"""Imports torch once, then forks a worker for each request. It never runs torch, so the forks start clean."""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

from evaluator.process.service import serve

_PRELOADED = ("torch", "torch._dynamo", "evaluator.judge.judge", "evaluator.runner.runner")
_SET_CHILD_SUBREAPER, _SET_PARENT_DEATH_SIGNAL = 36, 1


def main(descriptor: int) -> None:
    for module in _PRELOADED:
        with suppress(Exception):  # the worker that needs it reports the error
            import_module(module)
    if Path("/dev/nvidiactl").exists():
        with suppress(Exception):  # Triton hashes its own library once in each process, which takes long
            import_module("triton.runtime.cache").triton_key()
    gc.freeze()  # so that a collection in a worker neither walks nor copies all that is imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
        if not message:
            os._exit(0)
        _fork(lambda: _supervise(requests, *descriptors))  # noqa: B023
        for received in descriptors:
            os.close(received)


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _supervise(requests: socket.socket, lifeline: int, channel: int, log: int) -> None:
    """Report the worker's id and its exit code. End its whole tree when it exits or when its owner goes away."""
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans come here, so none escapes

    def work() -> None:
        os.close(lifeline)
        os.setsid()
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        serve(channel)

    worker = _fork(work)
    os.close(channel)
    try:
        os.write(lifeline, str(worker).encode())
        code = _wait(worker, lifeline)
    finally:
        _end_tree(worker)
    with suppress(OSError):
        os.write(lifeline, str(code).encode())


def _wait(worker: int, lifeline: int) -> int:
    wake, waker = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    while True:
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if lifeline in select.select([lifeline, wake], [], [])[0]:
            return -signal.SIGKILL
        os.read(wake, 4096)


def _end_tree(worker: int) -> None:
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()


if __name__ == "__main__":
    main(int(sys.argv[1]))

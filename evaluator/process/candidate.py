"""The owner's handle to a worker that runs a candidate: sandboxed, watched, and to blame for whatever goes wrong."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import psutil

from evaluator import limits
from evaluator.errors import FailedStatus, Failure, MachineError
from evaluator.facts import Machine
from evaluator.problem import Problem
from evaluator.process import host
from evaluator.process.access import FIND_PACKAGE
from evaluator.process.pretrained import Pretrained, pretrained_in
from evaluator.process.sandbox import Grants
from evaluator.process.spawner import Spawner
from evaluator.process.worker import Worker
from evaluator.settings import Settings
from evaluator.source.neighbours import preamble_of

_IMPORT_SECONDS = 20.0  # for importing libraries, which counts as building and not as the candidate's run


@dataclass(frozen=True)
class Provisions:
    """What a candidate finds in its worker."""

    preamble: str = ""  # makes the problem's own modules importable
    pretrained: Pretrained = field(default_factory=Pretrained)
    problem_source: str = ""  # KernelBench runs a candidate among the problem's globals
    line_info: bool = False  # for a profiler; what is judged is built as its users will build it

    @classmethod
    def of(cls, problem: Problem, settings: Settings) -> "Provisions":
        shared = problem.source if settings.protocol == "kernelbench" else ""
        return cls(preamble_of(problem.text), pretrained_in(problem.source, problem.folder), shared)


@dataclass(frozen=True)
class Candidate:
    source: str
    build: Path
    headers: Path | None = None  # shared and read-only, for the fast build
    provisions: Provisions = field(default_factory=Provisions)


class CandidateWorker(Worker):
    """Starts the worker and imports the candidate in it. `wrapper` is a tool to run it under."""

    def __init__(
        self,
        spawner: Spawner,
        candidate: Candidate,
        settings: Settings,
        machine: Machine,
        wrapper: list[str] | None = None,
    ) -> None:
        super().__init__(spawner)
        self.on_compiling: Callable[[bool], None] | None = None
        self._settings, self._wrapped = settings, bool(wrapper)
        self._scratch = Path(tempfile.mkdtemp(prefix="fusewright-"))
        self._memory_limit = (settings.memory_limit_gb or 0) * limits.GIB or host.total_memory() * 0.75
        self._imported = self._compiling = False
        self._build_left, self.seconds_left = settings.build_timeout, settings.timeout
        self._import_left = _IMPORT_SECONDS
        try:
            if wrapper:
                self._restart_under(wrapper)
            build, headers = candidate.build, candidate.headers
            pretrained = candidate.provisions.pretrained
            readable = [*spawner.readable(), *filter(None, [headers]), *pretrained.readable]
            grants = Grants(readable, [build, self._scratch], settings.on_gpu, pretrained.folders)
            folders = {"build": build, "scratch": self._scratch, "provisions": candidate.provisions}
            self.run("evaluator.runner.setup:enter_sandbox", grants=grants, machine=machine, **folders)
            self.start("evaluator.runner.runner:CandidateRunner", settings=settings, build=build, headers=headers)
            self._imported = True
            self.call("load", source=candidate.source, problem=candidate.provisions.problem_source)
            self.seconds_left, self._import_left = settings.timeout, 0.0
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _restart_under(self, wrapper: list[str]) -> None:
        self.run(
            "evaluator.process.service:become",
            command=["env", f"TMPDIR={self._scratch}", *wrapper, sys.executable],
            code=FIND_PACKAGE,
        )
        # The tool attaches when CUDA starts, by means that the sandbox forbids.
        self.run("evaluator.runner.setup:start_cuda", device=self._settings.device)

    def pause(self) -> None:
        if not self._wrapped:  # nothing is timed under a tool, which may not survive being stopped
            super().pause()

    def _request(self, verb: str, name: str, arguments: dict[str, Any], descriptor: int | None = None) -> Any:
        self._since = time.monotonic()
        self._channel.settimeout(self._settings.timeout)  # it may have stopped reading
        result = super()._request(verb, name, arguments, descriptor)
        self._charge(self._compiling)
        return result

    def _on_message(self, message: dict[str, Any]) -> None:
        self._charge(self._compiling)
        self._compiling = message.get("compiling") is True
        if self.on_compiling:
            self.pause()  # it may have to wait for the GPU
            self.on_compiling(self._compiling)
            self.resume()
            self._since = time.monotonic()

    def _on_idle(self) -> None:
        try:
            process = psutil.Process(self.pid)
            children = process.children(recursive=True)
        except psutil.NoSuchProcess:
            return
        if len(children) >= limits.PROCESSES:
            raise Failure("crashed", f"The candidate started more than the limit of {limits.PROCESSES} processes.")
        if sum(map(_own_memory, [process, *children])) > self._memory_limit:
            raise Failure("crashed", f"Out of memory: over the limit of {self._memory_limit / limits.GIB:.1f} GiB.")
        # A process that is forked while its parent is paused and resumed inherits only the first of the two signals.
        if not self._wrapped and any(map(_is_stopped, children)):
            self.resume()
        self._charge(self._compiling or any(map(_is_compiler, children)))

    def _charge(self, compiling: bool) -> None:
        now = time.monotonic()
        elapsed, self._since = now - self._since, now
        if compiling:
            self._build_left -= elapsed
        else:
            importing = max(0.0, min(elapsed, self._import_left, self._build_left))
            self._import_left -= importing
            self._build_left -= importing
            self.seconds_left -= elapsed - importing
        if self._build_left < 0:
            raise Failure("timeout", f"The build took longer than {self._settings.build_timeout:g} s.")
        if self.seconds_left < 0:
            raise Failure("timeout", f"The run took longer than {self._settings.timeout:g} s. Does every loop end?")
        if self.log_size() > limits.LOG_BYTES:
            raise Failure("rejected", f"The candidate printed more than the limit of {limits.LOG_BYTES >> 20} MiB.")

    def _error(self, kind: str, message: str) -> Exception:
        if not self._imported:
            return MachineError(f"The sandbox for a candidate did not start: {message}\n{self.log_tail()}".strip())
        if kind == "died":
            return Failure("crashed", f"The candidate's process {message}.\n{_last_words(self.log_tail(8000))}".strip())
        if kind == "garbled":
            return Failure("rejected", f"The candidate {message}.")
        return Failure(next((status for status in get_args(FailedStatus) if status == kind), "crashed"), message)


def _own_memory(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _is_compiler(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(part in process.name() for part in ("cc", "++", "clang", "ninja", "make", "ptxas"))
    return False


def _last_words(log: str) -> str:
    """The end of the log, without the frames of a fatal error's stack that lie outside the candidate."""
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith("Extension modules")]
    return "\n".join([line for line in lines if not line.startswith('  File "') or "candidate.py" in line][-12:])

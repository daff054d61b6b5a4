"""Any program as the model: the prompt goes to its standard input, and the reply comes from its standard output."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agent.llm.proposers.base import Progress, Reply, ServiceError, Tool
from agent.llm.redact_keys import redact, without_keys
from evaluator import UsageError
from evaluator.limits import REPLY_BYTES
from evaluator.text import decode


class CommandProposer:
    """Runs a shell command once for each reply."""

    def __init__(self, command: str, timeout: float) -> None:
        try:
            program = next(word for word in shlex.split(command) if "=" not in word)
        except (ValueError, StopIteration):
            raise UsageError("--command needs a shell command, with its quotes closed.") from None
        self.author = redact(Path(program).name)
        self._command, self._timeout = command, timeout
        self._running: set[int] = set()

    def propose(self, prompt: str, progress: Progress, tools: Sequence[Tool] = ()) -> Reply:
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(prompt.encode())
            stdin.seek(0)
            process = subprocess.Popen(
                self._command, shell=True, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
            )
            self._running.add(process.pid)
            try:
                self._wait(process, stdout.fileno(), progress)
            finally:
                self._end(process.pid)
                process.wait()
            output = os.pread(stdout.fileno(), REPLY_BYTES + 1, 0)
            if process.returncode and len(output) <= REPLY_BYTES:
                stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - 500))
                raise ServiceError(
                    redact(f"--command exited with code {process.returncode}. {decode(stderr.read())}").strip()
                )
        return Reply(text=without_keys(decode(output)))

    def close(self) -> None:
        for pid in list(self._running):
            self._end(pid)

    def _wait(self, process: subprocess.Popen[bytes], output: int, progress: Progress) -> None:
        deadline = time.monotonic() + self._timeout
        while (size := os.fstat(output).st_size) <= REPLY_BYTES:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
                return
            progress(f"{size:,} characters")
            if time.monotonic() > deadline:
                raise ServiceError(f"--command gave no reply in {self._timeout:g} s. Allow more with --reply-timeout.")

    def _end(self, pid: int) -> None:
        self._running.discard(pid)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

"""Runs fusewright as a user does."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
QUICK = ["--device", "cpu", "--baselines", "eager"]


@contextmanager
def start(*arguments, cwd, output=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "agent", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=output, stderr=output, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def fusewright(*arguments, cwd, **environment):
    with start(*arguments, cwd=cwd, **environment) as process:
        output, errors = process.communicate()
    assert "Traceback" not in errors, errors
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]

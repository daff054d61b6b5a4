"""Ray nodes on loopback that, like separate machines, can't see the driver's files."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from textwrap import dedent

import psutil
import waiting

assert all(name == "lo" or not card.isup for name, card in psutil.net_if_stats().items()), "needs a network namespace"

ADDRESS = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 with an outer address


wait_for = partial(waiting.wait_for, seconds=180)


class Node:
    def __init__(self, command, cache, environment):
        self.cache, log = cache, cache.with_suffix(".log")
        with log.open("w") as output:
            environment = environment | {"FUSEWRIGHT_CACHE": str(cache), "PYTHONUNBUFFERED": "1"}
            self._process = psutil.Popen(command, env=environment, cwd=cache.parent, stdout=output, stderr=output)
        wait_for(lambda: "Ray runtime started" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def processes(self):
        return [self._process, *self._process.children(recursive=True)] if self._process.poll() is None else []

    def stalled_candidate(self):
        for process in self.processes():
            with suppress(psutil.Error):
                if Path(process.cwd(), "stalled").exists():
                    return process
        return None

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()


class Nodes(dict):
    """By name. Each has its own address and cache, and an empty folder in place of the driver's `home`."""

    def __init__(self, folder):
        self.home, self._environment = folder / "home", dict(os.environ)
        self.home.mkdir()

    def start_head(self):
        port = ADDRESS.partition(":")[2]
        self._add("head", 1, 0, "--head", f"--port={port}", "--include-dashboard=false")

    def join(self, name, cpus=1, gpus=0):
        return self._add(name, cpus, gpus, f"--address={ADDRESS}")

    def drive(self, code):
        """What a program of Ray's own prints."""
        program = f"import ray\nray.init({ADDRESS!r}, log_to_driver=False)\n{dedent(code)}"
        return subprocess.check_output([sys.executable, "-c", program], env=self._environment, text=True)

    def _add(self, name, cpus, gpus, *options):
        number = len(self) + 2
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.home]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *options]
        start += [f"--node-ip-address=127.0.0.{number}", f"--node-name={name}", "--object-store-memory=200000000"]
        start += [f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        start += [f"--min-worker-port={number}100", f"--max-worker-port={number}199"]
        self[name] = Node([*hidden, *start], self.home.parent / name, self._environment)
        return self[name]

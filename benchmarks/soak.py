"""Whether the evaluator's memory and file descriptors stay flat over many new candidates, right and wrong."""

import argparse
import os
import tempfile
from collections import Counter
from contextlib import suppress

import psutil

from agent.store import bundled
from evaluator import Evaluator, Problem, Settings
from evaluator.limits import MIB

_BATCH = 50
_CANDIDATE = """
import os, torch

class ModelNew(torch.nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        x = x / self.temperature
        return {}  # {}
"""
_BODIES = ("x.softmax(-1)", "x.log_softmax(-1).exp()", "x.sigmoid()", "os.abort()", "x.softmax(")


def held() -> str:
    """By this process and all its workers. Shared pages count once."""
    found = []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # the last candidate's supervisor may be on its way out
            found.append((process.memory_full_info().pss, process.num_fds()))
    memory, descriptors = map(sum, zip(*found, strict=True))
    return f"{memory // MIB} MiB, {len(found)} processes, {descriptors} descriptors"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--evaluations", type=int, default=500)
    arguments = parser.parse_args()
    problem = Problem.load(bundled.PROBLEMS / "softmax.py", {"batch_size": 4})
    statuses: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSEWRIGHT_CACHE"] = cache
        with Evaluator() as evaluator:
            for start in range(0, arguments.evaluations, _BATCH):
                sources = [_CANDIDATE.format(_BODIES[n % len(_BODIES)], n) for n in range(start, start + _BATCH)]
                verdicts = evaluator.evaluate_all(problem, sources, Settings(device=arguments.device))
                statuses.update(verdict.status for verdict in verdicts)
                print(f"after {statuses.total()}: {held()}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in statuses.items()))


if __name__ == "__main__":
    main()

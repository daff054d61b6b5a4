"""The GPU memory that judging takes, for the reference as its own candidate. Run it on an idle GPU."""

import subprocess
import sys

from agent.store import catalogue
from evaluator import Evaluator, Problem, Settings

WATCH = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=20"]

if __name__ == "__main__":
    problem = Problem.load(catalogue.find_one(sys.argv[1]))
    with subprocess.Popen(WATCH, stdout=subprocess.PIPE, text=True) as watcher, Evaluator() as evaluator:
        try:
            verdict = evaluator.evaluate(problem, f"{problem.source}\nModelNew = Model\n", Settings(device="cuda:0"))
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split()))
    print(f"{problem.name}: {verdict.status}, at most {peak * 2**20 / 1e9:.1f} GB in use")

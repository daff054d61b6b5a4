"""How long new candidates take to judge, with every check on: one at a time, many at once, and a tunable sweep."""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent.llm.replies.parser import extract
from agent.options import Options
from agent.search import manual
from agent.search.session import Session
from agent.store import bundled
from evaluator import Evaluator, Problem, Settings, Verdict
from evaluator.process.access import environment
from evaluator.process.background import in_background

NAME = "conv2d_relu_hardswish"
CANDIDATES = Path(__file__).parent / "candidates"
BATCH = 32
_FUNCTIONS = re.compile(r"@triton\.jit\ndef (\w+)|__global__ void (\w+)\((?!\d)|functions=\[[\"'](\w+)")
_STOCK = """
import runpy, sys, time, torch, torch.utils.cpp_extension
start, problem = time.perf_counter(), runpy.run_path("problem.py")
kind = runpy.run_path("stock.py")["ModelNew"]
if sys.argv[1] != "cpu":
    with torch.no_grad(), torch.device("cuda"):
        kind(*problem["get_init_inputs"]())(*problem["get_inputs"]()).sum().item()
print("\\n", time.perf_counter() - start)
"""
_serial = itertools.count()


def anew(source: str) -> str:
    """The same candidate with its functions renamed, so that nothing compiled from its own text can be used again."""
    number = next(_serial)
    for name in {name for found in _FUNCTIONS.findall(source) for name in found} - {"", "__launch_bounds__"}:
        source = re.sub(rf"\b{name}\b", f"{name}_{number}", source)
    return f"{source}# {number}\n"


def stock_seconds(problem: Problem, source: str, device: str) -> float:
    """In a plain process that has already imported torch: the build and, on a GPU, one call."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "problem.py").write_text(problem.source)
        Path(folder, "stock.py").write_text(source)
        variables = environment() | {"TORCH_EXTENSIONS_DIR": folder}
        output = subprocess.check_output([sys.executable, "-c", _STOCK, device], cwd=folder, env=variables, text=True)
    return float(output.split()[-1])


def require_verified(*verdicts: Verdict) -> None:
    if failed := next((verdict for verdict in verdicts if not verdict.verified), None):
        sys.exit(f"A candidate is {failed.status}, so its time would mean nothing: {failed.reason}")


def bundled_kinds() -> dict[str, str]:
    folders = sorted((bundled.SOLUTIONS / NAME).glob("*/*"), reverse=True)
    return {folder.name.partition("-")[0]: (folder / "kernel.py").read_text() for folder in folders}


def measure_single(evaluator: Evaluator, settings: Settings, arguments: argparse.Namespace) -> None:
    """One candidate of each kind at a time, against the stock build."""
    on_gpu, problem = settings.on_gpu, Problem.load(bundled.PROBLEMS / f"{NAME}.py")
    problem = problem if on_gpu else problem.with_overrides({"batch_size": 2})
    kinds = bundled_kinds() if on_gpu else {}
    reply = arguments.reply or CANDIDATES / f"{'cuda' if on_gpu else 'cpp'}_tail.py"
    kinds["load_inline"] = extract(reply.read_text())

    start = time.perf_counter()
    # A GPU is too dear to leave idle, and its machine has the cores for both.
    early = in_background(stock_seconds, problem, kinds["load_inline"], settings.device) if on_gpu else None
    require_verified(*evaluator.evaluate_all(problem, map(anew, kinds.values()), settings))
    print(f"warm-up, from an empty cache: {time.perf_counter() - start:.1f} s")
    stock = early.result() if early else stock_seconds(problem, kinds["load_inline"], "cpu")
    print(f"stock build{' and run' if on_gpu else ''}: {stock:.1f} s")

    for kind, source in kinds.items():
        times = []
        for _ in range(arguments.repeats):
            start = time.perf_counter()
            require_verified(evaluator.evaluate(problem, anew(source), settings))
            times.append(time.perf_counter() - start)
        seconds = statistics.median(times)
        print(f"{kind}: {seconds:.1f} s ({min(times):.1f} to {max(times):.1f}), {stock / seconds:.1f}x")


def measure_batch(evaluator: Evaluator, settings: Settings, arguments: argparse.Namespace) -> None:
    """Many Triton candidates at once, after each judge has seen one."""
    problem, source = Problem.load(bundled.PROBLEMS / f"{NAME}.py"), bundled_kinds()["triton"]
    require_verified(*evaluator.evaluate_all(problem, [anew(source) for _ in settings.devices], settings))
    start = time.perf_counter()
    verdicts = list(evaluator.evaluate_all(problem, [anew(source) for _ in range(BATCH)], settings))
    seconds = time.perf_counter() - start
    require_verified(*verdicts)
    times, labelled = [verdict.time_ms or 0 for verdict in verdicts], sum(bool(verdict.labels) for verdict in verdicts)
    print(f"{BATCH} Triton candidates on {settings.device}: {seconds:.1f} s, {3600 * BATCH / seconds:,.0f} an hour")
    print(f"their times: {min(times):.4f} to {max(times):.4f} ms, {labelled} labelled")


def measure_sweep(evaluator: Evaluator, settings: Settings, arguments: argparse.Namespace) -> None:
    """A ConvNeXt block with 12 tunable combinations, from the reply to the stored record, with warm baselines."""
    problem, source = Problem.load(CANDIDATES / "sweep/problem.py"), (CANDIDATES / "sweep/kernel.py").read_text()
    with tempfile.TemporaryDirectory() as workspace:
        options = Options(workspace=Path(workspace), device=settings.device, precision="bf16", mode="eval")
        session = Session(evaluator, problem, options)
        require_verified(*session.evaluate([f"{problem.text}\nModelNew = Model\n"] * len(settings.devices)))
        start = time.perf_counter()
        (attempt,) = manual.submit(session, [source], lambda *_: None).attempts
        seconds = time.perf_counter() - start
    assert attempt.settled
    verdict = attempt.settled.verdict
    require_verified(verdict)
    print(f"a sweep of {len(verdict.tuning)}, judged and stored: {seconds:.1f} s; memcheck {verdict.memcheck}")


PARTS = {"single": measure_single, "batch": measure_batch, "sweep": measure_sweep}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all; on a CPU, only the first")
    parser.add_argument("--device", default="auto", help="a GPU that is named several times gets as many judges")
    parser.add_argument("--reply", type=Path, help="a model's reply that uses load_inline, instead of ours")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSEWRIGHT_CACHE"] = cache
        with Evaluator() as evaluator:
            settings = evaluator.resolve(Settings(device=arguments.device))
            print(f"{evaluator.machine(arguments.device).name}, {len(os.sched_getaffinity(0))} cores")
            for part in arguments.parts or (PARTS if settings.on_gpu else ["single"]):
                PARTS[part](evaluator, settings, arguments)


if __name__ == "__main__":
    main()

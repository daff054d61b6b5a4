"""How long a new candidate for conv2d_relu_hardswish takes to judge, with every check on, against the stock build."""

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
from agent.store import bundled
from evaluator import Evaluator, Problem, Settings, Verdict
from evaluator.process.access import environment
from evaluator.process.background import in_background

NAME = "conv2d_relu_hardswish"
CANDIDATES = Path(__file__).parent / "candidates"
BATCH = 32
LANES = 4  # judges on each GPU in the second batch, so that one starts or ends while another times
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


def measure_batch(evaluator: Evaluator, problem: Problem, source: str, settings: Settings) -> None:
    start = time.perf_counter()
    verdicts = list(evaluator.evaluate_all(problem, [anew(source) for _ in range(BATCH)], settings))
    seconds = time.perf_counter() - start
    require_verified(*verdicts)
    times, labelled = [verdict.time_ms or 0 for verdict in verdicts], sum(bool(verdict.labels) for verdict in verdicts)
    print(f"{BATCH} Triton candidates on {settings.device}: {seconds:.1f} s, {3600 * BATCH / seconds:,.0f} an hour")
    print(f"their times: {min(times):.4f} to {max(times):.4f} ms, {labelled} labelled")


def measure(device: str, reply: Path | None, repeats: int) -> None:
    with Evaluator() as evaluator:
        settings = evaluator.resolve(Settings(device=device))
        on_gpu, problem = settings.on_gpu, Problem.load(bundled.PROBLEMS / f"{NAME}.py")
        problem = problem if on_gpu else problem.with_overrides({"batch_size": 2})
        kinds = {
            folder.name.partition("-")[0]: (folder / "kernel.py").read_text()
            for folder in sorted((bundled.SOLUTIONS / NAME).glob("*/*") if on_gpu else [], reverse=True)
        }
        kinds["load_inline"] = extract((reply or CANDIDATES / f"{'cuda' if on_gpu else 'cpp'}_tail.py").read_text())

        start = time.perf_counter()
        # A GPU is too dear to leave idle, and its machine has the cores for both.
        early = in_background(stock_seconds, problem, kinds["load_inline"], device) if on_gpu else None
        require_verified(*evaluator.evaluate_all(problem, map(anew, kinds.values()), settings))
        print(f"{evaluator.machine(device).name}, {len(os.sched_getaffinity(0))} cores")
        print(f"warm-up, from an empty cache: {time.perf_counter() - start:.1f} s")
        stock = early.result() if early else stock_seconds(problem, kinds["load_inline"], "cpu")
        print(f"stock build{' and run' * on_gpu}: {stock:.1f} s")

        for kind, source in kinds.items():
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                require_verified(evaluator.evaluate(problem, anew(source), settings))
                times.append(time.perf_counter() - start)
            seconds = statistics.median(times)
            print(f"{kind}: {seconds:.1f} s ({min(times):.1f} to {max(times):.1f}), {stock / seconds:.1f}x")

        if on_gpu:
            measure_batch(evaluator, problem, kinds["triton"], settings)
            crowded = settings.on(",".join(settings.devices * LANES))
            require_verified(
                *evaluator.evaluate_all(problem, [anew(kinds["triton"]) for _ in crowded.devices], crowded)
            )
            measure_batch(evaluator, problem, kinds["triton"], crowded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--reply", type=Path, help="a model's reply that uses load_inline, instead of ours")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSEWRIGHT_CACHE"] = cache
        measure(arguments.device, arguments.reply, arguments.repeats)


if __name__ == "__main__":
    main()
